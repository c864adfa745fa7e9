"""Simulated trials, and the error rates of docs/statistics.md.

python -m tests.stats.error_rates {margin,failures,dice,fits,power,frontier,size} [--runs 2000]
"""

import argparse
import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import special

from scantrial.stats.binary_evidence import weigh_readings
from scantrial.stats.estimate import patient_mean
from scantrial.stats.evidence import PatientLosses, weigh_evidence
from scantrial.stats.fit_variation import FitVariation
from scantrial.stats.frontier import judge_arms
from scantrial.stats.non_inferiority import MarginTest, margin_test
from scantrial.stats.predictions import Readings
from scantrial.stats.roc import roc_area
from scantrial.stats.verdicts import ALPHA


@dataclass(frozen=True)
class Trial:
    """Binormal scores of a reference and some arms.

    Attributes:
        between: the correlation of two arms' scores.
        within: the fraction of the scores' variance that a patient's slices of one class share.
        folds: 0 stands for fixed readers, and 1 for a single split.
        fit_sd: the SD between fits of an AUROC of 0.96. It is constant on the probit scale.
        collapse: whether an arm's whole loss comes from patients in whom it sees no lesion.
        abstentions: the fraction of slices, drawn anew for each arm, that it cannot assess.
    """

    patients: int
    slices: int
    auc: float
    between: float
    margin: float
    within: float = 0.5
    repeats: int = 1
    folds: int = 0
    fit_sd: float = 0
    collapse: bool = False
    abstentions: float = 0

    def draw(self, rng, losses):
        """Patient (rows,), truth (rows,), and scores (repeats, rows) of the reference and arms."""
        patient = np.repeat(np.arange(self.patients), self.slices)
        truth = rng.random(len(patient)) < rng.uniform(0.1, 0.7, self.patients)[patient]
        truth[: 4 * self.slices : self.slices] = True, True, False, False  # so that it is estimable
        cell = 2 * patient + truth

        def noise():
            shared, apart = rng.standard_normal(2 * self.patients), rng.standard_normal(len(cell))
            return self.within**0.5 * shared[cell] + (1 - self.within) ** 0.5 * apart

        common = self.between**0.5 * noise()
        scores = []
        for loss in (0, *losses):
            arm_noise = noise()[None]
            if self.repeats > 1:
                arm_noise = (arm_noise + [noise() for _ in range(self.repeats)]) / 2**0.5
            signal = truth * self._separation(rng, loss, patient)
            scores.append(signal + common + (1 - self.between) ** 0.5 * arm_noise)
        return patient, truth, scores

    def _separation(self, rng, loss, patient):
        """How far positives lie above negatives, so that the mean AUROC over fits has this loss."""
        probit_sd = self.fit_sd / 0.0862  # the normal density at an AUROC of 0.96
        probit = special.ndtri(self.auc if self.collapse else self.auc - loss)
        if self.fit_sd:
            luck = probit_sd * rng.standard_normal((self.repeats, self.folds))
            probit = probit * math.hypot(1, probit_sd) + luck[:, patient % self.folds]
        if self.collapse:
            is_blind = rng.random(self.patients) < loss / (self.auc - 0.5)
            probit = np.where(is_blind[patient], 0, probit)
        return 2**0.5 * probit

    def table(self, rng, **losses):
        """A table of predictions for `compare`, with the reference "full" and the named arms."""
        patient, truth, scores = self.draw(rng, losses.values())
        rows = pd.DataFrame({"patient": patient, "truth": truth.astype(int)})
        rows["slice"] = rows.groupby("patient").cumcount()
        if self.folds:
            rows["fold"] = patient % self.folds
        arms = zip(["full", *losses], scores, strict=True)
        return pd.concat([rows.assign(arm=a, score=s[0]) for a, s in arms], ignore_index=True)

    def tests(self, rng, losses):
        """The test against the margin alone, for an arm with each true loss of AUROC."""
        patient, truth, scores = self.draw(rng, losses)
        reference, *arms = (roc_area(truth, score, patient) for score in scores)
        return [margin_test(arm, reference, self.margin) for arm in arms]

    def evidence(self, rng, losses):
        """All the tests that `compare` makes, without the cost of reading a table."""
        patient, truth, scores = self.draw(rng, losses)
        reference, *arms = (
            Readings(
                cases=pd.RangeIndex(len(truth)),
                patient=patient,
                truth=truth,
                score=score,
                call=None,
                area_mm2=None,
                intensity=None,
                abstained=(rng.random(len(truth)) < self.abstentions).astype(float),
                position_score=None,
                fold=patient % max(self.folds, 1),
                fits=self.folds * self.repeats,
            )
            for score in scores
        )
        return [weigh_readings(arm, reference, self.margin) for arm in arms]


def claims(trial, rng, losses, runs):
    """The fraction of trials that claim each arm, (arms, 2): by DeLong, then at the margin."""
    p_values = [
        [(test.difference.p_above(-trial.margin), test.p) for test in trial.tests(rng, losses)]
        for _ in range(runs)
    ]
    return np.mean(np.array(p_values) < ALPHA, axis=0)


def pass_rates(cases):
    """The fractions that pass the test against the margin alone, and that pass every test."""
    return np.mean([(case.hurdles[0].p < ALPHA, case.p < ALPHA) for case in cases], axis=0)


def verdict_rates(trial, rng, loss, runs):
    """`pass_rates` of an arm with this true loss of AUROC."""
    return pass_rates(trial.evidence(rng, [loss])[0] for _ in range(runs))


