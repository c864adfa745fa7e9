"""What the server concludes about a scan. Nothing here identifies the patient."""

from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import groupby
from typing import Literal

from pydantic import BaseModel, Field, computed_field

from scantrial.trial.model import CANNOT_ASSESS

Row = dict[str, int | float | str | None]


class Quality(BaseModel):
    """The quality gate's word. A slice with no anatomy has neither score nor verdict."""

    verdict: str
    detail: str = ""
    score: float | None = None


class Finding(BaseModel):
    """One target, for the whole scan: a `call`, or for a number just its `score`."""

    target: str
    call: str | None = None
    score: float | None = None
    threshold: float | None = None
    detail: str = ""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def answer(self) -> str:
        return self.call or ("by slice" if self.score is None else f"{self.score:.4g}")


class Result(BaseModel):
    """Attributes:
    status: "receiving" until the scan ends. With "cannot assess", `reason` says why.
    model, model_version: the arm's name, and a digest of its settings and weights.
    rows: as `Model.predict` gives them.
    notes: what could not be checked.
    """

    id: int | None = None
    received: datetime = Field(default_factory=lambda: datetime.now(UTC))
    source: Literal["stream", "folder"] = "stream"
    protocol: str = ""
    model: str | None = None
    model_version: str | None = None
    status: Literal["receiving", "assessed", "cannot assess"] = "receiving"
    reason: str | None = None
    slices: int | None = None
    quality: Quality | None = None
    findings: list[Finding] = []
    rows: list[Row] = []
    notes: list[str] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def rescan(self) -> bool:
        """Whether the patient should stay for another scan."""
        failed = self.quality is not None and self.quality.verdict == "fail"
        return failed or self.status == CANNOT_ASSESS

    @computed_field  # type: ignore[prop-decorator]
    @property
    def headline(self) -> str:
        if self.status != "assessed":
            return "Receiving" if self.status == "receiving" else "Rescan: cannot assess"
        if self.rescan:
            return "Rescan: quality failed"
        found = [f"{own.target}: {own.answer}" for own in self.findings]
        return "; ".join(found) or f"Quality: {self.quality and self.quality.verdict}"

    def declined(self, reason: str) -> "Result":
        """With no finding at all: a score from such a scan would be read as one."""
        findings = [Finding(target=own.target, call=CANNOT_ASSESS) for own in self.findings]
        rows = [{"target": own.target, "call": CANNOT_ASSESS} for own in findings]
        worded = "The scan was refused: " + reason if reason[0].islower() else reason
        update = {"status": CANNOT_ASSESS, "reason": worded, "findings": findings, "rows": rows}
        return self.model_copy(update=update)


def findings_of(rows: Sequence[Row]) -> list[Finding]:
    """Sum up each target's rows, whether they hold risks, classes or numbers."""
    targets = dict.fromkeys(str(row["target"]) for row in rows)
    return [_finding(name, [row for row in rows if row["target"] == name]) for name in targets]


def _finding(target: str, rows: list[Row]) -> Finding:
    if whole := [row for row in rows if row.get("slice") is None]:
        row = next((own for own in whole if own.get("class") == own.get("call")), whole[0])
        own = {key: row.get(key) for key in ("call", "score", "threshold")}
    else:
        own = {"call": rows[0].get("patient_call"), "score": rows[0].get("patient_score")}
    if own["call"] == CANNOT_ASSESS:
        own = {"call": CANNOT_ASSESS}
    details = [f"score {own['score']:.2f}"] if own["call"] and own.get("score") is not None else []
    if own.get("threshold") is not None:
        details = [f"{details[0]}, threshold {own['threshold']:.2f}"]
    by_slice = [row for row in rows if row.get("slice") is not None]
    for call in dict.fromkeys(row.get("call") for row in by_slice):
        if call not in (None, "negative"):
            slices = {int(str(row["slice"])) for row in by_slice if row["call"] == call}
            details.append(f"{call} in slice{'s' * (len(slices) > 1)} {_runs(sorted(slices))}")
    return Finding.model_validate(own | {"target": target, "detail": "; ".join(details)})


def _runs(numbers: list[int]) -> str:
    """Such as "2-5, 9"."""
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in groups]
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
