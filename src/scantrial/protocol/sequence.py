"""The pulse sequence that a study states, and the scan time of a sampling under it."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    field_validator,
    model_validator,
)

from scantrial.base.settings import Settings
from scantrial.data.phase_direction import PhaseDirection

SequenceKind = Literal["gradient-echo", "spin-echo", "inversion-recovery", "echo-planar"]
Millimetres = Annotated[float, Field(ge=0.01, le=2000)]
FieldOfViewMm = Annotated[  # One number stands for a square.
    tuple[Millimetres, Millimetres],
    BeforeValidator(lambda size: (size, size) if isinstance(size, int | float | str) else size),
]
GEOMETRY_KEYS = {"fov_mm", "slices", "slice_mm", "gap_mm"}
_TIMING_KEYS = ("tr_ms", "te_ms", "ti_ms", "flip_deg", "refocusing_deg", "echo_train")
_ECHO_PLANAR_BANDWIDTH_HZ = 1500
_ALIASES = {
    "gre": "gradient-echo",
    **dict.fromkeys(("se", "tse", "fse"), "spin-echo"),
    **dict.fromkeys(("ir", "flair"), "inversion-recovery"),
    **dict.fromkeys(("epi", "se-epi"), "echo-planar"),
}


class PulseSequence(Settings):
    """A multi-slice sequence, or with `slab` a 3-D one whose slices are phase-encoded.

    Attributes:
        kind: `echo-planar` is a spin-echo EPI. GRE, SE, TSE, IR, FLAIR and EPI are understood too.
            By default it is `inversion-recovery` with a `ti_ms`, `spin-echo` with an echo train,
            and otherwise `gradient-echo`.
        tr_ms: the repetition time. By default it is the shortest.
        te_ms: the time of the echo that holds the centre of k-space. By default it is the shortest.
        ti_ms: the inversion time. An inversion needs this and `tr_ms`.
        flip_deg: the excitation's flip angle. By default it is 20 in a gradient echo, and otherwise
            90.
        refocusing_deg: lower angles save RF power, and make a long train decay more slowly.
        echo_train: the most lines or shots after one excitation. A shorter train is played if that
            is quicker. In EPI the default is every line.
        fat_saturation: whether fat is saturated before each excitation. EPI and spirals need it.
        averages: how often every line or shot is measured.
        dummy_shots: TRs without sampling, which reach the steady state. A FLAIR needs one to null
            fluid.
        readout_ms: the duration of one line or shot.
        bandwidth_hz: the bandwidth of a pixel, in place of `readout_ms`. In EPI the default is
            1500.
        passes: the concatenations. By default they are the fewest that fit. An inversion is twice
            as wide as its slice, so slices with no gap take two.
        slab: whether the scan is 3-D, so that the slices are the partitions of one slab.
        fov_mm, slices, slice_mm: the field of view and the stack that are timed. By default they
            are the cohort's, and every arm must have the same.
        gap_mm: the gap between slices.
        phase_direction: the patient's axis that is phase-encoded. By default it is the scans' own.
            To change it, the scans must be images that state their orientation.
    """

    kind: SequenceKind | None = None
    tr_ms: float | None = Field(None, gt=0, le=1e6)
    te_ms: float | None = Field(None, gt=0, le=1e4)
    ti_ms: float | None = Field(None, gt=0, le=1e5)
    flip_deg: float | None = Field(None, gt=0, le=180)
    refocusing_deg: float = Field(180, ge=30, le=180)
    echo_train: int = Field(1, ge=1, le=4096)
    fat_saturation: bool = False
    averages: int = Field(1, ge=1, le=4096)
    dummy_shots: int = Field(0, ge=0, le=4096)
    readout_ms: float = Field(5.0, gt=0, le=1000)
    bandwidth_hz: float | None = Field(None, ge=1, le=20_000, exclude=True)
    passes: int | None = Field(None, ge=1, le=4096)
    slab: bool = False
    fov_mm: FieldOfViewMm | None = None
    slices: int | None = Field(None, ge=1, le=4096)
    slice_mm: Millimetres | None = None
    gap_mm: float = Field(0, ge=0, le=100)
    phase_direction: PhaseDirection | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _bandwidth_as_readout(cls, table: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """The bandwidth of a pixel is a console's way to state the readout's duration."""
        sequence = validate(table)
        if "readout_ms" in sequence.model_fields_set:
            if sequence.bandwidth_hz:
                raise ValueError("give either bandwidth_hz or readout_ms, which is 1000 over it.")
            return sequence
        default_hz = _ECHO_PLANAR_BANDWIDTH_HZ if sequence.kind == "echo-planar" else None
        if bandwidth_hz := sequence.bandwidth_hz or default_hz:
            return validate(sequence.under(None) | {"readout_ms": 1000 / bandwidth_hz})
        return sequence

    @field_validator("kind", mode="before")
    @classmethod
    def _normalise_kind(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        name = "-".join(value.lower().replace("_", " ").split())
        return _ALIASES.get(name, name)

    @model_validator(mode="after")
    def _check_keys_suit_kind(self) -> Self:
        if self.ti_ms and self.family not in ("inversion-recovery", "echo-planar"):
            raise ValueError('ti_ms needs kind = "inversion-recovery" or "echo-planar".')
        if self.slab and self.gap_mm:
            raise ValueError("a slab's partitions have no gaps. Leave out gap_mm.")
        return self

    @property
    def states_contrast(self) -> bool:
        """Whether it says what kind of image it gives. Otherwise it only times the readouts."""
        return any((self.kind, self.tr_ms, self.te_ms, self.ti_ms))

    @property
    def has_inversion(self) -> bool:
        return self.family == "inversion-recovery" or bool(self.ti_ms)

    @property
    def spacing_mm(self) -> float | None:
        """The distance from one slice's centre to the next."""
        return self.slice_mm and self.slice_mm + self.gap_mm

    @property
    def stack_mm(self) -> float:
        """The distance from the first slice's outer edge to the last one's, or 0 if not known."""
        return self.slices * self.spacing_mm - self.gap_mm if self.slices and self.spacing_mm else 0

    @property
    def partitions(self) -> int:
        """The slices that are phase-encoded within each excited one."""
        return (self.slices or 1) if self.slab else 1

    @property
    def excited_slices(self) -> int:
        return 1 if self.slab else (self.slices or 1)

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
