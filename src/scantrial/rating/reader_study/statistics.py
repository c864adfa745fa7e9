"""Summaries and paired tests of unblinded answers."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from pydantic import BaseModel
from scipy import stats

from scantrial.rating.questionnaire import Question
from scantrial.stats.verdicts import holm

ALPHA = 0.05  # two-sided, over all the tests of a study


class AnswerSummary(BaseModel):
    """One arm's answers to one question. For yes and no, `mean` is the fraction of yes."""

    answers: int
    mean: float | None
    sd: float | None
    counts: dict[str, int]


class PairedTest(BaseModel):
    """One question's comparison of two arms.

    Attributes:
        patients: how many have a slice that one rater has rated in both arms.
        difference: `arm` minus `against`, averaged within each patient and then over patients.
        p_adjusted: the p-value after Holm's correction for all the tests of the study.
    """

    question: str
    arm: str
    against: str
    patients: int
    difference: float | None = None
    p_value: float | None = None
    p_adjusted: float | None = None
    differs: bool = False


def summarise_answers(answers: pd.DataFrame, arm: str, question: Question) -> AnswerSummary:
    """Summarise an arm's answers to a question, over all raters and slices."""
    values = answers.loc[answers["arm"] == arm, question.name].dropna().to_numpy(float)
    return AnswerSummary(
        answers=len(values),
        mean=values.mean() if len(values) else None,
        sd=values.std(ddof=1) if len(values) > 1 else None,
        counts={choice.label: int((values == choice.value).sum()) for choice in question.choices},
    )


def compare_arms(
    answers: pd.DataFrame, arms: Sequence[str], questions: Sequence[Question]
) -> list[PairedTest]:
    """Test each question and pair of arms by Wilcoxon's signed ranks, with Holm's correction."""
    tests = []
    for question in questions:
        by_arm = answers.pivot(
            index=["patient", "level", "rater"], columns="arm", values=question.name
        )
        by_arm = by_arm.reindex(columns=arms).astype(float)
        for against, arm in combinations(arms, 2):
            # Pair first: in a half-done study, arms differ in who has rated which of their slices.
            paired = (by_arm[arm] - by_arm[against]).dropna()
            differences = paired.groupby("patient").mean().to_numpy()
            test = PairedTest(
                question=question.name, arm=arm, against=against, patients=len(differences)
            )
            if len(differences):
                nonzero = differences[differences != 0]
                test.difference = float(np.mean(differences))
                test.p_value = float(stats.wilcoxon(nonzero).pvalue) if len(nonzero) > 1 else 1.0
            tests.append(test)
    if tested := [test for test in tests if test.p_value is not None]:
        adjusted = holm([test.p_value for test in tests if test.p_value is not None])
        for test, p in zip(tested, adjusted, strict=True):
            test.p_adjusted, test.differs = p, p < ALPHA
    return tests


def min_patients(test_count: int) -> int:
    """Return the fewest patients who can show a difference.

    With n patients the exact p is at least 2 / 2^n, and Holm's first step needs p < ALPHA / tests.
    """
    return int(np.log2(2 * test_count / ALPHA)) + 1
