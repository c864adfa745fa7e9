"""Daubechies' orthonormal wavelet transform with four taps, for complex images of any size."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from scantrial.physics.sparse import Sparse

_SQRT3 = math.sqrt(3)
_LOW_PASS = np.array([1 + _SQRT3, 3 + _SQRT3, 3 - _SQRT3, 1 - _SQRT3]) / math.sqrt(32)
_HIGH_PASS = _LOW_PASS[::-1] * [1, -1, 1, -1]


def to_wavelets(images: Tensor, levels: int = 4) -> Tensor:
    """Return wavelet coefficients in the shape of the images, with the coarsest at the top left.

    Args:
        images: (batch, rows, columns) in complex64.
        levels: The number of times that the low-pass band is split.
    """
    return _WaveletTransform.apply(images, levels, False)


def from_wavelets(coefficients: Tensor, levels: int = 4) -> Tensor:
    """Apply the inverse of `to_wavelets`, which is also its adjoint.

    Args:
        coefficients: (batch, rows, columns) in complex64.
        levels: The number of levels that they were computed with.
    """
    return _WaveletTransform.apply(coefficients, levels, True)


@cache
def _filter_bank(length: int, device: torch.device, inverse: bool) -> Sparse:
    """Return the matrix (length, length) of one periodic level along an axis, or its inverse."""
    half, remainder = divmod(length, 2)
    taps = (2 * np.arange(half)[:, None] + np.arange(-1, 3)) % max(2 * half, 1)
    rows = np.concatenate([np.arange(half), np.arange(half) + half + remainder]).repeat(4)
    columns = np.tile(taps.ravel(), 2)
    values = np.concatenate([np.tile(_LOW_PASS, half), np.tile(_HIGH_PASS, half)])
    if remainder:  # the unpaired last sample joins the low-pass band unchanged
        rows, columns = np.append(rows, half), np.append(columns, length - 1)
        values = np.append(values, 1)
    matrix = sparse.csr_array((values, (rows, columns)), (length, length))
    return Sparse.of(matrix.tocsc() if inverse else matrix, device)


def _filter_both_axes(array: Tensor, inverse: bool) -> Tensor:
    """Apply one level to `array` (a, batch, b). The result is left transposed, as (b, batch, a)."""
    filtered = _filter_bank(len(array), array.device, inverse) @ array
    # Viewed as float64, complex64 values take torch's fast path for copying.
    transposed = filtered.view(torch.float64).transpose(0, 2).contiguous().view(torch.complex64)
    return _filter_bank(len(transposed), array.device, inverse) @ transposed


def _low_band(bands: Tensor) -> Tensor:
    return bands[: (len(bands) + 1) // 2, :, : (bands.shape[2] + 1) // 2]


def _analyse(array: Tensor, levels: int) -> Tensor:
    bands = _filter_both_axes(array, inverse=False)
    if levels > 1:
        _low_band(bands).copy_(_analyse(_low_band(bands), levels - 1).transpose(0, 2))
    return bands


def _synthesise(bands: Tensor, levels: int) -> Tensor:
    """Invert `_analyse`, overwriting `bands`."""
    if levels > 1:
        _low_band(bands).copy_(_synthesise(_low_band(bands).transpose(0, 2), levels - 1))
    return _filter_both_axes(bands, inverse=True)


class _WaveletTransform(torch.autograd.Function):
    """The transform is orthonormal, so the gradient of either direction is the other direction."""

    @staticmethod
    def forward(ctx: Any, array: Tensor, levels: int, inverse: bool) -> Tensor:
        ctx.levels, ctx.inverse = levels, inverse
        if inverse:
            bands = array.permute(2, 0, 1).clone(memory_format=torch.contiguous_format)
            return _synthesise(bands, levels).transpose(0, 1)
        return _analyse(array.transpose(0, 1), levels).permute(1, 2, 0)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        gradient = _WaveletTransform.apply(grad_output.resolve_conj(), ctx.levels, not ctx.inverse)
        return gradient, None, None
