"""Reconstructing a whole scan from the samples that it holds, whatever their pattern."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scantrial.base.errors import InputError
from scantrial.data.measurement import Measurement
from scantrial.data.scan import Scan
from scantrial.physics.encoding import Encoding
from scantrial.physics.espirit import calibration_region
from scantrial.recon.base import Reconstruction
from scantrial.recon.jsense import jsense
from scantrial.recon.maps import check_centre, grid_maps

Maps = NDArray[np.complex64]  # (slices, coils, *matrix)
_MIN_SAMPLED_FRACTION = 0.95  # within its extent, for k-space to count as fully sampled


def is_undersampled(scan: Scan) -> bool:
    """Return whether a Cartesian scan has gaps in its k-space, which fold its zero-filled image.

    Partial Fourier, a low resolution and skipped corners are no gaps.
    """
    if scan.trajectory is not None or scan.simulated:
        return False
    if scan.across_readout is not None:
        return True
    is_sampled = np.asarray(scan.kspace[scan.slices // 2, 0, 0].any(axis=0))
    rows, columns = (np.flatnonzero(is_sampled.any(axis=axis)) for axis in (1, 0))
    if not len(rows):
        return False
    box = is_sampled[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    down, across = (np.linspace(-1, 1, length + 2)[1:-1] for length in box.shape)
    return bool(box[np.hypot(down[:, None], across) < 0.9].mean() < _MIN_SAMPLED_FRACTION)


def restore_slices(images: NDArray[np.float32], scan: Scan) -> NDArray[np.float32]:
    """Turn the images of `scan.across_readout` into (slices, contrasts, frames, rows, columns)."""
    by_slab = images.reshape(-1, scan.image_shape[0], *images.shape[1:])
    return by_slab.swapaxes(1, 4).reshape(*scan.kspace.shape[:3], *scan.image_shape)


def coil_maps(scan: Scan) -> Maps:
    """Return maps from the first contrast's pooled frames, or from the scan's reference lines."""
    return np.stack([_slice_maps(scan, index).numpy() for index in range(scan.slices)])


def _slice_maps(scan: Scan, index: int) -> Tensor:
    frames = torch.from_numpy(scan.kspace[index, 0].copy())
    if scan.coils == 1:
        return torch.ones(1, *scan.matrix, dtype=torch.complex64)
    if scan.trajectory is not None:
        points = torch.from_numpy(scan.trajectory[index, 0].copy()).flatten(0, -2)
        check_centre(points)
        return jsense(frames.transpose(0, 1).flatten(1)[None], points, scan.matrix)[0]
    times_sampled = frames.any(dim=1).sum(dim=0)
    sources = [frames.sum(dim=0) / times_sampled.clamp_min(1)]
    if scan.calibration is not None:
        sources.append(torch.from_numpy(scan.calibration[index].copy()))
    with_largest_centre = max(sources, key=lambda kspace: calibration_region(kspace).numel())
    return grid_maps(with_largest_centre, crop=0.8)


def combine_coils(scan: Scan, maps: Maps) -> NDArray[np.float32]:
    """Return |sum of conj(map) x coil image|, as (slices, contrasts, frames, rows, columns)."""
    images = []
    for index, slice_maps in enumerate(torch.from_numpy(maps)):
        images.append((scan.coil_images(index) * scan.cropped(slice_maps).conj()).sum(dim=-3).abs())
    return torch.stack(images).numpy()


@torch.no_grad()
def reconstruct_with_network(
    scan: Scan, network: Reconstruction, device: torch.device
) -> NDArray[np.float32]:
    """Return magnitudes as `reconstruct_with_solver` does, from a network with its own maps."""
    images = np.empty((*scan.kspace.shape[:3], *scan.image_shape), np.float32)
    lines_by_image = {image: scan.lines_in(*image) for image in np.ndindex(images.shape[1:3])}
    for plane in np.ndindex(images.shape[:3]):
        samples = torch.tensor(scan.kspace[plane][None]).to(device)
        if scan.trajectory is not None:
            trajectory = torch.tensor(scan.trajectory[plane]).to(device)
            measurement = Measurement(samples, scan.matrix, trajectory=trajectory)
        elif len(lines_by_image[plane[1:]]):
            lines = torch.from_numpy(lines_by_image[plane[1:]]).to(device)
            measurement = Measurement(samples[..., lines + scan.matrix[1] // 2], scan.matrix, lines)
        else:
            raise InputError("it holds no whole lines, which VarNet needs. Use cg-sense.")
        images[plane] = scan.cropped(network(measurement)[0]).cpu().numpy()
    return images


@torch.no_grad()
def reconstruct_with_solver(
    scan: Scan, maps: Maps, method: Reconstruction, device: torch.device
) -> NDArray[np.float32]:
    """Return the magnitudes (slices, contrasts, frames, rows, columns) that `method` gives."""
    images = np.empty((*scan.kspace.shape[:3], *scan.image_shape), np.float32)
    for plane in np.ndindex(images.shape[:3]):
        image = method.solve(*encode_slice(scan, maps, plane, device))[0]
        images[plane] = scan.cropped(image).abs().cpu().numpy()
    return images


def encode_slice(
    scan: Scan, maps: Maps, plane: tuple[int, ...], device: torch.device
) -> tuple[Encoding, Tensor]:
    """Return the operator and the samples of one (slice, contrast, frame), as a batch of one."""
    samples = torch.from_numpy(scan.kspace[plane].copy()).to(device)
    slice_maps = torch.from_numpy(maps[plane[0], None]).to(device)
    if scan.trajectory is None:
        return Encoding.of(slice_maps, mask=samples.any(dim=0)), samples[None]
    trajectory = torch.from_numpy(scan.trajectory[plane].copy()).to(device)
    return Encoding.of(slice_maps, trajectory=trajectory), samples[None]
