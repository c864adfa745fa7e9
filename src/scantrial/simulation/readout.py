"""The signal equation, with what goes wrong during a readout:

    s(t) = integral of m(r) exp(-2 pi i [k(t - delay) . r + f(r, t) t]) exp(-R2* |t|) dr

where t counts from the echo, and f is the off-resonance of the patient, of the magnet and of the
concomitant fields. The integral is approximated by time segmentation, as a short sum of ordinary
Fourier transforms.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from scantrial.data.source import Source
from scantrial.device import to_device
from scantrial.physics.constants import GAMMA_HZ_T, RASTER_S
from scantrial.physics.encoding import Encoding
from scantrial.physics.fourier import image_to_lines
from scantrial.physics.magnet import Magnet
from scantrial.physics.off_resonance import TimeSegments, fit_time_segments, phase_factors
from scantrial.protocol.gradients import Floats
from scantrial.protocol.imperfections import TRAINING_REACH
from scantrial.protocol.protocol import Protocol
from scantrial.simulation.air_field import MAX_AIR_FIELD_PPM
from scantrial.simulation.imperfections import ImperfectionDraw


class _Timeline(NamedTuple):
    """The axis of k-space along which time passes: the samples of a shot, or the lines of EPI.

    Attributes:
        time_s: (steps,) evenly spaced, from the spin echo or else from the excitation.
        gradient_t_m: (steps, shots, 2) down and across the image.
        first_line: in EPI, the line at the first step. Otherwise it is None.
    """

    time_s: Floats
    gradient_t_m: Floats
    first_line: int | None = None

    @property
    def step_s(self) -> float:
        return float(self.time_s[1] - self.time_s[0])


def is_imperfect(protocol: Protocol) -> bool:
    """Whether anything disturbs the phase or the size of the samples, apart from the tissues."""
    return bool(protocol.imperfections or protocol.scanner.magnet)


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


def distort_for_lines(
    images: Tensor,
    protocol: Protocol,
    source: Source,
    draw: ImperfectionDraw | None,
    approximate: bool,
) -> Tensor:
    """Return the images (batch, coils, rows, columns) whose ideal lines are the imperfect ones.

    Args:
        source: the slices that the images are of, for their places in the magnet and the head.
        approximate: use fewer time segments, which is accurate enough for training.
    """
    timeline, phase_maps, weights = _segment_time(images, protocol, source, draw, approximate)
    rows, columns = images.shape[2:]
    if timeline.first_line is not None:  # EPI's navigators measure any delay, which is then undone.
        start = timeline.first_line + columns // 2
        by_line = functional.pad(weights[..., 0], (start, columns - start - weights.shape[2]))
        return _distort_rows(images, phase_maps, by_line)
    if draw:  # All of a line is early by as much, which is a phase ramp down the image.
        down = (torch.arange(rows, device=images.device) - rows // 2) / rows
        delay = float(draw.delay_s[0]) / timeline.step_s
        images = images * torch.exp(2j * math.pi * delay * down)[:, None]
    return _distort_rows(images.mT.contiguous(), phase_maps.mT, weights[..., 0]).mT


def imperfect_samples(
    images: Tensor,
    trajectory: Tensor,
    protocol: Protocol,
    source: Source,
    draw: ImperfectionDraw | None,
    approximate: bool,
) -> Tensor:
    """Return `ideal_samples` along a trajectory, in the protocol's magnet and under a draw."""
    timeline, phase_maps, weights = _segment_time(images, protocol, source, draw, approximate)
    if draw:
        delay = to_device(draw.delay_s / timeline.step_s, images.device)
        trajectory = trajectory - delay * torch.gradient(trajectory, dim=0)[0]
    # The operator takes the segments for coils, and each coil's image for a slice.
    batch, coils = images.shape[:2]
    phase_maps = phase_maps.expand(batch, -1, -1, -1).repeat_interleave(coils, dim=0)
    by_segment = Encoding.of(phase_maps, trajectory=trajectory).forward(images.flatten(0, 1))
    return (by_segment.unflatten(0, (batch, coils)) * weights[:, None]).sum(dim=2)


def _segment_time(
    images: Tensor,
    protocol: Protocol,
    source: Source,
    draw: ImperfectionDraw | None,
    approximate: bool,
) -> tuple[_Timeline, Tensor, Tensor]:
    """Return phases (batch, segments, rows, columns) and weights (..., steps, shots)."""
    device, shape = images.device, (images.shape[2], images.shape[3])
    timeline, plan = _plan_readout(_protocol_to_plan(protocol), shape, approximate)
    heights_m = np.repeat([info.height_mm / 1000 for info in source.slices], len(protocol.masks))
    gains = phase_factors(np.multiply.outer(heights_m**2, plan.cycles_per_m2))
    phase_maps = to_device(plan.images[None], device)
    if (field_hz := _patient_field_hz(source, protocol, draw, shape)) is not None:
        times_s = to_device(plan.times_s, device).view(-1, 1, 1)
        angles = to_device(field_hz, device)[:, None] * (-2 * math.pi * times_s)
        phase_maps = phase_maps * torch.complex(angles.cos(), angles.sin())
    if draw:
        gains = gains * _t2_star_decay(protocol, draw.r2_star_hz, timeline.time_s)[:, :, None]
    return timeline, phase_maps, to_device(gains[:, None] * plan.weights, device)


