"""The mean of a figure over readers, when both the readers and the patients are random samples.

This is the model of Obuchowski and Rockette (1995) with Hillis's (2007) degrees of freedom. For one
arm, or for the difference between two, their analysis of variance comes down to

    variance of the mean = s^2 / readers + max(covariance, 0)

where s^2 is the variance of the readers' figures, and the covariance is that of two readers' errors
over samples of patients. For a difference, s^2 = 2 MS(T:R) and the covariance is 2 (Cov2 - Cov3).
Hillis's degrees of freedom are Satterthwaite's, with the second term taken as known.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
import scipy  # which loads each of its parts on first use
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy import special

from scantrial.stats.estimate import Estimate, add_variances
from scantrial.stats.non_inferiority import POWER
from scantrial.stats.verdicts import ALPHA

MAX_PATIENTS = 100_000

Floats = NDArray[np.float64]


class ReaderVariance(BaseModel):
    """What makes a figure vary in a reader study. It is all that is needed to size the next one.

    Attributes:
        readers, patients: how many the study had.
        between_readers: the sample variance of the readers' figures.
        error: the variance of one reader's figure over samples of patients, averaged over readers.
        covariance: the same for the covariance of two readers' figures.

    Example:
        >>> pilot = ReaderVariance(
        ...     readers=5, patients=114, between_readers=0.0011, error=0.0009, covariance=0.0002
        ... )
        >>> round(pilot.power(0.05, readers=10, patients=114), 2)
        0.8
    """

    readers: int
    patients: int
    between_readers: float
    error: float
    covariance: float

    def error_of_mean(self) -> tuple[float, float]:
        """Return the standard error of the readers' mean, and its degrees of freedom."""
        return _error_of_mean(self.between_readers, max(self.covariance, 0), self.readers)

    def project(self, readers: int, patients: int) -> tuple[float, float]:
        """Return `error_of_mean` for a new study with this one's mix of positive and negative."""
        shared = max(self.covariance, 0)
        unshared = max(self.error - shared, 0)
        # What is left once each reader's luck with these patients is taken out. More patients do
        # not shrink it.
        of_readers = max(self.between_readers - unshared, 0)
        scale = self.patients / patients
        return _error_of_mean(of_readers + scale * unshared, scale * shared, readers)

    def power(
        self, effect: float, readers: int, patients: int, null: "ReaderVariance | None" = None
    ) -> float:
        """Return a new study's power, one-sided at 0.025 (Hillis, Obuchowski and Berbaum 2011).

        Args:
            effect: how far the true value lies from the null hypothesis. For non-inferiority, that
                is the true difference plus the margin.
            readers, patients: of the new study.
            null: the variance under the null hypothesis, if the test takes that where it is larger.
        """
        se, df = self.project(readers, patients)
        if not se:  # A study in which nothing varied says nothing of the next one.
            return math.nan
        null_se = max(se, (null or self).project(readers, patients)[0])
        critical = special.stdtrit(df, 1 - ALPHA) * null_se / se
        return float(scipy.stats.nct.sf(critical, df, effect / se))

    def patients_for_power(
        self, effect: float, readers: int, null: "ReaderVariance | None" = None
    ) -> int | None:
        """Return the fewest patients for a `power` of 80%, or None if these readers are too few."""

        def is_enough(patients: int) -> bool:
            return self.power(effect, readers, patients, null) >= POWER

        if effect <= 0 or not is_enough(MAX_PATIENTS):
            return None
        return bisect_left(range(MAX_PATIENTS), True, lo=1, key=is_enough)


class StudySize(BaseModel):
    """The patients that so many readers need for 80% power, or None if no number would do."""

    readers: int
    patients: int | None


class ReaderSummary(BaseModel):
    """What only a study with several readers has. The reference has nothing but `auc`.

    Attributes:
        auc: by reader.
        df: Hillis's degrees of freedom of the difference, or None if they are infinite.
        variance: of the difference.
        sizes: of new studies that would show non-inferiority.
    """

    auc: dict[str, float]
    df: float | None = None
    variance: ReaderVariance | None = None
    sizes: list[StudySize] = []


def _error_of_mean(between_readers: float, covariance: float, readers: int) -> tuple[float, float]:
    return add_variances((between_readers / readers, readers - 1), (covariance, math.inf))


@dataclass(frozen=True)
class ReaderFigures:
    """Each reader's figure, such as an AUROC, or each reader's difference between two arms.

    Attributes:
        values: (readers,).
        contributions: (readers, patients) each patient's part in each value's error, scaled so that
            the product of two rows is their covariance. It is 0 where a reader had no such patient.
        patients: how many patients have the rarer class, which bounds a figure with no spread.
    """

    values: Floats
    contributions: Floats
    patients: int

    def __sub__(self, other: "ReaderFigures") -> "ReaderFigures":
        return ReaderFigures(
            self.values - other.values,
            self.contributions - other.contributions,
            min(self.patients, other.patients),
        )

    def variance(self) -> ReaderVariance:
        readers, patients = self.contributions.shape
        covariances = self.contributions @ self.contributions.T
        return ReaderVariance(
            readers=readers,
            patients=patients,
            between_readers=self.values.var(ddof=1),
            error=covariances.diagonal().mean(),
            covariance=covariances[~np.eye(readers, dtype=bool)].mean(),
        )

    def estimate(self) -> Estimate:
        """Return the readers' mean, with an error that holds for new readers and new patients."""
        se, df = self.variance().error_of_mean()
        return Estimate(float(self.values.mean()), se, self.patients, df)

    def fixed_reader_se(self) -> float:
        """Return the standard error of the mean if only the patients were drawn anew."""
        return float(np.linalg.norm(self.contributions.mean(axis=0)))
