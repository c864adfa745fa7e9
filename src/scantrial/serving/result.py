"""What the server concludes about a scan. Nothing here identifies the patient."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, Field, computed_field

from scantrial.serving.findings import Finding, Row, findings_of
from scantrial.trial.model import CANNOT_ASSESS


class Quality(BaseModel):
    """The quality gate's word. A slice with no anatomy has neither score nor verdict."""

    verdict: str
    detail: str = ""
    score: float | None = None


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
        return (
            "; ".join(map(str, self.findings))
            or f"Quality: {self.quality and self.quality.verdict}"
        )

    def declined(self, reason: str) -> "Result":
        """With no finding at all: a score from such a scan would be read as one."""
        rows = [{"target": own.target, "call": CANNOT_ASSESS} for own in self.findings]
        findings = findings_of(rows)
        worded = "The scan was refused: " + reason if reason[0].islower() else reason
        update = {"status": CANNOT_ASSESS, "reason": worded, "findings": findings, "rows": rows}
        return self.model_copy(update=update)
