"""What scanners and patients do to images (slices, rows, columns), drawn at random in k-space."""

import math

import numpy as np
import torch
from torch import Tensor

from scantrial.physics.fourier import to_image, to_kspace
from scantrial.physics.motion import Pose, moved_between_lines
from scantrial.physics.resampling import band_limited


def noise_like(images: Tensor, rng: np.random.Generator, window: Tensor | None = None) -> Tensor:
    """The complex image of white noise in k-space under a `window`, of SD 1 in each part."""
    white = torch.view_as_complex(
        torch.from_numpy(rng.standard_normal((*images.shape, 2), np.float32))
    )
    if window is None or bool((window == 1).all()):
        return white  # the transform is orthonormal, so its image is as white
    return to_image(white * (window / window.expand(images.shape[-2:]).square().mean().sqrt()))


def windowed(images: Tensor, window: Tensor) -> Tensor:
    """Complex images whose k-space was multiplied by `window` (rows, columns)."""
    if bool((window == 1).all()):
        return images.to(torch.complex64)
    return to_image(to_kspace(images) * window)


def random_window(rows: int, columns: int, rng: np.random.Generator) -> Tensor:
    """(rows, columns) what a scanner keeps of k-space: it may interpolate, filter or skip lines."""
    kept = 1.0 if rng.random() < 0.6 else rng.uniform(0.28, 1)
    narrower = 1.0 if rng.random() < 0.7 else rng.uniform(0.55, 1)
    down = (torch.arange(rows) - rows // 2).abs()[:, None] / (kept * rows / 2)
    across = (torch.arange(columns) - columns // 2).abs() / (kept * narrower * columns / 2)
    radius = torch.hypot(down, across)
    if rng.random() < 0.3:
        window = ((1 - radius) / rng.uniform(0.01, 0.08)).sigmoid()
    else:
        window = (torch.maximum(down, across) <= 1).float()
    if rng.random() < 0.35:
        window = window * (-rng.uniform(0, 1.2) * radius**2).exp()
    if rng.random() < 0.12:
        rate = rng.uniform(0.15, 0.6)
        lines = rng.random(columns) < rate
        if rng.random() < 0.3:
            lines = np.arange(columns) % round(1 / rate) == 0
        window = window * (torch.from_numpy(lines) | (across < rng.uniform(0.06, 0.2)))
    return window


def random_motion(images: Tensor, dim: int, rng: np.random.Generator) -> Tensor:
    """Complex images of a patient who moved once or a few times, by up to 6 pixels and degrees,
    between lines that are counted along `dim`."""
    count, size = images.shape[dim], math.exp(rng.uniform(math.log(1), math.log(6)))
    times = (torch.arange(count) + 0.5) / count
    if dim and rng.random() < 0.2:  # an echo train measures every so many lines in one shot
        times = (times * int(rng.integers(4, 17))) % 1
    moves = torch.from_numpy(rng.uniform(0.22, 0.78, rng.integers(1, 4))).float().sort().values
    periods = torch.bucketize(times, moves)
    poses = [
        Pose(
            (periods == period).nonzero()[:, 0],
            (size * rng.uniform(-1, 1), size * rng.uniform(-1, 1)),
            math.radians(size * rng.uniform(-1, 1)),
            rng.uniform(-0.6, 0.6) * (not dim or rng.random() < 0.5),
        )
        for period in periods.unique()
        if period != periods[count // 2]  # the centre of k-space says where the patient is
    ]
    return moved_between_lines(images, poses, dim)


def thinner_slices(images: Tensor, spacing: float) -> Tensor:
    """As many slices again, only `spacing` (0 to 1) of the images' own apart."""
    places = spacing * torch.arange(len(images))
    return images[places.long()].lerp(images[places.ceil().long()], (places % 1)[:, None, None])


def interpolated_slices(
    images: Tensor, rng: np.random.Generator, least_kept: float = 0.5
) -> Tensor:
    """As from a 3-D scan that measured fewer partitions than it shows."""
    kept = band_limited(
        len(images), len(images), max(round(len(images) * rng.uniform(least_kept, 0.9)), 1)
    )
    return (torch.from_numpy(kept).float() @ images.flatten(1)).view(images.shape).abs()


def magnitude(images: Tensor, sd: Tensor, window: Tensor, rng: np.random.Generator) -> Tensor:
    """With noise of this `sd` (slices,) in each part, from one coil or the RSS of several."""
    sd = sd[:, None, None]
    noise = noise_like(images, rng, window)
    if rng.random() < 0.25:  # some of it came after the window
        share = rng.random()
        noise = math.sqrt(1 - share) * noise + math.sqrt(share) * noise_like(images, rng)
    power = (images + sd * noise).abs().square()
    if rng.random() < 0.12:
        # The other coils add a chi-squared term, which one more draw stands for.
        others = int(rng.integers(1, 12))
        extra = noise_like(images, rng, window).abs().square()
        power += sd**2 * (2 * others + math.sqrt(others) * (extra - 2))
    return _exported(power.sqrt(), images.abs(), rng)


def _exported(images: Tensor, clean: Tensor, rng: np.random.Generator) -> Tensor:
    """As a scanner or a tool may save them: with the air zeroed, or in 8 bits."""
    if rng.random() < 0.15:
        images = images * (clean > rng.uniform(0.15, 0.6) * clean.mean())
    if rng.random() < 0.15:
        step = images.max() * rng.uniform(0.7, 1) / 255
        images = (images / step).round().clamp_max(255) * step
    return images
