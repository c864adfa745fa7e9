"""A protocol: all that an operator sets. It drives the simulation, the scan time and the export."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from statistics import median_high, median_low
from typing import Self

import numpy as np
from pydantic import BaseModel

from scantrial.base.errors import InputError
from scantrial.data.scan import Scan
from scantrial.protocol.coils import CoilArray
from scantrial.protocol.gradients import RASTER_S, Coordinates, Readout
from scantrial.protocol.imperfections import Imperfections
from scantrial.protocol.masks import Mask
from scantrial.protocol.scanner import Scanner
from scantrial.protocol.schedule import Schedule
from scantrial.protocol.sequence import PulseSequence, ScanTiming
from scantrial.protocol.trajectories import Trajectory

_MIN_MATRIX, _MAX_MATRIX = 8, 4096


class Protocol(BaseModel, frozen=True):
    """A scanner, a sequence, and the lines or the trajectory of each contrast and frame.

    It is plain data: it reads no file and holds no tensor. A line is named by its offset from the
    centre of k-space. A scan on another matrix is cropped or zero-padded in k-space, which keeps
    its field of view.

    Attributes:
        matrix: the samples along the readout, and the lines of the image.
        available: the first and the last line of a full scan.
        lines: `lines[contrast][frame]` is a sorted mask. A cine has several frames, each of which
            is the scan's nearest in the heartbeat.
        trajectory: if present, every contrast and frame is measured along it, in place of `lines`.
        contrasts: the name or index of each contrast in a scan. None is a scan's only one.
        frame: the frame to read from a scan that has several, if this is not a cine.
        coils: the receive array, if it is not the one that the scans were measured with.
        sequence: the timing and the geometry, which all contrasts share.
    """

    matrix: tuple[int, int]
    available: tuple[int, int]
    lines: tuple[tuple[tuple[int, ...], ...], ...]
    trajectory: Trajectory | None = None
    contrasts: tuple[str | int | None, ...] = (None,)
    frame: int | None = None
    coils: CoilArray | None = None
    scanner: Scanner = Scanner()
    sequence: PulseSequence = PulseSequence()
    imperfections: Imperfections | None = None

    @property
    def frames(self) -> int:
        return len(self.lines[0])

    @property
    def is_cine(self) -> bool:
        return self.frames > 1

    @property
    def available_lines(self) -> Mask:
        return np.arange(self.available[0], self.available[1] + 1)

    @property
    def masks(self) -> list[Mask]:
        """The lines of each image: the first contrast's frames, then the second's, and so on."""
        return [np.array(mask) for mask in chain.from_iterable(self.lines)]

    @property
    def readouts(self) -> int:
        """The lines or shots of one slice, over all contrasts and frames."""
        return sum(self.trajectory.shots if self.trajectory else len(mask) for mask in self.masks)

    @property
    def simulates_coils(self) -> bool:
        return self.coils is not None and not self.coils.mixes

    def with_masks(self, masks: Sequence[Mask]) -> Self:
        """Return the Cartesian protocol with these masks, in the order of `masks`.

        A shorter list repeats, so one mask serves every image, and a cine's serve every contrast.
        """
        lines = tuple(
            tuple(
                tuple(masks[(contrast * self.frames + frame) % len(masks)].tolist())
                for frame in range(self.frames)
            )
            for contrast in range(len(self.contrasts))
        )
        return self.model_copy(update={"lines": lines, "trajectory": None})

    def with_trajectory(self, coordinates: Coordinates) -> Self:
        """Return the protocol along (samples, shots, 2) in cycles/FOV. Its echo does not move."""
        echo = self.trajectory.echo if self.trajectory else None
        return self.model_copy(update={"trajectory": Trajectory.of(coordinates, echo)})

    def fully_sampled(self) -> Self:
        """Return the full Cartesian scan on the same scanner."""
        return self.with_masks([self.available_lines])

    def without_motion(self) -> Self:
        """Return the protocol with the head still, so that images line up with their reference."""
        if self.imperfections is None:
            return self
        imperfections = self.imperfections.model_copy(update={"shift_mm": 0, "turn_deg": 0})
        return self.model_copy(update={"imperfections": imperfections})

    @property
    def readout(self) -> Readout:
        if self.sequence.fov_mm is None:
            raise InputError("the model holds no sequence. Run its study again to give it one.")
        limits = self.scanner.limits
        return Readout(self.matrix, self.sequence.fov_mm, self.sequence.readout_ms, limits)

    def coordinates(self, image: int = 0) -> Coordinates:
        """Return (samples, lines or shots, 2) in cycles/FOV, for one of the images of `masks`."""
        if self.trajectory:
            return self.trajectory.coordinates
        contrast, frame = divmod(image, self.frames)
        along_readout = np.arange(self.matrix[0]) - self.matrix[0] // 2
        grids = np.broadcast_arrays(along_readout[:, None], self.lines[contrast][frame])
        return np.stack(grids, axis=2, dtype=float)

    def schedule(self, image: int = 0) -> Schedule:
        """Return one image's scan, pulse by pulse. It raises if the scanner cannot play it."""
        echo = self.trajectory.echo if self.trajectory else None
        return Schedule(self.sequence, self.readout, self.coordinates(image), echo)

    def timing(self) -> ScanTiming:
        """Return the scan time and the readouts. Contrasts and frames are played in turn."""
        schedules = [self.schedule(image) for image in range(len(self.masks))]
        readouts = self.readouts
        full_readouts = len(self.available_lines) * len(schedules)
        return ScanTiming(
            lines=readouts,
            of_lines=full_readouts,
            fraction=readouts / full_readouts,
            readout_ms=readouts * self.sequence.averages * self.sequence.readout_ms,
            scan_time_s=round(sum(schedule.length for schedule in schedules) * RASTER_S, 6),
            tr_ms=round(schedules[0].tr * RASTER_S * 1e3, 3),
            te_ms=round(schedules[0].te * RASTER_S * 1e3, 3),
            passes=schedules[0].passes,
        )

    @property
    def snr(self) -> float | None:
        """The SNR of tissue in the full Cartesian scan, or None if the scanner adds no noise."""
        sequence = self.sequence
        voxel_mm3, sampling_s = 0.0, len(self.available_lines) * sequence.readout_ms / 1000
        if sequence.fov_mm and sequence.slice_mm and sequence.slices:
            voxel_mm3 = math.prod(sequence.fov_mm) / math.prod(self.matrix) * sequence.slice_mm
            sampling_s *= sequence.slices if sequence.slab else 1
        snr = self.scanner.full_scan_snr(voxel_mm3, sampling_s)
        return snr and snr * math.sqrt(sequence.averages)


