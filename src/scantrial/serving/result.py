"""What the server concludes about a scan. Nothing here identifies the patient."""

import logging
from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import BaseModel, Field, computed_field

from scantrial.data.formats.mrd import make_printable
from scantrial.models.targets.base import CANNOT_ASSESS
from scantrial.report.quality import Assessment
from scantrial.serving.findings import Finding, Row, describe_slices, summarise_rows

_MAX_REASON_LENGTH = 400
_log = logging.getLogger(__name__)


class Result(BaseModel):
    """The server's answer to one scan, as it is stored and sent.

    Attributes:
        protocol: the protocol's name in the scan's header.
        model, model_version: the arm's name, and a digest of its settings and weights.
        quality_version: a digest of the quality model and its pass mark.
        status: "receiving" until the scan ends. With "cannot assess", `reason` says why.
        slices: how many the scan has.
        quality: the gate's verdict, or None if the scan was refused before the gate saw it.
        rows: those of `Model.predict`.
        notes: what could not be checked, and what differs a little from the model's protocol.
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
        """The quality verdict, worded like a finding."""
        quality = self.quality
        if quality is None:
            return Finding(target="Quality", answer="not judged")
        detail = ""
        if quality.slices:
            detail = f"score {quality.score:.1f}, pass mark {quality.pass_mark:.1f}"
        if failing := [scores.slice for scores in quality.slices if scores.verdict == "fail"]:
            detail += f"; fails in {describe_slices(failing)}"
        answer = f"{quality.verdict} ({quality.reason})" if quality.reason else quality.verdict
        return Finding(target="Quality", answer=answer, detail=detail)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def headline(self) -> str:
        """The result in one line. A quality verdict of "pass" is shown only if nothing else is."""
        if self.status == "receiving":
            return "Receiving"
        if self.rescan:
            return "Rescan: cannot assess"
        findings = list(self.findings)
        if not findings or self.quality is None or self.quality.verdict != "pass":
            findings.append(self.quality_finding)
        return "; ".join(map(str, findings))

    def abstain(self, reason: str) -> Self:
        """Return a copy with "cannot assess" for every target, and no score to be misread."""
        rows = [{"target": finding.target, "call": CANNOT_ASSESS} for finding in self.findings]
        reason = make_printable(reason[:_MAX_REASON_LENGTH])  # It may quote a client's words.
        if reason[:1].islower():  # The file readers' messages are written to follow a file's name.
            reason = f"The scan was refused: {reason}"
        return self.model_copy(
            update={
                "status": CANNOT_ASSESS,
                "reason": reason,
                "findings": summarise_rows(rows),
                "rows": rows,
            }
        )


def log_result(result: Result) -> None:
    _log.info("Scan %s: %s. %s", result.id, result.headline, result.reason or "")
