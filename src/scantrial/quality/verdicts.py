"""Turns a volume's noise scores, motion logits and artefacts into pass, moderate or fail."""

import statistics
from typing import NamedTuple, Self

import torch
from scipy.special import expit
from torch import Tensor

from scantrial.models.quality_baseline import QualityBaseline
from scantrial.quality.artefacts import ALIASING_SEVERITY, Severities
from scantrial.quality.ruler import Ruler
from scantrial.report.quality import (
    Artefact,
    Assessment,
    ImageQuality,
    QualityThresholds,
    SliceQuality,
)

_MOTION_PASSES_BELOW = 1.0  # a logit
_MODERATE_MOTION_RANGE = 1.0  # in logits
_MAX_FAILING_FRACTION = 0.2  # of the slices of a scan that passes


class QualityMetrics(NamedTuple):
    """What is measured of each slice of a volume, before any verdict.

    Attributes:
        scores: (slices,) the noise score, or NaN where there is no anatomy.
        motion_logits: (slices,) the logit that the patient moved, or NaN likewise.
        artefacts: the severity of each artefact.
    """

    scores: Tensor
    motion_logits: Tensor
    artefacts: Severities

    @property
    def median_score(self) -> float:
        return float(self.scores.nanquantile(0.5))

    @property
    def median_motion_logit(self) -> float:
        return float(self.motion_logits.nanquantile(0.5))


class ArtefactLimits(NamedTuple):
    """The severity from which each artefact is reported, or None if it is not judged.

    These are the three artefacts that a short scan's own aliasing and streaks can imitate.
    """

    zipper: float | None = 1.0
    ghost: float | None = 1.0
    wrap_around: float | None = 1.0

    @classmethod
    def from_baseline(cls, expected: QualityBaseline | None) -> Self:
        """Return an acquisition's limits, or those of a full scan if there is no baseline."""
        if expected is None:
            return cls()
        return cls(expected.zipper_limit, expected.ghost_limit, expected.wrap_around_limit)


def judge(
    metrics: QualityMetrics,
    ruler: Ruler,
    expected: QualityBaseline | None,
    artefact_limits: ArtefactLimits,
) -> Assessment:
    """Give a verdict on a volume and on each of its slices.

    Args:
        metrics: the volume's metrics, from `QualityModel.measure`.
        ruler: gives each score its level, and sets the thresholds if there is no baseline.
        expected: the baseline of the volume's acquisition, which then sets the thresholds.
        artefact_limits: the severities from which artefacts are reported.
    """
    thresholds = _choose_thresholds(ruler, expected)
    has_anatomy = metrics.scores.isfinite()
    artefacts = name_artefacts(metrics.artefacts, artefact_limits) if has_anatomy.any() else {}
    artefact_by_slice = {index: name for name, indices in artefacts.items() for index in indices}

    slices = []
    for index in has_anatomy.nonzero()[:, 0].tolist():
        score, motion_logit = float(metrics.scores[index]), float(metrics.motion_logits[index])
        quality = _judge_scores(score, motion_logit, ruler, thresholds)
        if index in artefact_by_slice:
            quality.verdict, quality.reason = "fail", artefact_by_slice[index]
        slices.append(SliceQuality(slice=index, **dict(quality)))

    overall = ImageQuality(score=0, motion=0, level=0, verdict="fail", reason="no anatomy")
    if slices:
        overall = _judge_scores(
            metrics.median_score, metrics.median_motion_logit, ruler, thresholds
        )
    failure_reasons = [quality.reason for quality in slices if quality.verdict == "fail"]
    if artefacts:
        commonest_artefact = max(artefacts, key=lambda name: len(artefacts[name]))
        overall.verdict, overall.reason = "fail", commonest_artefact
    elif overall.verdict == "pass" and len(failure_reasons) > _MAX_FAILING_FRACTION * len(slices):
        overall.verdict, overall.reason = "moderate", statistics.mode(failure_reasons)
    return Assessment(
        **dict(overall),
        **dict(thresholds),
        slices=slices,
        left_out=(~has_anatomy).nonzero()[:, 0].tolist(),
        artefacts=artefacts,
    )


def name_artefacts(severities: Severities, limits: ArtefactLimits) -> dict[Artefact, list[int]]:
    """Return the slices that show each artefact. A slice is listed under one artefact only.

    One artefact can set off a later detector too, as a spike's stripes run on across the image's
    edges, so the most specific comes first.

    Args:
        severities: what the detectors measured in one volume.
        limits: the severities from which artefacts are reported.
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


def _choose_thresholds(ruler: Ruler, expected: QualityBaseline | None) -> QualityThresholds:
    if expected is None:
        # As in the paper, the level on either side of the pass mark is moderate.
        fails_below, pass_mark, passes_from = (
            ruler.min_score(ruler.pass_level + step) for step in (-1, 0, 1)
        )
        motion_limit = _MOTION_PASSES_BELOW
    else:
        fails_below, pass_mark, passes_from = expected.score_limits()
        motion_limit = expected.motion_limit()
    return QualityThresholds(
        pass_mark=pass_mark,
        fails_below=fails_below,
        passes_from=passes_from,
        motion_passes_below=expit(motion_limit),
        motion_fails_from=expit(motion_limit + _MODERATE_MOTION_RANGE),
    )


def _judge_scores(
    score: float, motion_logit: float, ruler: Ruler, thresholds: QualityThresholds
) -> ImageQuality:
    """Return the worse of the verdicts on noise and on motion. If they tie, noise is the reason."""
    motion = float(expit(motion_logit))
    quality = ImageQuality(
        score=score, motion=motion, level=ruler.level(score), verdict="pass", reason=None
    )
    if score < thresholds.fails_below:
        quality.verdict, quality.reason = "fail", "noise"
    elif motion >= thresholds.motion_fails_from:
        quality.verdict, quality.reason = "fail", "motion"
    elif score < thresholds.passes_from:
        quality.verdict, quality.reason = "moderate", "noise"
    elif motion >= thresholds.motion_passes_below:
        quality.verdict, quality.reason = "moderate", "motion"
    return quality
