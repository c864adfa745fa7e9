"""A model's sampling, for the scanner."""

from pathlib import Path

import pandas as pd
from pydantic import BaseModel

from scantrial.base.errors import InputError, prefix_errors
from scantrial.base.files import PathLike, check_output, refuse_replacing_inputs
from scantrial.base.tables import write_table
from scantrial.data.orientation import plane_of
from scantrial.models.card import ModelCard
from scantrial.models.model import Model
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.trajectory_files import coordinates_table
from scantrial.trial.protocols import find_protocol
from scantrial.trial.run_folder import TABLES

_UNSIMULATED = (
    " Its study stated no sequence, so the trial did not simulate this one's contrast, and the "
    "model may not read its images."
)
_USUAL_ORIENTATIONS = {"right-left": "PLS", "anterior-posterior": "LPS", "head-feet": "PSL"}
_DIRECTIONS = {"L": "left", "R": "right", "A": "front", "P": "back", "S": "head", "I": "feet"}


class Export(BaseModel):
    """What was written. The figures of a sequence are measured on the file, read back.

    Attributes:
        orientation: how to prescribe the scan.
    """

    shots: int
    sequence: dict[str, object] | None = None
    verified: dict[str, float] | None = None
    orientation: str | None = None
    caution: str | None = None


def export(model: Model | PathLike, out: PathLike, *, force: bool = False) -> Export:
    """Write a whole scan as Pulseq (`.seq`), or its lines or coordinates as `.csv`.

    Args:
        model: a model, a protocol file or a DICOM series. A run's folder stands for the model of
            its shortest scan: the quickest arm that was shown to be non-inferior.
    """
    check_output(out, force, (".seq", ".csv"))
    source, path = "The model" if isinstance(model, Model) else model, Path(out)
    card: ModelCard | None
    if isinstance(model, Model):
        protocol, card = model.card.protocol, model.card
    else:
        refuse_replacing_inputs([out], [Path(model) / name for name in TABLES])
        _, protocol, card = find_protocol(Path(model))
    if path.suffix.lower() == ".csv":
        write_table(path, _sampling_table(protocol))
        return Export(shots=protocol.readouts)
    if protocol.is_cine:
        raise InputError(
            f"{source} reads a cine, which needs a sequence gated by the heartbeat. Export its "
            "sampling as .csv."
        )
    if len(protocol.contrasts) > 1:
        raise InputError(
            f"{source} reads several contrasts, and each needs a sequence of its own. Export its "
            "sampling as .csv."
        )
    from scantrial.protocol.pulseq import CAUTION, write_pulseq  # pypulseq is slow to import.

    orientation = _describe_orientation(protocol, card)
    with prefix_errors(source):
        verified = write_pulseq(path, protocol, orientation)
    played = {"echo_train": protocol.schedule().trains.echoes}
    stated = protocol.sequence.model_dump(exclude_none=True) | played
    timing = protocol.timing().model_dump(include={"tr_ms", "te_ms", "passes"})
    return Export(
        shots=protocol.readouts,
        sequence={"kind": protocol.sequence.family} | stated | timing,
        verified=verified.model_dump(),
        orientation=orientation,
        caution=CAUTION + (_UNSIMULATED if card and not protocol.signal_model else ""),
    )


def _describe_orientation(protocol: Protocol, card: ModelCard | None) -> str:
    """Say where the sequence's axes should point: as the training scans' did, or else as usual."""
    training = card.training_scans if card else None
    usual = _USUAL_ORIENTATIONS[protocol.sequence.phase_direction or "right-left"]
    codes = next(iter(training.geometry.orientations if training else []), usual)
    read, phase, slices = (_DIRECTIONS[code] for code in codes)
    return (
        f"Prescribe {plane_of(codes)} slices, with the readout (x) towards the patient's {read}, "
        f"the phase encoding (y) towards the {phase}, and the slices (z) towards the {slices}."
    )


def _sampling_table(protocol: Protocol) -> pd.DataFrame:
    if protocol.trajectory:
        return coordinates_table(protocol.trajectory.coordinates)
    if protocol.partitions:
        rows_of_mask, partitions = protocol.slab_mask().nonzero()
        offsets = partitions - protocol.sequence.partitions // 2
        return pd.DataFrame({"line": protocol.masks[0][rows_of_mask], "partition": offsets})
    rows = [
        (contrast, frame, line)
        for contrast, masks in zip(protocol.contrasts, protocol.lines, strict=True)
        for frame, mask in enumerate(masks)
        for line in mask
    ]
    is_needed = [len(protocol.contrasts) > 1, protocol.is_cine, True]
    return pd.DataFrame(rows, columns=["contrast", "frame", "line"]).loc[:, is_needed]
