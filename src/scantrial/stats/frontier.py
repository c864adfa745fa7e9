"""The shortest scan that is non-inferior, by testing arms in an order fixed beforehand.

A sequence stops at its first failure, so any false claim needs one on the first arm that is truly
too short. That arm's test alone bounds the error, however many arms there are. An arm passes only
on all its targets, which needs no correction either (an intersection-union test).
"""

import math
from collections.abc import Collection, Mapping, Sequence

from pydantic import BaseModel

from scantrial.base.errors import InputError, suggest
from scantrial.stats.non_inferiority import MarginTest
from scantrial.stats.verdicts import ALPHA, Judgement, judge

# The smallest trial on which the test's error rate was simulated, and those with its rarer class.
LEAST_PATIENTS, LEAST_OF_A_CLASS = 30, 10

Tests = Mapping[str, Mapping[str, MarginTest]]  # by arm, then by target


class Frontier(BaseModel):
    """How far down one sequence of arms non-inferiority was shown.

    Attributes:
        order: the arms, longest scan first.
        alpha: the one-sided level of each test, which is this sequence's share of the whole.
        shortest: the last arm to pass, or None if the first failed.
        stopped_at: the first arm to fail, or None if all passed.
        prospective_patients: for a new trial of `shortest` alone against the reference to have 80%
            power on its weakest target, if the difference is as seen but no better than zero.
    """

    order: list[str]
    alpha: float
    shortest: str | None = None
    stopped_at: str | None = None
    prospective_patients: int | None = None


def check_order(
    in_order: Mapping[str, Sequence[str]], arms: Collection[str], reference: str
) -> None:
    """Refuse sequences that cannot be tested. `arms` are those that have findings."""
    others = [arm for arm in arms if arm != reference]
    seen = set()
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
            if arm in seen:
                raise InputError(f"{where} repeats the arm '{arm}'. List each once, in one only.")
            seen.add(arm)


def judge_arms(
    tests: Tests,
    in_order: Mapping[str, Sequence[str]],
    patients: Mapping[str, Mapping[str, int]],
    guessed: Collection[str] = (),
) -> tuple[dict[tuple[str, str], Judgement], dict[str, Frontier]]:
    """A judgement for each (arm, target), and a frontier for each sequence.

    Arms in no sequence are a family of their own, with Holm's correction. `patients` is keyed as
    `tests` is. On the `guessed` targets the reference is no better than chance: anything is as good
    as that, so matching it earns no verdict.
    """
    ordered = [arm for order in in_order.values() for arm in order]
    judgements = _holm({arm: tests[arm] for arm in tests if arm not in ordered})
    for key, judgement in judgements.items():
        if key[1] in guessed and judgement.verdict == "non-inferior":
            judgements[key] = judgement._replace(verdict="inconclusive")
    # The order protects only claims of non-inferiority. "Inferior" still needs Holm's correction.
    unordered = _holm({arm: tests[arm] for arm in ordered})
    frontiers = {}
    for label, order in in_order.items():
        frontier = frontiers[label] = Frontier(order=list(order), alpha=ALPHA / len(in_order))
        worst = 0.0
        for arm in order:
            worst = max(worst, *(test.p for test in tests[arm].values()))
            adjusted = min(worst * len(in_order), 1)
            if frontier.stopped_at is None:
                if adjusted < ALPHA and set(tests[arm]).isdisjoint(guessed):
                    frontier.shortest = arm
                else:
                    frontier.stopped_at = arm
            for target in tests[arm]:
                p, _, verdict = unordered[arm, target]
                if frontier.stopped_at is None:
                    verdict = "non-inferior"
                elif verdict != "inferior":
                    verdict = "inconclusive"
                judgements[arm, target] = Judgement(p, adjusted, verdict)
        if frontier.shortest is not None:
            frontier.prospective_patients = max(
                _prospective(test, patients[frontier.shortest][target])
                for target, test in tests[frontier.shortest].items()
            )
    return judgements, frontiers


def _holm(tests: Tests) -> dict[tuple[str, str], Judgement]:
    flat = {(arm, target): test for arm in tests for target, test in tests[arm].items()}
    if not flat:
        return {}
    family = list(flat.values())
    found = judge([t.difference for t in family], [t.margin for t in family], [t.p for t in family])
    return dict(zip(flat, found, strict=True))


def _prospective(test: MarginTest, patients: int) -> int:
    # The winner was selected, so an arm that seems better than the reference is taken as equal.
    growth = max(test.growth(at_most=0), LEAST_OF_A_CLASS / test.difference.patients)
    return max(math.ceil(growth * patients), LEAST_PATIENTS)
