"""Chooses which images the server's quality gate sees, and what they are judged against."""

import numpy as np
from numpy.typing import NDArray

from scantrial.data.scan import Scan
from scantrial.models.card import ModelCard
from scantrial.quality.kspace import survey_protocol
from scantrial.quality.kspace_artefacts import find_kspace_artefacts
from scantrial.quality.model import QualityModel
from scantrial.quality.verdicts import judge
from scantrial.report.quality import Assessment
from scantrial.simulation.preparation import prepare

# What the operator is told, for each reason that a scan can fail.
RESCAN_ADVICE = {
    "noise": "The images are too noisy. Check the coil, and scan again.",
    "motion": "The patient seems to have moved. Scan again.",
    "resolution": "The images are blurred. Check the matrix and any filter, and scan again.",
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
    "aliasing": (
        "The images are aliased by gaps in k-space. Send the scanner's own images, or measure "
        "more lines or shots, and scan again."
    ),
}
_NO_BASELINE_NOTE = (
    "The model has no record of what its {} should score with this quality model, so {}. "
    "To get that record, run the study in a new folder and serve its final model."
)


def assess_for_model(
    quality_model: QualityModel,
    card: ModelCard,
    volume: NDArray[np.float32],
    scan: Scan,
    oriented: Scan,
) -> tuple[Assessment, list[str]]:
    """Judge a scan that a model is about to read, against the model's baseline if it has one.

    Args:
        card: the served model's card, which holds its protocol and its baseline.
        volume: (slices, rows, columns) the model's own image of the scan's first frame. That is
            what its baseline was fitted to.
        scan: as it arrived, with its slices in the volume's order.
        oriented: the same scan in the model's orientation.

    Returns:
        The assessment, and notes for the operator on what could not be judged.
    """
    protocol = card.protocol
    baseline = card.quality if card.quality_edition == quality_model.edition else None
    is_short = protocol != protocol.fully_sampled()
    metrics = quality_model.measure(volume, is_2d=not protocol.partitions)
    if not scan.simulated:  # Otherwise it arrived as images.
        metrics = metrics._replace(
            kspace=survey_protocol(prepare(oriented, protocol, as_acquired=True), protocol),
            kspace_artefacts=find_kspace_artefacts(scan, range(scan.kspace.shape[1])),
        )
    notes = []
    if baseline is None:
        ruler_note = "noise was judged by the ruler" + (
            ", and motion not at all" if is_short else ""
        )
        notes.append(_NO_BASELINE_NOTE.format("images", ruler_note))
    elif is_short and baseline.kspace is None and not protocol.partitions:
        notes.append(_NO_BASELINE_NOTE.format("samples", "only their images were judged"))
    return judge(metrics, quality_model.ruler, baseline, is_short), notes
