"""An acquisition: which lines of which grid are measured."""

from collections.abc import Iterable, Sequence
from statistics import median_high, median_low
from typing import Self

import numpy as np
import torch
from pydantic import BaseModel

from scantrial.acquisition.coil_array import CoilArray
from scantrial.acquisition.masks import Mask
from scantrial.base.errors import InputError, suggest
from scantrial.data.coil_arrays import whitened
from scantrial.data.measurement import Measurement
from scantrial.data.scan import Scan

# A full scan may be coarser than the grid, or partial Fourier. With less, it is a short scan.
LEAST_OF_GRID, LEAST_OF_OWN_MATRIX = 0.4, 0.6


class Acquisition(BaseModel, frozen=True):
    """Lines, as offsets from DC, on a common grid.

    A scan on another matrix is cropped or zero-padded in k-space, which keeps its field of view.

    Attributes:
        matrix: samples along the readout, and the image's width.
        available: the first and last line of a full scan.
        coils: the receive array, if not the one that the scans were measured with.
        contrast, frame: which to read, where a scan has several.
    """

    matrix: tuple[int, int]
    available: tuple[int, int]
    lines: tuple[int, ...]
    coils: CoilArray | None = None
    contrast: str | int | None = None
    frame: int | None = None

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

    def with_lines(self, lines: Mask) -> Self:
        return self.model_copy(update={"lines": tuple(lines.tolist())})

    def check(self, scan: Scan, as_acquired: bool = False) -> int:
        """Refuse a scan that lacks these lines or coils; else say how many coils a reader gets.

        A full scan that is a little coarser than the grid passes, unless taken `as_acquired`.
        """
        self._volume(scan)
        if scan.trajectory is not None:
            raise InputError("it is not Cartesian, and the sampling is of lines.")
        if self._is_full(scan) and not as_acquired:
            return self.coils.count_for(scan) if self.coils else scan.coils
        if len(missing := np.setdiff1d(self.lines, scan.lines)):
            raise InputError(
                f"it lacks {len(missing)} of the {len(self.lines)} lines needed (it has "
                f"{len(scan.lines)}). Give a full scan, or one acquired with those lines."
            )
        if self.coils:
            self.coils.check_as_acquired(scan)
        return scan.coils

    def prepare(self, scan: Scan, as_acquired: bool = False) -> Scan:
        """The first stage, on whole volumes: a full scan as these coils would see it."""
        scan = whitened(scan)
        convert = self._is_full(scan) and not as_acquired
        return self.coils.apply(scan) if self.coils and convert else scan

    def _is_full(self, scan: Scan) -> bool:
        width, available = scan.matrix[1], len(self.available_lines)
        # An image has every line, even those that hold no signal.
        held = np.arange(width) - width // 2 if scan.simulated else scan.lines
        no_gaps = 0 in held and held[-1] - held[0] + 1 == len(held)
        share = max(LEAST_OF_GRID, LEAST_OF_OWN_MATRIX * min(width / self.matrix[1], 1))
        return no_gaps and len(held) >= share * available

    def measure(self, slices: Sequence[tuple[Scan, int]]) -> Measurement:
        """Read these lines, and nothing else, from each (scan, slice)."""
        lines = np.array(self.lines)
        readout, width = self.matrix
        coils = max(scan.coils for scan, _ in slices)
        samples = np.zeros((len(slices), coils, len(lines), readout), np.complex64)
        for into, (scan, index) in zip(samples, slices, strict=True):
            own_readout, own_width = scan.matrix
            columns = lines + own_width // 2
            first, stop = np.searchsorted(columns, (0, own_width))
            shared = min(readout, own_readout)
            start, own_start = readout // 2 - shared // 2, own_readout // 2 - shared // 2
            by_line = scan.kspace[index, *self._volume(scan)].transpose(2, 0, 1)
            read = by_line[columns[first:stop], :, own_start : own_start + shared]
            into[: scan.coils, first:stop, start : start + shared] = read.swapaxes(0, 1)
        return Measurement(torch.from_numpy(samples).mT, torch.from_numpy(lines), width)

    def _volume(self, scan: Scan) -> tuple[int, int]:
        """The index of this acquisition's contrast and frame in a scan."""
        contrast = self.contrast
        if isinstance(contrast, str):
            names = [name.casefold() for name in scan.contrasts] or [contrast.casefold()]
            if contrast.casefold() not in names:
                raise InputError(f"it has no contrast '{contrast}'. {suggest(contrast, names)}")
            contrast = names.index(contrast.casefold())
        chosen = {"contrast": contrast, "frame": self.frame}
        for (name, index), count in zip(chosen.items(), scan.kspace.shape[1:3], strict=True):
            if (count > 1) if index is None else (index >= count):
                raise InputError(
                    f"it has {count} {name}s and a reader takes one. "
                    f"Choose it with the arm's key '{name}', from 0 to {count - 1}."
                )
        return contrast or 0, self.frame or 0
