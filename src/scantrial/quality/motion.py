"""Finding motion, from the two marks that it leaves.

A movement leaves a step in k-space between two lines. Every edge then rings at that one frequency,
far into tissue that is otherwise even. The ripples are too faint to be found in a patch, but add up
to a peak in the spectrum of a whole slice, once its even parts are weighted up. A step between the
partitions of a 3-D scan instead spreads each slice's fine detail into its neighbours.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_POINTS = 256
_KINDS, _SCALES, _LAGS = 3, 3, 4


class Marks(NamedTuple):
    """Of each slice of a volume, whatever its size.

    Attributes:
        spectra: (slices, 2 axes, kinds, frequencies) the log power of the differences between
            neighbouring pixels: plain, and with even parts weighted up in two degrees.
        likeness: (slices, features) how the volume's detail correlates between slices.
    """

    spectra: Tensor
    likeness: Tensor


def marks_of(images: Tensor) -> Marks:
    """For `Levelled.images` of one volume."""
    spectra = torch.stack([_along_rows(images), _along_rows(images.mT)], dim=1)
    spectra = spectra - spectra.mean(dim=(1, 3), keepdim=True)
    return Marks(spectra, _likeness(images).expand(len(images), -1))


class MotionNetwork(nn.Module):
    """The logit that lines moved, along whichever of the three axes they were counted."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, stride in ((4 * _KINDS + 1, 1), (width, 2), (width, 2), (width, 2)):
            layers += [nn.Conv1d(before, width, 5, stride, 2), nn.GELU()]
        self.trunk = nn.Sequential(*layers)
        self.within, self.between = (
            nn.Sequential(nn.Linear(features, width), nn.GELU(), nn.Linear(width, 1))
            for features in (2 * width, (_SCALES + 1) * _LAGS)
        )

    def forward(self, spectra: Tensor, likeness: Tensor) -> Tensor:
        """(slices,) for the parts of `Marks`."""
        both = torch.stack([spectra, spectra.flip(1)], dim=1).flatten(0, 1).flatten(1, 2)
        peaks = both - functional.avg_pool1d(both, 15, 1, 7, count_include_pad=False)
        place = torch.linspace(-1, 1, both.shape[2], device=both.device).expand(len(both), 1, -1)
        with torch.autocast(both.device.type, enabled=False):
            features = self.trunk(torch.cat([both, 6 * peaks, place], dim=1))
            within = self.within(torch.cat([features.mean(dim=2), features.amax(dim=2)], dim=1))
            between = 3 * self.between(4 * likeness) - 2
        return torch.cat([within.view(-1, 2), between], dim=1).logsumexp(dim=1)


def _likeness(images: Tensor) -> Tensor:
    """Mean correlations at each scale and distance in slices, then which distances there are."""
    lags = range(1, _LAGS + 1)
    found = []
    for _ in range(_SCALES):
        images = functional.avg_pool2d(images, 2, ceil_mode=True)
        detail = torch.cat([images.diff(dim=dim).flatten(1) for dim in (1, 2)], dim=1)
        detail = functional.normalize((8 * detail).tanh())  # or the skin would outweigh the rest
        products = detail @ detail.T
        found += [products.diagonal(lag).sum() / max(len(images) - lag, 1) for lag in lags]
    return torch.cat(
        [torch.stack(found), images.new_tensor([len(images) > lag for lag in lags]) / 4]
    )


def _along_rows(images: Tensor) -> Tensor:
    upper, lower = images[:, :-1:2], images[:, 1::2]  # in pairs, for less noise and less work
    seen = torch.minimum(upper, lower).contiguous().sign()
    seen = seen[..., 1:] * seen[..., :-1]
    steps = (upper + lower).contiguous().diff() * seen
    cover = _local_sum(seen)
    energy = _local_sum(steps * steps) / (cover + 1e-3) + 1e-6
    inside = (cover / 7.5 - 1).relu() * seen
    # The harmonic mean is the energy of the even parts.
    even = inside.sum((1, 2), True) / ((inside / energy).sum((1, 2), True) + 1e-9) + 1e-6
    weights = 1 / (energy / even + 0.5)
    weighted = steps * inside * weights
    length = _POINTS * math.ceil(steps.shape[2] / _POINTS)
    powers = []
    for kind in (steps, weighted, weighted * weights):
        parts = torch.view_as_real(torch.fft.rfft(kind, length))
        powers.append(parts.square_().sum(dim=1).sum(dim=-1)[:, 1:])
    return (functional.avg_pool1d(torch.stack(powers, dim=1), length // _POINTS) + 1e-9).log()


def _local_sum(values: Tensor) -> Tensor:
    """Over 3 rows and 5 columns."""
    padded = functional.pad(values, (2, 2, 1, 1))
    rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    pairs = rows[..., :-1] + rows[..., 1:]
    return pairs[..., :-3] + pairs[..., 2:-1] + rows[..., 4:]
