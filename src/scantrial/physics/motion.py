"""Rigid motion, and the artefacts that it causes during a scan.

Images are moved by the Fourier shift theorem, x(r - d) <-> X(k) exp(-2 pi i k d), so nothing blurs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from scantrial.device import to_device
from scantrial.physics.fourier import to_image, to_kspace


class Pose(NamedTuple):
    """The patient's position while some lines of k-space are measured.

    Attributes:
        lines: (lines,) indices into k-space, counted from its edge.
        shift: The translation in pixels, down and across.
        rotation_rad: The rotation within the slice.
        shift_slices: The through-plane translation, from -1 to 1 slices.
    """

    lines: Tensor
    shift: tuple[float, float] = (0, 0)
    rotation_rad: float = 0
    shift_slices: float = 0


def simulate_motion(images: Tensor, poses: Sequence[Pose], dim: int = -1) -> Tensor:
    """Simulate the ghosting of a patient who moves, by taking each line from the pose of its time.

    Args:
        images: (slices, rows, columns) the patient at rest, as seen by the lines of no pose.
        poses: The other positions, each with its lines.
        dim: The phase-encoding axis, which is 0 for the partitions of a 3-D scan.

    Returns:
        (slices, rows, columns) complex images.
    """
    images = images.to(torch.complex64)
    slices, rows, columns = images.shape
    kspace = to_kspace(images, (dim,))
    for pose in poses:
        direction = 1 if pose.shift_slices > 0 else -1
        neighbours = images[(torch.arange(slices) + direction).clamp(0, slices - 1)]
        excited = images + abs(pose.shift_slices) * (neighbours - images)
        shift, rotation_rad = torch.tensor([pose.shift]), torch.tensor([pose.rotation_rad])
        posed = move_rigidly(excited[None], shift, rotation_rad, (rows, columns))[0]
        kspace.index_copy_(dim, pose.lines, to_kspace(posed, (dim,)).index_select(dim, pose.lines))
    return to_image(kspace, (dim,))


def move_rigidly(
    images: Tensor, shift_mm: Tensor, rotation_rad: Tensor, fov_mm: tuple[float, float]
) -> Tensor:
    """Rotate images about their centre, and then translate them.

    The rotation is three shears, by -tan(a / 2), sin(a) and -tan(a / 2) (Paeth 1986). It is exact
    for angles a under 90 degrees.

    Args:
        images: (batch, coils, rows, columns) complex images.
        shift_mm: (batch, 2) the translation, down and across.
        rotation_rad: (batch,) a positive angle takes the image's bottom towards its right.
        fov_mm: The field of view, down and across.
    """
    down_mm, across_mm = (
        (torch.arange(n, device=images.device) - n // 2) * (fov / n)
        for n, fov in zip(images.shape[2:], fov_mm, strict=True)
    )
    angle = to_device(rotation_rad[:, None], images.device).to(down_mm)
    shift_mm = to_device(shift_mm, images.device).to(down_mm)
    first_shear_mm = -(angle / 2).tan() * across_mm
    second_shear_mm = angle.sin() * down_mm + shift_mm[:, 1:]
    # The shift across has come before the last shear, whose effect on it is cancelled here.
    third_shear_mm = first_shear_mm + shift_mm[:, :1] + (angle / 2).tan() * shift_mm[:, 1:]
    images = _shift_rows(images.mT, first_shear_mm / fov_mm[0]).mT
    images = _shift_rows(images, second_shear_mm / fov_mm[1])
    return _shift_rows(images.mT, third_shear_mm / fov_mm[0]).mT


def _shift_rows(images: Tensor, fractions: Tensor) -> Tensor:
    """Shift each row along itself, periodically, by `fractions` (batch, rows) of its length."""
    width = images.shape[-1]
    frequencies = torch.fft.fftfreq(width, 1 / width, device=images.device)
    angles = -2 * math.pi * fractions[:, None, :, None] * frequencies
    return torch.fft.ifft(torch.fft.fft(images) * torch.complex(angles.cos(), angles.sin()))
