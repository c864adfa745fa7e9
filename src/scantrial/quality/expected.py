"""What one acquisition's images ordinarily score."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import Field
from torch import Tensor

from scantrial.base.settings import Settings
from scantrial.quality.artefacts import Severities

_MAD_TO_SD = 1.4826


class Expected(Settings):
    """The median and the robust SD between patients, of the score and of the motion's logit.

    A short scan's blur raises its score and its aliasing looks like motion, so the ruler says
    little of it. Against this, it fails for being clearly worse than its like.
    `QualityModel.expect` fits one, which holds for that model only.

    Its aliasing and streaks can also look like a zipper, a ghost or wrap-around, so each of those
    has a limit: the severity from which it is reported. An artefact with no limit is not judged.
    """

    score: float
    score_sd: float = Field(ge=0)
    motion: float
    motion_sd: float = Field(ge=0)
    zipper_limit: float | None = Field(None, ge=1)
    ghost_limit: float | None = Field(None, ge=1)
    wrap_around_limit: float | None = Field(None, ge=1)

    @classmethod
    def of(
        cls, scores: Sequence[float], logits: Sequence[float], artefacts: Sequence[Severities]
    ) -> Self:
        """From each volume's own. A few bad scans among them change little."""
        both = np.array([scores, logits])
        medians = np.median(both, axis=1)
        spreads = _MAD_TO_SD * np.median(np.abs(both - medians[:, None]), axis=1)
        return cls(
            score=medians[0],
            score_sd=spreads[0],
            motion=medians[1],
            motion_sd=spreads[1],
            zipper_limit=_artefact_limit([volume.zipper for volume in artefacts]),
            ghost_limit=_artefact_limit([volume.ghost for volume in artefacts]),
            wrap_around_limit=_artefact_limit([volume.wrap_around for volume in artefacts]),
        )

    def score_limits(self) -> tuple[float, float, float]:
        """Where fail ends, the pass mark, and where pass begins."""
        passes_from = self.score - max(2.5 * self.score_sd, 3)
        return passes_from - 2, passes_from - 1, passes_from

    def motion_limit(self) -> float:
        """The logit up to which motion is ordinary."""
        return self.motion + max(2.5 * self.motion_sd, 1)


def _artefact_limit(severities: Sequence[Tensor]) -> float:
    """Return twice the severity that nine volumes in ten stay below, and at least the usual 1."""
    return max(2 * float(np.quantile([float(volume.max()) for volume in severities], 0.9)), 1)
