"""The readouts that a protocol's exported sequence plays, worked out without writing it."""

import numpy as np

from scantrial.base.errors import InputError
from scantrial.data.formats.played import PlayedReadouts
from scantrial.protocol.labels import ReadoutLabels
from scantrial.protocol.protocol import Protocol


def played_readouts(protocol: Protocol) -> PlayedReadouts:
    """Return every ADC of the Pulseq file that `export` writes for a protocol.

    Raises:
        InputError: if the protocol has no such file.
    """
    if len(protocol.masks) > 1:
        raise InputError("a cine, or a scan of several contrasts, is not exported as one sequence.")
    schedule, sequence, labels_of = protocol.schedule(), protocol.sequence, ReadoutLabels(protocol)
    shots = np.pad(protocol.coordinates(), ((0, 0), (0, 0), (0, 1))).swapaxes(0, 1)
    central_line = shots[0] * [1, 0, 0]
    paths = list(shots) if protocol.trajectory else [central_line, central_line[::-1]]
    # Each row has a path's index, the offset in ky and kz, the slice's position and the excitation.
    rows, labels = [(0, 0.0, 0, 0.0, -1)], [{"NOISE": 1}]
    trains = ((slot, blocks) for slot, blocks in schedule.blocks() if slot.train is not None)
    for excitation, (slot, blocks) in enumerate(trains):
        adcs = [block.adc for _, block in blocks if block.adc and slot.average is not None]
        for adc in adcs:
            is_line = adc.shot is not None and not protocol.trajectory
            path = (adc.shot or 0) if protocol.trajectory else int(adc.is_reversed)
            ky = float(shots[adc.shot or 0, 0, 1]) if is_line else 0
            kz = 0 if adc.shot is None else adc.partition - sequence.partitions // 2
            rows.append((path, ky, kz, 1000 * schedule.height_m(slot.slice), excitation))
            labels.append(labels_of(slot, adc))
    path_index, ky_offsets, kz_offsets, positions_mm, excitations = map(
        np.array, zip(*rows, strict=True)
    )
    timing = protocol.timing()
    times_ms = {"tr_ms": timing.tr_ms, "te_ms": timing.te_ms, "ti_ms": sequence.ti_ms}
    return PlayedReadouts(
        paths=paths,
        path_index=path_index,
        offsets=np.stack([0 * ky_offsets, ky_offsets, kz_offsets], axis=1),
        slice_position_mm=positions_mm,
        fov_mm=(*protocol.readout.fov_mm, sequence.stack_mm),
        labels={
            name: np.array([row.get(name, 0) for row in labels]) for name in labels[0] | labels[-1]
        },
        slice_mm=sequence.slice_mm,
        excitation=excitations,
        matrix=protocol.matrix,
        keeps_trajectory=protocol.trajectory is not None,
        settings={name: [time_ms] if time_ms else [] for name, time_ms in times_ms.items()},
    )
