"""The pulse sequence that a study states, and the scan time of a sampling under it."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from scantrial.base.settings import Settings

SequenceKind = Literal["gradient-echo", "spin-echo", "inversion-recovery"]
Millimetres = Annotated[float, Field(ge=0.01, le=2000)]
_TIMING_KEYS = ("tr_ms", "te_ms", "ti_ms", "flip_deg", "echo_train")
_ALIASES = {
    "gre": "gradient-echo",
    **dict.fromkeys(("se", "tse", "fse"), "spin-echo"),
    **dict.fromkeys(("ir", "flair"), "inversion-recovery"),
}


class PulseSequence(Settings):
    """A multi-slice sequence, or with `slab` a 3-D one whose slices are phase-encoded.

    A time that is left out is as short as it can be, and geometry that is left out is the cohort's.
    docs/sequences.md explains each key.
    """

    kind: SequenceKind | None = None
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
    def _normalise_kind(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        name = "-".join(value.lower().replace("_", " ").split())
        return _ALIASES.get(name, name)

    @field_validator("fov_mm", mode="before")
    @classmethod
    def _expand_square_fov(cls, value: Any) -> Any:
        return (value, value) if isinstance(value, int | float) else value

    @model_validator(mode="after")
    def _check_inversion_time(self) -> Self:
        if self.ti_ms and self.family != "inversion-recovery":
            raise ValueError('ti_ms needs kind = "inversion-recovery".')
        return self

    @property
    def flip(self) -> float:
        """The flip angle in degrees, with the default filled in."""
        return self.flip_deg or (20 if self.family == "gradient-echo" else 90)

    def under(self, other: "PulseSequence | None") -> dict[str, object]:
        """Return the keys stated here, overridden by another's. A new kind drops the old timing."""
        keys = self.model_dump(exclude_unset=True, exclude_none=True)
        overrides = other.model_dump(exclude_unset=True, exclude_none=True) if other else {}
        if overrides.get("kind", self.family) != self.family:
            keys = {key: value for key, value in keys.items() if key not in _TIMING_KEYS}
        return keys | overrides

    @property
    def family(self) -> SequenceKind:
        """The kind, or where none is stated the one that the other keys imply."""
        implied: SequenceKind = "spin-echo" if self.echo_train > 1 else "gradient-echo"
        return self.kind or ("inversion-recovery" if self.ti_ms else implied)


class ScanTiming(BaseModel):
    """The readouts and the time that a protocol takes.

    Attributes:
        lines: the lines or shots of one slice, which are `fraction` of a full scan's `of_lines`.
        readout_ms: how long the ADC is open for one slice.
        scan_time_s: the duration of the exported sequence.
        passes: the groups of slices that are scanned in turn, as not all may fit in a TR.
    """

    lines: int
    of_lines: int
    fraction: float
    readout_ms: float
    scan_time_s: float | None
    tr_ms: float | None = None
    te_ms: float | None = None
    passes: int | None = None
