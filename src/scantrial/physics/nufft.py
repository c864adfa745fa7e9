"""The non-uniform fast Fourier transform (NUFFT) of coil images, by gridding.

Images are apodised, zero-padded by a quarter and transformed. Each sample is then a weighted sum of
the 7 x 7 grid cells around it. The weights are polynomials of the sample's offset within its cell,
so their derivatives give the sample's derivative by its position, with no further FFT.

Nothing here records gradients. `Encoding` is the differentiable operator that is built on it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import torch
from numpy.polynomial import polynomial
from torch import Tensor

from scantrial.device import to_device
from scantrial.physics.sparse import Sparse

_POLYNOMIAL_DEGREE = 9
_KERNEL_WIDTH = 7  # in grid cells
_OVERSAMPLING = 1.25  # the relative error is 7e-5 on white noise, and less on anatomy
# A gradient through a solver amplifies the error, so points that are being learned get more.
_OVERSAMPLING_WITH_GRAD = 1.4
# Grids are processed in groups of this size. On a CPU, each pass then finds them in the cache.
_CPU_GROUP_BYTES = 2.5e6
_GPU_GROUP_BYTES = 1e9


@cache
def fast_length(min_length: float) -> int:
    """Return the first even length from `min_length` on with a fast FFT, on a strided axis too."""
    lengths = [2**power * odd for power in range(1, 17) for odd in (3, 5, 7, 9, 15, 25, 45)]
    lengths += [16, 32, 64, 128, 256]  # larger powers of two collide in the cache
    return min(n for n in lengths if n >= max(min_length, 16) and (n % 16 == 0 or n < 96))


@cache
def _design_kernel(pixels: int, cells: int) -> tuple[Tensor, Tensor]:
    """Design the interpolation for one axis of `pixels`, on an oversampled grid of `cells`.

    Returns:
        The Kaiser-Bessel apodisation (pixels,), and polynomials (2, powers, width) in a sample's
        offset. The first gives the interpolation weights that fit the apodisation best by least
        squares, and the second their derivatives per cycle/FOV.
    """
    width = _KERNEL_WIDTH
    beta = math.pi * math.sqrt((width * (1 - pixels / (2 * cells))) ** 2 - 0.8)

    def apodisation_at(position: np.ndarray) -> np.ndarray:
        z = np.sqrt(beta**2 - (math.pi * width * position / cells) ** 2)
        return z / np.sinh(z) * math.sinh(beta) / beta

    def fourier_basis(position: np.ndarray, cell: np.ndarray) -> np.ndarray:
        angle = 2 * math.pi / cells * np.outer(position, cell)
        return np.vstack([np.cos(angle), np.sin(angle)])

    position = np.linspace(0, pixels / 2, 64)
    offset = np.cos(math.pi * (np.arange(32) + 0.5) / 32)  # Chebyshev nodes across a cell, -1 to 1
    design = np.tile(apodisation_at(position), 2)[:, None]
    design = design * fourier_basis(position, np.arange(width))
    target = fourier_basis(position, (width - 1 + offset) / 2)
    weights = np.linalg.lstsq(design, target, rcond=1e-7)[0]
    value = polynomial.polyfit(offset, weights.T, _POLYNOMIAL_DEGREE)
    derivative = np.vstack([polynomial.polyder(value), np.zeros(width)]) * 2 * cells / pixels
    apodisation = apodisation_at(np.arange(pixels) - pixels // 2) / math.sqrt(pixels)
    return torch.tensor(apodisation).float(), torch.tensor(np.stack([value, derivative]))


def _plan_axis(positions: Tensor, pixels: int, cells: int) -> tuple[Tensor, Tensor, Tensor]:
    """Plan the interpolation along one axis, for `positions` (points,) in cycles/FOV.

    Returns:
        The apodisation (pixels,), the weights and their derivatives (2, points, width), and the
        indices (points, width) of the cells that the weights apply to.
    """
    width, device = _KERNEL_WIDTH, positions.device
    apodisation, polynomials = (
        to_device(tensor, device) for tensor in _design_kernel(pixels, cells)
    )
    on_grid = positions.double() * (cells / pixels)
    first_cell = (on_grid - width / 2).ceil()
    offset = 2 * (on_grid - first_cell) - (width - 1)
    powers = offset.new_ones(_POLYNOMIAL_DEGREE + 1, len(offset))
    for power in range(_POLYNOMIAL_DEGREE):
        torch.mul(powers[power], offset, out=powers[power + 1])
    indices = first_cell.int()[:, None] + torch.arange(width, dtype=torch.int32, device=device)
    # The image sits in the middle of the grid, which flips the sign of every other cell.
    signs = 1 - 2 * (indices & 1)
    return apodisation, (powers.T @ polynomials).float() * signs, indices % cells


def channel_groups(maps: Tensor, cells: int) -> Iterator[tuple[slice, slice]]:
    """Yield slices of the batch and coil axes that are small enough to process at once.

    Args:
        maps: (batch, coils, rows, columns), of which only the shape and the device matter.
        cells: The number of complex values in one coil's grid.
    """
    batch, coils = maps.shape[:2]
    group_bytes = _CPU_GROUP_BYTES if maps.is_cpu else _GPU_GROUP_BYTES
    max_grids = max(int(group_bytes / (8 * cells)), 1)
    coils_per_group = math.ceil(coils / math.ceil(coils / max_grids))
    items_per_group = max(max_grids // coils, 1)
    for item in range(0, batch, items_per_group):
        for coil in range(0, coils, coils_per_group):
            yield slice(item, item + items_per_group), slice(coil, coil + coils_per_group)


class Nufft:
    """A plan of the NUFFT for a fixed set of points.

    At integer points the transform equals `to_kspace`, scale included. Samples are laid out as
    (points, batch, coils), so that one sparse product serves every coil.

    Args:
        points: (points, 2) positions in cycles/FOV, down and across the image.
        shape: The image's (rows, columns).

    Attributes:
        apodisation: (rows, columns) the weights by which callers must multiply their coil maps.
    """

    def __init__(self, points: Tensor, shape: tuple[int, int]) -> None:
        self.shape = shape
        oversampling = _OVERSAMPLING_WITH_GRAD if points.requires_grad else _OVERSAMPLING
        self.grid = tuple(fast_length(oversampling * pixels) for pixels in shape)
        self._image_rows, self._image_columns = (
            slice(cells // 2 - pixels // 2, cells // 2 - pixels // 2 + pixels)
            for pixels, cells in zip(shape, self.grid, strict=True)
        )
        down, across = points.detach().T
        apodisation_down, self._weights_down, rows = _plan_axis(down, shape[0], self.grid[0])
        apodisation_across, self._weights_across, columns = _plan_axis(
            across, shape[1], self.grid[1]
        )
        self.apodisation = torch.outer(apodisation_down, apodisation_across)

        # Only the cells that some sample touches are ever read or written.
        cells = (rows[:, :, None] * self.grid[1] + columns[:, None]).flatten()
        if cells.is_cpu:
            is_touched = cells.new_zeros(math.prod(self.grid), dtype=torch.bool)
            is_touched[cells] = True
            self._active_cells = is_touched.nonzero()[:, 0]
            matrix_columns = (is_touched.cumsum(0, dtype=torch.int32) - 1).index_select(0, cells)
        else:  # counting the touched cells would make the host wait for the GPU
            self._active_cells = torch.arange(math.prod(self.grid), device=cells.device)
            matrix_columns = cells
        starts = torch.arange(len(points) + 1, dtype=torch.int32, device=cells.device)
        self._interpolation = Sparse(starts * _KERNEL_WIDTH**2, matrix_columns, self._weights(0, 0))
        self._buffers: dict[object, Tensor] = {}

    def _weights(self, order_down: int, order_across: int) -> Tensor:
        """Return the 2-D interpolation weights, differentiated 0 or 1 times along each axis."""
        down, across = self._weights_down[order_down], self._weights_across[order_across]
        return (down[:, :, None] * across[:, None]).flatten()

    @cached_property
    def _spreading(self) -> Sparse:
        return self._interpolation.transpose(len(self._active_cells))

    @cached_property
    def _derivatives(self) -> list[Sparse]:
        orders = ((1, 0), (0, 1))
        return [replace(self._interpolation, values=self._weights(*order)) for order in orders]

    def _buffer(self, purpose: str, maps: Tensor) -> Tensor:
        """Return reusable grids for these maps, which are zero where `purpose` never writes."""
        key = purpose, *maps.shape[:2]
        if key not in self._buffers:
            self._buffers[key] = maps.new_zeros(*maps.shape[:2], *self.grid)
        return self._buffers[key]

    def sample(self, images: Tensor, maps: Tensor, with_derivatives: bool = False) -> list[Tensor]:
        """Compute the forward transform.

        Args:
            images: (batch, rows, columns) in complex64.
            maps: (batch, coils, rows, columns) coil maps, multiplied by `apodisation`.
            with_derivatives: Whether to append the derivatives by position, down and across.

        Returns:
            One or three tensors (points, batch, coils), of which the first holds the samples.
        """
        # Viewed as float64, complex64 values take torch's fast paths for gathering and copying.
        values = maps.new_empty(*maps.shape[:2], len(self._active_cells), dtype=torch.float64)
        for items, coils in channel_groups(maps, math.prod(self.grid)):
            group_maps, group_values = maps[items, coils], values[items, coils]
            padded = self._buffer("image", group_maps)
            centre = padded[..., self._image_rows, self._image_columns]
            torch.mul(group_maps, images[items, None], out=centre)
            spectra = torch.fft.fft2(padded).view(torch.float64).flatten(2)
            torch.gather(spectra, 2, self._active_cells.expand_as(group_values), out=group_values)
        by_cell = values.permute(2, 0, 1).contiguous().view(torch.complex64)
        matrices = [self._interpolation, *(self._derivatives if with_derivatives else [])]
        return [matrix @ by_cell for matrix in matrices]

    def spread(self, samples: Tensor, maps: Tensor) -> Tensor:
        """Compute the adjoint of `sample`.

        Args:
            samples: (points, batch, coils) in complex64.
            maps: (batch, coils, rows, columns) coil maps, multiplied by `apodisation`.

        Returns:
            (batch, rows, columns) coil-combined images.
        """
        # Working on conjugates throughout spares the cache a second, conjugate set of maps.
        by_cell = self._spreading @ samples.conj()
        values = by_cell.view(torch.float64).permute(1, 2, 0).contiguous()
        images = samples.new_zeros(len(maps), *self.shape)
        for items, coils in channel_groups(maps, math.prod(self.grid)):
            group_maps, group_values = maps[items, coils], values[items, coils]
            spectra = self._buffer("spectrum", group_maps)
            indices = self._active_cells.expand_as(group_values)
            spectra.view(torch.float64).flatten(2).scatter_(2, indices, group_values)
            coil_images = torch.fft.fft2(spectra)[..., self._image_rows, self._image_columns]
            add_coil_combination(images[items], coil_images, group_maps)
        return images.conj_physical_()


def add_coil_combination(images: Tensor, coil_images: Tensor, conjugate_maps: Tensor) -> None:
    """Add the sum over coils of conj(S_c) x_c to `images`, in place.

    Args:
        images: (batch, rows, columns) the running sum.
        coil_images: (batch, coils, rows, columns) x_c, which may be overwritten.
        conjugate_maps: (batch, coils, rows, columns) conj(S_c).
    """
    if images.is_cpu and images.numel() > 2**15:  # one pass, where a call for each coil is cheap
        for coil, conjugate in zip(coil_images.unbind(1), conjugate_maps.unbind(1), strict=True):
            images.addcmul_(coil, conjugate)
    else:
        images += coil_images.mul_(conjugate_maps).sum(dim=1)
