"""Whether a stack of slices covers as much anatomy as the training scans did, without gaps."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

# Cross-sections, as fractions of the scan's widest: below the first a slice is blank, and above
# the second it is well within the anatomy.
_BLANK_AREA, _INNER_AREA = 0.03, 0.1


class Extent(NamedTuple):
    """How much anatomy a stack shows.

    Attributes:
        slices: how many slices show any.
        spacing_mm: between slices, if it is known.
        narrow_end: the smaller of the first and last cross-section, as a fraction of the widest.
            A stack that reaches the top of a head tapers, whatever its header says of spacing.
    """

    slices: int
    spacing_mm: float | None
    narrow_end: float


def measure_extent(areas: NDArray[np.float64], spacing_mm: float | None) -> Extent:
    """Measure a stack from (slices,) cross-sections, as fractions of the widest."""
    filled = areas[areas > _BLANK_AREA]
    return Extent(len(filled), spacing_mm, min(filled[0], filled[-1]) if len(filled) else 1)


def find_gaps(areas: NDArray[np.float64], readable: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return (slices,) which lie within the anatomy, and are blank or cannot be read."""
    inner = readable & (areas > _INNER_AREA)
    within = np.logical_or.accumulate(inner) & np.logical_or.accumulate(inner[::-1])[::-1]
    return within & ~(readable & (areas > _BLANK_AREA))


class Coverage(BaseModel):
    """The least that a stack must cover for its patient to be called negative.

    Attributes:
        min_mm: of anatomy along the stack. It applies where both spacings are known.
        min_slices: with anatomy. It applies otherwise.
        max_spacing_mm: of the training scans. Thicker slices measure an extent more coarsely.
        max_narrow_end: see `Extent`.
    """

    min_mm: float | None
    min_slices: float
    max_spacing_mm: float | None = None
    max_narrow_end: float = 1

    @classmethod
    def fit(cls, extents: Sequence[Extent]) -> Self:
        """Allow what nearly all of these training scans covered, and a little less."""
        spaced = [(slices, spacing) for slices, spacing, _ in extents if spacing]
        return cls(
            min_mm=0.95 * _lower_limit(np.prod(spaced, axis=1).tolist()) if spaced else None,
            min_slices=0.95 * _lower_limit([extent.slices for extent in extents]),
            max_spacing_mm=max((spacing for _, spacing in spaced), default=None),
            max_narrow_end=0.08 - _lower_limit([-extent.narrow_end for extent in extents]),
        )

    def shortfall(self, extent: Extent) -> str | None:
        """Say how a stack falls short, if it does."""
        unit, covered, needed, rounding = "slices", float(extent.slices), self.min_slices, 0.0
        if extent.spacing_mm and self.min_mm:
            unit, covered, needed = "mm", covered * extent.spacing_mm, self.min_mm
            rounding = max(extent.spacing_mm - (self.max_spacing_mm or np.inf), 0)
        if covered + rounding < needed:
            return (
                f"The stack is too short: its coverage is {covered:.0f} {unit}, and the model "
                f"needs {np.ceil(needed):.0f}. Scan the whole anatomy."
            )
        # A thick last slice lies further from the end of the anatomy, and so is wider.
        has_thick_slices = rounding > 0.25 * (self.max_spacing_mm or 0)
        if extent.narrow_end > self.max_narrow_end and not has_thick_slices:
            return (
                "The stack ends within the anatomy, where the training scans went on. "
                "Scan the whole anatomy."
            )
        return None


def _lower_limit(values: Sequence[float]) -> float:
    """Return the second percentile, less an allowance for the tail that few values cannot show."""
    low, median = np.quantile(values, [0.02, 0.5])
    return float(low - (median - low) * min(12 / len(values), 1))
