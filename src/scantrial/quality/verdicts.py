"""From scores to pass, moderate or fail."""

import statistics
from typing import NamedTuple

import torch
from scipy.special import expit
from torch import Tensor

from scantrial.quality.expected import Expected
from scantrial.quality.ruler import Ruler
from scantrial.report.quality import (
    VERDICTS,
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

    def overall(self) -> tuple[float, float]:
        """The same for the whole scan."""
        return float(self.scores.nanquantile(0.5)), float(self.logits.nanquantile(0.5))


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


def judged(measures: Measures, ruler: Ruler, expected: Expected | None) -> Assessment:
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
    pairs = torch.stack(measures, dim=1).tolist()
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
    left_out = (~kept).nonzero()[:, 0].tolist()
    return Assessment(**dict(whole), **dict(limits), slices=slices, left_out=left_out)