def _patient_field_hz(
    source: Source, protocol: Protocol, draw: ImperfectionDraw | None, shape: tuple[int, int]
) -> Tensor | None:
    """Return (images, rows, columns) the off-resonance that the head itself causes, if any."""
    field_hz = draw.field_hz(shape) if draw and draw.off_resonance_hz.any() else None
    air_fields = [info.air_field_ppm for info in source.slices if info.air_field_ppm is not None]
    if not air_fields:
        return field_hz
    coarse_hz = torch.from_numpy(np.stack(air_fields))[None] * _hz_per_ppm(protocol)
    air_hz = functional.interpolate(coarse_hz, shape, mode="bilinear")[0]
    return air_hz if field_hz is None else field_hz + air_hz


def _hz_per_ppm(protocol: Protocol) -> float:
    return (protocol.field_t or 0) * GAMMA_HZ_T * 1e-6


def _distort_rows(images: Tensor, phase_maps: Tensor, weights: Tensor) -> Tensor:
    """Return the images that a scan sees whose time runs along their last axis.

    The segments can then be summed before any line is picked. Each is a circular convolution along
    that axis, which needs no shift.

    Args:
        weights: (batch, segments, columns) in k-space.
    """
    weights, hybrid = torch.fft.ifftshift(weights, dim=2), torch.zeros_like(images)
    for phase_map, weight in zip(phase_maps.unbind(1), weights.unbind(1), strict=True):
        hybrid.addcmul_(torch.fft.fft(images * phase_map[:, None]), weight[:, None, None])
    return torch.fft.ifft(hybrid)


def _t2_star_decay(protocol: Protocol, r2_star_hz: Tensor, time_s: Floats) -> Tensor:
    """Return (batch, steps): the signal relative to that at TE, where the SNR is stated.

    It is exp(-R2* |t|) about a spin echo, and exp(-R2* t) through a gradient echo.
    """
    if protocol.sequence.family == "gradient-echo":
        decay_s = time_s - (protocol.sequence.te_ms or 0) / 1000
    else:
        decay_s = np.abs(time_s)
    return torch.exp(-r2_star_hz[:, None] * torch.from_numpy(decay_s).float())


def _protocol_to_plan(protocol: Protocol) -> Protocol:
    if protocol.trajectory or protocol.sequence.family == "echo-planar":
        return protocol
    return protocol.with_masks([np.zeros(1, int)])  # One plan serves all masks.


@lru_cache(maxsize=64)
def _plan_readout(
    protocol: Protocol, shape: tuple[int, int], approximate: bool
) -> tuple[_Timeline, TimeSegments]:
    stated, model, timeline = protocol.imperfections, protocol.signal_model, _timeline(protocol)
    spread_hz = TRAINING_REACH * stated.off_resonance_hz if stated else 0
    if model and model.air_cavities:
        spread_hz += MAX_AIR_FIELD_PPM * _hz_per_ppm(protocol)
    magnet = protocol.scanner.magnet or Magnet(None, 0, False)
    fov_m = np.divide(protocol.readout.fov_mm, 1000)
    return timeline, fit_time_segments(
        magnet, timeline.gradient_t_m, timeline.time_s, shape, fov_m, spread_hz, approximate
    )


def _timeline(protocol: Protocol) -> _Timeline:
    coordinates, readout = protocol.coordinates(), protocol.readout
    samples, fov_m = len(coordinates), np.divide(readout.fov_mm, 1000)
    dwell_s = readout.dwell_s(samples)
    gradient_t_m = np.gradient(coordinates / fov_m, dwell_s, axis=0) / GAMMA_HZ_T
    if (
        protocol.sequence.family == "echo-planar"
    ):  # Each line is so quick that it counts as an instant.
        lines, trains = protocol.masks[0], protocol.schedule().trains
        every_line = np.arange(lines[0], max(lines[-1], lines[0] + 1) + 1)
        time_s = every_line * trains.spacing * RASTER_S / trains.line_step
        return _Timeline(time_s, np.tile(gradient_t_m[0, 0], (len(time_s), 1, 1)), int(lines[0]))
    echo = protocol.trajectory.echo if protocol.trajectory else samples // 2
    time_s = (np.arange(samples) - echo) * dwell_s
    if protocol.sequence.family == "gradient-echo":  # Nothing has refocused the magnet's phase.
        time_s = time_s + (protocol.sequence.te_ms or 0) / 1000
    return _Timeline(time_s, gradient_t_m)
