"""The sequence by which a model reads raw data: the one that was played, or else its own."""

from dataclasses import replace
from functools import cache

import numpy as np

from scantrial.data.formats.options import SequenceSource
from scantrial.data.formats.played import ExpectedSequence, PlayedReadouts
from scantrial.data.formats.pulseq import read_played_readouts
from scantrial.protocol.played import played_readouts
from scantrial.protocol.protocol import Protocol


def sequence_for(
    protocol: Protocol | None, seq: SequenceSource | None
) -> PlayedReadouts | ExpectedSequence | None:
    """Return what to read raw data by, as the option `seq` of `read_scan`.

    Args:
        protocol: the model's, if there is a model.
        seq: the sequence that the user says was played, if any.
    """
    if isinstance(seq, ExpectedSequence):
        return seq
    if seq is not None:
        played = seq if isinstance(seq, PlayedReadouts) else read_played_readouts(seq)
        return _on_matrix_of(protocol, played) if protocol else played
    if protocol is None:
        return None
    load = cache(lambda: _on_matrix_of(protocol, played_readouts(protocol)))
    return ExpectedSequence(load, has_trajectory=protocol.trajectory is not None)


def _on_matrix_of(protocol: Protocol, played: PlayedReadouts) -> PlayedReadouts:
    """Give readouts the protocol's matrix if they fit it. A short scan does not reveal its own."""
    ends = np.array([(path.min(axis=0), path.max(axis=0)) for path in played.paths])
    is_image = (played.label("NOISE") | played.label("NAV")) == 0
    kspace = (ends[played.path_index] + played.offsets[:, None])[is_image, :, :2]
    # An ADC's length is rounded up, so it may pass the edge of k-space by a few samples.
    if (np.abs(kspace).max(axis=(0, 1), initial=0) > np.divide(protocol.matrix, 2) + 4).any():
        return played
    shots = protocol.trajectory.coordinates.shape if protocol.trajectory else None
    is_same_length = shots is not None and bool((played.lengths[is_image] == shots[0]).all())
    line_count = len(np.unique(played.label("LIN")[is_image]))
    is_trajectory = shots is not None and is_same_length and line_count == shots[1]
    return replace(
        played,
        matrix=played.matrix or protocol.matrix,
        keeps_trajectory=played.keeps_trajectory or is_trajectory,
    )
