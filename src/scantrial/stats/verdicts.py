"""What a verdict is, and Holm's correction over a family of them."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel

ALPHA = 0.025  # one-sided, over the whole family

Verdict = Literal["non-inferior", "inconclusive", "inferior"]


class Judgement(BaseModel):
    """The verdict on one arm and target. The reference has none.

    Attributes:
        non_inferiority_p: the one-sided p-value of the mean difference against the margin.
        non_inferiority_p_adjusted: the p-value that decides. It is the largest of all the tests
            that the arm must pass, corrected for the other arms and targets.
        reason: why the verdict is not "non-inferior", in whole sentences. The reference has a
            reason only if no arm can be claimed against it.
        patients_needed: the size of a trial that would settle an inconclusive verdict, if any.
    """

    non_inferiority_p: float | None = None
    non_inferiority_p_adjusted: float | None = None
    non_inferior: bool | None = None
    verdict: Verdict | None = None
    reason: str | None = None
    patients_needed: int | None = None


def holm(p_values: Sequence[float]) -> list[float]:
    """Return Holm's adjusted p-values, in the order given.

    SciPy has no such function, and statsmodels' runs the garbage collector at every call, which
    takes longer than a small comparison does.
    """
    order = np.argsort(p_values)
    stepped = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return [min(float(p), 1.0) for p in stepped[np.argsort(order)]]
