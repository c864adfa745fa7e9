"""Reconstructing a 3-D scan from a mask over its lines and partitions."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scantrial.data.measurement import Measurement
from scantrial.physics.coils import root_sum_of_squares
from scantrial.physics.encoding import Encoding
from scantrial.physics.fourier import to_image
from scantrial.recon.solvers import l1_wavelet
from scantrial.recon.stock import StockReconstruction

_MAP_WIDTH_CYCLES = 6  # the SD of the Gaussian window from which coil maps are made


def reconstruct_slab(
    kspace: Tensor, lines: NDArray[np.int64], mask: NDArray[np.bool_], shape: tuple[int, int]
) -> Tensor:
    """Return magnitudes (slices, rows, columns) from only the samples that the mask holds.

    An elliptical mask is zero-filled, and its slices reconstructed as on a stock scanner. One with
    holes is solved with an L1-wavelet penalty, in each plane across the readout.

    Args:
        kspace: (partitions, coils, readout, lines).
        mask: (lines, partitions) which are measured.
    """
    samples = kspace * torch.from_numpy(mask.T)[:, None, None]
    runs_by_line = (np.diff(mask.astype(int), prepend=0) > 0).sum(axis=1)
    if runs_by_line.max() == 1:
        slices = Measurement(to_image(samples, (0,)), shape, torch.from_numpy(lines))
        return StockReconstruction()(slices)
    columns = lines + shape[1] // 2
    planes = samples.new_zeros(shape[0], samples.shape[1], shape[1], len(samples))
    planes[:, :, columns] = to_image(samples, (2,)).permute(2, 1, 3, 0)
    is_sampled = torch.zeros(planes.shape[2:], dtype=torch.bool)
    is_sampled[columns] = torch.from_numpy(mask)
    images = l1_wavelet(Encoding.of(_coil_maps(planes), mask=is_sampled), planes)
    return images.abs().permute(2, 0, 1)


def _coil_maps(planes: Tensor) -> Tensor:
    """Return maps in the shape of k-space (readout, coils, lines, partitions), from its centre."""
    across = (torch.arange(planes.shape[2]) - planes.shape[2] // 2) / _MAP_WIDTH_CYCLES
    through = torch.arange(planes.shape[3]) - planes.shape[3] // 2
    through = through * planes.shape[2] / planes.shape[3] / _MAP_WIDTH_CYCLES
    blurred = to_image(planes * torch.exp(-(across[:, None] ** 2 + through**2) / 2))
    blurred = blurred / blurred.abs().max().clamp_min(1e-30)
    return blurred / root_sum_of_squares(blurred)[:, None].clamp_min(1e-9)
