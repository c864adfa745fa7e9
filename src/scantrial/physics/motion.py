"""Rigid movement within a slice, by phase ramps, so that nothing is blurred."""

import math

import torch
from torch import Tensor

from scantrial.physics.transfer import sent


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
