"""An acquisition: what is measured, on which grid, by which scanner."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import median_high, median_low
from typing import Self

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor

from scantrial.acquisition import conversion, matching, measuring
from scantrial.acquisition.coil_array import CoilArray
from scantrial.acquisition.gradients import RASTER_S, Coordinates, Readout
from scantrial.acquisition.imperfections import Imperfections
from scantrial.acquisition.masks import Mask
from scantrial.acquisition.measuring import CPU, Slices
from scantrial.acquisition.sampling import Cartesian
from scantrial.acquisition.scanner import Scanner
from scantrial.acquisition.schedule import Schedule
from scantrial.acquisition.sequence import Cost, PulseSequence
from scantrial.acquisition.trajectories import Trajectory
from scantrial.base.errors import InputError
from scantrial.data.coil_arrays import whitened
from scantrial.data.measurement import Measurement
from scantrial.data.scan import Scan
from scantrial.physics.coils import root_sum_of_squares
from scantrial.physics.fourier import resampled


class OtherContrast(BaseModel, frozen=True):
    contrast: str | int
    lines: tuple[int, ...]


class OtherFrame(BaseModel, frozen=True):
    frame: int
    lines: tuple[int, ...]


class Acquisition(BaseModel, frozen=True):
    """Lines (as offsets from DC) or a trajectory, on a common grid.

    A scan on another matrix is cropped or zero-padded in k-space, which keeps its field of view.

    Attributes:
        matrix: samples along the readout, and the image's width.
        available: the first and last line of a full scan.
        coils: the receive array, if not the one that the scans were measured with.
        contrast, frame: which to read, where a scan has several.
        others: further contrasts, or frames, that the same reader gets, each with its own lines.
        phases: for a cine, how many frames it has. Each is the scan's nearest in the heartbeat.
        trajectory: if given, it is measured and `lines` are those of the full scan.
        sequence: with its geometry filled in.
    """

    matrix: tuple[int, int]
    available: tuple[int, int]
    lines: tuple[int, ...]
    coils: CoilArray | None = None
    contrast: str | int | None = None
    frame: int | None = None
    trajectory: Trajectory | None = None
    scanner: Scanner = Scanner()
    sequence: PulseSequence = PulseSequence()
    others: tuple[OtherContrast | OtherFrame, ...] = Field((), exclude_if=operator.not_)
    phases: int | None = Field(None, exclude_if=operator.not_)
    imperfections: Imperfections | None = Field(None, exclude_if=operator.not_)

    @classmethod
    def full_scan(cls, scans: Iterable[Scan], matrix: tuple[int, int] | None = None) -> Self:
        """Every line that the median scan holds, on the median matrix unless one is given."""
        extents = [(*scan.matrix, *scan.lines[[0, -1]]) for scan in scans if scan.acquired.any()]
        if not extents:
            raise InputError("no scan has whole Cartesian lines. A trial needs full scans.")
        readouts, widths, firsts, lasts = zip(*np.array(extents).tolist(), strict=True)
        matrix = matrix or (median_low(readouts), median_low(widths))
        first = max(median_high(firsts), -(matrix[1] // 2))
        last = min(median_low(lasts), (matrix[1] - 1) // 2)
        return cls(matrix=matrix, available=(first, last), lines=tuple(range(first, last + 1)))

    @property
    def available_lines(self) -> Mask:
        return np.arange(self.available[0], self.available[1] + 1)

    @property
    def cine(self) -> bool:
        return self.phases is not None

    def as_cine(self, phases: int | None) -> Self:
        """With so many frames, under the same lines."""
        if phases is None:
            return self
        others = tuple(OtherFrame(frame=frame, lines=self.lines) for frame in range(1, phases))
        return self.model_copy(update={"frame": 0, "others": others, "phases": phases})

    def drawn(self, sampling: Cartesian, rng: np.random.Generator) -> Self:
        """With one draw of a sampling's lines."""
        if self.phases:
            return self.with_masks(sampling.draw_cine(self.available_lines, self.phases, rng))
        return self.with_lines(sampling.draw(self.available_lines, rng))

    def with_lines(self, lines: Mask) -> Self:
        """With these lines in every part."""
        return self.with_masks([lines] * (1 + len(self.others)))

    def with_masks(self, masks: Sequence[Mask]) -> Self:
        """With a mask for each part."""
        first, *rest = (tuple(mask.tolist()) for mask in masks)
        others = tuple(
            other.model_copy(update={"lines": own})
            for other, own in zip(self.others, rest, strict=True)
        )
        return self.model_copy(update={"lines": first, "others": others})

    @property
    def parts(self) -> list[Self]:
        """An acquisition for each contrast, or for each frame of a cine."""
        if not self.others:
            return [self]
        first = self.model_copy(update={"others": ()})
        return [first, *(first.model_copy(update=dict(other)) for other in self.others)]

    def with_trajectory(self, coordinates: Coordinates) -> Self:
        echo = self.trajectory.echo if self.trajectory else None
        return self.model_copy(update={"trajectory": Trajectory.of(coordinates, echo)})

    @property
    def readouts(self) -> int:
        return sum(p.trajectory.shots if p.trajectory else len(p.lines) for p in self.parts)

    @property
    def readout(self) -> Readout:
        if self.sequence.fov_mm is None:
            raise InputError("it holds no sequence. Run its study again: its fits are reused.")
        limits = self.scanner.limits
        return Readout(self.matrix, self.sequence.fov_mm, self.sequence.readout_ms, limits)

    @property
    def full(self) -> Self:
        """The full Cartesian scan on the same scanner."""
        return self.model_copy(update={"trajectory": None}).with_lines(self.available_lines)

    @property
    def still(self) -> Self:
        """With the head where it was scanned, so that images can be compared with the full scan."""
        stated = self.imperfections
        unmoved = stated and stated.model_copy(update={"shift_mm": 0, "turn_deg": 0})
        return self.model_copy(update={"imperfections": unmoved})

    @property
    def coordinates(self) -> Coordinates:
        if self.trajectory:
            return self.trajectory.coordinates
        along = np.arange(self.matrix[0]) - self.matrix[0] // 2
        return np.stack(np.meshgrid(along, self.lines, indexing="ij"), axis=2, dtype=float)

    def schedule(self) -> Schedule:
        """The whole scan, pulse by pulse. Raises if the scanner cannot play it."""
        echo = self.trajectory.echo if self.trajectory else None
        return Schedule(self.sequence, self.readout, self.coordinates, echo)

    def timed(self, played: Self | None = None) -> Self:
        """With TR and TE filled in, where the physics needs them. Raises if it cannot be played.

        `played` stands in for a trajectory that is only a start, and need not be playable itself.
        """
        cost = (played or self).cost()
        if not (self.scanner.magnet or self.scanner.relaxation or self.imperfections):
            return self
        times = {
            key: getattr(self.sequence, key) or getattr(cost, key) for key in ("tr_ms", "te_ms")
        }
        return self.model_copy(update={"sequence": self.sequence.model_copy(update=times)})

    def cost(self) -> Cost:
        """Contrasts or frames are timed one after another, each under the one sequence."""
        schedules = [part.schedule() for part in self.parts]
        schedule, of_lines = schedules[0], len(self.available_lines) * len(schedules)
        return Cost(
            lines=self.readouts,
            of_lines=of_lines,
            fraction=self.readouts / of_lines,
            readout_ms=self.readouts * self.sequence.averages * self.sequence.readout_ms,
            scan_time_s=round(sum(own.length for own in schedules) * RASTER_S, 6),
            tr_ms=round(schedule.tr * RASTER_S * 1e3, 3),
            te_ms=round(schedule.te * RASTER_S * 1e3, 3),
            passes=schedule.passes,
        )

    @property
    def snr(self) -> float | None:
        """Of tissue in the full Cartesian scan on this scanner and sequence, if it adds noise."""
        sequence = self.sequence
        voxel_mm3, sampling_s = 0.0, len(self.available_lines) * sequence.readout_ms / 1000
        if sequence.fov_mm and sequence.slice_mm and sequence.slices:
            voxel_mm3 = math.prod(sequence.fov_mm) / math.prod(self.matrix) * sequence.slice_mm
            sampling_s *= sequence.slices if sequence.slab else 1
        snr = self.scanner.full_scan_snr(voxel_mm3, sampling_s)
        return snr and snr * math.sqrt(sequence.averages)

    def signature(self) -> dict[str, object]:
        """All that decides what is measured. On the source's own scanner, the sequence does not."""
        facts = self.model_dump(mode="json", exclude={"trajectory", "scanner", "sequence"})
        if self.trajectory:
            facts["trajectory"] = self.trajectory.data
        if self.scanner.remakes_images or self.scanner.magnet or self.imperfections:
            words = {"name", "sources", "contrast_from", "seen"}
            facts["scanner"] = self.scanner.model_dump(exclude=words), self.sequence.model_dump()
        elif self.snr:
            facts["noise"] = self.snr
        return facts

    def on_scanner(self, scanner: Scanner, sequence: PulseSequence) -> Self:
        """This full scan on the scanner's voxels. `sequence` has the source's geometry."""
        assert sequence.fov_mm and sequence.slices and sequence.slice_mm
        grid = self.model_copy(update={"scanner": scanner, "sequence": sequence})
        if scanner.voxel_mm is None:
            return grid
        matrix = np.maximum(np.divide(sequence.fov_mm, scanner.voxel_mm[:2]).round(), 8)
        matrix = np.minimum(matrix, 4096 if scanner.empirical else self.matrix).astype(int)
        lines = matrix[1]
        if scanner.empirical and scanner.empirical.resolution_mm:
            lines = min(
                lines, max(round(sequence.fov_mm[1] / scanner.empirical.resolution_mm[1]), 8)
            )
        first, last = (
            max(self.available[0], -(lines // 2)),
            min(self.available[1], (lines - 1) // 2),
        )
        slices = max(round(sequence.slices * sequence.slice_mm / scanner.voxel_mm[2]), 1)
        own = {
            "matrix": tuple(matrix.tolist()),
            "available": (int(first), int(last)),
            "sequence": sequence.model_copy(
                update={"slices": slices, "slice_mm": scanner.voxel_mm[2]}
            ),
        }
        return grid.model_copy(update=own).full

    def check(self, scan: Scan, as_acquired: bool = False) -> int:
        """Refuse a scan that lacks these samples or coils; else say how many coils a reader gets.

        A full scan that is a little coarser than the grid passes, unless taken `as_acquired`.
        """
        return matching.check(self, scan, as_acquired)

    def prepare(self, scan: Scan, as_acquired: bool = False) -> Scan:
        """The first stage, on whole volumes: a full scan as this scanner would see it."""
        if as_acquired or not self.is_full(scan):
            return replace(whitened(scan), as_acquired=True)
        made = conversion.converted(self, scan)
        return replace(made, added_noise=conversion.added_noise(self, made, scan))

    def is_full(self, scan: Scan) -> bool:
        """Whether any sampling can be simulated from this scan."""
        return matching.is_full(self, scan)

    def measure(
        self,
        slices: Slices,
        rng: np.random.Generator | None = None,
        device: torch.device = CPU,
        positions: Tensor | None = None,
        group: int = 1,
    ) -> Measurement:
        """The second stage: these samples, and nothing else, of each (prepared scan, slice).

        Args:
            rng: draws noise and imperfections for training. Without it, a slice's never change.
            positions: a trajectory that is being learned, to use in place of this one's.
            group: how many slices in a row are neighbours in one patient.
        """
        return measuring.measure(self, slices, rng, device, positions, group)

    def reference(self, slices: Slices, device: torch.device = CPU) -> Tensor:
        """(batch, rows, columns) the full scan's magnitude on this grid, with no noise added."""
        images = measuring.coil_images(self, slices, device=device)
        peak = torch.view_as_real(images).abs().max().clamp_min(1e-30)
        return peak * root_sum_of_squares(images / peak)  # squares must fit in float32

    def references(self, slices: Slices, device: torch.device = CPU) -> Tensor:
        """(batch, frames, rows, columns) the same for each frame that is imaged."""
        parts = self.parts if self.cine else [self]
        return torch.stack([part.reference(slices, device) for part in parts], dim=1)

    def on_grid_of(self, source: Scan, images: Tensor) -> Tensor:
        """Magnitudes (..., rows, columns) on this matrix, back on that of the source's image."""
        if self.scanner.remakes_images:  # which has left out any oversampling
            return resampled(images, source.image_shape).abs()
        return source.cropped(resampled(images, source.matrix).abs())

    def at_own_pixels(self, source: Scan, images: Tensor) -> Tensor:
        """Magnitudes from `on_grid_of`, back at this matrix's pixel size, which quality needs."""
        if self.scanner.remakes_images:
            return resampled(images, self.matrix).abs()
        rows, columns = np.multiply(source.image_shape, self.matrix) // source.matrix
        return resampled(images, (int(rows), int(columns))).abs()

    def simulates_coils(self, scan: Scan) -> bool:
        return self.coils is not None and not self.coils.mixes and scan.coils == 1

    def volume(self, scan: Scan) -> tuple[int, int]:
        """The index of this acquisition's contrast and frame in a scan."""
        return matching.volume(self, scan)