def dice_rates(rng, patients, margin, loss, runs, dice=0.88):
    """`pass_rates` of an arm whose whole loss comes from patients with a Dice of 0."""

    def weigh():
        reference = rng.normal(dice, 0.03, patients)
        failed = rng.random(patients) < loss / dice
        gains = np.where(failed, -reference, rng.normal(0, 0.01, patients))
        gain, no_abstentions = patient_mean(gains[:, None]), np.zeros(patients)
        return weigh_evidence(
            MarginTest(gain, gain, margin),
            FitVariation(),
            [PatientLosses(-gains, no_abstentions, no_abstentions)],
            failure_loss=reference.mean(),
            patients=patients,
            objection=None,
        )

    return pass_rates(weigh() for _ in range(runs))


def frontier_claims(trial, rng, sequences, position, runs, length=3, others=0):
    """The fraction of trials with any false claim, in the sequences or among `others` arms.

    One arm of each sequence and all the others lie at the margin. The rest equal the reference, so
    that as little as possible stops a false claim.
    """
    order = {str(s): [f"{s}-{i}" for i in range(length)] for s in range(sequences)}
    losses = {arm: 0 for names in order.values() for arm in names}
    losses |= {names[position]: trial.margin for names in order.values()}
    losses |= {f"other-{i}": trial.margin for i in range(others)}
    allowed = [arm for names in order.values() for arm in names[:position]]
    false_claims = 0
    for _ in range(runs):
        cases = zip(losses, trial.evidence(rng, losses.values()), strict=True)
        judgements, _ = judge_arms({arm: {"t": case} for arm, case in cases}, order)
        false_claims += any(judgements[a, "t"].non_inferior for a in losses if a not in allowed)
    return false_claims / runs


def planned_power(trial, rng, loss, runs):
    """The median size that trials ask for, and the power that a trial of that size has."""
    sizes = [trial.evidence(rng, [loss])[0].prospective_patients for _ in range(runs // 4)]
    planned = replace(trial, patients=math.ceil(np.median([size or math.inf for size in sizes])))
    return planned.patients, verdict_rates(planned, rng, loss, runs)[1]


TYPICAL = Trial(88, 25, 0.978, 0.8, 0.02, within=0.35)
ORDERED = Trial(100, 5, 0.95, 0.9, 0.04)
VARYING = Trial(88, 25, 0.96, 0.9, 0.02, within=0.35, folds=5, fit_sd=0.01)
SIZES = (20, 30, 50, 75, 88, 120, 150)
AT_THE_MARGIN = {
    "margin": [
        TYPICAL,
        Trial(30, 25, 0.98, 0.95, 0.02),
        Trial(60, 5, 0.96, 0.9, 0.03, repeats=3),
        Trial(100, 1, 0.95, 0.95, 0.03),
        Trial(200, 1, 0.8, 0.9, 0.05),
        Trial(200, 5, 0.85, 0.8, 0.03),
    ],
    "failures": [
        replace(TYPICAL, patients=patients, between=0.95, margin=margin, collapse=True)
        for margin in (0.02, 0.05)
        for patients in SIZES
    ],
    "fits": [
        VARYING,
        replace(VARYING, folds=2),
        replace(VARYING, folds=1),
        replace(VARYING, folds=1, repeats=3),
        replace(VARYING, folds=1, patients=300, margin=0.05),
        replace(VARYING, fit_sd=0.02),
        replace(VARYING, fit_sd=0.02, folds=1),
    ],
}
EQUAL = [
    replace(TYPICAL, folds=5),
    replace(TYPICAL, folds=5, between=0.9),
    replace(TYPICAL, folds=5, between=0.9, abstentions=0.02),
    replace(TYPICAL, folds=5, between=0.9, fit_sd=0.01),
    replace(TYPICAL, folds=5, between=0.9, fit_sd=0.01, repeats=3),
    replace(TYPICAL, folds=1, between=0.9),
    replace(TYPICAL, folds=5, between=0.9, patients=60),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=[*AT_THE_MARGIN, "dice", "power", "frontier", "size"])
    parser.add_argument("--runs", type=int, default=2000)
    options = parser.parse_args()
    rng, runs = np.random.default_rng(1), options.runs

    def show(label, rates):
        print(f"{label}: {rates[0]:.1%} by the margin's test alone, {rates[1]:.1%}", flush=True)

    if options.table in AT_THE_MARGIN:
        for trial in AT_THE_MARGIN[options.table]:
            show(trial, verdict_rates(trial, rng, trial.margin, runs))
    elif options.table == "power":
        for trial in EQUAL:
            show(trial, verdict_rates(trial, rng, 0, runs))
    elif options.table == "dice":
        for margin in (0.02, 0.05):
            for patients in SIZES:
                rates = dice_rates(rng, patients, margin, margin, runs)
                show(f"{patients} patients, margin {margin}", rates)
    elif options.table == "frontier":
        for sequences, position, others in [(1, 0, 0), (1, 2, 0), (2, 1, 0), (1, 0, 3)]:
            rate = frontier_claims(ORDERED, rng, sequences, position, runs, others=others)
            print(f"{sequences} sequences, arm {position + 1}, {others} others: {rate:.1%}")
    else:
        for trial, loss in [(TYPICAL, 0.006), (ORDERED, 0), (ORDERED, 0.02)]:
            print(trial, f"loss {loss}: patients, power", *planned_power(trial, rng, loss, runs))


if __name__ == "__main__":
    main()
