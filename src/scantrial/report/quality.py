"""The results of the quality gate. This module imports nothing that draws, so it loads quickly."""

from collections.abc import Mapping
from typing import Literal, get_args

from pydantic import BaseModel

from scantrial.base.errors import format_list

QualityVerdict = Literal["fail", "moderate", "not assessed", "pass"]  # from the worst to the best
VERDICTS: tuple[QualityVerdict, ...] = ("fail", "moderate", "pass")  # those that a slice can have
Artefact = Literal["spike", "zipper", "blank slices", "ghost", "fold-over", "aliasing"]
Fault = Literal["noise", "motion", "resolution"]
CheckName = Literal[Fault, "artefacts"]
ReasonToFail = Literal[Fault, "no anatomy", Artefact]
Obstacle = Literal["no baseline", "small matrix", "overlapping slices", "sparse centre", "no edges"]
Reason = Literal[ReasonToFail, Obstacle]


def describe_artefacts(artefacts: Mapping[Artefact, list[int]]) -> str:
    """Return the artefacts and their slices in words, such as "Spike in slices 3, 4"."""
    phrases = []
    for artefact, slices in artefacts.items():
        subject = "no image" if artefact == "blank slices" else artefact
        noun = "slice" if len(slices) == 1 else "slices"
        phrases.append(f"{subject} in {noun} {format_list([str(index) for index in slices])}")
    return "; ".join(phrases).capitalize()


class Check(BaseModel):
    """The verdict on one aspect of a whole scan.

    Attributes:
        name: "artefacts", "noise", "resolution" or "motion".
        verdict: "pass", "moderate", "fail" or "not assessed".
        reason: the fault, or what kept the check from being made. It is None for a pass.
        explanation: sentences that state the rule, with the scan's figure and the limits.
    """

    name: CheckName
    verdict: QualityVerdict
    reason: Reason | None
    explanation: str

    @property
    def rank(self) -> int:
        """A key that sorts the worst first."""
        return get_args(QualityVerdict).index(self.verdict)


class ImageQuality(BaseModel):
    """The scores and the verdict of a slice, or of a whole scan.

    Attributes:
        score: the noise score. Higher is better. An uncalibrated model's is about the SNR in dB.
        motion: how sure the model is that the patient moved, from 0 to 1.
        level: the nearest of the ruler's levels, from 0 (the noisiest) to 7.
        verdict: "pass", "moderate" or "fail". A whole scan may also be "not assessed".
        reason: why the verdict is not "pass".
    """

    score: float
    motion: float
    level: int
    verdict: QualityVerdict
    reason: Reason | None

    @property
    def rank(self) -> tuple[int, float]:
        """A key that sorts the worst first."""
        return get_args(QualityVerdict).index(self.verdict), self.score


class SliceQuality(ImageQuality):
    """The quality of one slice, whose index counts from 0."""

    slice: int


class QualityThresholds(BaseModel):
    """The scores at which verdicts change.

    Attributes:
        pass_mark: the noise score that divides pass from fail, for a choice between those alone.
        fails_below, passes_from: noise scores between these two are moderate.
        motion_passes_below, motion_fails_from: motion between these two is moderate.
    """

    pass_mark: float
    fails_below: float
    passes_from: float
    motion_passes_below: float
    motion_fails_from: float


class Assessment(QualityThresholds, ImageQuality):
    """The quality of a scan, whose scores are the medians of its slices'.

    Its verdict is that of its worst check, so it passes only if every check was made and passed.

    Attributes:
        slices: the quality of each slice that has anatomy.
        left_out: the indices of the slices that have none.
        artefacts: the indices of the slices that show each artefact.
        resolution: the width of the finest detail down and across the images, in pixels, or None
            where it could not be measured.
        checks: the verdict on each aspect of the scan. Results of older releases have none.
        explanation: sentences that state the rule which gave the verdict.
    """

    slices: list[SliceQuality]
    left_out: list[int]
    artefacts: dict[Artefact, list[int]] = {}
    resolution: tuple[float | None, float | None] = (None, None)
    checks: list[Check] = []
    explanation: str = ""

    def describe_artefacts(self) -> str:
        """Return the artefacts and their slices in words, such as "Spike in slices 3, 4"."""
        return describe_artefacts(self.artefacts)


class ScoredFile(Assessment):
    """The quality of the scan in a file."""

    file: str


class UnreadableFile(BaseModel):
    """A file that could not be scored, and the message that says why."""

    file: str
    error: str


class QualityReport(BaseModel):
    """The result of `score_quality`.

    Attributes:
        scans: the files that were scored, in the order given.
        unread: the files that could not be scored.
        basis: says what the model learned from, and who chose its pass mark.
    """

    scans: list[ScoredFile]
    unread: list[UnreadableFile]
    basis: str


class RaterComparison(BaseModel):
    """How two raters' answers to the same cases compare. One of them may be the model.

    Attributes:
        first, second: their names.
        cases: the number of cases that both answered.
        accuracy: the fraction of the images on which they agree about pass or fail.
        class_error: the mean absolute difference between their labels.
        pass_fail: the confusion matrix of fail and pass, with the first rater's answers in rows.
        confusion: the same for their labels.
    """

    first: str
    second: str
    cases: int
    accuracy: float
    class_error: float
    pass_fail: list[list[int]]
    confusion: list[list[int]]


class RaterAgreement(BaseModel):
    """The result of `quality_agreement`.

    Attributes:
        classes: the values that a label can take, in the order of the confusion matrices.
        comparisons: one for each pair of raters that have a case in common.
        notes: sentences that a reader needs to interpret the figures.
    """

    classes: list[int]
    comparisons: list[RaterComparison]
    notes: list[str]
