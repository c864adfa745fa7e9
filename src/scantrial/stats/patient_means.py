"""The evidence for a target that is a mean over patients: an error, a hit, a Dice or a PSNR."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scantrial.stats.evidence import Evidence, PatientLosses, weigh_evidence
from scantrial.stats.fit_variation import (
    FitVariation,
    variance_between_folds,
    variance_between_seeds,
    variance_of_mean_fit,
)
from scantrial.stats.non_inferiority import MarginTest
from scantrial.stats.predictions import ABSTAINED, FOLD, count_fits

Floats = NDArray[np.float64]


def mean_by_patient(rows: pd.DataFrame, column: str) -> Floats:
    """Return (patients, repeats) means of a column, with the patients in sorted order."""
    return rows.pivot_table(column, "patient", "repeat").to_numpy(float)


@dataclass(frozen=True)
class PairedMeans:
    """An arm against the reference on the same patients.

    Attributes:
        gains: (patients, repeats) how much better the arm did.
        fits: the variation between fits of their mean.
        by_patient: the losses and abstentions, averaged over repeats.
    """

    gains: Floats
    fits: FitVariation
    by_patient: PatientLosses

    @classmethod
    def from_rows(
        cls, gains: Floats, arm: pd.DataFrame, reference: pd.DataFrame, sd_between_fits: float
    ) -> Self:
        """Gather the folds and abstentions that go with the gains.

        Args:
            gains: (patients, repeats), in the order of `mean_by_patient`.
            arm: the arm's rows of predictions.
            reference: the reference's rows.
            sd_between_fits: the least that one fit's mean is assumed to vary.
        """
        losses, sides = -gains.mean(axis=1), (arm, reference)
        fold = pd.factorize(max(sides, key=count_fits).groupby("patient")[FOLD].first())[0]
        fits = FitVariation(
            assumed=sum(variance_of_mean_fit(sd_between_fits, count_fits(rows)) for rows in sides),
            between_seeds=variance_between_seeds(gains.mean(axis=0)),
            between_folds=variance_between_folds((losses - losses.mean()) / len(losses), fold),
            folds=len(np.unique(fold)),
        )
        abstained = (mean_by_patient(rows, ABSTAINED).mean(axis=1) for rows in sides)
        return cls(gains, fits, PatientLosses(losses, *abstained))

    def weigh(self, test: MarginTest, failure_loss: float, objection: str | None) -> Evidence:
        """Return the evidence for the arm. The arguments are those of `weigh_evidence`."""
        return weigh_evidence(
            test,
            self.fits,
            [self.by_patient],
            failure_loss=failure_loss,
            patients=len(self.gains),
            objection=objection,
        )
