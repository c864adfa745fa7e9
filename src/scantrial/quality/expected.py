"""Records what one acquisition's images ordinarily score, as a baseline for its later scans."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import Field
from torch import Tensor

from scantrial.base.settings import Settings
from scantrial.quality.artefacts import Severities

_MAD_TO_SD = 1.4826  # for a normal distribution
_TOLERANCE_SDS = 2.5
_MIN_SCORE_TOLERANCE_DB = 3
_MIN_MOTION_TOLERANCE = 1  # in logits


class Expected(Settings):
    """The quality baseline of one acquisition, from `QualityModel.expect`.

    A short scan's blur raises its noise score, and its aliasing looks like motion or an artefact,
    so a ruler says little about it. Against this baseline, it fails for being clearly worse than
    other scans of the same acquisition. A baseline holds only for the quality model that made it.

    Attributes:
        score, score_sd: the noise score's median and robust SD between patients.
        motion, motion_sd: the same for the motion logit.
        zipper_limit, ghost_limit, wrap_around_limit: the severity from which each artefact is
            reported. An artefact with no limit is not judged.
    """

    score: float
    score_sd: float = Field(ge=0)
    motion: float
    motion_sd: float = Field(ge=0)
    zipper_limit: float | None = Field(None, ge=1)
    ghost_limit: float | None = Field(None, ge=1)
    wrap_around_limit: float | None = Field(None, ge=1)

    @classmethod
    def fit(
        cls,
        scores: Sequence[float],
        motion_logits: Sequence[float],
        artefacts: Sequence[Severities],
    ) -> Self:
        """Fit a baseline to some volumes. A few bad scans among them change it little.

        Args:
            scores: each volume's noise score.
            motion_logits: each volume's motion logit.
            artefacts: each volume's artefact severities.
        """
        score, score_sd = _median_and_robust_sd(scores)
        motion, motion_sd = _median_and_robust_sd(motion_logits)
        return cls(
            score=score,
            score_sd=score_sd,
            motion=motion,
            motion_sd=motion_sd,
            zipper_limit=_artefact_limit([volume.zipper for volume in artefacts]),
            ghost_limit=_artefact_limit([volume.ghost for volume in artefacts]),
            wrap_around_limit=_artefact_limit([volume.wrap_around for volume in artefacts]),
        )

    def score_limits(self) -> tuple[float, float, float]:
        """Return the score below which a scan fails, the pass mark, and the score that passes."""
        passes_from = self.score - max(_TOLERANCE_SDS * self.score_sd, _MIN_SCORE_TOLERANCE_DB)
        return passes_from - 2, passes_from - 1, passes_from

    def motion_limit(self) -> float:
        """Return the motion logit below which a scan passes."""
        return self.motion + max(_TOLERANCE_SDS * self.motion_sd, _MIN_MOTION_TOLERANCE)


def _median_and_robust_sd(values: Sequence[float]) -> tuple[float, float]:
    median = float(np.median(values))
    return median, _MAD_TO_SD * float(np.median(np.abs(np.subtract(values, median))))


def _artefact_limit(severities: Sequence[Tensor]) -> float:
    """Return twice the severity that nine volumes in ten stay below, and at least the usual 1."""
    return max(2 * float(np.quantile([float(volume.max()) for volume in severities], 0.9)), 1)
