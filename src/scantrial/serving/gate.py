"""Which images the quality model sees, and what they are held against."""

import numpy as np
import torch
from numpy.typing import NDArray

from scantrial.data.formats.pictures import Images
from scantrial.data.scan import Scan
from scantrial.quality.model import QualityModel
from scantrial.quality.verdicts import ArtefactLimits, judged
from scantrial.report.quality import Assessment
from scantrial.trial.model import ModelCard

FAILURES = {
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
_NO_RECORD = (
    "The model has no record of what its images should score with this quality model, so {}. "
    "A new run's final model has."
)
_NO_ARTEFACT_RECORD = (
    "The model has no record of its own aliasing, so ghosts, fold-over and zippers were not "
    "judged. A new run's final model has one."
)
_STILL = -20.0  # a logit


def alone(gate: QualityModel, images: Images) -> Assessment:
    """As `quality score` judges a file."""
    return gate.assess(images[:, 0, 0] if images.shape[1:3] == (1, 1) else Scan.from_image(images))


def before_model(
    gate: QualityModel, card: ModelCard, volume: NDArray[np.float32]
) -> tuple[Assessment, list[str]]:
    """The verdict and any notes, for the model's own image of its first frame, as its record is."""
    expected = card.quality if card.quality_edition == gate.edition else None
    is_full_scan = card.acquisition == card.acquisition.full
    measures, notes = gate.measure(volume), []
    if expected is None and is_full_scan:
        notes.append(_NO_RECORD.format("they were judged by the ruler"))
    elif expected is None:
        # A short scan's aliasing and ringing would be taken for motion.
        measures = measures._replace(logits=torch.full_like(measures.logits, _STILL))
        notes.append(_NO_RECORD.format("noise was judged by the ruler, and motion not at all"))

    if expected and expected.ghost_limit is not None:
        artefact_limits = ArtefactLimits.of(expected)
    elif is_full_scan:
        artefact_limits = ArtefactLimits()
    else:
        artefact_limits = ArtefactLimits(zipper=None, ghost=None, wrap_around=None)
        notes.append(_NO_ARTEFACT_RECORD)
    return judged(measures, gate.ruler, expected, artefact_limits), notes
