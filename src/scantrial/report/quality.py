"""What the quality gate says of a scan. It imports nothing that draws."""

from typing import Literal

from pydantic import BaseModel

Verdict = Literal["pass", "moderate", "fail"]
Artefact = Literal["spike", "zipper", "blank slices", "ghost", "fold-over"]
Reason = Literal["noise", "motion", "no anatomy", Artefact]
VERDICTS: tuple[Verdict, ...] = ("fail", "moderate", "pass")  # worst first


class Judgement(BaseModel):
    """Of a slice or a scan.

    Attributes:
        score: for noise; higher is better. An uncalibrated model's is about the SNR in dB.
        motion: 0 to 1, how sure the model is that the patient moved.
        level: the nearest of the ruler's levels, 0 (noisiest) to 7.
        reason: why the verdict is not "pass".
    """

    score: float
    motion: float
    level: int
    verdict: Verdict
    reason: Reason | None

    @property
    def rank(self) -> tuple[int, float]:
        """Sorts the worst first."""
        return VERDICTS.index(self.verdict), self.score


class SliceQuality(Judgement):
    slice: int


class Limits(BaseModel):
    """Where verdicts change. `pass_mark` is the line for a choice between pass and fail alone;
    scores around it, from `fails_below` to `passes_from`, are moderate."""

    pass_mark: float
    fails_below: float
    passes_from: float
    motion_passes_below: float
    motion_fails_from: float


class Assessment(Limits, Judgement):
    """A scan's verdict is its median slice's, but no better than moderate if over a fifth of its
    slices fail. Slices with no anatomy are `left_out`. `artefacts` lists the slices that show each
    artefact, and any one of them fails the scan."""

    slices: list[SliceQuality]
    left_out: list[int]
    artefacts: dict[Artefact, list[int]] = {}

    def describe_artefacts(self) -> str:
        """Return the artefacts and their slices in words, such as "spike in slices: 3, 4"."""
        phrases = []
        for artefact, slices in self.artefacts.items():
            heading = artefact if artefact == "blank slices" else f"{artefact} in slices"
            phrases.append(f"{heading}: {', '.join(map(str, slices))}")
        return "; ".join(phrases)


class ScoredFile(Assessment):
    file: str


class Unread(BaseModel):
    file: str
    error: str


class QualityReport(BaseModel):
    """Files in the order given, and what their verdicts rest on."""

    scans: list[ScoredFile]
    unread: list[Unread]
    basis: str


class Comparison(BaseModel):
    """Two judges of the same cases. Matrices have `first`'s answers in rows."""

    first: str
    second: str
    cases: int
    accuracy: float
    class_error: float
    pass_fail: list[list[int]]
    confusion: list[list[int]]


class Agreement(BaseModel):
    """`accuracy` is of pass or fail, and `class_error` the mean distance between `classes`."""

    classes: list[int]
    comparisons: list[Comparison]
    notes: list[str]
