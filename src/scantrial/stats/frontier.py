"""Verdicts over the whole family of arms, some of which are tested in a fixed order.

A sequence stops at its first failure, so any false claim needs one on the first arm that is truly
too short. That arm's test alone bounds the error, however many arms there are. An arm passes only
on all its targets, which needs no correction either (an intersection-union test). The arms in no
sequence get Holm's correction, and share the level equally with the sequences.
"""

from collections.abc import Collection, Mapping, Sequence

from pydantic import BaseModel

from scantrial.base.errors import InputError, suggest
from scantrial.stats.evidence import Evidence
from scantrial.stats.verdicts import ALPHA, Judgement, Verdict, holm

MIN_PROSPECTIVE_PATIENTS = 30

EvidenceByArm = Mapping[str, Mapping[str, Evidence]]  # by arm, then by target
Key = tuple[str, str]  # an arm and a target


class Frontier(BaseModel):
    """How far down one sequence of arms non-inferiority was shown.

    Attributes:
        order: the arms, longest scan first.
        alpha: the one-sided level of each test, which is this sequence's share of the whole.
        shortest: the last arm to pass. It is None if the first failed, or if scan times are known
            and that arm is no quicker than the reference.
        stopped_at: the first arm to fail, or None if all passed.
        prospective_patients: for a new trial of `shortest` alone against the reference to have 80%
            power on its weakest target, if the difference is as seen but no better than zero.
        prospective_by_arm: the same for every arm that passed.
    """

    order: list[str]
    alpha: float
    shortest: str | None = None
    stopped_at: str | None = None
    prospective_patients: int | None = None
    prospective_by_arm: dict[str, int] = {}


def check_order(
    in_order: Mapping[str, Sequence[str]], arms: Collection[str], reference: str
) -> None:
    """Refuse sequences that cannot be tested.

    Args:
        in_order: by label, the arms of each sequence.
        arms: the arms that have a target other than image quality.
        reference: the arm that the others are tested against.
    """
    others = [arm for arm in arms if arm != reference]
    listed = set()
    for label, order in in_order.items():
        where = f"The sequence '{label}'"
        if isinstance(order, str) or not order:
            raise InputError(f"{where} is no list of arms. List them, longest scan first.")
        for arm in order:
            if arm == reference:
                raise InputError(
                    f"{where} holds the reference '{arm}', which the others are tested against. "
                    "Leave it out."
                )
            if arm not in others:
                remedy = suggest(arm, others) if others else "Add its truths and scores."
                raise InputError(f"{where} names '{arm}', which is no arm with findings. {remedy}")
            if arm in listed:
                raise InputError(f"{where} repeats the arm '{arm}'. List each once, in one only.")
            listed.add(arm)


def judge_arms(
    evidence: EvidenceByArm, in_order: Mapping[str, Sequence[str]]
) -> tuple[dict[Key, Judgement], dict[str, Frontier]]:
    """Return a judgement for each arm and target, and a frontier for each sequence.

    Args:
        evidence: for every arm but the reference.
        in_order: by label, the arms of each sequence, longest scan first.
    """
    family = {(arm, target): evidence[arm][target] for arm in evidence for target in evidence[arm]}
    ordered = {arm for order in in_order.values() for arm in order}
    unordered = {key: case.p for key, case in family.items() if key[0] not in ordered}
    shares = len(in_order) + (1 if unordered else 0)
    adjusted = {key: min(shares * p, 1) for key, p in _adjust(unordered).items()}
    frontiers: dict[str, Frontier] = {}
    held_back: dict[Key, str] = {}
    for label, order in in_order.items():
        frontier = frontiers[label] = Frontier(order=list(order), alpha=ALPHA / shares)
        largest_p = 0.0
        for arm in order:
            weakest = max(evidence[arm], key=lambda target: evidence[arm][target].p)
            largest_p = max(largest_p, evidence[arm][weakest].p)
            adjusted |= {(arm, target): min(shares * largest_p, 1) for target in evidence[arm]}
            if adjusted[arm, weakest] < ALPHA:
                frontier.shortest = arm
                frontier.prospective_patients = _plan_trial(evidence[arm].values())
                frontier.prospective_by_arm[arm] = frontier.prospective_patients
            elif frontier.stopped_at:
                stop = f"Testing stopped at the longer scan {frontier.stopped_at}, which failed."
                held_back |= {(arm, target): stop for target in evidence[arm]}
            else:
                frontier.stopped_at = arm
                stop = f"An arm of a frontier must pass on every target, and it failed {weakest}."
                held_back |= {(arm, target): stop for target in evidence[arm] if target != weakest}
    # The order protects only claims of non-inferiority. "Inferior" always needs Holm's correction.
    p_inferior = _adjust({key: case.p_inferior for key, case in family.items()})
    judgements = {
        key: _judge(case, adjusted[key], p_inferior[key], held_back.get(key))
        for key, case in family.items()
    }
    return judgements, frontiers


def _adjust(p_values: Mapping[Key, float]) -> dict[Key, float]:
    return dict(zip(p_values, holm(list(p_values.values())), strict=True))


def _plan_trial(targets: Collection[Evidence]) -> int:
    return max(MIN_PROSPECTIVE_PATIENTS, *(case.prospective_patients or 0 for case in targets))


def _judge(
    evidence: Evidence, p_adjusted: float, p_inferior: float, held_back: str | None
) -> Judgement:
    """Give the verdict. `held_back` says how the order of testing kept the arm from passing."""
    verdict: Verdict
    if p_adjusted < ALPHA:
        verdict, reason = "non-inferior", None
    elif p_inferior < ALPHA:
        verdict, reason = "inferior", "Its loss was shown to exceed the margin."
    else:
        failed = (hurdle.reason for hurdle in evidence.hurdles if hurdle.p >= ALPHA)
        verdict = "inconclusive"
        reason = (
            evidence.objection
            or next(failed, held_back)
            or f"It would pass alone (p = {evidence.p:.2g}), but not after the correction for the "
            "other arms and targets."
        )
    return Judgement(
        non_inferiority_p=evidence.hurdles[0].p,
        non_inferiority_p_adjusted=p_adjusted,
        non_inferior=verdict == "non-inferior",
        verdict=verdict,
        reason=reason,
        patients_needed=evidence.patients_needed if verdict == "inconclusive" else None,
    )
