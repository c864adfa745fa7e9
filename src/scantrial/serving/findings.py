"""Sums up a model's rows of predictions in words, for the operator."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from scantrial.models.targets.base import CANNOT_ASSESS
from scantrial.report.quality_rules import format_apart

Row = dict[str, Any]  # a row of `Model.predict`, with None for an empty cell


class Finding(BaseModel):
    """What a model says of one target.

    Attributes:
        answer, detail: in words.
        call: as in `Model.predict`. A number or a segmentation has none.
        score: a binary target's risk, the likeliest class's probability, a regression target's
            value, or a segmentation's volume in ml.
    """

    target: str
    answer: str = ""
    detail: str = ""
    call: str | None = None
    score: float | None = None

    def __str__(self) -> str:
        return f"{self.target}: {self.answer}"


def summarise_rows(rows: Sequence[Row], slice_index: int | None = None) -> list[Finding]:
    """Return one finding for each target.

    Args:
        slice_index: report a slice-level target in this slice, and not over the whole scan.
    """
    findings = []
    for target in dict.fromkeys(row["target"] for row in rows):
        target_rows = [row for row in rows if row["target"] == target]
        case_rows = [row for row in target_rows if row.get("slice") in (None, slice_index)]
        findings.append(_summarise_case(case_rows) if case_rows else _summarise_slices(target_rows))
    return findings


def explain_calls(rows: Sequence[Row]) -> list[str]:
    """Return a sentence for each binary target, with the scores and thresholds behind its call."""
    sentences = []
    scored = [
        row
        for row in rows
        if row.get("call") in ("positive", "negative") and row.get("threshold") is not None
    ]
    for target in dict.fromkeys(row["target"] for row in scored):
        target_rows = [row for row in scored if row["target"] == target]
        top = max(target_rows, key=lambda row: row["score"])
        score, threshold = format_apart(2, top["score"], top["threshold"])
        if top.get("slice") is None:
            relation = "reaches" if top["score"] >= top["threshold"] else "is below"
            sentences.append(
                f"{target}: its score, {score}, {relation} the threshold of {threshold}."
            )
            continue
        positive = sorted(row["slice"] for row in target_rows if row["call"] == "positive")
        subject = describe_slices(positive) if positive else "no slice"
        verb = "reach" if len(positive) > 1 else "reaches"
        sentence = (
            f"{target}: {subject} {verb} the threshold of {threshold}. The highest score is "
            f"{score}, in slice {top['slice']}."
        )
        # A patient has a threshold of their own, so the two calls can differ.
        if top.get("patient_call") == ("negative" if positive else "positive"):
            sentence += (
                f" All slices together score {top['patient_score']:.2f}, which is "
                f"{top['patient_call']} by the model's separate threshold for a patient."
            )
        sentences.append(sentence)
    return sentences


def describe_slices(indices: Sequence[int]) -> str:
    """Return ascending slice indices in words, such as "slices 2-5, 9"."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and index == runs[-1][-1] + 1:
            runs[-1].append(index)
        else:
            runs.append([index])
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"slices {spans}" if len(indices) > 1 else f"slice {spans}"


def _summarise_case(rows: list[Row]) -> Finding:
    """Sum up one target in one patient or slice. A multiclass target has a row for each class."""
    row = next((row for row in rows if row.get("class") == row.get("call")), rows[0])
    target, call, score = row["target"], row.get("call"), row.get("score")
    if call == CANNOT_ASSESS:
        return Finding(target=target, answer=call, call=call)
    if (volume_ml := row.get("volume_ml")) is not None:
        return Finding(
            target=target, answer=f"{volume_ml:.1f} ml", detail="at its largest", score=volume_ml
        )
    if call is None:
        return Finding(target=target, answer=f"{score:.4g}", score=score)
    detail = ", ".join(
        f"{name} {row[name]:.2f}" for name in ("score", "threshold") if row.get(name) is not None
    )
    return Finding(target=target, answer=call, detail=detail, call=call, score=score)


def _summarise_slices(rows: list[Row]) -> Finding:
    """Sum up a slice-level target over the whole scan."""
    slices_by_call: dict[str, set[int]] = defaultdict(set)
    for row in rows:
        if row.get("call") and row["call"] != "negative":
            slices_by_call[row["call"]].add(row["slice"])
    calls = sorted(slices_by_call, key=lambda call: call == CANNOT_ASSESS)  # which comes last
    detail = "; ".join(
        f"{call} in {describe_slices(sorted(slices_by_call[call]))}" for call in calls
    )
    target = rows[0]["target"]
    if call := rows[0].get("patient_call"):
        score = None if call == CANNOT_ASSESS else rows[0].get("patient_score")
        return Finding(target=target, answer=call, detail=detail, call=call, score=score)
    if rows[0].get("threshold") is None:
        return Finding(target=target, answer="see each slice", detail=detail)
    # A cohort with no healthy patients gives no threshold for a patient, so nobody is cleared.
    slice_count = len({row["slice"] for row in rows})
    answer = f"positive in {len(slices_by_call['positive'])} of {slice_count} slices"
    return Finding(target=target, answer=answer, detail=detail)
