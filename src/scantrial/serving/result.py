"""What the server concludes about a scan. Nothing here identifies the patient."""

import logging
from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import BaseModel, Field, computed_field

from scantrial.data.formats.mrd import make_printable
from scantrial.models.targets.base import CANNOT_ASSESS
from scantrial.report.quality import Assessment
from scantrial.report.quality_rules import explain_verdict
from scantrial.serving.findings import Finding, Row, describe_slices, explain_calls, summarise_rows
from scantrial.serving.header import ScanHeader

Remedy = Literal["rescan", "resend"]
Outcome = Literal["receiving", Remedy, "positive", "negative", "assessed"]

_MAX_REASON_LENGTH = 400
_RESEND_ADVICE = (
    "Send the scan again, and keep the patient until it has an answer. If the scan itself was "
    "stopped, rescan."
)
_log = logging.getLogger(__name__)


class Result(BaseModel):
    """The server's answer to one scan, as it is stored and sent.

    Attributes:
        received, answered: when the scan began to arrive, and when it had its result.
        protocol: the protocol's name in the scan's header.
        series_number, series_description, series_time, measurement_number: as in `ScanHeader`.
        model, model_version: the arm's name, and a digest of its settings and weights.
        quality_version: a digest of the quality model and its pass mark.
        status: "receiving" until the scan ends. With "cannot assess", `reason` says why.
        remedy: with "cannot assess", it is "resend" if the data did not arrive whole and readable,
            and "rescan" if they did and will not do.
        slices: how many the scan has.
        quality: the gate's verdict, or None if the scan was refused before the gate saw it.
        rows: those of `Model.predict`.
        notes: what could not be checked, and what differs a little from the model's protocol.
    """

    id: int | None = None
    received: datetime = Field(default_factory=lambda: datetime.now(UTC))
    answered: datetime | None = None
    source: Literal["stream", "folder"] = "stream"
    protocol: str = ""
    series_number: int | None = None
    series_description: str = ""
    series_time: str | None = None
    measurement_number: int | None = None
    model: str | None = None
    model_version: str | None = None
    quality_version: str | None = None
    status: Literal["receiving", "assessed", "cannot assess"] = "receiving"
    reason: str | None = None
    remedy: Remedy | None = None
    slices: int | None = None
    quality: Assessment | None = None
    findings: list[Finding] = []
    rows: list[Row] = []
    notes: list[str] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def rescan(self) -> bool:
        """Whether the patient should stay, for another scan or until this one is sent again."""
        return self.status == CANNOT_ASSESS

    @computed_field  # type: ignore[prop-decorator]
    @property
    def outcome(self) -> Outcome:
        """The kind of result. It is "assessed" if nothing is called positive or negative."""
        if self.status == "receiving":
            return "receiving"
        if self.rescan:
            return self.remedy or "rescan"
        if self._has_positive_finding:
            return "positive"
        # A measured number, such as a volume, neither clears a patient nor stands in the way.
        calls = {finding.call for finding in self.findings if finding.call or finding.score is None}
        return "negative" if calls == {"negative"} else "assessed"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def label(self) -> str:
        """Which scan this is, as the scanner lists it and then as the server counts."""
        number = ""
        if self.series_number is not None:
            number = f"Series {self.series_number}"
        elif self.measurement_number is not None:
            number = f"Measurement {self.measurement_number}"
        parts = (number, self.series_description or self.protocol, f"Scan {self.id}")
        return " · ".join(filter(None, parts))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def explanation(self) -> list[str]:
        """Why the scan has its outcome, and what to do, in sentences."""
        sentences = [self.reason] if self.reason else []
        if self.outcome == "resend":
            sentences.append(_RESEND_ADVICE)
        # A scan that cannot be assessed may show a finding, but must not seem to clear anyone.
        rows = [row for row in self.rows if not self.rescan or row.get("call") == "positive"]
        sentences += explain_calls(rows)
        if self.quality and (self.quality.verdict != "pass" or not sentences):
            sentences.append(explain_verdict(self.quality))
        return sentences

    @property
    def _has_positive_finding(self) -> bool:
        """Whether any target is positive: in the patient or, with no call for that, in a slice."""
        uncalled = {finding.target for finding in self.findings if finding.call is None}
        return any(finding.call == "positive" for finding in self.findings) or any(
            row["target"] in uncalled and row.get("call") == "positive" for row in self.rows
        )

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
            return f"{self.outcome.capitalize()}: cannot assess"
        findings = list(self.findings)
        if not findings or self.quality is None or self.quality.verdict != "pass":
            findings.append(self.quality_finding)
        return "; ".join(map(str, findings))

    def with_header(self, header: ScanHeader) -> Self:
        """Return a copy that says which series it belongs to."""
        return self.model_copy(
            update={
                "protocol": header.protocol_name,
                "series_number": header.series_number,
                "series_description": header.series_description,
                "series_time": header.series_time,
                "measurement_number": header.measurement_number,
            }
        )

    def abstain(self, reason: str, remedy: Remedy = "rescan") -> Self:
        """Return a copy with "cannot assess" for every target, and no score to be misread."""
        rows = [{"target": finding.target, "call": CANNOT_ASSESS} for finding in self.findings]
        reason = make_printable(reason[:_MAX_REASON_LENGTH])  # It may quote a client's words.
        if reason[:1].islower():  # The file readers' messages are written to follow a file's name.
            reason = f"The scan was refused: {reason}"
        return self.model_copy(
            update={
                "status": CANNOT_ASSESS,
                "reason": reason,
                "remedy": remedy,
                "findings": summarise_rows(rows),
                "rows": rows,
            }
        )


def log_result(result: Result) -> None:
    _log.info("Scan %s: %s. %s", result.id, result.headline, result.reason or "")
