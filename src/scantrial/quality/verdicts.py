"""From scores to pass, moderate or fail."""

import statistics
from typing import NamedTuple, Self

import torch
from scipy.special import expit
from torch import Tensor

from scantrial.quality.artefacts import ALIASING_SEVERITY, Severities
from scantrial.quality.expected import Expected
from scantrial.quality.ruler import Ruler
from scantrial.report.quality import (
    VERDICTS,
    Artefact,
    Assessment,
    Judgement,
    Limits,
    Reason,
    SliceQuality,
)

_MOTION_PASSES_BELOW, _MOTION_BAND = 1.0, 1.0  # logits
_MOST_FAILING = 0.2  # of the slices of a scan that passes


class Measures(NamedTuple):
    """(slices,) the noise score and the motion's logit: NaN where there is no anatomy."""

    scores: Tensor
    logits: Tensor
    artefacts: Severities

    def overall(self) -> tuple[float, float]:
        """The same for the whole scan."""
        return float(self.scores.nanquantile(0.5)), float(self.logits.nanquantile(0.5))


class ArtefactLimits(NamedTuple):
    """The severity from which each artefact is reported, or None if it is not judged.

    These are the three artefacts that a short scan's own aliasing and streaks can imitate.
    """

    zipper: float | None = 1.0
    ghost: float | None = 1.0
    wrap_around: float | None = 1.0

    @classmethod
    def of(cls, expected: Expected | None) -> Self:
        if expected is None:
            return cls()
        return cls(expected.zipper_limit, expected.ghost_limit, expected.wrap_around_limit)


def name_artefacts(severities: Severities, limits: ArtefactLimits) -> dict[Artefact, list[int]]:
    """Return the slices that show each artefact. A slice is listed under one artefact only.

    One artefact can set off a later detector too, as a spike's stripes run on across the image's
    edges, so the most specific comes first.
    """

    def reaches(severity: Tensor, limit: float | None) -> Tensor:
        return severity >= (torch.inf if limit is None else limit)

    has_copy = reaches(severities.ghost, limits.ghost)
    is_aliased = has_copy & (severities.ghost.max() >= ALIASING_SEVERITY)
    detections: dict[Artefact, Tensor] = {
        "spike": severities.spike >= 1,
        "zipper": reaches(severities.zipper, limits.zipper),
        "blank slices": severities.blank >= 1,
        "ghost": has_copy & ~is_aliased,
        "fold-over": is_aliased | reaches(severities.wrap_around, limits.wrap_around),
    }
    artefacts, is_named = {}, torch.zeros_like(has_copy)
    for artefact, is_detected in detections.items():
        if slices := (is_detected & ~is_named).nonzero()[:, 0].tolist():
            artefacts[artefact] = slices
        is_named |= is_detected
    return artefacts


def limits_of(ruler: Ruler, expected: Expected | None) -> Limits:
    """On a ruler, the level on either side of the pass mark is moderate, as in the paper."""
    low, mark, high = (ruler.border(ruler.pass_level + step) for step in (-1, 0, 1))
    motion = _MOTION_PASSES_BELOW
    if expected:
        low, mark, high = expected.score_limits()
        motion = expected.motion_limit()
    return Limits(
        pass_mark=mark,
        fails_below=low,
        passes_from=high,
        motion_passes_below=expit(motion),
        motion_fails_from=expit(motion + _MOTION_BAND),
    )


def judged(
    measures: Measures, ruler: Ruler, expected: Expected | None, artefact_limits: ArtefactLimits
) -> Assessment:
    limits = limits_of(ruler, expected)

    def judgement(score: float, logit: float) -> Judgement:
        motion = float(expit(logit))
        ranks: dict[Reason, int] = {
            "noise": (score >= limits.fails_below) + (score >= limits.passes_from),
            "motion": (motion < limits.motion_fails_from) + (motion < limits.motion_passes_below),
        }
        reason = min(ranks, key=ranks.__getitem__)
        verdict = VERDICTS[ranks[reason]]
        return Judgement(
            score=score,
            motion=motion,
            level=ruler.level(score),
            verdict=verdict,
            reason=None if verdict == "pass" else reason,
        )

    kept = measures.scores.isfinite()
    pairs = torch.stack([measures.scores, measures.logits], dim=1).tolist()
    slices = [
        SliceQuality(slice=index, **dict(judgement(*pairs[index])))
        for index in kept.nonzero()[:, 0].tolist()
    ]
    whole = Judgement(score=0, motion=0, level=0, verdict="fail", reason="no anatomy")
    if slices:
        whole = judgement(*measures.overall())
    reasons = [own.reason for own in slices if own.verdict == "fail"]
    if whole.verdict == "pass" and len(reasons) > _MOST_FAILING * len(slices):
        whole.verdict, whole.reason = "moderate", statistics.mode(reasons)
    artefacts = name_artefacts(measures.artefacts, artefact_limits) if slices else {}
    artefact_of = {index: name for name, indices in artefacts.items() for index in indices}
    for one_slice in slices:
        if one_slice.slice in artefact_of:
            one_slice.verdict, one_slice.reason = "fail", artefact_of[one_slice.slice]
    if artefacts:
        whole.verdict, whole.reason = "fail", max(artefacts, key=lambda name: len(artefacts[name]))
    left_out = (~kept).nonzero()[:, 0].tolist()
    return Assessment(
        **dict(whole), **dict(limits), slices=slices, left_out=left_out, artefacts=artefacts
    )
