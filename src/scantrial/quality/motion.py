"""Finding motion, from the two marks that it leaves.

A movement leaves a step in k-space between two lines. Every edge then rings at that one frequency,
far into tissue that is otherwise even. The ripples are too faint to be found in a patch, but add up
to a peak in the spectrum of whole slices, once their even parts are weighted up. A step between the
partitions of a 3-D scan instead spreads each slice's fine detail into its neighbours.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_POINTS = 256
_REACH = 3  # slices on either side, which were measured in the same moments
_CURVES, _DETAILS, _LAGS = 10, 6, 4


class Marks(NamedTuple):
    """Of each slice of a volume, whatever its size.

    Attributes:
        spectra: (slices, 2 axes, curves, frequencies) of the steps between neighbouring pixels,
            for the slice alone and with those near it.
        likeness: (slices, features) how the volume's detail correlates between slices.
    """

    spectra: Tensor
    likeness: Tensor


def marks_of(images: Tensor) -> Marks:
    """For `Levelled.images` of one volume."""
    powers, products = zip(*(_along_rows(own) for own in (images, images.mT)), strict=True)
    alone, order = torch.stack(powers, dim=1), torch.arange(len(images))
    near = ((order[:, None] - order).abs() <= _REACH).float()
    spectra = torch.cat([_curves(alone), _curves(torch.tensordot(near, alone, 1))], dim=2)
    return Marks(spectra, _likeness(products[0] + products[1]).expand(len(images), -1))


class MotionNetwork(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, stride in ((3 * _CURVES + 2, 1), (width, 2), (width, 2), (width, 2)):
            layers += [nn.Conv1d(before, width, 5, stride, 2), nn.GELU()]
        self.trunk = nn.Sequential(*layers)
        self.within, self.between = (
            nn.Sequential(nn.Linear(features, width), nn.GELU(), nn.Linear(width, 1))
            for features in (2 * width, (_DETAILS + 1) * _LAGS)
        )

    def forward(self, spectra: Tensor, likeness: Tensor) -> Tensor:
        """(slices, 3) for the parts of `Marks`: the logits that the patient moved between lines
        that are counted across the image, down it, or through the slices."""
        own, others = spectra.flatten(0, 1), spectra.flip(1).flatten(0, 1)
        peaks = own - functional.avg_pool1d(own, 15, 1, 7, count_include_pad=False)
        place = torch.linspace(-1, 1, own.shape[2], device=own.device).expand(len(own), 1, -1)
        # How many slices were pooled says how much of a peak may be chance.
        count = likeness[:, -_LAGS:].sum(dim=1).repeat_interleave(2)[:, None, None].expand_as(place)
        with torch.autocast(own.device.type, enabled=False):
            features = self.trunk(torch.cat([own, 6 * peaks, others, place, count], dim=1))
            within = self.within(torch.cat([features.mean(dim=2), features.amax(dim=2)], dim=1))
            between = 4 * self.between(6 * likeness) - 2
        return torch.cat([within.view(-1, 2), between], dim=1)


def _curves(powers: Tensor) -> Tensor:
    """The three log powers, then the two parts of the coherence."""
    logs = (powers[:, :, :3] + 1e-9).log()
    coherence = powers[:, :, 3:] * (logs[:, :, :2].mean(dim=2, keepdim=True).neg().exp())
    return torch.cat([logs - logs.mean(dim=(1, 3), keepdim=True), 2 * coherence], dim=2)


def _likeness(products: Tensor) -> Tensor:
    """Mean correlations of each kind of detail at each distance, then which distances there are."""
    count, lags = products.shape[1], range(1, _LAGS + 1)
    sizes = products.diagonal(0, 1, 2).sqrt() + 1e-9
    alike = products / (sizes[:, :, None] * sizes[:, None])
    found = [alike.diagonal(lag, 1, 2).sum(dim=1) / max(count - lag, 1) for lag in lags]
    return torch.cat([*found, products.new_tensor([count > lag for lag in lags]) / 4])


def _along_rows(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each slice's spectra (slices, 5, frequencies), and products (details, slices, slices).

    The spectra are the power of the steps, plain and with even parts weighted up in two degrees,
    and the cross-spectrum of the first two, whose phase jumps where the patient did.
    """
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
    waves = [torch.fft.rfft(kind, length) for kind in (steps, weighted, weighted * weights)]
    cross = (waves[0].conj() * waves[1]).sum(dim=1)
    powers = [torch.view_as_real(own).square_().sum(dim=1).sum(dim=-1) for own in waves]
    spectra = torch.stack([*powers, cross.real, cross.imag], dim=1)[..., 1:]

    details = []
    for kind in (steps * weights.sqrt(), weighted):  # or the skin would outweigh the rest
        details += [kind.diff(), kind, functional.avg_pool2d(kind, (2, 4), ceil_mode=True)]
    products = torch.stack([own.flatten(1) @ own.flatten(1).T for own in details])
    return functional.avg_pool1d(spectra, length // _POINTS), products


def _local_sum(values: Tensor) -> Tensor:
    """Over 3 rows and 5 columns."""
    padded = functional.pad(values, (2, 2, 1, 1))
    rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    pairs = rows[..., :-1] + rows[..., 1:]
    return pairs[..., :-3] + pairs[..., 2:-1] + rows[..., 4:]
