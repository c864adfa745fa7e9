"""Readouts with MRD's headers, which is the form that all raw data take: twix files too."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scantrial.data.formats.readouts import Ints, Readouts, Samples, rank_rows

LINE, PARTITION = "kspace_encode_step_1", "kspace_encode_step_2"
DIRECTIONS = ("read_dir", "phase_dir", "slice_dir")
IMAGE_COUNTERS = ("slice", "contrast", "set", "repetition", "phase")  # those that tell images apart
# Siemens' converter puts the counters of the central line and partition among the user's.
CENTRE_COUNTERS = slice(5, 7)


def _flag_mask(*numbers: int) -> int:
    """Return the bits of these flags, which ISMRMRD numbers from 1."""
    return sum(1 << (number - 1) for number in numbers)


LAST_IN_SLICE = _flag_mask(8)
NOISE = _flag_mask(19)
CALIBRATION = _flag_mask(20)
CALIBRATION_AND_IMAGE = _flag_mask(21)
REVERSE = _flag_mask(22)
PHASE_CORRECTION = _flag_mask(24)
NAVIGATOR = _flag_mask(23)
DUMMY = _flag_mask(27)
# The others are feedback, surface-coil correction and phase stabilisation.
NOT_LINES = NOISE | NAVIGATOR | PHASE_CORRECTION | DUMMY | _flag_mask(26, 28, 29, 30, 31)


class Records(NamedTuple):
    """Each readout's header, and its samples and coordinates as buffers of float32."""

    head: NDArray[np.void]
    data: Sequence[Any]
    traj: Sequence[Any]

    def read_samples(self, row: int) -> Samples:
        """Return a readout's (coils, samples)."""
        return np.frombuffer(self.data[row], "<c8").reshape(self.head["active_channels"][row], -1)

    def read_trajectory(self, row: int) -> NDArray[np.float32]:
        """Return a readout's stored coordinates (samples, dimensions)."""
        return np.frombuffer(self.traj[row], "<f4").reshape(self.head["number_of_samples"][row], -1)

    @property
    def is_image(self) -> NDArray[np.bool_]:
        """(readouts,) whether each belongs in the image."""
        return is_image(self.head["flags"], self.head["encoding_space_ref"])

    @property
    def is_calibration(self) -> NDArray[np.bool_]:
        """(readouts,) whether each is a reference line for parallel imaging."""
        flags = self.head["flags"]
        return ((flags & NOT_LINES) == 0) & ((flags & (CALIBRATION | CALIBRATION_AND_IMAGE)) > 0)


def is_image(flags: Any, space: Any) -> Any:
    """Return whether readouts belong in the image, from their flags and encoding spaces.

    The arguments are integers for one readout, or arrays for several.
    """
    is_not_only_calibration = (flags & (CALIBRATION | CALIBRATION_AND_IMAGE)) != CALIBRATION
    return ((flags & NOT_LINES) == 0) & (space == 0) & is_not_only_calibration


def rank_counters(heads: NDArray[np.void], *names: str) -> Ints:
    """Number the distinct combinations of some loop counters from 0, in order."""
    return rank_rows(np.column_stack([heads["idx"][name] for name in names]).astype(np.int64))


def select_readouts(records: Records, chosen: NDArray[np.bool_]) -> Readouts:
    """Describe the chosen records as `assemble` takes them. Noise comes from all the records."""
    head, data, _ = records
    flags, channels = head["flags"], head["active_channels"].tolist()
    rows = np.flatnonzero(chosen).tolist()
    if not chosen.all():
        head = head[chosen]

    def read_samples(row: int) -> Samples:
        return np.frombuffer(data[row], "<c8").reshape(channels[row], -1)

    def read_joined(first: int, stop: int) -> NDArray[np.complex64]:
        return np.frombuffer(bytearray().join([data[row] for row in rows[first:stop]]), "<c8")

    def read_counters(*names: str) -> Ints:
        return np.stack([head["idx"][name] for name in names], axis=1).astype(np.int64)

    def read_trajectory(index: int) -> NDArray[np.float32]:
        return records.read_trajectory(rows[index])

    has_trajectory = head["trajectory_dimensions"].min() >= 2
    user_counters = head["idx"]["user"].astype(np.int64)
    contrast, frame = read_counters("contrast", "set"), read_counters("repetition", "phase")
    if np.ptp(user_counters, axis=0).any():
        others = np.column_stack([contrast, frame, read_counters("slice", "average")])
        extra = _select_image_counters(user_counters, read_counters(LINE, PARTITION), others)
        contrast = np.column_stack([contrast, extra])
    return Readouts(
        read_samples=lambda index: read_samples(rows[index]),
        coils=head["active_channels"].astype(np.int64),
        length=head["number_of_samples"].astype(np.int64),
        centre=head["center_sample"].astype(np.int64),
        discard=np.stack([head["discard_pre"], head["discard_post"]], axis=1).astype(np.int64),
        is_reversed=(head["flags"] & REVERSE) > 0,
        line=read_counters(LINE)[:, 0],
        partition=read_counters(PARTITION)[:, 0],
        slice=read_counters("slice")[:, 0],
        contrast=contrast,
        frame=frame,
        repeat=read_counters("average", "segment"),
        position=head["position"].astype(float),
        directions=np.stack([head[name] for name in DIRECTIONS], axis=1).astype(float),
        noise=[read_samples(row) for row in np.flatnonzero(flags & NOISE).tolist()],
        read_trajectory=read_trajectory if has_trajectory else None,
        read_joined=read_joined,
        centre_counters=tuple(user_counters[0, CENTRE_COUNTERS].tolist()),
    )


def _select_image_counters(user_counters: Ints, steps: Ints, others: Ints) -> Ints:
    """Return (readouts,) ranks by those user counters that tell whole images apart.

    A sequence may count b-values or inversion times there, but also anything else.

    Args:
        steps: (readouts, 2) each one's line and partition.
        others: (readouts, counters) the standard counters that already tell images apart.
    """

    def count_distinct(*columns: Ints) -> int:
        return int(rank_rows(np.column_stack(columns)).max()) + 1

    ranks, step, image = np.zeros(len(steps), np.int64), rank_rows(steps), rank_rows(others)
    for counter in user_counters.T:
        is_whole = count_distinct(step, counter) == count_distinct(step) * count_distinct(counter)
        known = (image, step, ranks)
        if is_whole and step.any() and count_distinct(*known, counter) > count_distinct(*known):
            ranks = rank_rows(np.column_stack([ranks, counter]))
    return ranks
