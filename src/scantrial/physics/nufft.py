"""The Fourier transform of coil images at any points, by gridding.

Images are weighted, padded by a quarter and transformed; each sample is then a weighted sum of the
7 x 7 cells around it. The weights are polynomials of the sample's offset within its cell, so their
derivatives give the slope of a sample with respect to its position, with no further FFT.

Nothing here records gradients. `Encoding` is the differentiable operator built on it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import torch
from numpy.polynomial import polynomial
from torch import Tensor

from scantrial.physics.sparse import Sparse
from scantrial.physics.transfer import sent

_DEGREE = 9
# Oversampling and kernel width. The first errs by 7e-5 on white noise, and less on anatomy. A
# gradient through a solver amplifies its rounding, so points that are being learned get more room.
_FAST, _LEARNING = (1.25, 7), (1.4, 7)
_CACHED_BYTES = 2.5e6  # of grids at a time on a CPU, so that each pass finds them in cache


@cache
def fast_length(least: float) -> int:
    """The first even length from `least` on that FFTs are fast for, along a strided axis too."""
    lengths = [2**power * odd for power in range(1, 17) for odd in (3, 5, 7, 9, 15, 25, 45)]
    lengths += [16, 32, 64, 128, 256]  # larger powers of two collide in the cache
    return min(n for n in lengths if n >= max(least, 16) and (n % 16 == 0 or n < 96))


@cache
def _kernel(pixels: int, cells: int, width: int) -> tuple[Tensor, Tensor]:
    """One axis's image weights (pixels,), and polynomials (2, powers, width) in the offset.

    The image weights are Kaiser-Bessel's. The first polynomials are the interpolation that fits
    those best by least squares, and the second its derivative per cycle/FOV.
    """
    beta = math.pi * math.sqrt((width * (1 - pixels / (2 * cells))) ** 2 - 0.8)

    def taper(position: np.ndarray) -> np.ndarray:
        z = np.sqrt(beta**2 - (math.pi * width * position / cells) ** 2)
        return z / np.sinh(z) * math.sinh(beta) / beta

    def waves(position: np.ndarray, cell: np.ndarray) -> np.ndarray:
        angle = 2 * math.pi / cells * np.outer(position, cell)
        return np.vstack([np.cos(angle), np.sin(angle)])

    position = np.linspace(0, pixels / 2, 64)
    offset = np.cos(math.pi * (np.arange(32) + 0.5) / 32)  # from -1 to 1 across a cell
    basis = np.tile(taper(position), 2)[:, None] * waves(position, np.arange(width))
    weights = np.linalg.lstsq(basis, waves(position, (width - 1 + offset) / 2), rcond=1e-7)[0]
    value = polynomial.polyfit(offset, weights.T, _DEGREE)
    slope = np.vstack([polynomial.polyder(value), np.zeros(width)]) * 2 * cells / pixels
    image_weights = taper(np.arange(pixels) - pixels // 2) / math.sqrt(pixels)
    return torch.tensor(image_weights).float(), torch.tensor(np.stack([value, slope]))


def channel_groups(maps: Tensor, cells: int) -> Iterator[tuple[slice, slice]]:
    """Slices of (batch, coils) to work through in turn, for grids of this many cells."""
    batch, coils = maps.shape[:2]
    most = max(int((_CACHED_BYTES if maps.is_cpu else 1e9) / (8 * cells)), 1)
    per_group = math.ceil(coils / math.ceil(coils / most))
    items = max(most // coils, 1)
    for item in range(0, batch, items):
        for coil in range(0, coils, per_group):
            yield slice(item, item + items), slice(coil, coil + per_group)


class Nufft:
    """A plan for `points` (n, 2), in cycles/FOV down and across images of this `shape`.

    On the points of the grid it equals `to_kspace`, scale included. Samples are laid out as
    (n, batch, coils), so that one sparse product serves every coil.
    """

    def __init__(self, points: Tensor, shape: tuple[int, int]) -> None:
        self.shape = shape
        oversampling, width = _LEARNING if points.requires_grad else _FAST
        self.grid = tuple(fast_length(oversampling * pixels) for pixels in shape)
        self._rows, self._columns = (
            slice(cells // 2 - pixels // 2, cells // 2 - pixels // 2 + pixels)
            for pixels, cells in zip(shape, self.grid, strict=True)
        )
        (down, self._down, rows), (across, self._across, columns) = (
            self._axis(*axis, width)
            for axis in zip(points.detach().T, shape, self.grid, strict=True)
        )
        self.taper = torch.outer(down, across)
        # Only the cells that some sample touches are ever read or written.
        cell = (rows[:, :, None] * self.grid[1] + columns[:, None]).flatten()
        if cell.is_cpu:
            touched = cell.new_zeros(math.prod(self.grid), dtype=torch.bool)
            touched[cell] = True
            self._cells = touched.nonzero()[:, 0]
            place = (touched.cumsum(0, dtype=torch.int32) - 1).index_select(0, cell)
        else:  # counting them would make the host wait
            self._cells, place = torch.arange(math.prod(self.grid), device=cell.device), cell
        starts = torch.arange(len(points) + 1, dtype=torch.int32, device=cell.device) * width**2
        self._interpolation = Sparse(starts, place, self._weights(0, 0))
        self._buffers: dict[object, Tensor] = {}

    @staticmethod
    def _axis(
        positions: Tensor, pixels: int, cells: int, width: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Image weights, then for each sample its weights (2, n, width) and cells (n, width)."""
        image_weights, polynomials = (
            sent(part, positions.device) for part in _kernel(pixels, cells, width)
        )
        place = positions.double() * (cells / pixels)
        first = (place - width / 2).ceil()
        offset = 2 * (place - first) - (width - 1)
        powers = offset.new_ones(_DEGREE + 1, len(offset))
        for power in range(_DEGREE):
            torch.mul(powers[power], offset, out=powers[power + 1])
        index = first.int()[:, None] + torch.arange(width, dtype=torch.int32, device=first.device)
        # The image sits in the middle of the grid, which turns the sign of every other cell.
        weights = (powers.T @ polynomials).float() * (1 - 2 * (index & 1))
        return image_weights, weights, index % cells

    def _weights(self, down: int, across: int) -> Tensor:
        return (self._down[down][:, :, None] * self._across[across][:, None]).flatten()

    @cached_property
    def _spreading(self) -> Sparse:
        return self._interpolation.transposed(len(self._cells))

    @cached_property
    def _slopes(self) -> list[Sparse]:
        orders = ((1, 0), (0, 1))
        return [replace(self._interpolation, values=self._weights(*order)) for order in orders]

    def _zeros(self, use: str, like: Tensor) -> Tensor:
        """Grids that are zero wherever this use does not write."""
        key = use, *like.shape[:2]
        if key not in self._buffers:
            self._buffers[key] = like.new_zeros(*like.shape[:2], *self.grid)
        return self._buffers[key]

    def sample(self, images: Tensor, maps: Tensor, slopes: bool = False) -> list[Tensor]:
        """Samples of `images` (batch, rows, columns) under `maps`, which include `taper`.

        With `slopes`, their derivatives down and across follow them in the list.
        """
        # Moved as float64, a complex number takes torch's fast paths.
        cells = maps.new_empty(*maps.shape[:2], len(self._cells), dtype=torch.float64)
        for items, coils in channel_groups(maps, math.prod(self.grid)):
            own, into = maps[items, coils], cells[items, coils]
            padded = self._zeros("image", own)
            torch.mul(own, images[items, None], out=padded[..., self._rows, self._columns])
            spectra = torch.fft.fft2(padded).view(torch.float64).flatten(2)
            torch.gather(spectra, 2, self._cells.expand_as(into), out=into)
        by_cell = cells.permute(2, 0, 1).contiguous().view(torch.complex64)
        matrices = [self._interpolation, *(self._slopes if slopes else [])]
        return [matrix @ by_cell for matrix in matrices]

    def spread(self, samples: Tensor, maps: Tensor) -> Tensor:
        """The adjoint of `sample`: images (batch, rows, columns) from (n, batch, coils)."""
        # Working on conjugates throughout spares the cache a second, conjugate set of maps.
        cells = (self._spreading @ samples.conj()).view(torch.float64).permute(1, 2, 0).contiguous()
        images = samples.new_zeros(len(maps), *self.shape)
        for items, coils in channel_groups(maps, math.prod(self.grid)):
            own, values = maps[items, coils], cells[items, coils]
            spectra = self._zeros("spectrum", own)
            spectra.view(torch.float64).flatten(2).scatter_(
                2, self._cells.expand_as(values), values
            )
            coil_images = torch.fft.fft2(spectra)[..., self._rows, self._columns]
            add_combined(images[items], coil_images, own)
        return images.conj_physical_()


def add_combined(images: Tensor, coil_images: Tensor, conjugate_maps: Tensor) -> None:
    """Add the matched sum over coils of `coil_images`, which it may overwrite, to `images`."""
    if images.is_cpu and images.numel() > 2**15:  # one pass, where a call for each coil is cheap
        for coil, conjugate in zip(coil_images.unbind(1), conjugate_maps.unbind(1), strict=True):
            images.addcmul_(coil, conjugate)
    else:
        images += coil_images.mul_(conjugate_maps).sum(dim=1)
