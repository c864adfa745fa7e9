"""The signal equation, with what goes wrong during a readout:

    s(t) = integral of m(r) exp(-2 pi i [k(t - delay) . r + f(r, t) t]) exp(-R2* |t|) dr

where t counts from the echo, and f is the off-resonance of the patient, of the magnet and of the
concomitant fields. The integral is approximated by time segmentation, as a short sum of ordinary
Fourier transforms.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from scantrial.device import to_device
from scantrial.physics.encoding import Encoding
from scantrial.physics.fourier import image_to_lines
from scantrial.physics.off_resonance import (
    GAMMA_HZ_T,
    Magnet,
    TimeSegments,
    fit_time_segments,
    phase_factors,
)
from scantrial.protocol.gradients import Floats
from scantrial.protocol.imperfections import TRAINING_REACH
from scantrial.protocol.protocol import Protocol
from scantrial.simulation.imperfections import ImperfectionDraw


def ideal_samples(images: Tensor, positions: Tensor) -> Tensor:
    """Return the samples (batch, coils, readout, lines or shots) of a perfect scanner.

    Args:
        images: complex (batch, coils, rows, columns).
        positions: lines (lines,), or a trajectory (samples, shots, 2) in cycles/FOV.
    """
    if positions.ndim == 1:
        return image_to_lines(images, positions)
    # The operator passes no gradient to its maps, so each coil's image goes in as a slice.
    by_coil = images.flatten(0, 1)
    samples = Encoding.of(torch.ones_like(by_coil[:, None]), trajectory=positions).forward(by_coil)
    return samples[:, 0].unflatten(0, images.shape[:2])


def imperfect_samples(
    images: Tensor,
    positions: Tensor,
    protocol: Protocol,
    heights_mm: Floats,
    draw: ImperfectionDraw | None,
    approximate: bool,
) -> Tensor:
    """Return the samples as `ideal_samples` does, in the protocol's magnet and under a draw.

    Args:
        heights_mm: (batch,) each slice's distance from the magnet's centre.
        approximate: use fewer time segments, which is accurate enough for training.
    """
    device, is_cartesian = images.device, positions.ndim == 1
    shape = images.shape[2], images.shape[3]
    # Every line is read with the same gradient, so one plan serves all masks.
    planned = protocol.with_masks([np.zeros(1, int)]) if is_cartesian else protocol
    plan = _time_segments(planned, shape, approximate)
    phase_maps = to_device(plan.images[None], device)  # (batch, segments, rows, columns)
    gains = phase_factors(np.multiply.outer((heights_mm / 1000) ** 2, plan.cycles_per_m2))
    if draw:
        sample_count = gains.shape[1]
        gains = gains * _t2_star_decay(protocol, draw.r2_star_hz, sample_count)[:, :, None]
        if draw.off_resonance_hz.any():
            field_hz = to_device(draw.field_hz(shape), device)[:, None]
            angles = field_hz * (-2 * math.pi * to_device(plan.times_s, device).view(-1, 1, 1))
            phase_maps = phase_maps * torch.complex(angles.cos(), angles.sin())
        delay = draw.delay_s / protocol.readout.dwell_s(sample_count)  # in samples
        if is_cartesian:  # All of a line is early by as much, which is a phase ramp down the image.
            rows = (torch.arange(shape[0], device=device) - shape[0] // 2) / shape[0]
            images = images * torch.exp(2j * math.pi * float(delay[0]) * rows)[:, None]
        else:
            positions = positions - to_device(delay, device) * torch.gradient(positions, dim=0)[0]
    weights = to_device(gains[:, None] * plan.weights, device)  # (batch, segments, samples, shots)
    if is_cartesian:
        return image_to_lines(
            _distort_along_readout(images, phase_maps, weights[..., 0]), positions
        )
    # The operator takes the segments for coils, and each coil's image for a slice.
    batch, coils = images.shape[:2]
    phase_maps = phase_maps.expand(batch, -1, -1, -1).repeat_interleave(coils, dim=0)
    by_segment = Encoding.of(phase_maps, trajectory=positions).forward(images.flatten(0, 1))
    return (by_segment.unflatten(0, (batch, coils)) * weights[:, None]).sum(dim=2)


def _distort_along_readout(images: Tensor, phase_maps: Tensor, weights: Tensor) -> Tensor:
    """Return the images that Cartesian lines see, given weights (batch, segments, readout).

    Time runs down the rows alone, so the segments can be summed before any line is picked. Each is
    a circular convolution along that axis, which needs no shift.
    """
    columns, weights = images.mT.contiguous(), torch.fft.ifftshift(weights, dim=2)
    hybrid = torch.zeros_like(columns)
    for phase_map, weight in zip(phase_maps.unbind(1), weights.unbind(1), strict=True):
        hybrid.addcmul_(torch.fft.fft(columns * phase_map.mT[:, None]), weight[:, None, None])
    return torch.fft.ifft(hybrid).mT


def _time_from_echo_s(protocol: Protocol, sample_count: int) -> Floats:
    echo = protocol.trajectory.echo if protocol.trajectory else sample_count // 2
    return (np.arange(sample_count) - echo) * protocol.readout.dwell_s(sample_count)


def _t2_star_decay(protocol: Protocol, r2_star_hz: Tensor, sample_count: int) -> Tensor:
    """Return (batch, samples): the signal relative to that at TE, where the SNR is stated.

    It is exp(-R2* |t|) about a spin echo, and exp(-R2* t) through a gradient echo.
    """
    time_s = torch.from_numpy(_time_from_echo_s(protocol, sample_count)).float()
    is_refocused = protocol.sequence.family != "gradient-echo"
    return torch.exp(-r2_star_hz[:, None] * (time_s.abs() if is_refocused else time_s))


@lru_cache(maxsize=16)
def _time_segments(protocol: Protocol, shape: tuple[int, int], approximate: bool) -> TimeSegments:
    coordinates = protocol.coordinates()
    readout, stated = protocol.readout, protocol.imperfections
    time_s, fov_m = _time_from_echo_s(protocol, len(coordinates)), np.divide(readout.fov_mm, 1000)
    if protocol.sequence.family == "gradient-echo":  # Nothing has refocused the magnet's phase.
        time_s = time_s + (protocol.sequence.te_ms or 0) / 1e3
    dwell_s = readout.dwell_s(len(coordinates))
    gradient_t_m = np.gradient(coordinates / fov_m, dwell_s, axis=0) / GAMMA_HZ_T
    magnet = protocol.scanner.magnet or Magnet(None, 0, False)
    spread_hz = TRAINING_REACH * stated.off_resonance_hz if stated else 0
    return fit_time_segments(magnet, gradient_t_m, time_s, shape, fov_m, spread_hz, approximate)
