"""A protocol: all that an operator sets. It drives the simulation, the scan time and the export."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from statistics import median_high, median_low
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from scantrial.base.errors import InputError
from scantrial.data.scan import Scan
from scantrial.physics.constants import RASTER_S
from scantrial.physics.thick_slices import SAME_SIZE_RATIO, slice_centres
from scantrial.protocol.coils import CoilArray
from scantrial.protocol.gradients import DWELL_RASTER_S, Coordinates, Floats, Readout
from scantrial.protocol.imperfections import Imperfections
from scantrial.protocol.masks import Mask
from scantrial.protocol.scanner import Scanner
from scantrial.protocol.schedule import Schedule
from scantrial.protocol.sequence import PulseSequence, ScanTiming
from scantrial.protocol.signal_model import (
    DEFAULT_FIELD_T,
    R2_PRIME_HZ_PER_T,
    ShotSignals,
    SignalModel,
    centre_signals,
    shot_signals,
)
from scantrial.protocol.slice_pulses import SlicePulses
from scantrial.protocol.tissues import TissueProperties, tissue_properties
from scantrial.protocol.trains import Encodings
from scantrial.protocol.trajectories import Trajectory
from scantrial.protocol.vendors import VENDORS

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
        partitions: for each of a slab's lines, a "1" or "0" for each partition, by whether it is
            measured. None stands for all.
        signal_model: if present, the sequence decides each tissue's signal in each sample.
            Otherwise the samples are those of the source scans, and it decides only the time.
        relative_snr: if present, the SNR is at most this multiple of each source scan's own.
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
    partitions: tuple[str, ...] | None = None
    signal_model: SignalModel | None = None
    relative_snr: float | None = None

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
        return self.model_copy(update={"lines": lines, "trajectory": None, "partitions": None})

    def with_slab_mask(self, is_sampled: NDArray[np.bool_]) -> Self:
        """Return the Cartesian protocol with this ky-kz mask (available lines, partitions)."""
        has_line = is_sampled.any(axis=1)
        partitions = tuple("".join(np.where(row, "1", "0")) for row in is_sampled[has_line])
        protocol = self.with_masks([self.available_lines[has_line]])
        return protocol.model_copy(update={"partitions": partitions})

    def slab_mask(self, image: int = 0) -> NDArray[np.bool_]:
        """Return (lines or shots, partitions) which are measured. A 2-D scan has one partition."""
        if self.partitions:
            return np.array([list(row) for row in self.partitions]) == "1"
        shots = self.trajectory.shots if self.trajectory else len(self.masks[image])
        return np.ones((shots, self.sequence.partitions), bool)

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

    def without_noise(self) -> Self:
        """Return the protocol with no thermal noise added to its samples."""
        scanner = self.scanner.model_copy(update={"snr": math.inf})
        return self.model_copy(update={"scanner": scanner, "relative_snr": None})

    @property
    def readout(self) -> Readout:
        if self.sequence.fov_mm is None:
            raise InputError("the model holds no sequence. Run its study again to give it one.")
        sequence, scanner = self.sequence, self.scanner
        step_s = VENDORS[scanner.vendor].dwell_step_s if scanner.vendor else DWELL_RASTER_S
        if sequence.family == "echo-planar":  # Its ADC is centred, and must open on a whole us.
            step_s = max(step_s, 2e-6 / math.gcd(self.matrix[0], 4))
        fov_mm = self.sequence.fov_mm
        return Readout(
            self.matrix, fov_mm, sequence.readout_ms, scanner.limits, scanner.safety, step_s
        )

    @property
    def field_t(self) -> float | None:
        """The field strength, if the scanner states one or the signal model assumes one."""
        return self.signal_model.field_t if self.signal_model else self.scanner.field_t

    @property
    def tissues(self) -> tuple[TissueProperties, ...]:
        return tissue_properties(self.scanner, self.field_t or DEFAULT_FIELD_T)

    def shot_signals(self) -> ShotSignals:
        """Return each tissue's signal in each line or shot, under the schedule."""
        field_t = self.field_t or DEFAULT_FIELD_T
        states_decay = self.imperfections and self.imperfections.t2_star_ms
        r2_prime_hz = 0 if states_decay else R2_PRIME_HZ_PER_T * field_t
        return shot_signals(self.schedule(), self.tissues, field_t, r2_prime_hz)

    def centre_signals(self) -> Floats:
        """Return (tissues,) each one's signal at the centre of k-space in the middle slice."""
        return _centre_signals(self)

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
        return _schedule(self, image)

    def timing(self) -> ScanTiming:
        """Return the scan time and the readouts. Contrasts and frames are played in turn."""
        schedules = [self.schedule(image) for image in range(len(self.masks))]
        readouts = self.readouts
        if self.partitions:  # This is the mean over the partitions.
            readouts = math.ceil(self.slab_mask().sum() / self.sequence.partitions)
        full_readouts = len(self.available_lines) * len(schedules)
        return ScanTiming(
            lines=readouts,
            of_lines=full_readouts,
            fraction=readouts / full_readouts,
            readout_ms=readouts * self.sequence.averages * self.sequence.readout_ms,
            scan_time_s=round(sum(schedule.duration_s for schedule in schedules), 6),
            tr_ms=round(schedules[0].tr * RASTER_S * 1e3, 3),
            te_ms=round(schedules[0].trains.te * RASTER_S * 1e3, 3),
            passes=schedules[0].passes,
        )

    @property
    def snr(self) -> float | None:
        """The SNR of tissue in the full Cartesian scan, or None if the scanner states no noise."""
        snr = self.scanner.full_scan_snr(self.voxel_mm3, self.sampling_s)
        return snr and snr * math.sqrt(self.sequence.averages)

    @property
    def snr_factor(self) -> float:
        """Voxel volume x sqrt(sampling time), to which a full scan's SNR is proportional."""
        return self.voxel_mm3 * math.sqrt(self.sampling_s)

    @property
    def voxel_mm3(self) -> float:
        """The volume of a voxel, or 0 if the geometry is not known."""
        fov_mm, slice_mm = self.sequence.fov_mm, self.sequence.slice_mm
        return math.prod(fov_mm) / math.prod(self.matrix) * slice_mm if fov_mm and slice_mm else 0

    @property
    def sampling_s(self) -> float:
        """How long the ADC is open for one slice or slab, in a full scan with one average."""
        readout_s = self.sequence.readout_ms / 1000
        if self.signal_model:  # The dwell is rounded down, by as much as a tenth in EPI.
            samples = self.trajectory.samples if self.trajectory else self.matrix[0]
            readout_s = samples * self.readout.dwell_s(samples)
        return len(self.available_lines) * self.sequence.partitions * readout_s