def full_protocol(scans: Iterable[Scan], matrix: tuple[int, int] | None = None) -> Protocol:
    """Return the protocol with every line that the median scan holds.

    Args:
        matrix: the samples along the readout and the lines. By default they are the median scan's.
    """
    extents = [(*scan.matrix, *scan.lines[[0, -1]]) for scan in scans if scan.acquired.any()]
    if not extents:
        raise InputError("no scan has whole Cartesian lines. A trial needs full scans.")
    readouts, widths, firsts, lasts = zip(*np.array(extents).tolist(), strict=True)
    matrix = matrix or (median_low(readouts), median_low(widths))
    first = max(median_high(firsts), -(matrix[1] // 2))
    last = min(median_low(lasts), (matrix[1] - 1) // 2)
    lines = tuple(range(first, last + 1))
    return Protocol(matrix=matrix, available=(first, last), lines=((lines,),))


def on_scanner(protocol: Protocol, scanner: Scanner, sequence: PulseSequence) -> Protocol:
    """Return a full protocol on a scanner's voxels. `sequence` has the source scans' geometry."""
    assert sequence.fov_mm and sequence.slices and sequence.slice_mm
    protocol = protocol.model_copy(update={"scanner": scanner, "sequence": sequence})
    if scanner.voxel_mm is None:
        return protocol
    matrix = np.maximum(np.divide(sequence.fov_mm, scanner.voxel_mm[:2]).round(), _MIN_MATRIX)
    matrix = np.minimum(matrix, _MAX_MATRIX if scanner.empirical else protocol.matrix).astype(int)
    line_count = matrix[1]
    if scanner.empirical and scanner.empirical.resolution_mm:
        resolved_lines = round(sequence.fov_mm[1] / scanner.empirical.resolution_mm[1])
        line_count = min(line_count, max(resolved_lines, _MIN_MATRIX))
    first = max(protocol.available[0], -(line_count // 2))
    last = min(protocol.available[1], (line_count - 1) // 2)
    slice_mm = scanner.voxel_mm[2]
    slices = max(round(sequence.slices * sequence.slice_mm / slice_mm), 1)
    geometry = {
        "matrix": tuple(matrix.tolist()),
        "available": (int(first), int(last)),
        "sequence": sequence.model_copy(update={"slices": slices, "slice_mm": slice_mm}),
    }
    return protocol.model_copy(update=geometry).fully_sampled()


def with_shortest_times(protocol: Protocol, timing: ScanTiming) -> Protocol:
    """Fill in a TR or TE that was left out, if the simulation depends on it."""
    if not (protocol.scanner.magnet or protocol.scanner.relaxation or protocol.imperfections):
        return protocol
    sequence = protocol.sequence
    times = {"tr_ms": sequence.tr_ms or timing.tr_ms, "te_ms": sequence.te_ms or timing.te_ms}
    return protocol.model_copy(update={"sequence": sequence.model_copy(update=times)})
