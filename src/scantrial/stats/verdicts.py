"""Tests against a margin, with Holm's correction over a family of them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from scantrial.stats.estimate import Estimate

ALPHA = 0.025  # one-sided, over the whole family

Verdict = Literal["non-inferior", "inconclusive", "inferior"]


class Judgement(NamedTuple):
    """The p-values are for non-inferiority."""

    p: float
    p_adjusted: float
    verdict: Verdict


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted p-values. statsmodels' own runs the garbage collector, which dwarfs the test."""
    order = np.argsort(p_values)
    stepped = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return [min(float(p), 1.0) for p in stepped[np.argsort(order)]]


def judge(
    differences: Sequence[Estimate],
    margin: float | Sequence[float],
    above: Sequence[float] | None = None,
) -> list[Judgement]:
    """Whether each difference is shown to lie above minus its margin, or below it.

    `above` gives the p-values for the first claim, where a better test than Wald's has them.
    """
    pairs = list(zip(differences, np.broadcast_to(margin, len(differences)).tolist(), strict=True))
    if above is None:
        above = [difference.p_above(-own) for difference, own in pairs]
    below = [difference.p_below(-own) for difference, own in pairs]
    adjusted = holm(above), holm(below)
    return [
        Judgement(
            p, up, "non-inferior" if up < ALPHA else "inferior" if down < ALPHA else "inconclusive"
        )
        for p, up, down in zip(above, *adjusted, strict=True)
    ]
