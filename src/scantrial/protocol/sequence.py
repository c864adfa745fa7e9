"""The pulse sequence that a study states, and what a sampling costs under it."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from scantrial.base.settings import Settings

Kind = Literal["gradient-echo", "spin-echo", "inversion-recovery"]
Millimetres = Annotated[float, Field(ge=0.01, le=2000)]
_TIMING = ("tr_ms", "te_ms", "ti_ms", "flip_deg", "echo_train")
_ALIASES = {"gre": "gradient-echo", "se": "spin-echo", "tse": "spin-echo", "fse": "spin-echo"}
_ALIASES |= {"ir": "inversion-recovery", "flair": "inversion-recovery"}


class PulseSequence(Settings):
    """A multi-slice sequence, or with `slab` a 3-D one whose slices are phase-encoded.

    A time that is left out is as short as it can be, and geometry
    that is left out is the cohort's."""

    kind: Kind | None = None
    tr_ms: float | None = Field(None, gt=0, le=1e6)
    te_ms: float | None = Field(None, gt=0, le=1e4)
    ti_ms: float | None = Field(None, gt=0, le=1e5)
    flip_deg: float | None = Field(None, gt=0, le=180)
    echo_train: int = Field(1, ge=1, le=4096)
    averages: int = Field(1, ge=1, le=4096)
    dummy_shots: int = Field(0, ge=0, le=4096)
    readout_ms: float = Field(5.0, gt=0, le=1000)
    slab: bool = False
    fov_mm: tuple[Millimetres, Millimetres] | None = None
    slices: int | None = Field(None, ge=1, le=4096)
    slice_mm: Millimetres | None = None

    @field_validator("kind", mode="before")
    @classmethod
    def _any_spelling(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        plain = "-".join(given.lower().replace("_", " ").split())
        return _ALIASES.get(plain, plain)

    @field_validator("fov_mm", mode="before")
    @classmethod
    def _square(cls, given: Any) -> Any:
        return (given, given) if isinstance(given, int | float) else given

    @model_validator(mode="after")
    def _inversion(self) -> Self:
        if self.ti_ms and self.family != "inversion-recovery":
            raise ValueError('ti_ms needs kind = "inversion-recovery".')
        return self

    @property
    def flip(self) -> float:
        """In degrees."""
        return self.flip_deg or (20 if self.family == "gradient-echo" else 90)

    def under(self, other: "PulseSequence | None") -> dict[str, object]:
        """The keys that this states, for another to override. A new kind brings its own timing."""
        own = self.model_dump(exclude_unset=True, exclude_none=True)
        new = other.model_dump(exclude_unset=True, exclude_none=True) if other else {}
        if new.get("kind", self.family) != self.family:
            own = {key: own[key] for key in own if key not in _TIMING}
        return own | new

    @property
    def family(self) -> Kind:
        """The kind, or where none is stated the one that the other keys imply."""
        implied: Kind = "spin-echo" if self.echo_train > 1 else "gradient-echo"
        return self.kind or ("inversion-recovery" if self.ti_ms else implied)


class Cost(BaseModel):
    """What a sampling costs. `lines` counts readouts, and `readout_ms` is for one slice.

    `scan_time_s` is that of the exported sequence, whose slices take `passes` turns at this TR.
    """

    lines: int
    of_lines: int
    fraction: float
    readout_ms: float
    scan_time_s: float | None
    tr_ms: float | None = None
    te_ms: float | None = None
    passes: int | None = None
