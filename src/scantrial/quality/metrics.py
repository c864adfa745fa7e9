"""Holds what is measured of a volume and of its samples, before any verdict."""

from typing import NamedTuple

from torch import Tensor

from scantrial.quality.artefacts import Severities
from scantrial.quality.kspace import KspaceMetrics
from scantrial.quality.kspace_artefacts import KspaceArtefacts


class QualityMetrics(NamedTuple):
    """What `QualityModel.measure` finds in one volume, and what its samples add.

    Attributes:
        scores: (slices,) the noise score, or NaN where there is no anatomy.
        motion_logits: (slices,) the logit that the patient moved, or NaN likewise.
        artefacts: the severity of each artefact.
        resolution: (2,) the width of the finest detail down and across, in pixels, or NaN.
        slices_overlap: whether neighbouring slices share their noise, as interpolated ones do.
        is_too_small: whether the matrix is too small to examine for artefacts and resolution.
        kspace, kspace_artefacts: what the samples show, if they were measured and examined.
    """

    scores: Tensor
    motion_logits: Tensor
    artefacts: Severities
    resolution: Tensor
    slices_overlap: bool
    is_too_small: bool
    kspace: KspaceMetrics | None = None
    kspace_artefacts: KspaceArtefacts | None = None

    @property
    def median_score(self) -> float:
        return float(self.scores.nanquantile(0.5))

    @property
    def median_motion_logit(self) -> float:
        return float(self.motion_logits.nanquantile(0.5))
