"""Reader studies from Roe and Metz's model, and the error rates of docs/statistics.md.

python -m tests.stats.roe_metz {null,size} [--runs 2000]
"""

import argparse
import math
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd
from scipy import special

from scantrial.stats.obuchowski_rockette import ReaderFigures
from scantrial.stats.reader_evidence import estimate_at_margin, size_study
from scantrial.stats.reader_panel import measure_area
from scantrial.stats.verdicts import ALPHA

# The variances of case, arm x case, reader x case and the residual, which add up to 1.
CORRELATIONS = {"high": (0.3, 0.3, 0.2, 0.2), "low": (0.1, 0.1, 0.2, 0.6)}
# By the classes' separation, the larger variance of reader and of arm x reader.
LARGE_READER_VARIANCE, SMALL_READER_VARIANCE = {0.75: 0.011, 1.5: 0.030, 2.5: 0.056}, 0.0055


@dataclass(frozen=True)
class ReaderTrial:
    """Ratings of a reference and one arm, whose true AUROC is lower by `loss`.

    Attributes:
        patients: of each class.
        slices: of each patient. They share half of each variance that belongs to a case.
        ordinal: whether ratings are on a scale of five, which is right only with no loss.
    """

    readers: int = 5
    patients: int = 50
    separation: float = 1.5
    correlation: str = "high"
    reader_variance: float = SMALL_READER_VARIANCE
    loss: float = 0
    slices: int = 1
    ordinal: bool = False

    @property
    def auc(self):
        return special.ndtr(self.separation / self.spread)

    @property
    def spread(self):
        """The SD of a positive case's rating less a negative one's, over readers too."""
        return math.sqrt(2 + 4 * self.reader_variance)

    @property
    def patient(self):
        return np.arange(2 * self.patients).repeat(self.slices)

    @property
    def truth(self):
        return self.patient >= self.patients

    def draw(self, rng):
        """Return ratings (arms, readers, cases)."""
        arms, readers = 2, self.readers
        separations = self.spread * special.ndtri([self.auc, self.auc - self.loss])
        ratings = separations[:, None, None] * self.truth
        for shape in ((1, readers), (arms, readers)):
            by_class = rng.normal(0, math.sqrt(self.reader_variance), (*shape, 2))
            ratings = ratings + by_class[..., self.truth.astype(int)]
        shapes = (1, 1), (arms, 1), (1, readers), (arms, readers)
        for shape, variance in zip(shapes, CORRELATIONS[self.correlation], strict=True):
            shared = rng.standard_normal((*shape, 2 * self.patients))[..., self.patient]
            ratings = ratings + math.sqrt(variance / 2) * (shared + rng.normal(size=shared.shape))
        cuts = self.separation / 2 + np.array([-1.2, -0.4, 0.4, 1.2])
        return 1 + np.digitize(ratings, cuts) if self.ordinal else ratings

    def table(self, rng):
        ratings = self.draw(rng)
        arm, reader, case = np.indices(ratings.shape).reshape(3, -1)
        columns = {"arm": np.array(["full", "short"])[arm], "reader": [f"r{n}" for n in reader]}
        cases = {"patient": self.patient[case], "truth": self.truth[case].astype(int)}
        return pd.DataFrame(columns | cases | {"score": ratings.ravel()})

    def areas(self, rng):
        """Return the reference's figures and the arm's, without the cost of a table."""
        truth, patient, figures = self.truth, self.patient, []
        for arm in self.draw(rng):
            values, parts, _ = zip(*(measure_area(truth, row, patient) for row in arm), strict=True)
            figures.append(ReaderFigures(np.array(values), np.array(parts), self.patients))
        return figures


def measure_rates(trial, runs, rng, margin=0.05):
    """Return how often the 95% interval misses, and how often each test claims non-inferiority.

    The tests are the plain one of Obuchowski and Rockette, and the one that gives verdicts.
    """
    outcomes = []
    for _ in range(runs):
        reference, arm = trial.areas(rng)
        difference = (arm - reference).estimate()
        outcomes.append(
            (
                difference.p_differs(-trial.loss) < 0.05,
                difference.p_above(-margin) < ALPHA,
                estimate_at_margin(arm, reference, margin).p_above(-margin) < ALPHA,
            )
        )
    return np.mean(outcomes, axis=0)


def print_null(runs, rng):
    print("readers, patients, AUROC, correlation, readers' variance: p < 0.05 | plain, verdict")
    trials = [
        ReaderTrial(readers, patients, separation, correlation, variance)
        for (readers, patients), separation, (correlation, is_large) in product(
            [(3, 50), (5, 25), (5, 100), (10, 50)],
            LARGE_READER_VARIANCE,
            [("high", False), ("low", True)],
        )
        for variance in [LARGE_READER_VARIANCE[separation] if is_large else SMALL_READER_VARIANCE]
    ]
    for trial in [*trials, ReaderTrial(patients=25, slices=4)]:
        differs = measure_rates(trial, runs, rng)[0]
        _, plain, verdict = measure_rates(replace(trial, loss=0.05), runs, rng)
        design = f"{trial.readers} {trial.patients}x{trial.slices} {trial.auc:.2f}"
        variances = f"{trial.correlation} {trial.reader_variance}"
        print(f"{design} {variances}: {differs:.1%} | {plain:.1%}, {verdict:.1%}", flush=True)
    print(f"Five-point scale: {measure_rates(ReaderTrial(ordinal=True), runs, rng)[0]:.1%}")


def print_size(runs, rng):
    """Size a study from each of many pilots. Print the quartiles, and the power of the median."""
    for pilot, readers in (ReaderTrial(), 10), (ReaderTrial(separation=2.5, correlation="low"), 5):
        pilots = [pilot.areas(rng) for _ in range(200)]
        sizes = [size_study(arm, full, 0.05, readers) or math.inf for full, arm in pilots]
        low, median, high = np.percentile(sizes, [25, 50, 75], method="nearest")
        study = replace(pilot, readers=readers, patients=round(median / 2))
        _, plain, verdict = measure_rates(study, runs, rng)
        print(f"AUROC {pilot.auc:.2f}, {readers} readers: {median:.0f} ({low:.0f} to {high:.0f})")
        print(f"  power: plain {plain:.1%}, verdict {verdict:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["null", "size"])
    parser.add_argument("--runs", type=int, default=2000)
    options = parser.parse_args()
    {"null": print_null, "size": print_size}[options.table](options.runs, np.random.default_rng(0))
