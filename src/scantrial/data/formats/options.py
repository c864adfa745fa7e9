"""What a user can say about a file that does not say it itself."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike
from scantrial.data.formats.played import ExpectedSequence, PlayedReadouts

SequenceSource = PathLike | PlayedReadouts | ExpectedSequence


class ReadOptions(TypedDict, total=False):
    """Each is needed only where a file is ambiguous, and the error then names it.

    Attributes:
        axes: a bare array's axes in order, such as "slice,coil,readout,phase".
        domain: whether a bare array holds "kspace" or an "image".
        part: which variable of a `.mat` file, series of a DICOM folder, or scan of a raw file.
        trajectory_units: the units of a stored trajectory.
        seq: the Pulseq file that raw data were acquired with, or its readouts.
    """

    axes: str | Sequence[str] | None
    domain: str | None
    part: str | None
    trajectory_units: str | None
    seq: SequenceSource | None


def identify_sequence(seq: SequenceSource) -> str:
    """Return a hash that changes with a sequence, so that an import knows when to read anew."""
    if isinstance(seq, ExpectedSequence):
        seq = seq.load()
    if not isinstance(seq, PlayedReadouts):
        if not Path(seq).is_file():
            raise InputError(f"{seq} does not exist. Give --seq the Pulseq file that was played.")
        return hashlib.sha256(Path(seq).read_bytes()).hexdigest()
    content = hashlib.sha256(repr((seq.fov_mm, seq.slice_mm, seq.matrix, *seq.labels)).encode())
    arrays = [*seq.paths, seq.path_index, seq.offsets, seq.slice_position_mm, *seq.labels.values()]
    for array in arrays:
        content.update(np.ascontiguousarray(array).data)
    return content.hexdigest()
