"""Everything that an arm must show on one target to be non-inferior, for any kind of target.

The arm must pass every test, so its p-value is the largest of theirs and they need no correction
among themselves (an intersection-union test).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scantrial.stats.estimate import add_variances
from scantrial.stats.failures import FailureTest
from scantrial.stats.fit_variation import FitVariation
from scantrial.stats.non_inferiority import MarginTest

MIN_PATIENTS = 10  # for a binary target, of each class
MAX_EXCUSED_ABSTENTIONS = 0.05

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class PatientLosses:
    """An arm against the reference, patient by patient. Each array is (patients,).

    Attributes:
        losses: how much worse the arm did, in the target's units.
        abstained: the fraction of the patient's rows that the arm could not assess.
        reference_abstained: the same for the reference.
    """

    losses: Floats
    abstained: Floats
    reference_abstained: Floats

    def excess_abstentions(self) -> Floats:
        """Return the arm's abstentions less those that the reference's excuse.

        All are zero if the arm abstains no more often than is excused, so they never help it.
        """
        rate = float(self.reference_abstained.mean())
        excused = self.reference_abstained * min(MAX_EXCUSED_ABSTENTIONS / rate, 1) if rate else 0
        excess = self.abstained - excused
        return excess if excess.mean() > 0 else np.zeros_like(excess)


class Hurdle(NamedTuple):
    """One test's one-sided p-value, and the reason to give if the arm does not pass it."""

    p: float
    reason: str


@dataclass(frozen=True)
class Evidence:
    """The case for one arm on one target, before any correction for the others.

    Attributes:
        hurdles: the tests of non-inferiority, beginning with that of the mean difference.
        p_inferior: the p-value for the claim that the loss exceeds the margin.
        objection: why no p-value could support a claim, if that is so.
        patients_needed: for this arm alone to pass, were the losses as seen.
        prospective_patients: the same for a new trial of a fixed model, with no gain assumed.
    """

    hurdles: Sequence[Hurdle]
    p_inferior: float
    objection: str | None = None
    patients_needed: int | None = None
    prospective_patients: int | None = None

    @property
    def p(self) -> float:
        """The p-value for non-inferiority."""
        return 1.0 if self.objection else max(hurdle.p for hurdle in self.hurdles)


def object_to_size(patients: int, who: str = "patients were tested") -> str | None:
    """Return the reason to claim nothing from so few patients, or None if they are enough."""
    if patients >= MIN_PATIENTS:
        return None
    return f"Only {patients} {who}, and a verdict needs at least {MIN_PATIENTS}."


def weigh_evidence(
    test: MarginTest,
    fits: FitVariation,
    groups: Sequence[PatientLosses],
    *,
    failure_loss: float,
    patients: int,
    objection: str | None,
) -> Evidence:
    """Put an arm to every test on one target.

    Args:
        test: its mean difference against the margin, where higher is better.
        fits: the variation between fits of that difference.
        groups: its losses by patient. A binary target has a group for each class.
        failure_loss: what a patient on whom the arm fails outright would lose.
        patients: how many were tested in all.
        objection: a reason, known already, to make no claim.
    """
    refitted = MarginTest(fits.widen(test.difference), fits.widen(test.at_margin), test.margin)
    failures = [FailureTest.from_losses(g.losses, failure_loss, test.margin) for g in groups]
    weakest = max(failures, key=FailureTest.p)
    hurdles = [
        Hurdle(test.p, _describe_loss(test)),
        Hurdle(weakest.p(), _describe_failures(weakest)),
        Hurdle(
            refitted.p,
            "The luck of training could hide a loss as large as the margin. More folds or repeats "
            "would tell.",
        ),
        _charge_abstentions(refitted, groups, max(failure_loss, test.margin)),
    ]
    failure_growth = max(failure.growth() for failure in failures)
    growth = max(test.growth(), failure_growth)
    # The winner was selected, so an arm that seems better than the reference is taken as equal.
    prospective_growth = max(
        test.growth(at_most=0), failure_growth, MIN_PATIENTS / test.difference.patients
    )
    too_few = test.difference.patients < MIN_PATIENTS
    return Evidence(
        hurdles=hurdles,
        p_inferior=1.0 if too_few else refitted.difference.p_below(-test.margin),
        objection=objection,
        patients_needed=_scale(patients, growth) if growth > 1 and not objection else None,
        prospective_patients=_scale(patients, prospective_growth),
    )


def _scale(patients: int, growth: float) -> int | None:
    return math.ceil(growth * patients) if math.isfinite(growth) else None


def _describe_loss(test: MarginTest) -> str:
    if test.difference.value <= -test.margin:
        return "It lost more than the margin, though that could be chance."
    return "These patients do not rule out a loss as large as the margin."


def _describe_failures(test: FailureTest) -> str:
    if test.failures >= 0.5:
        return (
            f"It failed outright on about {max(round(test.failures), 1)} more of {test.patients} "
            "patients than the reference did, and such failures could add up to the margin."
        )
    if not test.tolerable_rate:
        return "It lost more than the margin when every patient counts equally."
    return (
        f"Failing outright on {test.tolerable_rate:.1%} of patients would bring its loss to the "
        f"margin, and {test.patients} patients are too few to rule that out."
    )


def _charge_abstentions(
    test: MarginTest, groups: Sequence[PatientLosses], failure_loss: float
) -> Hurdle:
    """Repeat the tests with each excess abstention costing as much as an outright failure."""
    charges = [failure_loss * group.excess_abstentions() for group in groups]
    mean_charge = float(np.mean([charge.mean() for charge in charges]))
    variance = float(np.mean([charge.var(ddof=1) / len(charge) for charge in charges]))
    se, df = add_variances((test.at_margin.se**2, test.at_margin.df), (variance, math.inf))
    charged = replace(test.at_margin, value=test.at_margin.value - mean_charge, se=se, df=df)
    p_failures = max(
        FailureTest.from_losses(group.losses + charge, failure_loss, test.margin).p()
        for group, charge in zip(groups, charges, strict=True)
    )
    rate = np.mean([group.abstained.mean() for group in groups])
    reference_rate = np.mean([group.reference_abstained.mean() for group in groups])
    return Hurdle(
        max(charged.p_above(-test.margin), p_failures),
        f"It could not assess {rate:.1%} of cases, against {reference_rate:.1%} for the "
        "reference, and the excess counts as failures.",
    )
