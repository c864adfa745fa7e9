"""Records what one acquisition's images ordinarily score, as a baseline for its later scans."""

from pydantic import Field

from scantrial.base.settings import Settings

_TOLERANCE_SDS = 2.5
_MIN_SCORE_TOLERANCE_DB = 3
_MIN_MOTION_TOLERANCE = 1  # in logits


class QualityBaseline(Settings):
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

    def score_limits(self) -> tuple[float, float, float]:
        """Return the score below which a scan fails, the pass mark, and the score that passes."""
        passes_from = self.score - max(_TOLERANCE_SDS * self.score_sd, _MIN_SCORE_TOLERANCE_DB)
        return passes_from - 2, passes_from - 1, passes_from

    def motion_limit(self) -> float:
        """Return the motion logit below which a scan passes."""
        return self.motion + max(_TOLERANCE_SDS * self.motion_sd, _MIN_MOTION_TOLERANCE)
