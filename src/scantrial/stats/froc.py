"""Free-response ROC analysis: the fraction of lesions found against false positives for each scan.

Every figure is a ratio of sums over patients, so it can be taken of any resample of them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from scantrial.stats.bootstrap import draw_patient_counts
from scantrial.stats.lesion_matching import DIAMETER, FALSE_POSITIVE, KIND, LESION, SCAN

FROC_RATES = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)  # false positives for each scan, as in LUNA16
OPERATING_PROBABILITY = 0.5  # A mark counts from here on, unless a rate sets the threshold.
ANY_SIZE = (0.0, math.inf)
_REPLICATES = 1000

Floats = NDArray[np.float64]
SizeRange = tuple[float, float]  # diameters in mm, from the first up to but not the second


class Ratio(NamedTuple):
    """A figure such as lesions found over lesions, in the sample and in each resample of it.

    Attributes:
        values: (1 + replicates,) the sample's figure, and then the resamples', which may be NaN.
        numerators, denominators: (patients,) of the sample.
    """

    values: Floats
    numerators: Floats
    denominators: Floats


def resample_patients(patients: int) -> Floats:
    """Return (1 + replicates, patients) counts: the sample, and then the same draws each time."""
    draws = draw_patient_counts(np.random.default_rng(0), _REPLICATES, patients)
    return np.vstack([np.ones(patients), draws])


def average(ratios: Sequence[Ratio]) -> Ratio:
    """Return the mean of figures that have the same denominators."""
    return Ratio(*(np.mean(parts, axis=0) for parts in zip(*ratios, strict=True)))


class Froc:
    """One reader's marks in one set of scans.

    Args:
        rows: those of `lesions.csv` for one arm, target and repeat.
    """

    def __init__(self, rows: pd.DataFrame) -> None:
        patient, names = pd.factorize(rows["patient"], sort=True)
        kind, self._patient = rows[KIND].to_numpy(), patient
        self._is_lesion, self._is_false = kind == LESION, kind == FALSE_POSITIVE
        self._scores = rows["score"].to_numpy(float, na_value=np.nan)
        self._is_false &= np.isfinite(self._scores)
        self._diameters_mm = rows[DIAMETER].to_numpy(float, na_value=np.nan)
        self._counts = resample_patients(len(names))
        self._scans = self._by_patient(kind == SCAN)
        # As the threshold falls, marks come in by rank. A false positive matters only by where it
        # falls among the lesions: between two, or tied with one.
        levels = np.unique(-self._scores[self._is_lesion & np.isfinite(self._scores)])
        ranks = sum(np.searchsorted(levels, -self._scores, side) for side in ("left", "right"))
        self._ranks = np.where(np.isfinite(self._scores), ranks, np.inf)
        places = self._ranks[self._is_false].astype(int) + 1, patient[self._is_false]
        table = sparse.csr_array(
            (np.ones(len(places[0])), places), (2 * len(levels) + 2, len(names))
        )
        # (resamples, ranks): how many false positives lie before each rank.
        self._false_before = (table @ self._counts.T).T.cumsum(axis=1)

    def sensitivity(self, rate: float | None = None, size: SizeRange = ANY_SIZE) -> Ratio:
        """Return the fraction of the lesions of this size that are found.

        Args:
            rate: the false positives, of any size, for each scan. Each resample sets its own
                threshold by it. Without a rate, the threshold is a probability of 0.5.
        """
        is_counted = self._is_lesion & self._has_size(size)
        if rate is None:
            return self._ratio(is_counted, self._by_patient(is_counted))
        found = np.clip(self._reach(rate)[:, None] - self._ranks[is_counted], 0, 1)
        patient, lesions = self._patient[is_counted], self._by_patient(is_counted)
        with np.errstate(invalid="ignore"):
            values = (found * self._counts[:, patient]).sum(axis=1) / (self._counts @ lesions)
        return Ratio(values, np.bincount(patient, found[0], len(lesions)).astype(float), lesions)

    def score(self, size: SizeRange = ANY_SIZE) -> Ratio:
        """Return the mean sensitivity at 1/8 to 8 false positives for each scan."""
        return average([self.sensitivity(rate, size) for rate in FROC_RATES])

    def false_positives(self, size: SizeRange = ANY_SIZE) -> Ratio:
        """Return the false positives of this size for each scan, at a probability of 0.5."""
        return self._ratio(self._is_false & self._has_size(size), self._scans)

    def _reach(self, rate: float) -> Floats:
        """Return (resamples,) how many ranks come in. Within a tie, the curve is straight."""
        allowed, before = rate * (self._counts @ self._scans), self._false_before
        whole = (before <= allowed[:, None]).sum(axis=1) - 1
        resamples, last = np.arange(len(before)), before.shape[1] - 1
        reached, ahead = before[resamples, whole], before[resamples, np.minimum(whole + 1, last)]
        fraction = (allowed - reached) / np.maximum(ahead - reached, 1)
        return whole + np.where(whole < last, fraction, 0)

    def _ratio(self, is_counted: NDArray[np.bool_], denominators: Floats) -> Ratio:
        marks = self._by_patient(is_counted & (self._scores >= OPERATING_PROBABILITY))
        with np.errstate(invalid="ignore"):
            return Ratio(
                (self._counts @ marks) / (self._counts @ denominators), marks, denominators
            )

    def _has_size(self, size: SizeRange) -> NDArray[np.bool_]:
        return (self._diameters_mm >= size[0]) & (self._diameters_mm < size[1])

    def _by_patient(self, is_counted: NDArray[np.bool_]) -> Floats:
        return np.bincount(self._patient, is_counted).astype(float)


def frocs_by_repeat(rows: pd.DataFrame) -> list[Froc]:
    """Return the analysis of each repeat in one arm's and target's rows of `lesions.csv`."""
    return [Froc(part) for _, part in rows.groupby("repeat")]
