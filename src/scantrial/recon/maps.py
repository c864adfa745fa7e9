"""Coil maps from a scan's own samples: ESPIRiT where its centre is whole, and else JSENSE."""

import torch
from torch import Tensor

from scantrial.base.errors import InputError
from scantrial.data.measurement import Measurement
from scantrial.physics.espirit import calibration_region, espirit
from scantrial.recon.jsense import jsense

_MIN_ESPIRIT_SIZE = 16  # samples a side: a smaller centre has too few patches for its kernels


def check_centre(points: Tensor) -> None:
    """Refuse `points` (..., 2), in cycles/FOV, that are too sparse at the centre for coil maps."""
    near = points.flatten(0, -2).float()
    near = near[near.abs().amax(dim=1) < 2]
    neighbours = near.new_tensor([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
    if not len(near) or torch.cdist(neighbours, near).amin(dim=1).max() > 0.99:
        raise InputError(
            "it has several coils, and too few samples at the centre of k-space to estimate their "
            "maps. Measure the central lines or a reference scan, or use the method 'rss'."
        )


def _line_coordinates(rows: int, lines: Tensor) -> Tensor:
    """Return the coordinates (rows, lines, 2) of whole lines, in cycles/FOV."""
    along = torch.arange(rows, device=lines.device) - rows // 2
    return torch.stack(torch.meshgrid(along, lines, indexing="ij"), dim=2).float()


def grid_maps(kspace: Tensor, crop: float) -> Tensor:
    """Return maps in the shape of zero-filled `kspace` (coils, rows, columns).

    Args:
        crop: ESPIRiT's maps are zero where its eigenvalue is below this.
    """
    coils, rows, columns = kspace.shape
    if coils == 1 or not kspace.any():
        return torch.ones_like(kspace) / coils**0.5
    if min(calibration_region(kspace).shape[1:]) >= _MIN_ESPIRIT_SIZE:
        return espirit(kspace, crop=crop)
    is_sampled = kspace.any(dim=0)
    points = _line_coordinates(rows, torch.arange(columns) - columns // 2)[is_sampled]
    check_centre(points)
    return jsense(kspace[None, :, is_sampled], points, (rows, columns))[0]


@torch.no_grad()
def estimate_maps(measurement: Measurement) -> Tensor:
    """Return maps (batch, coils, rows, columns). They are not cropped, so no tissue is cut off."""
    samples, shape = measurement.samples, measurement.shape
    if samples.shape[1] == 1:
        return samples.new_ones(len(samples), 1, *shape)
    if measurement.trajectory is not None:
        return jsense(samples.flatten(2), measurement.trajectory.flatten(0, 1), shape)
    assert measurement.lines is not None
    kspace = torch.zeros(*samples.shape[:2], *shape, dtype=samples.dtype)
    kspace[..., measurement.lines.cpu() + shape[1] // 2] = samples.cpu()
    return torch.stack([grid_maps(one_slice, crop=0) for one_slice in kspace]).to(samples.device)
