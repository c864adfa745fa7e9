"""Fits the baseline that a model's later scans are judged against."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from scantrial.base.errors import InputError
from scantrial.models.quality_baseline import KspaceBaseline, MotionTrace, QualityBaseline
from scantrial.quality.kspace import KspaceMetrics
from scantrial.quality.metrics import QualityMetrics

_MAD_TO_SD = 1.4826  # for a normal distribution
# For the loss of all edge contrast. In tuning, a blur that took over a fifth of it raised the noise
# score by at most 36 dB times that loss.
_BLUR_PENALTY_DB = 40
_SNR_BELOW_MEDIAN_DB, _SNR_BELOW_TENTH_DB = 5.0, 1.5
# In fractions of the field of view, of the edges' RMS and of a radian.
_MIN_MOTION_LIMITS: dict[MotionTrace, float] = {
    "shot_shift": 0.0025,
    "half_shift": 0.015,
    "ghosting": 0.25,
    "phase_steps": 0.12,
}


def fit_baseline(volumes: Sequence[QualityMetrics], edge_contrast: float = 1) -> QualityBaseline:
    """Fit a baseline to some volumes. A few bad scans among them change it little.

    Args:
        volumes: each volume's metrics. Those with no anatomy are left out.
        edge_contrast: the fraction of their references' edge contrast that they keep.
    """
    volumes = [volume for volume in volumes if volume.scores.isfinite().any()]
    if not volumes:
        raise InputError(
            "No image holds anatomy, so no quality baseline can be fitted. Give images that are "
            "not blank."
        )
    score, score_sd = _median_and_robust_sd([volume.median_score for volume in volumes])
    motion, motion_sd = _median_and_robust_sd([volume.median_motion_logit for volume in volumes])
    artefacts = [volume.artefacts for volume in volumes]
    resolution = torch.stack([volume.resolution for volume in volumes]).nanquantile(0.9, dim=0)
    blur_penalty_db = _BLUR_PENALTY_DB * (1 - edge_contrast)
    return QualityBaseline(
        score=score - blur_penalty_db,
        score_sd=score_sd,
        motion=motion,
        motion_sd=motion_sd,
        zipper_limit=_artefact_limit([volume.zipper for volume in artefacts]),
        ghost_limit=_artefact_limit([volume.ghost for volume in artefacts]),
        wrap_around_limit=_artefact_limit([volume.wrap_around for volume in artefacts]),
        aliasing_limit=_artefact_limit([volume.aliasing for volume in artefacts]),
        resolution=tuple(resolution.nan_to_num(1).tolist()),
        blur_penalty_db=blur_penalty_db,
        kspace=_fit_kspace([volume.kspace for volume in volumes if volume.kspace]),
    )


def _fit_kspace(scans: Sequence[KspaceMetrics]) -> KspaceBaseline | None:
    """A scan fails well beyond the median, and also clear of the worst tenth."""
    if not scans:
        return None
    tenth_db, median_db = np.quantile([scan.snr_db for scan in scans], [0.1, 0.5])
    motion_limits = {}
    for trace, min_limit in _MIN_MOTION_LIMITS.items():
        if sizes := [scan.motion[trace] for scan in scans if trace in scan.motion]:
            median, ninth_tenth = np.quantile(sizes, [0.5, 0.9])
            motion_limits[trace] = max(2 * median, 1.4 * ninth_tenth, min_limit)
    return KspaceBaseline(
        snr_db=median_db,
        snr_fails_below=min(median_db - _SNR_BELOW_MEDIAN_DB, tenth_db - _SNR_BELOW_TENTH_DB),
        motion_limits=motion_limits,
    )


def _median_and_robust_sd(values: Sequence[float]) -> tuple[float, float]:
    median = float(np.median(values))
    return median, _MAD_TO_SD * float(np.median(np.abs(np.subtract(values, median))))


def _artefact_limit(severities: Sequence[Tensor]) -> float:
    """Return twice the severity that nine volumes in ten stay below, and at least the usual 1."""
    return max(2 * float(np.quantile([float(volume.max()) for volume in severities], 0.9)), 1)
