"""Turns a volume's metrics into verdicts on its slices and on the whole scan."""

import math
from typing import NamedTuple, Self

import torch
from scipy.special import expit
from torch import Tensor

from scantrial.models.quality_baseline import QualityBaseline
from scantrial.quality import checks
from scantrial.quality.artefacts import FOLD_OVER_SEVERITY
from scantrial.quality.kspace_artefacts import KspaceArtefacts
from scantrial.quality.metrics import QualityMetrics
from scantrial.quality.ruler import Ruler
from scantrial.report.quality import Artefact, Assessment, QualityThresholds, SliceQuality

_MOTION_PASSES_BELOW = 1.0  # a logit
_MODERATE_MOTION_RANGE = 1.0  # in logits
_NO_MOTION_LOGIT = -20.0
_ALL_PASS = (
    "It has no gross artefact, and its noise, motion and resolution are within their limits."
)
# The network takes neighbouring slices for independent evidence, which overlapping ones are not.
_OVERLAP_MOTION_ALLOWANCE = 2.0  # in logits


class ArtefactLimits(NamedTuple):
    """The severity from which each artefact is reported, or infinity if it is not looked for.

    These are the artefacts that a short scan has by design, or that its streaks can imitate.
    """

    zipper: float
    ghost: float
    wrap_around: float
    aliasing: float

    @classmethod
    def none(cls) -> Self:
        return cls(*[math.inf] * len(cls._fields))

    @classmethod
    def of(cls, expected: QualityBaseline | None, is_short: bool) -> Self:
        """Return a baseline's limits. Only a full scan's can be assumed where it has none."""
        limits = (expected and getattr(expected, f"{name}_limit") for name in cls._fields)
        return cls(*(limit or (math.inf if is_short else 1) for limit in limits))


def judge(
    metrics: QualityMetrics, ruler: Ruler, expected: QualityBaseline | None, is_short: bool = False
) -> Assessment:
    """Give a verdict on a volume and on each of its slices.

    Args:
        metrics: the volume's metrics, from `QualityModel.measure`.
        ruler: gives each score its level, and sets the thresholds if there is no baseline.
        expected: the baseline of the volume's acquisition, which then sets the thresholds.
        is_short: whether the scan is undersampled by design.
    """
    thresholds = _choose_thresholds(ruler, expected, metrics.slices_overlap)
    has_anatomy = metrics.scores.isfinite()
    left_out = (~has_anatomy).nonzero()[:, 0].tolist()
    if not has_anatomy.any():
        return Assessment(
            **dict(thresholds),
            score=0,
            motion=0,
            level=0,
            verdict="fail",
            reason="no anatomy",
            explanation="No slice shows anatomy, so there is nothing to score.",
            slices=[],
            left_out=left_out,
        )

    limits = ArtefactLimits.of(expected, is_short)
    resolution_check = checks.check_resolution(metrics, expected, is_short)
    # The ringing of a gross blur imitates ghosts and aliasing, and it fails the scan already.
    named_from = limits if resolution_check.verdict != "fail" else ArtefactLimits.none()
    artefacts = name_artefacts(metrics, named_from, allows_gaps=is_short or expected is not None)
    # A spike's stripes brighten the tissue and are not white noise, so they can raise the score.
    scores, striped = metrics.scores.clone(), artefacts.get("spike", [])
    scores[striped] = scores[striped].clamp_max(thresholds.fails_below)
    metrics = metrics._replace(scores=scores)
    if is_short and expected is None:  # Its aliasing and ringing would be taken for motion.
        metrics = metrics._replace(motion_logits=torch.full_like(scores, _NO_MOTION_LOGIT))

    artefact_by_slice = {index: name for name, indices in artefacts.items() for index in indices}
    slices = [
        _judge_slice(metrics, index, artefact_by_slice.get(index), ruler, thresholds)
        for index in has_anatomy.nonzero()[:, 0].tolist()
    ]
    motion = float(expit(metrics.median_motion_logit))
    # Of equal verdicts the first gives the reason, as each fault can set off the later checks too.
    all_checks = [
        checks.check_artefacts(metrics, artefacts, has_limits=math.inf not in limits),
        checks.check_noise(metrics, slices, thresholds, expected, is_short),
        checks.check_motion(metrics, motion, slices, thresholds, expected, is_short),
        resolution_check,
    ]
    decisive = checks.worst(all_checks)
    down, across = (None if math.isnan(width) else width for width in metrics.resolution.tolist())
    return Assessment(
        **dict(thresholds),
        score=metrics.median_score,
        motion=motion,
        level=ruler.level(metrics.median_score),
        verdict=decisive.verdict,
        reason=decisive.reason,
        explanation=_ALL_PASS if decisive.verdict == "pass" else decisive.explanation,
        checks=all_checks,
        resolution=(down, across),
        slices=slices,
        left_out=left_out,
        artefacts=artefacts,
    )


