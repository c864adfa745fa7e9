"""What the server concludes about a scan. Nothing here identifies the patient."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, Field, computed_field

from scantrial.data.formats.mrd import printable
from scantrial.models.targets.base import CANNOT_ASSESS
from scantrial.report.quality import Assessment
from scantrial.serving.findings import Finding, Row, findings_of, slices_named

_LONGEST_REASON = 400


class Result(BaseModel):
    """One scan's answer, as it is stored and sent.

    Attributes:
        status: "receiving" until the scan ends. With "cannot assess", `reason` says why.
        model, model_version: the arm's name, and a digest of its settings and weights.
        quality_version: the same for the quality model and its pass mark.
        quality: None if the scan was refused before that.
        rows: as `Model.predict` gives them.
        notes: what could not be checked.
    """

    id: int | None = None
    received: datetime = Field(default_factory=lambda: datetime.now(UTC))
    source: Literal["stream", "folder"] = "stream"
    protocol: str = ""
    model: str | None = None
    model_version: str | None = None
    quality_version: str | None = None
    status: Literal["receiving", "assessed", "cannot assess"] = "receiving"
    reason: str | None = None
    slices: int | None = None
    quality: Assessment | None = None
    findings: list[Finding] = []
    rows: list[Row] = []
    notes: list[str] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def rescan(self) -> bool:
        """Whether the patient should stay for another scan."""
        return self.status == CANNOT_ASSESS

    @computed_field  # type: ignore[prop-decorator]
    @property
    def quality_finding(self) -> Finding:
        """The verdict, worded as a finding is."""
        if (quality := self.quality) is None:
            return Finding(target="Quality", answer="not judged")
        detail = (
            f"score {quality.score:.1f}, pass mark {quality.pass_mark:.1f}"
            if quality.slices
            else ""
        )
        if failed := [own.slice for own in quality.slices if own.verdict == "fail"]:
            detail += f"; fails in {slices_named(failed)}"
        answer = f"{quality.verdict} ({quality.reason})" if quality.reason else quality.verdict
        return Finding(target="Quality", answer=answer, detail=detail)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def headline(self) -> str:
        if self.status != "assessed":
            return "Receiving" if self.status == "receiving" else "Rescan: cannot assess"
        passed = self.quality is not None and self.quality.verdict == "pass"
        said = self.findings if self.findings and passed else [*self.findings, self.quality_finding]
        return "; ".join(map(str, said))

    def declined(self, reason: str) -> "Result":
        """With no finding at all: a score from such a scan would be read as one."""
        rows = [{"target": own.target, "call": CANNOT_ASSESS} for own in self.findings]
        reason = printable(reason[:_LONGEST_REASON])  # it may quote a client's words
        worded = "The scan was refused: " + reason if reason[0].islower() else reason
        update = {"status": CANNOT_ASSESS, "reason": worded, "findings": findings_of(rows)}
        return self.model_copy(update=update | {"rows": rows})
