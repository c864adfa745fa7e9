"""From a probability map on a scan's own grid to lesions found, lesions missed and false positives.

It does not matter which reader made the map, and a mask of 0 and 1 will do.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import ndimage

from scantrial.stats.detection import diameter_mm

KIND, DIAMETER = "kind", "diameter_mm"  # columns of `lesions.csv`
SCAN, LESION, FALSE_POSITIVE = "scan", "lesion", "false positive"  # its kinds of row
HIT_DISTANCE_MM = 3.0
MIN_PROBABILITY, MAX_MARKS = 0.02, 100
_TOUCHING = np.ones((3, 3, 3), bool)  # by a face, an edge or a corner

Volume = NDArray[Any]  # (slices, rows, columns)


class Mark(NamedTuple):
    """A peak of a map. `diameter_mm` is that of its region above half the peak's height."""

    score: float
    voxel: tuple[int, ...]
    diameter_mm: float


def match_lesions(
    probabilities: Volume,
    outlines: Volume,
    pixel_mm: Sequence[float],
    is_labelled: NDArray[np.bool_] | None = None,
) -> pd.DataFrame:
    """Return one scan's rows of `lesions.csv`: the scan's, each lesion's and each false positive's.

    A lesion is a 26-connected component of the outlines. A mark hits the nearest lesion that comes
    within 3 mm of it, in its own slice or the next. A lesion's score is that of its highest mark,
    and is NaN if it has none. A mark that hits nothing is a false positive.

    Args:
        probabilities: (slices, rows, columns) that a voxel lies in a lesion.
        outlines: of the same shape, and true within the lesions.
        pixel_mm: the spacing of the rows and of the columns.
        is_labelled: (slices,) whether a slice's lesions are known. Marks in others do not count.

    Returns:
        The columns `kind`, `score`, `diameter_mm`, and the `slice`, `row` and `column` of a voxel.
    """
    if is_labelled is None:
        is_labelled = np.ones(len(outlines), bool)
    lesions, count = ndimage.label(outlines, _TOUCHING)
    scores, false_positives = np.full(count, np.nan), []
    for mark in find_marks(probabilities, pixel_mm):
        if number := _nearest_lesion(lesions, mark.voxel, pixel_mm):
            scores[number - 1] = np.fmax(scores[number - 1], mark.score)
        elif is_labelled[mark.voxel[0]]:
            false_positives.append((FALSE_POSITIVE, mark.score, mark.diameter_mm, *mark.voxel))
    rows: list[tuple[object, ...]] = [(SCAN, *[np.nan] * 5)]
    for number, box in enumerate(ndimage.find_objects(lesions), start=1):
        region = lesions[box] == number
        size_mm, voxel = _largest_diameter_mm(region, pixel_mm), _central_voxel(region, box)
        rows.append((LESION, scores[number - 1], size_mm, *voxel))
    columns = [KIND, "score", DIAMETER, "slice", "row", "column"]
    return pd.DataFrame(rows + false_positives, columns=columns)


def find_marks(probabilities: Volume, pixel_mm: Sequence[float]) -> list[Mark]:
    """Return a map's peaks, highest first: at most 100, and none under 0.02.

    A peak counts if the map falls below half of its height on every way to a higher one.
    """
    is_raised = probabilities >= MIN_PROBABILITY
    islands, count = ndimage.label(is_raised, _TOUCHING)
    heights = np.zeros(count + 1)
    np.maximum.at(heights, islands[is_raised], probabilities[is_raised].astype(float))
    boxes = ndimage.find_objects(islands)
    marks: list[Mark] = []
    for number in np.argsort(-heights, kind="stable")[: min(count, MAX_MARKS)]:
        box = boxes[number - 1]
        island = np.where(islands[box] == number, probabilities[box], 0).astype(float)
        marks += _find_peaks(island, box, pixel_mm)
    return sorted(marks, reverse=True)[:MAX_MARKS]


def _find_peaks(
    island: Volume, box: tuple[slice, ...], pixel_mm: Sequence[float]
) -> Iterator[Mark]:
    is_claimed = np.zeros(island.shape, bool)
    for _ in range(MAX_MARKS):
        unclaimed = np.where(is_claimed, 0, island)
        if (height := unclaimed.max()) == 0:
            return
        regions, _ = ndimage.label(island >= height / 2, _TOUCHING)
        region = regions == regions.flat[unclaimed.argmax()]
        if not is_claimed[region].any():  # Otherwise it is the shoulder of a higher peak.
            summit = _central_voxel(region & (island == height), box)
            yield Mark(float(height), summit, _largest_diameter_mm(region, pixel_mm))
        is_claimed |= region


def _central_voxel(region: Volume, box: tuple[slice, ...]) -> tuple[int, ...]:
    """Return the region's most central voxel, in the volume that `box` is cut from."""
    voxels = np.argwhere(region)
    central = voxels[np.square(voxels - voxels.mean(axis=0)).sum(axis=1).argmin()]
    return tuple(int(index + axis.start) for index, axis in zip(central, box, strict=True))


def _largest_diameter_mm(region: Volume, pixel_mm: Sequence[float]) -> float:
    """Return the diameter of the circle with the area of the region's largest cross-section."""
    return round(float(diameter_mm(region.sum(axis=(1, 2)).max() * math.prod(pixel_mm))), 2)


def _nearest_lesion(lesions: Volume, voxel: tuple[int, ...], pixel_mm: Sequence[float]) -> int:
    """Return the number of the lesion that a mark hits, or 0. Its own slice comes first."""
    reach = np.array([1, *(HIT_DISTANCE_MM // length for length in pixel_mm)], int)
    corner = np.maximum(voxel - reach, 0)
    nearby = lesions[tuple(map(slice, corner, voxel + reach + 1))]
    offsets = np.argwhere(nearby) + corner - voxel
    distances_mm = np.linalg.norm(offsets[:, 1:] * pixel_mm, axis=1)
    is_close = distances_mm <= HIT_DISTANCE_MM
    if not is_close.any():
        return 0
    return int(nearby[nearby > 0][np.lexsort((distances_mm, offsets[:, 0] != 0, ~is_close))[0]])