def name_artefacts(
    metrics: QualityMetrics, limits: ArtefactLimits, allows_gaps: bool
) -> dict[Artefact, list[int]]:
    """Return the slices that show each artefact. A slice is listed under one artefact only.

    One artefact can set off a later detector too, as a spike's stripes run on across the image's
    edges, so the most specific comes first, and what the samples show before what the images do.

    Args:
        metrics: what the detectors measured in one volume.
        limits: the severities from which artefacts are reported.
        allows_gaps: whether the scan may skip parts of k-space by design.
    """
    images = metrics.artefacts
    samples = metrics.kspace_artefacts or KspaceArtefacts(*torch.zeros(3, len(images.spike)))
    is_aliased = images.aliasing >= limits.aliasing
    # Irregular gaps make many faint copies, of which one may stand out.
    has_copy = (images.ghost >= limits.ghost) & ~(is_aliased & (images.aliasing > images.ghost))
    is_folded = has_copy & (images.ghost.max() >= FOLD_OVER_SEVERITY)
    detections: list[tuple[Artefact, Tensor]] = [
        ("spike", samples.spike >= 1),
        ("aliasing", (samples.gaps >= 1) & (not allows_gaps)),
        ("spike", images.spike >= 1),
        ("zipper", (samples.zipper >= 1) | (images.zipper >= limits.zipper)),
        ("blank slices", images.blank >= 1),
        ("ghost", has_copy & ~is_folded),
        ("fold-over", is_folded),
        ("aliasing", is_aliased),
        ("fold-over", images.wrap_around >= limits.wrap_around),
    ]
    artefacts: dict[Artefact, list[int]] = {}
    is_named = torch.zeros_like(has_copy)
    for artefact, is_detected in detections:
        if slices := (is_detected & ~is_named).nonzero()[:, 0].tolist():
            artefacts[artefact] = sorted(artefacts.get(artefact, []) + slices)
        is_named |= is_detected
    return artefacts


def _choose_thresholds(
    ruler: Ruler, expected: QualityBaseline | None, slices_overlap: bool
) -> QualityThresholds:
    motion_limit = _MOTION_PASSES_BELOW + (_OVERLAP_MOTION_ALLOWANCE if slices_overlap else 0)
    if expected is None:
        # As in the paper, the level on either side of the pass mark is moderate.
        fails_below, pass_mark, passes_from = (
            ruler.min_score(ruler.pass_level + step) for step in (-1, 0, 1)
        )
    else:
        fails_below, pass_mark, passes_from = expected.score_limits()
        motion_limit = max(expected.motion_limit(), motion_limit)
    return QualityThresholds(
        pass_mark=pass_mark,
        fails_below=fails_below,
        passes_from=passes_from,
        motion_passes_below=expit(motion_limit),
        motion_fails_from=expit(motion_limit + _MODERATE_MOTION_RANGE),
    )


def _judge_slice(
    metrics: QualityMetrics,
    index: int,
    artefact: Artefact | None,
    ruler: Ruler,
    thresholds: QualityThresholds,
) -> SliceQuality:
    """Return the worse of the verdicts on noise and on motion. If they tie, noise is the reason."""
    score, motion = float(metrics.scores[index]), float(expit(float(metrics.motion_logits[index])))
    quality = SliceQuality(
        slice=index,
        score=score,
        motion=motion,
        level=ruler.level(score),
        verdict="pass",
        reason=None,
    )
    if artefact:
        quality.verdict, quality.reason = "fail", artefact
    elif score < thresholds.fails_below:
        quality.verdict, quality.reason = "fail", "noise"
    elif motion >= thresholds.motion_fails_from:
        quality.verdict, quality.reason = "fail", "motion"
    elif score < thresholds.passes_from:
        quality.verdict, quality.reason = "moderate", "noise"
    elif motion >= thresholds.motion_passes_below:
        quality.verdict, quality.reason = "moderate", "motion"
    return quality
