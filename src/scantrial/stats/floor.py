"""The floor: what a slice's position gives away before anything is measured."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy import ndimage

from scantrial.stats.estimate import Interval

_BINS, _SMOOTHING_BINS, _FOLDS = 100, 5, 5
_MIN_SORTED_SLICES = 4  # In a shorter stack, a lesion often lies at one end by nature.

Floats = NDArray[np.float64]


class Floor(BaseModel):
    """The AUROC of slice position alone."""

    auc: float
    auc_ci: Interval


def score_by_position(known_position: Floats, known_truth: Floats, position: Floats) -> Floats:
    """Return the smoothed mean label of the known slices at each position.

    Args:
        known_position: (known slices,) each one's place in its stack, from 0 to 1.
        known_truth: (known slices,) their labels.
        position: (slices,) the places to score.
    """
    label_sums, counts = (
        ndimage.gaussian_filter1d(
            np.histogram(known_position, _BINS, (0, 1), weights=weights)[0], _SMOOTHING_BINS
        )
        for weights in (known_truth, np.ones_like(known_truth))
    )
    mean_label = (label_sums + 1e-6 * known_truth.mean()) / (counts + 1e-6)
    return np.interp(position, (np.arange(_BINS) + 0.5) / _BINS, mean_label)


def cross_validate_position(cases: pd.DataFrame) -> Floats | None:
    """Score each slice by its position, from the labels of other patients.

    Args:
        cases: a row for each slice, with `patient`, `scan`, `slice` and `truth`.

    Returns:
        (rows,) scores, or None if there is only one patient, no scan has several slices, or the
        numbers only count the rows of a table that is sorted by label.
    """
    number = cases["slice"].astype(float)
    stacks = number.groupby([cases["patient"], cases["scan"]])
    first, last = stacks.transform("min"), stacks.transform("max")
    fold = pd.factorize(cases["patient"].astype(str), sort=True)[0] % _FOLDS
    if (first == last).all() or not fold.any() or _is_sorted_by_label(cases):
        return None
    position = ((number - first + 0.5) / (last - first + 1)).to_numpy()
    truth, scores = cases["truth"].to_numpy(float), np.empty(len(cases))
    for held_out in (fold == index for index in np.unique(fold)):
        scores[held_out] = score_by_position(
            position[~held_out], truth[~held_out], position[held_out]
        )
    return scores


def _is_sorted_by_label(cases: pd.DataFrame) -> bool:
    """Whether every scan has all its positive slices first, or every scan has them last."""
    if cases.groupby(["patient", "scan"]).size().median() < _MIN_SORTED_SLICES:
        return False
    in_order = cases.sort_values(["patient", "scan", "slice"])
    changes = in_order["truth"].astype(int).groupby([in_order["patient"], in_order["scan"]]).diff()
    return not ((changes > 0).any() and (changes < 0).any())
