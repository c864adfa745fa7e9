"""Coil sensitivities from the centre of k-space, by ESPIRiT (Uecker et al. 2014).

Patches of calibration data span a signal subspace. Projecting onto it is a convolution in k-space,
and so a coils x coils matrix G(r) at each pixel. The maps satisfy G(r) S(r) = S(r).
"""

import math

import torch
from torch import Tensor

from scantrial.base.errors import InputError
from scantrial.physics.coils import compression_matrix
from scantrial.physics.fourier import resize_centred

_BLOCK_BYTES = 2**22  # of per-pixel matrices at a time, so that the iterations stay in the cache


def calibration_region(kspace: Tensor, max_size: int = 24) -> Tensor:
    """Return the largest fully sampled rectangle at the centre of k-space.

    Args:
        kspace: (coils, rows, columns), zero where nothing was measured.
        max_size: The most samples to take along either axis.
    """
    is_sampled = kspace.any(dim=0)
    # A growing centre takes in the lines in this order: 0, -1, 1, -2, ...
    order = torch.arange(max_size)
    offsets = torch.where(order % 2 == 0, order // 2, -(order + 1) // 2)
    down, across = (length // 2 + offsets[:length] for length in is_sampled.shape)
    is_complete = is_sampled[down][:, across].cumprod(0).cumprod(1)
    areas = is_complete.cumsum(0).cumsum(1).masked_fill(is_complete == 0, 0)
    last_row, last_column = divmod(int(areas.argmax()), len(across))
    return resize_centred(resize_centred(kspace, last_row + 1, 1), last_column + 1, 2)


def espirit(
    kspace: Tensor, *, kernel: int = 6, threshold: float = 1e-3, crop: float = 0.8
) -> Tensor:
    """Estimate one set of coil maps. The defaults are BART's.

    Args:
        kspace: (coils, rows, columns), zero where nothing was measured.
        kernel: The side of a calibration patch, in samples.
        threshold: The least energy of a component that counts as signal, relative to the largest.
        crop: Pixels whose eigenvalue is no greater than this count as outside the object.

    Returns:
        (coils, rows, columns) maps with a root sum of squares of 1 in the object, and 0 outside.
    """
    coils, rows, columns = kspace.shape
    calibration = calibration_region(kspace)
    if min(calibration.shape[1:]) < kernel + 2:
        raise InputError(
            f"The fully sampled centre of k-space is {calibration.shape[1]} x "
            f"{calibration.shape[2]} samples, but ESPIRiT needs at least {kernel + 2} x "
            f"{kernel + 2} to estimate coil maps. Use the method 'rss', which needs no maps."
        )
    calibration = calibration / calibration.abs().max()
    offsets = torch.arange(1 - kernel, kernel)
    # The kernel is transformed down the rows here, and across them one block of rows at a time.
    hybrid = _fourier_matrix(rows, offsets) @ _projection_kernel(calibration, kernel, threshold)
    fourier_across = _fourier_matrix(columns, offsets).T
    initial = _low_resolution_images(calibration, rows, columns)
    phase_reference = compression_matrix(calibration.flatten(1), 1).to(calibration.dtype)

    maps = torch.empty_like(initial)
    rows_per_block = max(_BLOCK_BYTES // (8 * coils**2 * columns), 1)
    for row in range(0, rows, rows_per_block):
        block = slice(row, row + rows_per_block)
        matrices = hybrid[:, :, block] @ fourier_across
        vectors, values = _leading_eigenvectors(matrices, initial[:, block])
        phase = (phase_reference @ vectors.flatten(1)).view_as(values).conj().sgn()
        maps[:, block] = vectors * phase.masked_fill(values <= crop, 0)
    return maps


def _projection_kernel(calibration: Tensor, size: int, threshold: float) -> Tensor:
    """Return the convolution (coils, coils, 2 size - 1, 2 size - 1) onto the signal subspace."""
    coils, span = len(calibration), 2 * size - 1
    patches = calibration.unfold(1, size, 1).unfold(2, size, 1).permute(0, 3, 4, 1, 2)
    patches = patches.reshape(coils * size**2, -1)
    # The smaller Gram matrix gives the singular vectors at a fraction of an SVD's cost.
    is_wide = patches.shape[0] <= patches.shape[1]
    energy, basis = torch.linalg.eigh(patches @ patches.mH if is_wide else patches.mH @ patches)
    is_signal = energy > threshold * energy[-1]
    basis = basis[:, is_signal]
    if not is_wide:
        basis = patches @ (basis / energy[is_signal].sqrt())
    projection = (basis @ basis.mH).view(coils, size, size, coils, size, size) / size**2
    # Entries of the projection that lie the same distance apart add to the same tap.
    distance = torch.arange(size)[:, None] - torch.arange(size) + size - 1
    taps = (distance[:, None, :, None] * span + distance[None, :, None, :]).flatten()
    kernel = calibration.new_zeros(coils, coils, span**2)
    kernel.index_add_(2, taps, projection.permute(0, 3, 1, 2, 4, 5).flatten(2))
    return kernel.unflatten(2, (span, span))


def _fourier_matrix(pixels: int, frequencies: Tensor) -> Tensor:
    """Return the unscaled inverse DFT (pixels, frequencies), for frequencies in cycles/FOV."""
    position = torch.arange(pixels) - pixels // 2
    return torch.exp(2j * math.pi / pixels * torch.outer(position, frequencies))


def _low_resolution_images(calibration: Tensor, rows: int, columns: int) -> Tensor:
    """Return blurred coil images, which are close to the maps and so a good starting point."""
    down, across = (
        _fourier_matrix(pixels, torch.arange(n) - n // 2) * torch.hann_window(n)
        for pixels, n in zip((rows, columns), calibration.shape[1:], strict=True)
    )
    return down @ calibration @ across.T


def _leading_eigenvectors(matrices: Tensor, initial: Tensor) -> tuple[Tensor, Tensor]:
    """Run power iteration at each pixel.

    Args:
        matrices: (coils, coils, rows, columns), with eigenvalues of at most 1.
        initial: (coils, rows, columns) vectors to start from.

    Returns:
        Unit eigenvectors (coils, rows, columns), and their eigenvalues (rows, columns).
    """
    matrix_columns = matrices.unbind(1)

    def iterate(vectors: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        for _ in range(steps):
            entries = vectors.unbind()
            vectors = matrix_columns[0] * entries[0]
            for column, entry in zip(matrix_columns[1:], entries[1:], strict=True):
                vectors.addcmul_(column, entry)
        norm = _squared_norm(vectors).sqrt().clamp_min(1e-18)
        return vectors * norm.reciprocal(), norm

    previous, _ = iterate(initial, 1)
    previous, _ = iterate(previous, 6)
    vectors, values = iterate(previous, 1)
    # Where two eigenvalues nearly tie, at the edge of the field of view, more steps are needed.
    row, column = torch.where((_squared_norm(vectors - previous) > 1e-5) & (values > 0.6))
    if len(row):
        unconverged = matrices[:, :, row, column].permute(2, 0, 1).contiguous()
        refined = torch.linalg.matrix_power(unconverged, 32) @ vectors[:, row, column].T[..., None]
        refined = refined / refined.norm(dim=1, keepdim=True)
        vectors[:, row, column] = refined[..., 0].T
        values[row, column] = (unconverged @ refined).norm(dim=(1, 2))
    return vectors, values


def _squared_norm(vectors: Tensor) -> Tensor:
    """Sum |v|^2 over the first axis, in real arithmetic, which is faster."""
    squares = torch.view_as_real(vectors).square().sum(dim=0)
    return squares[..., 0] + squares[..., 1]
