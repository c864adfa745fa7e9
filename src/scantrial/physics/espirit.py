"""Coil sensitivities from the centre of k-space, by ESPIRiT (Uecker et al. 2014)."""

import math

import torch
from torch import Tensor

from scantrial.base.errors import InputError
from scantrial.physics.coils import compression_matrix
from scantrial.physics.fourier import resize_centred

_BLOCK_BYTES = 2**22  # of per-pixel matrices at a time, so that the iterations stay in cache


def calibration_region(kspace: Tensor, most: int = 24) -> Tensor:
    """The largest fully sampled centre of `kspace` (coils, rows, columns), up to `most` a side."""
    sampled = kspace.any(dim=0)
    # Lines in the order that a growing centre takes them in: 0, -1, 1, -2, ...
    steps = (torch.arange(most) + 1) // 2 * (1 - 2 * (torch.arange(most) % 2))
    down, across = (length // 2 + steps[:length] for length in sampled.shape)
    whole = sampled[down][:, across].cumprod(0).cumprod(1)
    rows, columns = divmod(int(whole.cumsum(0).cumsum(1).mul(whole).argmax()), len(across))
    return resize_centred(resize_centred(kspace, rows + 1, 1), columns + 1, 2)


def espirit(
    kspace: Tensor, *, kernel: int = 6, threshold: float = 1e-3, crop: float = 0.8
) -> Tensor:
    """Maps (coils, rows, columns) with an RSS of 1 inside the object, and 0 outside.

    `threshold` is the least energy of a calibration component that counts as signal, relative to
    the largest; `crop` is the least eigenvalue inside the object. The defaults are BART's.
    """
    coils, rows, columns = kspace.shape
    region = calibration_region(kspace)
    if min(region.shape[1:]) < kernel + 2:
        raise InputError(
            f"its fully sampled centre is {region.shape[1]} x {region.shape[2]}, and coil maps "
            f"need {kernel + 2} x {kernel + 2}. Use the method 'rss'."
        )
    region = region / region.abs().max()
    shifts = torch.arange(1 - kernel, kernel)
    by_row = _waves(rows, shifts) @ _projection_kernel(region, kernel, threshold)
    across = _waves(columns, shifts).T
    start = _low_resolution(region, rows, columns)
    main_coil = compression_matrix(region.flatten(1), 1).to(region.dtype)

    maps = torch.empty_like(start)
    step = max(_BLOCK_BYTES // (8 * coils**2 * columns), 1)
    for row in range(0, rows, step):
        block = slice(row, row + step)
        vectors, values = _leading_eigenvectors(by_row[:, :, block] @ across, start[:, block])
        phase = (main_coil @ vectors.flatten(1)).view_as(values).conj().sgn()
        maps[:, block] = vectors * (phase * (values > crop))
    return maps


def _projection_kernel(region: Tensor, size: int, threshold: float) -> Tensor:
    """The convolution (coils, coils, 2 size - 1, 2 size - 1) that projects onto the signal."""
    coils = len(region)
    patches = region.unfold(1, size, 1).unfold(2, size, 1).permute(0, 3, 4, 1, 2)
    patches = patches.reshape(coils * size**2, -1)
    # The smaller Gram matrix gives the singular vectors at a fraction of an SVD's cost.
    wide = patches.shape[0] <= patches.shape[1]
    energy, basis = torch.linalg.eigh(patches @ patches.mH if wide else patches.mH @ patches)
    signal = energy > threshold * energy[-1]
    basis = basis[:, signal] if wide else patches @ (basis[:, signal] / energy[signal].sqrt())
    projection = (basis @ basis.mH).view(coils, size, size, coils, size, size) / size**2
    offset = torch.arange(size)[:, None] - torch.arange(size) + size - 1
    shift = (offset[:, None, :, None] * (2 * size - 1) + offset[None, :, None, :]).flatten()
    summed = region.new_zeros(coils, coils, (2 * size - 1) ** 2)
    summed.index_add_(2, shift, projection.permute(0, 3, 1, 2, 4, 5).flatten(2))
    return summed.unflatten(2, (2 * size - 1, 2 * size - 1))


def _waves(pixels: int, frequencies: Tensor) -> Tensor:
    position = torch.arange(pixels) - pixels // 2
    return torch.exp(2j * math.pi / pixels * torch.outer(position, frequencies))


def _low_resolution(region: Tensor, rows: int, columns: int) -> Tensor:
    """Blurred coil images: nearly the maps already, so a good start for the iteration."""
    down, across = (
        _waves(pixels, torch.arange(n) - n // 2) * torch.hann_window(n)
        for pixels, n in zip((rows, columns), region.shape[1:], strict=True)
    )
    return down @ region @ across.T


def _leading_eigenvectors(matrices: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Power iteration at each pixel of `matrices` (coils, coils, ...), of eigenvalues <= 1."""
    columns = matrices.unbind(1)

    def apply(vectors: Tensor, times: int) -> tuple[Tensor, Tensor]:
        for _ in range(times):
            entries = vectors.unbind()
            vectors = columns[0] * entries[0]
            for column, entry in zip(columns[1:], entries[1:], strict=True):
                vectors.addcmul_(column, entry)
        parts = torch.view_as_real(vectors).square().sum(dim=0)
        length = (parts[..., 0] + parts[..., 1]).sqrt().clamp_min(1e-18)
        return vectors * length.reciprocal(), length

    before = apply(apply(vectors, 1)[0], 6)[0]
    vectors, values = apply(before, 1)
    # Where two eigenvalues nearly tie, at the edge of the field, that is too few steps.
    moved = torch.view_as_real(vectors - before).square().sum(dim=0)
    row, column = torch.where((moved[..., 0] + moved[..., 1] > 1e-5) & (values > 0.6))
    if len(row):
        own = matrices[:, :, row, column].permute(2, 0, 1).contiguous()
        settled = torch.linalg.matrix_power(own, 32) @ vectors[:, row, column].T[..., None]
        settled = settled / settled.norm(dim=1, keepdim=True)
        vectors[:, row, column] = settled[..., 0].T
        values[row, column] = (own @ settled).norm(dim=(1, 2))
    return vectors, values
