"""A study's `[search]` and `[sweep]`: the budgets, the families, and the scanners to try."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from scantrial.base.settings import Settings
from scantrial.protocol.scanner import NamedScanner

Family = Literal["lines", "epi", "3d", "spiral"]
SweepAxis = Literal["field_t", "gradient_mt_m", "slew_t_m_s", "coils", "pixel_mm"]
SWEEP_AXES: tuple[SweepAxis, ...] = get_args(SweepAxis)
STOCK_FAMILIES: tuple[Family, ...] = ("lines", "epi", "3d")


def _as_list(value: Any) -> Any:
    values = value if isinstance(value, list | tuple) else [value]
    return [one.strip().lower().replace("-", "") if isinstance(one, str) else one for one in values]


_LISTED = BeforeValidator(_as_list)
_Seconds = Annotated[float, Field(ge=0.1, le=7200)]
_Values = Annotated[tuple[Annotated[float, Field(gt=0)], ...], _LISTED, Field(max_length=8)]


class SearchOptions(Settings):
    """What a search may choose from.

    Attributes:
        families: the kinds of protocol to try. `lines`, `epi` and `3d` run on a stock scanner, and
            `spiral` needs a Pulseq sequence. `lines` covers gradient and spin echoes, up to a
            single shot.
        scanner: another preset than the reference's, which brings its own sequence, or the keys in
            which the scanner differs.
    """

    families: Annotated[tuple[Family, ...], _LISTED] = Field(get_args(Family), min_length=1)
    scanner: NamedScanner | None = None


class SearchSettings(SearchOptions):
    """The search for the shortest scan.

    Attributes:
        seconds: the budgets. By default they are a half, a fifth and a ninth of the reference's
            time.
        learn: whether each custom finalist's spiral or lines are learned for the diagnosis, while
            every arm is fine-tuned for `fine_tune_epochs`, or else for 2. GRAPPA, partial Fourier
            and EPI keep their pattern.
    """

    seconds: Annotated[tuple[_Seconds, ...], _LISTED] = Field((), max_length=8)
    learn: bool = False


class SweepSettings(SearchOptions):
    """The search for the weakest scanner. Each gets its own best protocol, in the same time.

    Attributes:
        seconds: the time that every scanner gets. By default it is the reference's.
        field_t, gradient_mt_m, slew_t_m_s, pixel_mm: the values to try. Each axis is varied alone.
        coils: the numbers of simulated coils to try. The reference's must be stated.
    """

    seconds: _Seconds | None = None
    field_t: _Values = ()
    gradient_mt_m: _Values = ()
    slew_t_m_s: _Values = ()
    coils: Annotated[tuple[Annotated[int, Field(ge=2, le=128)], ...], _LISTED] = Field(
        (), max_length=8
    )
    pixel_mm: _Values = ()

    @model_validator(mode="after")
    def _has_an_axis(self) -> Self:
        if not any(getattr(self, axis) for axis in SWEEP_AXES):
            raise ValueError(f"list the values of at least one of {', '.join(SWEEP_AXES)}.")
        return self

    def strongest_first(self, axis: SweepAxis) -> list[float]:
        """Return an axis's values in their order of testing."""
        return sorted(set(getattr(self, axis)), reverse=axis != "pixel_mm")


class SearchSpace(Settings):
    """The candidates that one ranking chooses among. A `pixel_mm` fixes their resolution."""

    seconds: float
    families: tuple[Family, ...]
    pixel_mm: float | None = None
