"""Numbers, classes and outlines as outcomes: each patient's mean, paired with the reference's."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from pydantic import BaseModel

from scantrial.base.errors import InputError
from scantrial.stats.estimate import Z95, Estimate, Interval, patient_mean
from scantrial.stats.non_inferiority import MarginTest
from scantrial.stats.operating_point import proportion_interval
from scantrial.stats.predictions import CASE, CLASS, DICE, number_targets, with_cases
from scantrial.stats.verdicts import Verdict

MARGIN_DICE, MARGIN_ACCURACY, MARGIN_OF_SD = 0.02, 0.05, 0.1


class MeasureOutcome(BaseModel):
    """One arm on one target. The fields from `difference` on are None for the reference.

    `floor` is what one answer for everybody would score at best.
    """

    patients: int
    repeats: int
    margin: float
    floor: float
    difference: float | None = None
    difference_ci: Interval | None = None
    p_value: float | None = None
    non_inferiority_p: float | None = None
    non_inferiority_p_adjusted: float | None = None
    non_inferior: bool | None = None
    verdict: Verdict | None = None
    patients_needed: int | None = None

    @property
    def figure(self) -> tuple[str, float, Interval]:
        """The name of what is compared, its value and its interval."""
        raise NotImplementedError

    @property
    def beats_floor(self) -> bool:
        return self.figure[2][0] > self.floor + self.margin * (self.floor == 0)

    @property
    def form(self) -> str:
        """A format that shows a tenth of the margin."""
        return f".{max(1 - math.floor(math.log10(self.margin)), 0)}f"


class NumberOutcome(MeasureOutcome):
    """The mean absolute error, and Bland and Altman's bias and 95% limits of agreement."""

    mae: float
    mae_ci: Interval
    bias: float
    bias_ci: Interval
    limits_of_agreement: Interval

    @property
    def figure(self) -> tuple[str, float, Interval]:
        return "mean absolute error", self.mae, self.mae_ci

    @property
    def beats_floor(self) -> bool:
        return self.mae_ci[1] < self.floor


class ClassOutcome(MeasureOutcome):
    """`confusion` has a row for each true class, and is summed over repeats."""

    accuracy: float
    accuracy_ci: Interval
    classes: list[str]
    confusion: list[list[int]]

    @property
    def figure(self) -> tuple[str, float, Interval]:
        return "accuracy", self.accuracy, self.accuracy_ci


class OutlineOutcome(MeasureOutcome):
    dice: float
    dice_ci: Interval

    @property
    def figure(self) -> tuple[str, float, Interval]:
        return "Dice", self.dice, self.dice_ci


class Measured(NamedTuple):
    arm: str
    target: str
    outcome: NumberOutcome | ClassOutcome | OutlineOutcome
    test: MarginTest | None


def measure_targets(frame: pd.DataFrame, named: Collection[str]) -> dict[str, str]:
    """The kind of each target that is not binary. `named` are those that were given a margin."""
    targets = frame["target"] if "target" in frame else pd.Series("target", frame.index)
    kinds = dict.fromkeys(number_targets(frame, named), "number")
    for column in (CLASS, DICE):
        kinds |= dict.fromkeys(targets[frame[column].notna()] if column in frame else [], column)
    return {target: kinds[target] for target in targets.unique() if target in kinds}


def compare_measure(
    rows: pd.DataFrame, kind: str, reference: str, margin: float | None, source: object
) -> Iterator[Measured]:
    """Every arm that has rows of one target."""
    rows = rows.dropna(subset=DICE if kind == DICE else "truth")
    if rows.empty:
        return
    rows = with_cases(rows, source, [CLASS] * (kind == CLASS))
    target = str(rows["target"].iloc[0])
    where = f"{source}: target '{target}'"
    if kind != DICE and not np.isfinite(rows["score"]).all():
        raise InputError(f"{where} needs a score wherever it has a truth. Fill those in.")
    cases = {DICE: _outlines, CLASS: _classes, "number": _numbers}[kind](rows, where)
    arms = {str(arm): own for arm, own in cases.groupby("arm", sort=False)}
    if reference not in arms:
        raise InputError(f"{where}: the reference has no predictions of it. Add them.")
    base = arms[reference]
    defaults = {DICE: MARGIN_DICE, CLASS: MARGIN_ACCURACY}
    margin = margin or defaults.get(kind) or float(f"{MARGIN_OF_SD * base['truth'].std():.2g}")
    if not 0 < margin < (1 if kind in defaults else math.inf):
        raise InputError(f"{where}: its margin is {margin:g}. Give a loss in its own units.")
    for arm, own in arms.items():
        values, paired = _by_patient(own, "value"), _keys(own).equals(_keys(base))
        if not paired or len(values) < 2 or np.isnan(values).any():
            raise InputError(
                f"{where}: arm '{arm}' and the reference need the same cases and repeats, and two "
                "patients or more. Add what is missing."
            )
        fields = {"patients": len(values), "repeats": values.shape[1], "margin": margin}
        outcome = _outcome(kind, own, patient_mean(values), fields)
        changes = values - _by_patient(base, "value")
        yield Measured(arm, target, outcome, None if arm == reference else _test(outcome, changes))


