"""Random simulations of what scanners and patients do to images (slices, rows, columns)."""

import math

import numpy as np
import torch
from torch import Tensor

from scantrial.physics.motion import Pose, simulate_motion
from scantrial.physics.resampling import sinc_matrix
from scantrial.quality.versions import draw_noise


def add_motion(images: Tensor, dim: int, rng: np.random.Generator) -> Tensor:
    """Return complex images of a patient who moved a few times, by up to 6 pixels and degrees.

    Args:
        images: (slices, rows, columns) of the still patient.
        dim: the phase-encoding axis, which is 0 for the partitions of a 3-D scan.
        rng: draws the movements.
    """
    lines, amplitude = images.shape[dim], math.exp(rng.uniform(math.log(1), math.log(6)))
    is_in_plane = dim != 0
    line_times = (torch.arange(lines) + 0.5) / lines
    if is_in_plane and rng.random() < 0.2:  # An echo train measures every nth line in one shot.
        line_times = (line_times * int(rng.integers(4, 17))) % 1
    movement_times = torch.from_numpy(rng.uniform(0.22, 0.78, rng.integers(1, 4))).float()
    periods = torch.bucketize(line_times, movement_times.sort().values)
    poses = []
    for period in periods.unique():
        if period == periods[lines // 2]:
            continue  # The centre of k-space defines where the patient is.
        shift = (amplitude * rng.uniform(-1, 1), amplitude * rng.uniform(-1, 1))
        rotation = math.radians(amplitude * rng.uniform(-1, 1))
        through_plane = rng.uniform(-0.6, 0.6)
        if is_in_plane and rng.random() >= 0.5:
            through_plane = 0
        poses.append(Pose((periods == period).nonzero()[:, 0], shift, rotation, through_plane))
    return simulate_motion(images, poses, dim)


def shrink_slice_spacing(images: Tensor, spacing: float) -> Tensor:
    """Return as many slices again, interpolated linearly at a closer spacing.

    Args:
        images: (slices, rows, columns).
        spacing: the new spacing, as a fraction of the old.
    """
    positions = spacing * torch.arange(len(images))
    below, above = images[positions.long()], images[positions.ceil().long()]
    return below.lerp(above, (positions % 1)[:, None, None])


def zero_fill_partitions(
    images: Tensor, rng: np.random.Generator, min_fraction: float = 0.5
) -> Tensor:
    """Return magnitudes as from a 3-D scan that measured fewer partitions than it shows.

    Args:
        images: (slices, rows, columns).
        rng: draws the fraction of the partitions that were measured.
        min_fraction: the lowest that this fraction can be.
    """
    partitions = max(round(len(images) * rng.uniform(min_fraction, 0.9)), 1)
    low_pass = torch.from_numpy(sinc_matrix(len(images), len(images), partitions)).float()
    return (low_pass @ images.flatten(1)).view(images.shape).abs()


def simulate_magnitudes(
    images: Tensor, sd: Tensor, window: Tensor, rng: np.random.Generator
) -> Tensor:
    """Return noisy magnitudes from one coil, or from the root sum of squares of several.

    Args:
        images: (slices, rows, columns) complex images with no noise.
        sd: (slices,) the SD of the noise in its real and in its imaginary part.
        window: (rows, columns) the k-space filter that colours the noise.
        rng: draws the noise, the number of coils and the way in which the images are saved.
    """
    sd = sd[:, None, None]
    noise = draw_noise(images, rng, window)
    if rng.random() < 0.25:  # Some of the noise came after the filter.
        white_fraction = rng.random()
        white = draw_noise(images, rng)
        noise = math.sqrt(1 - white_fraction) * noise + math.sqrt(white_fraction) * white
    power = (images + sd * noise).abs().square()
    if rng.random() < 0.12:
        # The other coils add a chi-squared term, which one more draw stands for.
        other_coils = int(rng.integers(1, 12))
        noise_power = draw_noise(images, rng, window).abs().square()
        power += sd**2 * (2 * other_coils + math.sqrt(other_coils) * (noise_power - 2))
    return _simulate_export(power.sqrt(), images.abs(), rng)


def _simulate_export(images: Tensor, clean: Tensor, rng: np.random.Generator) -> Tensor:
    """Sometimes set the air to zero or round to 8 bits, as scanners and tools do."""
    if rng.random() < 0.15:
        images = torch.where(clean > rng.uniform(0.15, 0.6) * clean.mean(), images, 0)
    if rng.random() < 0.15:
        step = images.max() * rng.uniform(0.7, 1) / 255
        images = (images / step).round().clamp_max(255) * step
    return images
