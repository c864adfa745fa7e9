"""ISMRMRD raw data, from a file or a stream."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.formats.options import ReadOptions
from scantrial.data.formats.readouts import Ints, Readouts, Samples, assemble, with_calibration
from scantrial.data.scan import MOST_SAMPLES, Scan

MOST_READOUTS = 5_000_000


def _flags(*numbers: int) -> int:
    return sum(1 << (number - 1) for number in numbers)


LAST_IN_SLICE, NOISE = _flags(8), _flags(19)
_CALIBRATION, _CALIBRATION_AND_IMAGE, _REVERSE = (_flags(n) for n in (20, 21, 22))
# Navigators, phase correction, feedback, dummy scans, surface-coil correction, phase stabilisation
_NOT_IMAGE = NOISE | _flags(23, 24, 26, 27, 28, 29, 30, 31)


class Records(NamedTuple):
    """Each readout's header, and its samples and coordinates as buffers of float32."""

    head: NDArray[np.void]
    data: Sequence[Any]
    traj: Sequence[Any]


def is_image(flags: Any, space: Any) -> Any:
    """Whether a readout belongs in the image, from its flags and encoding space. Takes arrays."""
    alone = (flags & (_CALIBRATION | _CALIBRATION_AND_IMAGE)) == _CALIBRATION
    return _is_usable(flags, space) > alone


def _is_usable(flags: Any, space: Any) -> Any:
    return ((flags & _NOT_IMAGE) == 0) & (space == 0)


def header_of(group: h5py.Group) -> bytes:
    return group["xml"][0] if group["xml"].shape else group["xml"][()]


def read(group: h5py.Group, options: ReadOptions) -> Scan:
    encoding = EncodingSpace.from_xml(header_of(group))
    return scan_of(records_of(group), encoding, options.get("trajectory_units"))


def records_of(group: h5py.Group) -> Records:
    if len(group["data"]) > MOST_READOUTS or group.file.id.get_filesize() > 12 * MOST_SAMPLES:
        raise InputError(f"it is over the limit of {MOST_READOUTS:,} readouts or 12 GB. Split it.")
    records = group["data"][:]  # in one read: one at a time is about 50 times slower
    return Records(records["head"], records["data"], records["traj"])


def scan_of(records: Records, encoding: EncodingSpace, trajectory_units: str | None = None) -> Scan:
    flags, space = records.head["flags"], records.head["encoding_space_ref"]
    usable, imaging = _is_usable(flags, space), is_image(flags, space)
    if not imaging.any():
        raise InputError("it holds no image readouts, only noise or calibration. Give the scan.")
    scan = assemble(readouts_of(records, imaging), encoding, trajectory_units)
    if (usable & ~imaging).any():
        reference = usable & ((flags & (_CALIBRATION | _CALIBRATION_AND_IMAGE)) > 0)
        scan = with_calibration(scan, readouts_of(records, reference), encoding)
    return replace(scan, format="ismrmrd")


def readouts_of(records: Records, chosen: NDArray[np.bool_]) -> Readouts:
    head, data, trajectories = records
    flags, channels = head["flags"], head["active_channels"].tolist()
    rows, head = np.flatnonzero(chosen).tolist(), head if chosen.all() else head[chosen]

    def samples(row: int) -> Samples:
        return np.frombuffer(data[row], "<c8").reshape(channels[row], -1)

    def joined(first: int, stop: int) -> NDArray[np.complex64]:
        return np.frombuffer(bytearray().join([data[row] for row in rows[first:stop]]), "<c8")

    def places(index: int) -> NDArray[np.float32]:
        return np.frombuffer(trajectories[rows[index]], "<f4").reshape(length[index], -1)

    def counters(*names: str) -> Ints:
        return np.stack([head["idx"][name] for name in names], axis=1).astype(np.int64)

    length = head["number_of_samples"].astype(np.int64)
    has_trajectory = head["trajectory_dimensions"].min() >= 2
    directions = [head[name] for name in ("read_dir", "phase_dir", "slice_dir")]
    return Readouts(
        samples=lambda index: samples(rows[index]),
        coils=head["active_channels"].astype(np.int64),
        length=length,
        centre=head["center_sample"].astype(np.int64),
        discard=np.stack([head["discard_pre"], head["discard_post"]], axis=1).astype(np.int64),
        backwards=(head["flags"] & _REVERSE) > 0,
        line=counters("kspace_encode_step_1")[:, 0],
        partition=counters("kspace_encode_step_2")[:, 0],
        slice=counters("slice")[:, 0],
        contrast=counters("contrast", "set"),
        frame=counters("repetition", "phase"),
        repeat=counters("average", "segment"),
        position=head["position"].astype(float),
        directions=np.stack(directions, axis=1).astype(float),
        noise=[samples(row) for row in np.flatnonzero(flags & NOISE).tolist()],
        trajectory=places if has_trajectory else None,
        joined=joined,
    )
