"""Rigid movement, by phase ramps so that nothing is blurred, and what it does to a scan."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from scantrial.physics.fourier import to_image, to_kspace
from scantrial.physics.transfer import sent


class Pose(NamedTuple):
    """Where the patient lies while `lines` (indices in k-space) are measured.

    `shift` is in pixels, down and across, and `through` in slices, up to 1 either way.
    """

    lines: Tensor
    shift: tuple[float, float] = (0, 0)
    turn_rad: float = 0
    through: float = 0


def moved_between_lines(images: Tensor, poses: Sequence[Pose], dim: int = -1) -> Tensor:
    """The complex images (slices, rows, columns) of a patient who moves during the scan.

    Lines are counted along `dim`, which is 0 for the partitions of a 3-D scan. Those of no pose
    see the patient as in `images`.
    """
    images = images.to(torch.complex64)
    kspace, order = to_kspace(images, (dim,)), torch.arange(len(images))
    for pose in poses:
        neighbours = images[(order + (1 if pose.through > 0 else -1)).clamp(0, len(images) - 1)]
        excited = images + abs(pose.through) * (neighbours - images)
        shift, turn = torch.tensor([pose.shift]), torch.tensor([pose.turn_rad])
        there = moved(excited[None], shift, turn, (images.shape[1], images.shape[2]))[0]
        kspace.index_copy_(dim, pose.lines, to_kspace(there, (dim,)).index_select(dim, pose.lines))
    return to_image(kspace, (dim,))


def moved(
    images: Tensor, shift_mm: Tensor, turn_rad: Tensor, fov_mm: tuple[float, float]
) -> Tensor:
    """Complex `images` (batch, coils, rows, columns), turned about their centre and then shifted.

    `shift_mm` is (batch, 2), down and across. A positive `turn_rad` (batch,) takes the image's
    bottom towards its right. The turn is three shears (Paeth 1986), exact under 90 degrees.
    """
    down, across = (
        (torch.arange(n, device=images.device) - n // 2) * (fov / n)
        for n, fov in zip(images.shape[2:], fov_mm, strict=True)
    )
    turn, shift = (sent(own, down.device).to(down) for own in (turn_rad[:, None], shift_mm))
    outer, inner = -(turn / 2).tan() * across, turn.sin() * down
    # The shift across comes before the last shear, which would otherwise tilt it.
    last = outer + shift[:, :1] + (turn / 2).tan() * shift[:, 1:]
    images = _slid(images.mT, outer / fov_mm[0]).mT
    images = _slid(images, (inner + shift[:, 1:]) / fov_mm[1])
    return _slid(images.mT, last / fov_mm[0]).mT


def _slid(images: Tensor, by: Tensor) -> Tensor:
    """Each row moved along itself `by` (batch, rows) of its length."""
    width = images.shape[-1]
    cycles = torch.fft.fftfreq(width, 1 / width, device=images.device)
    angles = -2 * math.pi * by[:, None, :, None] * cycles
    return torch.fft.ifft(torch.fft.fft(images) * torch.complex(angles.cos(), angles.sin()))
