"""The gate's checks of a whole scan. Each gives a verdict, and a sentence that states its rule.

A short scan's blur and aliasing hide its noise and motion from the networks, and imitate artefacts.
So without the part of its baseline that a check needs, it is "not assessed" unless it fails.
"""

import statistics
from collections.abc import Mapping, Sequence

import torch

from scantrial.models.quality_baseline import MotionTrace, QualityBaseline
from scantrial.quality.metrics import QualityMetrics
from scantrial.quality.resolution import MIN_SIDE
from scantrial.report.quality import (
    Artefact,
    Check,
    CheckName,
    Fault,
    Obstacle,
    QualityThresholds,
    QualityVerdict,
    SliceQuality,
    describe_artefacts,
)
from scantrial.report.quality_rules import format_apart

_MAX_FAILING_FRACTION = 0.2  # of the slices of a scan that passes
_MODERATE_SNR_RANGE_DB = 1.0
_RESOLUTION_PASSES_BELOW = 3.6  # pixels: half of the lines and a filter leave up to 3.2
_RESOLUTION_TOLERANCE = 1.5  # times a baseline's
_MODERATE_RESOLUTION_RATIO = 1.17
_MOTION_TRACES: dict[MotionTrace, str] = {
    "shot_shift": "The shift between its shots",
    "half_shift": "The shift between the two halves of its k-space",
    "ghosting": "The ghosting from its central lines",
    "phase_steps": "The step in phase between its central lines",
}
_NEEDS_SAMPLES = "Its raw data must be compared with a baseline of its protocol's."


def check_noise(
    metrics: QualityMetrics,
    slices: Sequence[SliceQuality],
    thresholds: QualityThresholds,
    expected: QualityBaseline | None,
    is_short: bool,
) -> Check:
    """Judge the noise in the images, and in the samples if there is a baseline of those."""
    score, low, high = metrics.median_score, thresholds.fails_below, thresholds.passes_from
    rule = "The median slice's noise score is {}. It passes from {}, and fails below {}."
    explanation = rule.format(*format_apart(1, score, high, low))
    checks = [
        _conclude("noise", grade(score < low, score < high), explanation),
        *_check_failing_slices("noise", slices),
    ]
    if expected and expected.kspace and metrics.kspace:
        loss_db = expected.kspace.snr_db - metrics.kspace.snr_db
        high = expected.kspace.snr_db - expected.kspace.snr_fails_below
        low = high - _MODERATE_SNR_RANGE_DB
        explanation = (
            f"The SNR of its samples is {abs(loss_db):.1f} dB {'below' if loss_db > 0 else 'above'}"
            f" what is usual for its protocol. A loss of up to {low:.1f} dB passes, and one of "
            f"over {high:.1f} dB fails."
        )
        checks.insert(0, _conclude("noise", grade(loss_db > high, loss_db > low), explanation))
    elif is_short:
        explanation = f"A short scan's image does not show its noise. {_NEEDS_SAMPLES}"
        checks.append(_abstain("noise", "no baseline", explanation))
    return worst(checks)


def check_motion(
    metrics: QualityMetrics,
    motion: float,
    slices: Sequence[SliceQuality],
    thresholds: QualityThresholds,
    expected: QualityBaseline | None,
    is_short: bool,
) -> Check:
    """Judge the median slice's `motion`, and the samples if there is a baseline of those."""
    low, high = thresholds.motion_passes_below, thresholds.motion_fails_from
    rule = "The median slice's motion is {}. It passes below {}, and fails from {}."
    explanation = rule.format(*format_apart(2, motion, low, high))
    checks = [
        _conclude("motion", grade(motion >= high, motion >= low), explanation),
        *_check_failing_slices("motion", slices),
    ]
    limits = expected.kspace.motion_limits if expected and expected.kspace else None
    sizes, shots = (metrics.kspace.motion, metrics.kspace.shots) if metrics.kspace else ({}, None)
    ratios = {
        trace: sizes[trace] / limit for trace, limit in (limits or {}).items() if trace in sizes
    }
    if ratios:
        trace = max(ratios, key=ratios.__getitem__)
        explanation = (
            f"{_MOTION_TRACES[trace]} is {ratios[trace]:.2f} times the limit for its protocol, "
            "which is at least twice what is usual. It fails from that limit."
        )
        checks.insert(0, _conclude("motion", grade(ratios[trace] >= 1), explanation))
    elif (is_short or shots) and (limits is None or metrics.kspace is None):
        explanation = f"A short or non-Cartesian scan's image hides motion. {_NEEDS_SAMPLES}"
        checks.append(_abstain("motion", "no baseline", explanation))
    elif (is_short or shots) and shots != 1:  # A single shot is over before the patient can move.
        explanation = "Too few lines or shots meet at the centre of k-space to show any motion."
        checks.append(_abstain("motion", "sparse centre", explanation))
    elif metrics.slices_overlap:
        explanation = (
            "Neighbouring slices share their noise, as interpolated ones do. That looks like "
            "motion, so only gross motion within the slices would have been found."
        )
        checks.append(_abstain("motion", "overlapping slices", explanation))
    return worst(checks)


