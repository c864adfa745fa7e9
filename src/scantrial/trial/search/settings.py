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
        scanner: another than the reference's, or the keys in which it differs.
    """

    families: Annotated[tuple[Family, ...], _LISTED] = Field(get_args(Family), min_length=1)
    scanner: NamedScanner | None = None


class SearchSettings(SearchOptions):
    """How short? Where `seconds` is empty, the budgets are fractions of the reference's time.

    Attributes:
        learn: whether each custom finalist's mask or trajectory is learned during fine-tuning.
    """

    seconds: Annotated[tuple[_Seconds, ...], _LISTED] = Field((), max_length=8)
    learn: bool = False


class SweepSettings(SearchOptions):
    """How cheap? Each value of each axis gets its own best protocol, in the same `seconds`."""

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
