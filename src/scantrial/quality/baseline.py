"""Fits the baseline that a model's later scans are judged against."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from scantrial.models.quality_baseline import QualityBaseline
from scantrial.quality.artefacts import Severities

_MAD_TO_SD = 1.4826  # for a normal distribution


def fit_baseline(
    scores: Sequence[float],
    motion_logits: Sequence[float],
    artefacts: Sequence[Severities],
) -> QualityBaseline:
    """Fit a baseline to some volumes. A few bad scans among them change it little.

    Args:
        scores: each volume's noise score.
        motion_logits: each volume's motion logit.
        artefacts: each volume's artefact severities.
    """
    score, score_sd = _median_and_robust_sd(scores)
    motion, motion_sd = _median_and_robust_sd(motion_logits)
    return QualityBaseline(
        score=score,
        score_sd=score_sd,
        motion=motion,
        motion_sd=motion_sd,
        zipper_limit=_artefact_limit([volume.zipper for volume in artefacts]),
        ghost_limit=_artefact_limit([volume.ghost for volume in artefacts]),
        wrap_around_limit=_artefact_limit([volume.wrap_around for volume in artefacts]),
    )


def _median_and_robust_sd(values: Sequence[float]) -> tuple[float, float]:
    median = float(np.median(values))
    return median, _MAD_TO_SD * float(np.median(np.abs(np.subtract(values, median))))


def _artefact_limit(severities: Sequence[Tensor]) -> float:
    """Return twice the severity that nine volumes in ten stay below, and at least the usual 1."""
    return max(2 * float(np.quantile([float(volume.max()) for volume in severities], 0.9)), 1)