@lru_cache(maxsize=64)
def _schedule(protocol: Protocol, image: int) -> Schedule:
    pulses = SlicePulses(protocol.sequence, protocol.readout, protocol.field_t)
    echo = protocol.trajectory.echo if protocol.trajectory else None
    encodings = Encodings(protocol.coordinates(image), echo, *np.nonzero(protocol.slab_mask(image)))
    return Schedule.quickest(pulses, encodings)


@lru_cache(maxsize=64)
def _centre_signals(protocol: Protocol) -> Floats:
    return centre_signals(protocol.schedule(), protocol.shot_signals())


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
    """Return a full protocol on a scanner's voxels, or on the source's where those are coarser.

    Args:
        sequence: it has the source scans' geometry.
    """
    assert sequence.fov_mm and sequence.slices and sequence.spacing_mm
    matrix, line_count = np.array(protocol.matrix), protocol.matrix[1]
    if scanner.voxel_mm:
        fitted = np.maximum(np.divide(sequence.fov_mm, scanner.voxel_mm[:2]).round(), _MIN_MATRIX)
        matrix = np.minimum(fitted, _MAX_MATRIX if scanner.empirical else matrix).astype(int)
        line_count = matrix[1]
        if scanner.empirical and scanner.empirical.resolution_mm:
            resolved_lines = round(sequence.fov_mm[1] / scanner.empirical.resolution_mm[1])
            line_count = min(line_count, max(resolved_lines, _MIN_MATRIX))
        ratio = scanner.voxel_mm[2] / sequence.spacing_mm
        if ratio > SAME_SIZE_RATIO:
            slices = len(slice_centres(sequence.slices, ratio))
            thicker = {"slices": slices, "slice_mm": scanner.voxel_mm[2] - sequence.gap_mm}
            sequence = sequence.model_copy(update=thicker)
    first = max(protocol.available[0], -(line_count // 2))
    last = min(protocol.available[1], (line_count - 1) // 2)
    geometry = {
        "matrix": (adc_length(int(matrix[0]), scanner), int(matrix[1])),
        "available": (int(first), int(last)),
        "scanner": scanner,
        "sequence": sequence,
    }
    return protocol.model_copy(update=geometry).fully_sampled()


def adc_length(samples: int, scanner: Scanner) -> int:
    """Return the most samples, up to this many, that the scanner's vendor allows in a readout."""
    divisor = VENDORS[scanner.vendor].adc_samples_divisor if scanner.vendor else 1
    return samples - samples % divisor


def with_shortest_times(protocol: Protocol, timing: ScanTiming) -> Protocol:
    """Fill in a TR or TE that was left out, if the simulation depends on it."""
    scanner, sequence = protocol.scanner, protocol.sequence
    if not (scanner.magnet or scanner.relaxation or protocol.imperfections):
        return protocol
    times = {"tr_ms": sequence.tr_ms or timing.tr_ms, "te_ms": sequence.te_ms or timing.te_ms}
    return protocol.model_copy(update={"sequence": sequence.model_copy(update=times)})
