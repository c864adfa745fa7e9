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
from scantrial.data.scan import MAX_SAMPLES, Scan

MAX_READOUTS = 5_000_000


def _flag_mask(*numbers: int) -> int:
    """Return the bits of these flags, which ISMRMRD numbers from 1."""
    return sum(1 << (number - 1) for number in numbers)


LAST_IN_SLICE = _flag_mask(8)
NOISE = _flag_mask(19)
_CALIBRATION = _flag_mask(20)
_CALIBRATION_AND_IMAGE = _flag_mask(21)
_REVERSE = _flag_mask(22)
# Navigators, phase correction, feedback, dummy scans, surface-coil correction, phase stabilisation
_NOT_IMAGE = NOISE | _flag_mask(23, 24, 26, 27, 28, 29, 30, 31)


class Records(NamedTuple):
    """Each readout's header, and its samples and coordinates as buffers of float32."""

    head: NDArray[np.void]
    data: Sequence[Any]
    traj: Sequence[Any]


def is_image(flags: Any, space: Any) -> Any:
    """Return whether readouts belong in the image, from their flags and encoding spaces.

    The arguments are integers for one readout, or arrays for several.
    """
    is_not_only_calibration = (flags & (_CALIBRATION | _CALIBRATION_AND_IMAGE)) != _CALIBRATION
    return _is_image_or_calibration(flags, space) & is_not_only_calibration


def _is_image_or_calibration(flags: Any, space: Any) -> Any:
    return ((flags & _NOT_IMAGE) == 0) & (space == 0)


def read_header(group: h5py.Group) -> bytes:
    """Return a group's XML header."""
    return group["xml"][0] if group["xml"].shape else group["xml"][()]


def read(group: h5py.Group, options: ReadOptions) -> Scan:
    encoding = EncodingSpace.from_xml(read_header(group))
    return assemble_scan(read_records(group), encoding, options.get("trajectory_units"))


def read_records(group: h5py.Group) -> Records:
    """Read all the readouts of a group."""
    if len(group["data"]) > MAX_READOUTS or group.file.id.get_filesize() > 12 * MAX_SAMPLES:
        raise InputError(f"it is over the limit of {MAX_READOUTS:,} readouts or 12 GB. Split it.")
    records = group["data"][:]  # in one read: one at a time is about 50 times slower
    return Records(records["head"], records["data"], records["traj"])


def assemble_scan(
    records: Records, encoding: EncodingSpace, trajectory_units: str | None = None
) -> Scan:
    """Assemble the image readouts into a scan, with any calibration lines beside them."""
    flags, space = records.head["flags"], records.head["encoding_space_ref"]
    usable, imaging = _is_image_or_calibration(flags, space), is_image(flags, space)
    if not imaging.any():
        raise InputError("it holds no image readouts, only noise or calibration. Give the scan.")
    scan = assemble(select_readouts(records, imaging), encoding, trajectory_units)
    if (usable & ~imaging).any():
        reference = usable & ((flags & (_CALIBRATION | _CALIBRATION_AND_IMAGE)) > 0)
        scan = with_calibration(scan, select_readouts(records, reference), encoding)
    return replace(scan, format="ismrmrd")


def select_readouts(records: Records, chosen: NDArray[np.bool_]) -> Readouts:
    """Describe the chosen records as `assemble` takes them. Noise comes from all the records."""
    head, data, trajectories = records
    flags, channels = head["flags"], head["active_channels"].tolist()
    rows = np.flatnonzero(chosen).tolist()
    if not chosen.all():
        head = head[chosen]

    def read_samples(row: int) -> Samples:
        return np.frombuffer(data[row], "<c8").reshape(channels[row], -1)

    def read_joined(first: int, stop: int) -> NDArray[np.complex64]:
        return np.frombuffer(bytearray().join([data[row] for row in rows[first:stop]]), "<c8")

    def read_trajectory(index: int) -> NDArray[np.float32]:
        return np.frombuffer(trajectories[rows[index]], "<f4").reshape(length[index], -1)

    def read_counters(*names: str) -> Ints:
        return np.stack([head["idx"][name] for name in names], axis=1).astype(np.int64)

    length = head["number_of_samples"].astype(np.int64)
    has_trajectory = head["trajectory_dimensions"].min() >= 2
    directions = [head[name] for name in ("read_dir", "phase_dir", "slice_dir")]
    return Readouts(
        read_samples=lambda index: read_samples(rows[index]),
        coils=head["active_channels"].astype(np.int64),
        length=length,
        centre=head["center_sample"].astype(np.int64),
        discard=np.stack([head["discard_pre"], head["discard_post"]], axis=1).astype(np.int64),
        is_reversed=(head["flags"] & _REVERSE) > 0,
        line=read_counters("kspace_encode_step_1")[:, 0],
        partition=read_counters("kspace_encode_step_2")[:, 0],
        slice=read_counters("slice")[:, 0],
        contrast=read_counters("contrast", "set"),
        frame=read_counters("repetition", "phase"),
        repeat=read_counters("average", "segment"),
        position=head["position"].astype(float),
        directions=np.stack(directions, axis=1).astype(float),
        noise=[read_samples(row) for row in np.flatnonzero(flags & NOISE).tolist()],
        read_trajectory=read_trajectory if has_trajectory else None,
        read_joined=read_joined,
    )
