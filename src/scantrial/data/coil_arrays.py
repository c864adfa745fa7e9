"""Changing a scan's receive array: whitening, compression, and an emulated single coil."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from scantrial.data.scan import Scan
from scantrial.physics import coils

_MAX_PIXELS = 100_000  # enough to fit a few dozen weights


def whiten(scan: Scan) -> Scan:
    """Return the scan with independent, equal noise in each coil, if it came with a noise scan."""
    if scan.noise is None:
        return scan
    return _mix_coils(scan, coils.whitening_matrix(torch.from_numpy(scan.noise)))


def compress(scan: Scan, num_coils: int) -> Scan:
    """Return the scan's strongest virtual coils, from one SVD of the whole volume."""
    if scan.coils <= num_coils:
        return scan
    return _mix_coils(scan, coils.compression_matrix(_sample_pixels(scan), num_coils))


def emulate_single_coil(scan: Scan) -> Scan:
    """Return an emulated single coil: the mix of coils whose volume is nearest to the RSS image."""
    if scan.coils == 1:
        return scan
    return _mix_coils(scan, coils.single_coil_weights(_sample_pixels(scan)))


def _mix_coils(scan: Scan, matrix: Tensor) -> Scan:
    """Apply a (new coils, coils) matrix to the k-space and the calibration lines."""
    mixed = _map_slices(scan, len(matrix), lambda planes: coils.mix_coils(matrix, planes))
    if scan.calibration is None:
        return mixed
    calibration = coils.mix_coils(matrix, torch.from_numpy(scan.calibration))
    return replace(mixed, calibration=calibration.numpy())


def _map_slices(scan: Scan, num_coils: int, transform: Callable[[Tensor], Tensor]) -> Scan:
    """Transform each slice's k-space (contrasts, frames, coils, readout, lines) to `num_coils`."""
    kspace = np.empty((*scan.kspace.shape[:3], num_coils, *scan.kspace.shape[4:]), np.complex64)
    for planes, destination in zip(scan.kspace, kspace, strict=True):
        destination[:] = transform(torch.from_numpy(planes.copy())).numpy()
    return replace(scan, kspace=kspace, noise=None, calibration=None)


def _sample_pixels(scan: Scan) -> Tensor:
    """Return complex (coils, pixels), drawn at random from every slice."""
    rng = np.random.default_rng(0)
    samples = []
    for index in range(scan.slices):
        pixels = scan.coil_images(index).movedim(2, 0).flatten(1)
        count = min(_MAX_PIXELS // scan.slices + 1, pixels.shape[1])
        chosen = rng.choice(pixels.shape[1], count, replace=False)
        samples.append(pixels[:, torch.from_numpy(chosen)])
    return torch.cat(samples, dim=1)
