"""Each arm's misses and false alarms, beside the reference's call of the same thing."""

import numpy as np
import pandas as pd

from scantrial.report.results import MistakeCounts
from scantrial.stats.detection import diameter_mm
from scantrial.stats.froc import OPERATING_PROBABILITY
from scantrial.stats.lesion_matching import DIAMETER, FALSE_POSITIVE, KIND, LESION
from scantrial.stats.predictions import AREA, CASE, with_defaults
from scantrial.trial.study import Study

_FACTS = ["arm", "target", *CASE, "fold", "truth", DIAMETER, "row", "column", "score", "call"]


def list_calls(
    study: Study, predictions: pd.DataFrame, lesions: pd.DataFrame | None
) -> pd.DataFrame:
    """Return each arm's call, with the first seed, of every item that the verdicts count.

    An item is a slice, or a scan for a patient-level target. Under a lesion-level endpoint it is a
    lesion, or a slice in which any arm made a false mark.

    Returns:
        The columns `arm`, `target`, `patient`, `scan`, `slice` (-1 for a scan), `fold`, `truth`,
        `diameter_mm`, the `row` and `column` of a lesion or mark, `score`, `call`, `unit`,
        `reference_call`, and `item`, which numbers the items.
    """
    rows = with_defaults(predictions, "The predictions").query("repeat == 0")
    rows = rows[rows["target"].isin([target.name for target in study.binary_targets])]
    rows = rows.reindex(columns=[*_FACTS, AREA, "threshold"]).dropna(subset="truth")
    rows[DIAMETER] = diameter_mm(rows[AREA].where(rows[AREA] > 0).to_numpy(float)).round(1)
    rows["call"] = rows["score"] >= rows["threshold"]
    calls = rows[_FACTS].assign(unit=np.where(rows["slice"] < 0, "scan", "slice"))
    if study.endpoint and lesions is not None:
        of_slices = calls[~calls["target"].isin(lesions["target"])]
        calls = pd.concat([part for part in (_call_lesions(lesions), of_slices) if len(part)])
    calls = calls.astype({"truth": bool, "call": bool, "slice": int}).reset_index(drop=True)
    # Two lesions of one slice are two items, but all its false marks are one.
    place = [calls[name].where(calls["truth"]).astype(float) for name in ("row", "column")]
    keys = [calls[name] for name in ("target", *CASE, "truth")]
    calls["item"] = calls.groupby([*keys, *place], dropna=False).ngroup()
    reference = calls[calls["arm"] == study.reference]
    return calls.assign(reference_call=calls["item"].isin(reference["item"][reference["call"]]))


def _call_lesions(lesions: pd.DataFrame) -> pd.DataFrame:
    rows = lesions[lesions["repeat"] == 0].fillna({"score": 0})
    rows = rows.assign(truth=rows[KIND] == LESION, call=rows["score"] >= OPERATING_PROBABILITY)
    marks = rows[(rows[KIND] == FALSE_POSITIVE) & rows["call"]].sort_values("score")
    marks = marks.drop_duplicates(["arm", "target", *CASE], keep="last")
    return pd.concat([rows[rows["truth"]], marks])[_FACTS].assign(unit="lesion")


def count_mistakes(calls: pd.DataFrame) -> dict[str, dict[str, MistakeCounts]]:
    """Return the counts by arm and target, given the table of `list_calls`."""
    counts: dict[str, dict[str, MistakeCounts]] = {}
    for (arm, target), rows in calls.groupby(["arm", "target"], sort=False):
        is_missed, is_false = rows["truth"] & ~rows["call"], ~rows["truth"] & rows["call"]
        counts.setdefault(arm, {})[target] = MistakeCounts(
            unit=rows["unit"].iloc[0],
            positives=rows["truth"].sum(),
            missed=is_missed.sum(),
            missed_by_it_alone=(is_missed & rows["reference_call"]).sum(),
            false_alarms=is_false.sum(),
            false_alarms_by_it_alone=(is_false & ~rows["reference_call"]).sum(),
        )
    return counts


def rank_mistakes(calls: pd.DataFrame) -> pd.DataFrame:
    """Return the wrong calls, the worst first.

    Misses come before false alarms. Of each, those that the reference got right come first, and
    then the largest lesions or the surest mistakes.
    """
    wrong = calls[calls["call"] != calls["truth"]]
    keys = {
        "is_false_alarm": ~wrong["truth"],
        "is_shared": wrong["reference_call"] != wrong["truth"],
        "smallness": -wrong[DIAMETER].where(wrong["truth"]),
        "doubt": wrong["score"].where(wrong["truth"], -wrong["score"]),
    }
    return wrong.assign(**keys).sort_values(list(keys), kind="stable")[list(calls)]


def tabulate_mistakes(calls: pd.DataFrame) -> pd.DataFrame:
    """Return `tables/mistakes.csv`, which knows a patient only by the `number` of `folds.csv`."""
    wrong = rank_mistakes(calls).sort_values(["target", "arm"], kind="stable")
    table = wrong[["target", "arm"]].assign(
        mistake=np.where(wrong["truth"], "missed", "false alarm"),
        reference_was_right=(wrong["reference_call"] == wrong["truth"]).astype(int),
        patient_number=wrong["number"],
        scan=wrong["scan"].astype(int),
        slice=wrong["slice"].where(wrong["slice"] >= 0).astype("Int64"),
    )
    places = wrong[["row", "column"]].astype("Int64").dropna(axis=1, how="all")
    return pd.concat([table, places, wrong[[DIAMETER, "score"]]], axis=1)
