"""The signal equation: samples from images, with what goes wrong during a readout."""

import math
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from scantrial.acquisition.gradients import Coordinates, Floats
from scantrial.acquisition.imperfections import TRAINING_REACH, Flaws
from scantrial.physics.encoding import Encoding
from scantrial.physics.fourier import image_to_lines
from scantrial.physics.off_resonance import GAMMA_HZ_T, Magnet, Segments, segments, turned
from scantrial.physics.transfer import sent

if TYPE_CHECKING:
    from scantrial.acquisition.protocol import Acquisition


def ideal_samples(images: Tensor, sampling: Tensor) -> Tensor:
    """(batch, coils, readout, lines or shots) of coil images, in a perfect scanner."""
    if sampling.ndim == 1:
        return image_to_lines(images, sampling)
    return Encoding.of(images, trajectory=sampling).forward(torch.ones_like(images[:, 0]))


def real_samples(
    acquisition: "Acquisition",
    images: Tensor,
    sampling: Tensor,
    heights_mm: Floats,
    flaws: Flaws | None,
    training: bool,
) -> Tensor:
    """The same in the acquisition's magnet, for slices at those heights in it."""
    device, cartesian = images.device, sampling.ndim == 1
    shape = images.shape[2], images.shape[3]
    if sampling.requires_grad:
        parts = _segments(acquisition, sampling.detach().cpu().numpy(), shape, training)
    else:  # every line is read with the same gradient, so one plan serves all masks
        plan = acquisition.with_lines(np.zeros(1, int)) if cartesian else acquisition
        parts = _fixed_segments(plan, shape, training)
    maps = sent(parts.images[None], device)  # (batch, segments, rows, columns)
    gains = turned(np.multiply.outer((heights_mm / 1000) ** 2, parts.cycles_per_m2))
    if flaws:
        dwell = acquisition.readout.dwell_s(gains.shape[1])
        gains = gains * _decay(acquisition, flaws, gains.shape[1])[:, :, None]
        if flaws.peak_hz.any():
            field = sent(flaws.field_hz(shape), device)[:, None]
            angles = field * (-2 * math.pi * sent(parts.times_s, device).view(-1, 1, 1))
            maps = maps * torch.complex(angles.cos(), angles.sin())
        late = flaws.delay_s / dwell  # in samples
        if cartesian:  # all of a line lies early by as much, which is a phase ramp down the image
            rows = (torch.arange(shape[0], device=device) - shape[0] // 2) / shape[0]
            images = images * torch.exp(2j * math.pi * float(late[0]) * rows)[:, None]
        else:
            sampling = sampling - sent(late, device) * torch.gradient(sampling, dim=0)[0]
    weights = sent(gains[:, None] * parts.weights, device)  # (batch, segments, samples, shots)
    if cartesian:
        return image_to_lines(_distorted(images, maps, weights[..., 0]), sampling)
    # The segments stand in for coils, and each coil's image for a slice.
    batch, coils = images.shape[:2]
    maps = maps.expand(batch, -1, -1, -1).repeat_interleave(coils, dim=0)
    each = Encoding.of(maps, trajectory=sampling).forward(images.flatten(0, 1))
    return (each.unflatten(0, (batch, coils)) * weights[:, None]).sum(dim=2)


def _distorted(images: Tensor, maps: Tensor, weights: Tensor) -> Tensor:
    """What lines make of the images, given each segment's weights (batch, segments, readout).

    Time runs down the rows alone, so the segments can be summed before any line is cut. Each is
    a circular convolution there, which needs no shift.
    """
    columns, weights = images.mT.contiguous(), torch.fft.ifftshift(weights, dim=2)
    hybrid = torch.zeros_like(columns)
    for own, weight in zip(maps.unbind(1), weights.unbind(1), strict=True):
        hybrid.addcmul_(torch.fft.fft(columns * own.mT[:, None]), weight[:, None, None])
    return torch.fft.ifft(hybrid).mT


def _from_echo_s(acquisition: "Acquisition", samples: int) -> Floats:
    echo = acquisition.trajectory.echo if acquisition.trajectory else samples // 2
    return (np.arange(samples) - echo) * acquisition.readout.dwell_s(samples)


def _decay(acquisition: "Acquisition", flaws: Flaws, samples: int) -> Tensor:
    """(batch, samples) relative to the signal at TE, to which a scanner's SNR belongs."""
    time = torch.from_numpy(_from_echo_s(acquisition, samples)).float()
    refocused = acquisition.sequence.family != "gradient-echo"
    return torch.exp(-flaws.decay_per_s[:, None] * (time.abs() if refocused else time))


@lru_cache(maxsize=16)
def _fixed_segments(acquisition: "Acquisition", shape: tuple[int, int], rough: bool) -> Segments:
    return _segments(acquisition, acquisition.coordinates, shape, rough)


def _segments(
    acquisition: "Acquisition", path: Coordinates, shape: tuple[int, int], rough: bool
) -> Segments:
    readout, flaws = acquisition.readout, acquisition.imperfections
    time, fov_m = _from_echo_s(acquisition, len(path)), np.divide(readout.fov_mm, 1000)
    if acquisition.sequence.family == "gradient-echo":  # nothing has refocused the magnet's phase
        time = time + (acquisition.sequence.te_ms or 0) / 1e3
    gradient = np.gradient(path / fov_m, readout.dwell_s(len(path)), axis=0) / GAMMA_HZ_T
    magnet = acquisition.scanner.magnet or Magnet(None, 0, False)
    spread_hz = TRAINING_REACH * flaws.off_resonance_hz if flaws else 0
    return segments(magnet, gradient, time, shape, fov_m, spread_hz, rough)