def check_resolution(
    metrics: QualityMetrics, expected: QualityBaseline | None, is_short: bool
) -> Check:
    """Judge the width of the finest detail, on the axis that is worse beside its limit."""
    usual = expected.resolution if expected else None
    if metrics.is_too_small:
        return _abstain_for_size("resolution")
    if is_short and usual is None:
        explanation = "There is no baseline of the resolution that this short scan should have."
        return _abstain("resolution", "no baseline", explanation)
    limits = (_RESOLUTION_TOLERANCE * torch.tensor(usual or (0, 0))).clamp_min(
        _RESOLUTION_PASSES_BELOW
    )
    axis = int((metrics.resolution / limits).nan_to_num(0).argmax())
    width, low = float(metrics.resolution[axis]), float(limits[axis])
    high = low * _MODERATE_RESOLUTION_RATIO
    verdict = grade(width >= high, width >= low)
    if verdict == "pass" and metrics.resolution.isnan().any():
        explanation = "No edges stand out from the noise, so their sharpness cannot be measured."
        return _abstain("resolution", "no edges", explanation)
    explanation = (
        f"The finest detail {('down', 'across')[axis]} the images is {width:.1f} pixels wide. It "
        f"passes below {low:.1f}, and fails from {high:.1f}."
    )
    return _conclude("resolution", verdict, explanation)


def check_artefacts(
    metrics: QualityMetrics, artefacts: Mapping[Artefact, list[int]], has_limits: bool
) -> Check:
    """Fail for the commonest of the `artefacts`. `has_limits` says if all could be looked for."""
    if artefacts:
        return Check(
            name="artefacts",
            verdict="fail",
            reason=max(artefacts, key=lambda name: len(artefacts[name])),
            explanation=f"{describe_artefacts(artefacts)}. An artefact in any slice fails a scan.",
        )
    if metrics.is_too_small:
        return _abstain_for_size("artefacts")
    if not has_limits:
        explanation = (
            "There is no baseline of this short scan's own aliasing, so an artefact that resembles "
            "it could not be told apart."
        )
        return _abstain("artefacts", "no baseline", explanation)
    explanation = "No slice is blank, or shows a spike, a zipper, a ghost, fold-over or aliasing."
    return Check(name="artefacts", verdict="pass", reason=None, explanation=explanation)


def grade(fails: bool, is_moderate: bool = False) -> QualityVerdict:
    return "fail" if fails else "moderate" if is_moderate else "pass"


def worst(checks: Sequence[Check]) -> Check:
    """Return the first of the checks with the worst verdict."""
    return min(checks, key=lambda check: check.rank)


def _check_failing_slices(fault: Fault, slices: Sequence[SliceQuality]) -> list[Check]:
    reasons = [quality.reason for quality in slices if quality.verdict == "fail"]
    if len(reasons) <= _MAX_FAILING_FRACTION * len(slices) or statistics.mode(reasons) != fault:
        return []
    explanation = (
        f"The median slice does not fail, but {len(reasons)} of {len(slices)} do, mostly for "
        f"{fault}. A scan is at best moderate if over a fifth of its slices fail."
    )
    return [_conclude(fault, "moderate", explanation)]


def _conclude(name: Fault, verdict: QualityVerdict, explanation: str) -> Check:
    reason = None if verdict == "pass" else name
    return Check(name=name, verdict=verdict, reason=reason, explanation=explanation)


def _abstain(name: CheckName, obstacle: Obstacle, explanation: str) -> Check:
    explanation = f"{name.capitalize()} could not be assessed. {explanation}"
    return Check(name=name, verdict="not assessed", reason=obstacle, explanation=explanation)


def _abstain_for_size(name: CheckName) -> Check:
    return _abstain(name, "small matrix", f"Images need at least {MIN_SIDE} pixels a side.")
