"""Which images the quality model sees, and what they are held against."""

import numpy as np
import torch
from numpy.typing import NDArray

from scantrial.data.formats.pictures import Images
from scantrial.data.scan import Scan
from scantrial.quality.model import QualityModel
from scantrial.quality.verdicts import judged
from scantrial.report.quality import Assessment
from scantrial.trial.model import ModelCard

FAILURES = {
    "noise": "The images are too noisy. Check the coil, and scan again.",
    "motion": "The patient seems to have moved. Scan again.",
    "no anatomy": "The images show no anatomy. Check the coil and the planning, and scan again.",
}
_NO_RECORD = (
    "The model has no record of what its images should score with this quality model, so {}. "
    "A new run's final model has."
)
_STILL = -20.0  # a logit


def alone(gate: QualityModel, images: Images) -> Assessment:
    """As `quality score` judges a file."""
    return gate.assess(images[:, 0, 0] if images.shape[1:3] == (1, 1) else Scan.from_image(images))


def before_model(
    gate: QualityModel, card: ModelCard, volume: NDArray[np.float32]
) -> tuple[Assessment, list[str]]:
    """The verdict and any notes, for the model's own image of its first frame, as its record is."""
    if card.quality and card.quality_edition == gate.edition:
        return gate.assess(volume, card.quality), []
    if card.acquisition == card.acquisition.full:
        return gate.assess(volume), [_NO_RECORD.format("they were judged by the ruler")]
    # A short scan's aliasing and ringing would be taken for motion.
    measures = gate.measure(volume)
    still = measures._replace(logits=torch.full_like(measures.logits, _STILL))
    note = _NO_RECORD.format("noise was judged by the ruler, and motion not at all")
    return judged(still, gate.ruler, None), [note]
