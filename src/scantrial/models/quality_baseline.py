"""Records what one acquisition's scans ordinarily score, as a baseline for its later scans."""

from typing import Literal

from pydantic import Field, PositiveFloat

from scantrial.base.settings import Settings

MotionTrace = Literal["shot_shift", "half_shift", "ghosting", "phase_steps"]

_TOLERANCE_SDS = 2.5
_MIN_SCORE_TOLERANCE_DB = 3
_MIN_MOTION_TOLERANCE = 1  # in logits


class KspaceBaseline(Settings):
    """What one acquisition's samples ordinarily show.

    Attributes:
        snr_db: their median SNR.
        snr_fails_below: the SNR in dB below which a scan fails.
        motion_limits: the size from which each trace of motion fails a scan.
    """

    snr_db: float
    snr_fails_below: float
    motion_limits: dict[MotionTrace, PositiveFloat]


class QualityBaseline(Settings):
    """The quality baseline of one acquisition, from `QualityModel.expect`.

    A short scan's blur raises its noise score, and its aliasing looks like motion or an artefact,
    so a ruler says little about it. Against this baseline, it fails for being clearly worse than
    other scans of the same acquisition. A baseline holds only for the quality model that made it.

    Attributes:
        score: the median noise score less `blur_penalty_db`, by which acquisitions can be compared.
        score_sd: the noise score's robust SD between patients.
        motion, motion_sd: the motion logit's median and robust SD.
        zipper_limit, ghost_limit, wrap_around_limit, aliasing_limit: the severity from which each
            artefact is reported.
        resolution: the width of the finest detail down and across, in pixels, that nine scans in
            ten reach.
        blur_penalty_db: what the loss of edge contrast costs the score, if a reference showed it.
        kspace: what the samples ordinarily show, if there were any.
    """

    score: float
    score_sd: float = Field(ge=0)
    motion: float
    motion_sd: float = Field(ge=0)
    zipper_limit: float | None = Field(None, ge=1)
    ghost_limit: float | None = Field(None, ge=1)
    wrap_around_limit: float | None = Field(None, ge=1)
    aliasing_limit: float | None = Field(None, ge=1)
    resolution: tuple[PositiveFloat, PositiveFloat] | None = None
    blur_penalty_db: float = Field(0, ge=0)
    kspace: KspaceBaseline | None = None

    @property
    def noise_score(self) -> float:
        """The median noise score, which blur raises."""
        return self.score + self.blur_penalty_db

    def score_limits(self) -> tuple[float, float, float]:
        """Return the score below which a scan fails, the pass mark, and the score that passes."""
        tolerance_db = max(_TOLERANCE_SDS * self.score_sd, _MIN_SCORE_TOLERANCE_DB)
        passes_from = self.noise_score - tolerance_db
        return passes_from - 2, passes_from - 1, passes_from

    def motion_limit(self) -> float:
        """Return the motion logit below which a scan passes."""
        return self.motion + max(_TOLERANCE_SDS * self.motion_sd, _MIN_MOTION_TOLERANCE)