def _numbers(rows: pd.DataFrame, where: str) -> pd.DataFrame:
    errors = (rows["score"] - rows["truth"]).astype(float)
    return rows.assign(error=errors, value=errors.abs())


def _outlines(rows: pd.DataFrame, where: str) -> pd.DataFrame:
    if not rows[DICE].between(0, 1).all():
        raise InputError(f"{where} has a Dice outside 0 to 1. Give fractions.")
    return rows.assign(value=rows[DICE])


def _classes(rows: pd.DataFrame, where: str) -> pd.DataFrame:
    """From a row for each class of each case, to one with the true class and the likeliest."""
    key = ["arm", *CASE, "repeat"]
    true = rows[rows["truth"] == 1].set_index(key)[CLASS]
    called = rows.sort_values(["score", CLASS]).groupby(key)[CLASS].last()
    if true.index.has_duplicates or len(true) != len(called):
        raise InputError(
            f"{where}: each case needs a truth of 1 for one class, and 0 for the rest."
        )
    cases = pd.DataFrame({"true": true, "called": called.loc[true.index]}).astype(str).reset_index()
    return cases.assign(value=(cases["true"] == cases["called"]).astype(float))


def _keys(rows: pd.DataFrame) -> pd.MultiIndex:
    return pd.MultiIndex.from_frame(rows[[*CASE, "repeat"]].astype(str)).sort_values()


def _by_patient(rows: pd.DataFrame, column: str) -> np.ndarray:
    """(patients, repeats)."""
    return rows.pivot_table(column, "patient", "repeat").to_numpy(float)


def _outcome(
    kind: str, rows: pd.DataFrame, mean: Estimate, fields: dict[str, float]
) -> NumberOutcome | ClassOutcome | OutlineOutcome:
    if kind == DICE:
        return OutlineOutcome(**fields, floor=0, dice=mean.value, dice_ci=mean.interval(0, 1))
    if kind == CLASS:
        classes = sorted({*rows["true"], *rows["called"]})
        counts = pd.crosstab(rows["true"], rows["called"])
        return ClassOutcome(
            **fields,
            floor=rows["true"].value_counts(normalize=True).max(),
            accuracy=mean.value,
            accuracy_ci=proportion_interval(mean.value * mean.patients, mean.patients),
            classes=classes,
            confusion=counts.reindex(classes, columns=classes, fill_value=0).to_numpy().tolist(),
        )
    bias, reach = patient_mean(_by_patient(rows, "error")), Z95 * rows["error"].std()
    return NumberOutcome(
        **fields,
        floor=(rows["truth"] - rows["truth"].median()).abs().mean(),
        mae=mean.value,
        mae_ci=mean.interval(0, math.inf),
        bias=bias.value,
        bias_ci=bias.interval(-math.inf, math.inf),
        limits_of_agreement=(bias.value - reach, bias.value + reach),
    )


def _test(outcome: MeasureOutcome, changes: np.ndarray) -> MarginTest:
    """Record the difference, and test it with higher as better."""
    difference = at_margin = patient_mean(changes)
    if isinstance(outcome, ClassOutcome):
        if not changes.any():  # no disagreement among few patients is no proof of none
            difference = replace(difference, se=0)
        se = max(difference.se, _tango_error(changes.mean(axis=1), outcome.margin))
        at_margin = replace(at_margin, se=se)
    outcome.difference, outcome.p_value = difference.value, difference.p_differs()
    outcome.difference_ci = difference.interval(-math.inf, math.inf)
    if isinstance(outcome, NumberOutcome):
        difference = at_margin = replace(difference, value=-difference.value)
    return MarginTest(difference, at_margin, outcome.margin)


def _tango_error(changes: np.ndarray, margin: float) -> float:
    """The error of a paired difference of proportions, if it did lie at the margin (Tango 1998)."""
    n, gained, lost = len(changes), changes.clip(0).sum(), (-changes).clip(0).sum()
    b, c = (2 * n - lost + gained) * margin - lost - gained, -gained * margin * (1 - margin)
    gaining = (math.sqrt(b**2 - 8 * n * c) - b) / (4 * n)
    return math.sqrt((2 * gaining + margin * (1 - margin)) / n)
