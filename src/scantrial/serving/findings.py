"""A model's rows, summed up for an operator: risks, classes, numbers and outlines alike."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from pydantic import BaseModel

from scantrial.models.targets.base import CANNOT_ASSESS

Row = dict[str, Any]  # one of `Model.predict`'s, with None for an empty cell


class Finding(BaseModel):
    """One target, for the whole scan. `answer` and `detail` are in words.

    `score` is the risk, the likeliest class's probability, the number, or an outline's volume.
    """

    target: str
    answer: str = ""
    detail: str = ""
    call: str | None = None
    score: float | None = None

    def __str__(self) -> str:
        return f"{self.target}: {self.answer}"


def findings_of(rows: Sequence[Row], index: int | None = None) -> list[Finding]:
    """One for each target. Given a slice's `index`, a finding in slices is that slice's."""
    findings = []
    for target in dict.fromkeys(row["target"] for row in rows):
        own = [row for row in rows if row["target"] == target]
        chosen = [row for row in own if row.get("slice") in (None, index)]
        findings.append(_of_one(chosen) if chosen else _of_slices(own))
    return findings


def _of_one(rows: list[Row]) -> Finding:
    row = next((own for own in rows if own.get("class") == own.get("call")), rows[0])
    target, call, score = row["target"], row.get("call"), row.get("score")
    if call == CANNOT_ASSESS:
        return Finding(target=target, answer=call, call=call)
    if (volume := row.get("volume_ml")) is not None:
        return Finding(
            target=target, answer=f"{volume:.1f} ml", detail="at its largest", score=volume
        )
    if call is None:
        return Finding(target=target, answer=f"{score:.4g}", score=score)
    detail = ", ".join(
        f"{name} {row[name]:.2f}" for name in ("score", "threshold") if row.get(name) is not None
    )
    return Finding(target=target, answer=call, detail=detail, call=call, score=score)


def _of_slices(rows: list[Row]) -> Finding:
    places: dict[str, set[int]] = {}
    for row in rows:
        if row.get("call"):
            places.setdefault(row["call"], set()).add(row["slice"])
    detail = "; ".join(
        f"{call} in {slices_named(sorted(own))}"
        for call, own in sorted(places.items(), key=lambda pair: pair[0] == CANNOT_ASSESS)
        if call != "negative"
    )
    target, count = rows[0]["target"], len({row["slice"] for row in rows})
    if call := rows[0].get("patient_call"):
        score = None if call == CANNOT_ASSESS else rows[0].get("patient_score")
        return Finding(target=target, answer=call, detail=detail, call=call, score=score)
    # A cohort with no healthy patients gives no threshold for a patient, so nobody is cleared.
    answer = f"positive in {len(places.get('positive', ()))} of {count} slices"
    is_risk = rows[0].get("threshold") is not None
    return Finding(target=target, answer=answer if is_risk else "see each slice", detail=detail)


def slices_named(numbers: Sequence[int]) -> str:
    """Such as "slices 2-5, 9"."""
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in groups]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in spans)
    return f"slices {listed}" if len(numbers) > 1 else f"slice {listed}"
