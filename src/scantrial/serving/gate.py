"""Chooses which images the server's quality gate sees, and what they are judged against."""

import numpy as np
import torch
from numpy.typing import NDArray

from scantrial.data.formats.pictures import Images
from scantrial.data.scan import Scan
from scantrial.models.card import ModelCard
from scantrial.quality.model import QualityModel
from scantrial.quality.verdicts import ArtefactLimits, judge
from scantrial.report.quality import Assessment

# What the operator is told, for each reason that a scan can fail.
RESCAN_ADVICE = {
    "noise": "The images are too noisy. Check the coil, and scan again.",
    "motion": "The patient seems to have moved. Scan again.",
    "no anatomy": "The images show no anatomy. Check the coil and the planning, and scan again.",
    "spike": (
        "The images are striped by a spike in k-space. Look for loose metal or a loose "
        "cable, and scan again."
    ),
    "zipper": (
        "A zipper of radio interference crosses the images. Close the door, switch off "
        "devices in the room, and scan again."
    ),
    "blank slices": "Some slices are blank. Check the coil and the planning, and scan again.",
    "ghost": (
        "The images have a ghost: a shifted copy of the anatomy. Check for movement and "
        "for skipped lines, and scan again."
    ),
    "fold-over": (
        "The anatomy folds over on itself. Widen the field of view or send "
        "unfolded images, and scan again."
    ),
}
_NO_BASELINE_NOTE = (
    "The model has no record of what its images should score with this quality model, so {}. "
    "To get that record, run the study again and serve its final model."
)
_NO_ARTEFACT_LIMITS_NOTE = (
    "The model has no record of its own aliasing, so ghosts, fold-over and zippers were not "
    "judged. To get that record, run the study in a new folder and serve its final model."
)
_NO_MOTION_LOGIT = -20.0


def assess_without_model(quality_model: QualityModel, images: Images) -> Assessment:
    """Judge a scan on a server that has no model, as `scantrial quality score` judges a file.

    Args:
        images: (slices, contrasts, frames, rows, columns) magnitudes.
    """
    is_one_volume = images.shape[1:3] == (1, 1)
    return quality_model.assess(images[:, 0, 0] if is_one_volume else Scan.from_image(images))


def assess_for_model(
    quality_model: QualityModel, card: ModelCard, volume: NDArray[np.float32]
) -> tuple[Assessment, list[str]]:
    """Judge a scan that a model is about to read, against the model's baseline if it has one.

    Args:
        card: the served model's card, which holds its protocol and its baseline.
        volume: (slices, rows, columns) the model's own image of the scan's first frame. That is
            what its baseline was fitted to.

    Returns:
        The assessment, and notes for the operator on what could not be judged.
    """
    baseline = card.quality if card.quality_edition == quality_model.edition else None
    is_full_scan = card.protocol == card.protocol.fully_sampled()
    metrics = quality_model.measure(volume)
    notes = []
    if baseline is None and is_full_scan:
        notes.append(_NO_BASELINE_NOTE.format("they were judged by the ruler"))
    elif baseline is None:
        # A short scan's aliasing and ringing would be taken for motion.
        no_motion = torch.full_like(metrics.motion_logits, _NO_MOTION_LOGIT)
        metrics = metrics._replace(motion_logits=no_motion)
        notes.append(
            _NO_BASELINE_NOTE.format("noise was judged by the ruler, and motion not at all")
        )

    if baseline and baseline.ghost_limit is not None:
        artefact_limits = ArtefactLimits.from_baseline(baseline)
    elif is_full_scan:
        artefact_limits = ArtefactLimits()
    else:
        artefact_limits = ArtefactLimits(zipper=None, ghost=None, wrap_around=None)
        notes.append(_NO_ARTEFACT_LIMITS_NOTE)
    return judge(metrics, quality_model.ruler, baseline, artefact_limits), notes
