"""Simulated trials with lesion-level endpoints, and the error rates of docs/statistics.md.

python -m tests.stats.lesion_error_rates [--runs 400]
"""

import argparse
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import optimize, special

from scantrial.stats.froc import FROC_RATES
from scantrial.stats.lesion_evidence import EndpointReadings, LesionEndpoint, weigh_lesions
from scantrial.stats.verdicts import ALPHA

CANDIDATES = 12  # places in a scan that may become false positives, on average
FALSE_MEAN = -1.5  # of their standard normal scores. The operating threshold is 0.


@dataclass(frozen=True)
class LesionTrial:
    """Binormal marks of a reference and one arm, with three in four patients affected.

    Attributes:
        lesions: the mean number in an affected patient. The numbers are geometric, and so skewed.
        reference: the reference's true value of the endpoint, if that is a sensitivity.
        between: the correlation of the two arms' scores.
        collapse: whether the arm's whole loss comes from patients in whom it finds nothing.
    """

    endpoint: LesionEndpoint
    patients: int
    lesions: float = 1
    reference: float = 0.85
    between: float = 0.8
    collapse: bool = False

    def lesion_mean(self, sensitivity):
        """The mean score of lesions at which the endpoint has this true value."""
        rates = FROC_RATES if self.endpoint.kind == "froc" else [self.endpoint.false_positives]
        cuts = np.array(
            [FALSE_MEAN - special.ndtri(rate / CANDIDATES) if rate else 0 for rate in rates]
        )
        return optimize.brentq(lambda mean: special.ndtr(mean - cuts).mean() - sensitivity, -9, 9)

    def draw(self, rng, loss):
        """The rows of `lesions.csv` of the reference, and of an arm with this true loss."""
        everyone = np.arange(self.patients)
        counts = rng.geometric(1 / self.lesions, self.patients) * (everyone % 4 > 0)
        of_lesion = np.repeat(everyone, counts)
        of_false = np.repeat(everyone, rng.poisson(CANDIDATES, self.patients))
        patient = np.concatenate([of_lesion, of_false])
        is_lesion = np.arange(len(patient)) < len(of_lesion)

        def noise():  # Half of the variance is shared by a patient's marks of one kind.
            shared = rng.standard_normal((2, self.patients))[is_lesion.astype(int), patient]
            return (shared + rng.standard_normal(len(patient))) / 2**0.5

        common, tables = self.between**0.5 * noise(), []
        for arm_loss in (0, loss):
            lesion_mean, false_mean = self.lesion_mean(self.reference), FALSE_MEAN
            if not self.endpoint.is_sensitivity:
                false_mean = special.ndtri(special.ndtr(FALSE_MEAN) + arm_loss / CANDIDATES)
            elif self.collapse:
                is_blind = rng.random(self.patients) < arm_loss / self.reference
                lesion_mean = np.where(is_blind[patient], np.nan, lesion_mean)
            else:
                lesion_mean = self.lesion_mean(self.reference - arm_loss)
            scores = np.where(is_lesion, lesion_mean, false_mean)
            scores = scores + common + (1 - self.between) ** 0.5 * noise()
            kinds = np.where(is_lesion, "lesion", "false positive")
            columns = {
                "patient": np.concatenate([everyone, patient]),
                "kind": ["scan"] * self.patients + kinds.tolist(),
                "score": np.concatenate([np.full(self.patients, np.nan), special.expit(scores)]),
            }
            constants = {"diameter_mm": 8.0, "repeat": 0, "fold": np.nan, "abstained": 0.0}
            tables.append(pd.DataFrame(columns | constants))
        return tables

    def claims(self, loss, runs, seed=0):
        """How often the mean difference passes, how often every test does, and the coverage."""
        rng, outcomes = np.random.default_rng(seed), []
        truth = -loss if self.endpoint.is_sensitivity else loss
        for _ in range(runs):
            reference, arm = (EndpointReadings(t, self.endpoint) for t in self.draw(rng, loss))
            evidence = weigh_lesions(arm, reference, self.endpoint.margin, None)
            low, high = arm.describe(reference).difference_ci
            outcomes.append([evidence.hurdles[0].p < ALPHA, evidence.p < ALPHA, low < truth < high])
        return np.mean(outcomes, axis=0)


FIXED = LesionEndpoint(kind="lesion-sensitivity", margin=0.05)
AT_ONE = LesionEndpoint(kind="lesion-sensitivity", false_positives=1, margin=0.1)
TRIALS = [
    LesionTrial(FIXED, 200, reference=0.97, between=0.95),
    LesionTrial(FIXED, 100, lesions=5),
    LesionTrial(FIXED, 120, lesions=5, between=0.99, collapse=True),
    LesionTrial(AT_ONE, 80, lesions=3, reference=0.7),
    LesionTrial(LesionEndpoint(kind="froc", margin=0.1), 80, lesions=2),
    LesionTrial(LesionEndpoint(kind="false-positives", margin=0.4), 100),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    runs = parser.parse_args().runs
    for trial in TRIALS:
        alone, with_all, coverage = trial.claims(trial.endpoint.margin, runs)
        _, power, _ = replace(trial, collapse=False).claims(0, runs // 4, seed=1)
        print(
            f"{trial.endpoint.name}, margin {trial.endpoint.margin}, {trial.patients} patients, "
            f"{trial.lesions} lesions, collapse {trial.collapse}: false claims {alone:.1%} alone "
            f"and {with_all:.1%} with all tests, coverage {coverage:.1%}, power {power:.0%}",
            flush=True,
        )
