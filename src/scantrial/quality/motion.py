"""Detects motion from the two traces that it leaves in magnitude images.

A movement leaves a step in k-space between two lines. Every edge then rings at that one frequency,
far into tissue that is otherwise smooth. The ripples are too faint to be found in a patch, but they
add up to a peak in the spectrum of whole slices, once the smooth regions are weighted up. A step
between the partitions of a 3-D scan instead spreads each slice's fine detail into its neighbours.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_FFT_LENGTH = 256
_NEIGHBOUR_SLICES = 3  # on either side, which were measured at the same moments
_SPECTRAL_CHANNELS = 10
_DETAIL_FILTERS = 6
_SLICE_LAGS = 4
_MIN_OVERLAP_CORRELATION = 0.4  # thin slices of 1 mm reach 0.3


class MotionFeatures(NamedTuple):
    """The input of `MotionNetwork`. Its size does not depend on the images' matrix.

    Attributes:
        spectra: (slices, 2 axes, 10 channels, 128 frequencies) spectra of the image's gradient,
            five for the slice alone and five for it with its neighbours.
        slice_correlations: (slices, 28) how the volume's fine detail correlates between slices.
    """

    spectra: Tensor
    slice_correlations: Tensor

    @property
    def slices_overlap(self) -> bool:
        """Whether the finest detail, which is mostly noise, is shared by neighbouring slices."""
        return bool(self.slice_correlations[0, 0] > _MIN_OVERLAP_CORRELATION)


def extract_motion_features(images: Tensor) -> MotionFeatures:
    """Compute the features from which motion is detected.

    Args:
        images: (slices, rows, columns) the `NormalisedImages.images` of one volume.
    """
    spectra_across, products_across = _analyse_rows(images)
    spectra_down, products_down = _analyse_rows(images.mT)
    slice_spectra = torch.stack([spectra_across, spectra_down], dim=1)
    indices = torch.arange(len(images))
    neighbours = ((indices[:, None] - indices).abs() <= _NEIGHBOUR_SLICES).float()
    pooled_spectra = torch.tensordot(neighbours, slice_spectra, 1)
    spectra = torch.cat([_normalise_spectra(slice_spectra), _normalise_spectra(pooled_spectra)], 2)
    correlations = _correlate_slices(products_across + products_down)
    return MotionFeatures(spectra, correlations.expand(len(images), -1))


class MotionNetwork(nn.Module):
    """A 1-D CNN for ringing `within` each slice, and an MLP for detail spread `between` slices.

    Args:
        width: the number of channels in each layer.
    """

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        input_channels = 3 * _SPECTRAL_CHANNELS + 2
        for channels, stride in ((input_channels, 1), (width, 2), (width, 2), (width, 2)):
            layers += [nn.Conv1d(channels, width, 5, stride, 2), nn.GELU()]
        self.trunk = nn.Sequential(*layers)
        self.within, self.between = (
            nn.Sequential(nn.Linear(features, width), nn.GELU(), nn.Linear(width, 1))
            for features in (2 * width, (_DETAIL_FILTERS + 1) * _SLICE_LAGS)
        )

    def forward(self, spectra: Tensor, slice_correlations: Tensor) -> Tensor:
        """Return (slices, 3) logits of motion, with phase encoding across, down or through slices.

        Args:
            spectra, slice_correlations: the parts of `MotionFeatures`.
        """
        this_axis, other_axis = spectra.flatten(0, 1), spectra.flip(1).flatten(0, 1)
        peaks = this_axis - functional.avg_pool1d(this_axis, 15, 1, 7, count_include_pad=False)
        frequency = torch.linspace(-1, 1, this_axis.shape[2], device=spectra.device)
        frequency = frequency.expand(len(this_axis), 1, -1)
        # The number of slices that were pooled says how much of a peak may be chance.
        slice_count = slice_correlations[:, -_SLICE_LAGS:].sum(dim=1).repeat_interleave(2)
        slice_count = slice_count[:, None, None].expand_as(frequency)
        with torch.autocast(spectra.device.type, enabled=False):
            inputs = torch.cat([this_axis, 6 * peaks, other_axis, frequency, slice_count], dim=1)
            features = self.trunk(inputs)
            within = self.within(torch.cat([features.mean(dim=2), features.amax(dim=2)], dim=1))
            between = 4 * self.between(6 * slice_correlations) - 2
        return torch.cat([within.view(-1, 2), between], dim=1)


def _normalise_spectra(spectra: Tensor) -> Tensor:
    """Turn (slices, 2, 5, frequencies) spectra into three log powers and a complex coherence."""
    log_powers = (spectra[:, :, :3] + 1e-9).log()
    coherence = spectra[:, :, 3:] * (log_powers[:, :, :2].mean(dim=2, keepdim=True).neg().exp())
    return torch.cat([log_powers - log_powers.mean(dim=(1, 3), keepdim=True), 2 * coherence], dim=2)


def _correlate_slices(products: Tensor) -> Tensor:
    """Return each filter's mean correlation at each lag, then flags for the lags that exist.

    Args:
        products: (filters, slices, slices) inner products of the filtered slices.
    """
    slices, lags = products.shape[1], range(1, _SLICE_LAGS + 1)
    norms = products.diagonal(0, 1, 2).sqrt() + 1e-9
    correlations = products / (norms[:, :, None] * norms[:, None])
    means = [correlations.diagonal(lag, 1, 2).sum(dim=1) / max(slices - lag, 1) for lag in lags]
    return torch.cat([*means, products.new_tensor([slices > lag for lag in lags]) / 4])


def _analyse_rows(images: Tensor) -> tuple[Tensor, Tensor]:
    """Analyse the gradient along the rows of images (slices, rows, columns).

    Returns:
        Spectra (slices, 5, frequencies): the gradient's power as it is and with smooth regions
        weighted up in two degrees, then the real and imaginary cross-spectrum of the first two,
        whose phase jumps at the line where the patient moved. Also inner products (filters, slices,
        slices) of the slices' fine detail.
    """
    # Rows are taken in pairs, for less noise and less work.
    upper, lower = images[:, :-1:2], images[:, 1::2]
    tissue = torch.minimum(upper, lower).contiguous().sign()
    tissue = tissue[..., 1:] * tissue[..., :-1]
    gradient = (upper + lower).contiguous().diff() * tissue
    tissue_nearby = _local_sum(tissue)
    energy = _local_sum(gradient * gradient) / (tissue_nearby + 1e-3) + 1e-6
    interior = (tissue_nearby / 7.5 - 1).relu() * tissue
    # The harmonic mean is the energy of the smooth regions.
    inverse_energy = (interior / energy).sum((1, 2), True) + 1e-9
    smooth_energy = interior.sum((1, 2), True) / inverse_energy + 1e-6
    weights = 1 / (energy / smooth_energy + 0.5)
    weighted = gradient * interior * weights

    length = _FFT_LENGTH * math.ceil(gradient.shape[2] / _FFT_LENGTH)
    signals = (gradient, weighted, weighted * weights)
    transforms = [torch.fft.rfft(signal, length) for signal in signals]
    cross = (transforms[0].conj() * transforms[1]).sum(dim=1)
    powers = [torch.view_as_real(rows).square_().sum(dim=1).sum(dim=-1) for rows in transforms]
    spectra = torch.stack([*powers, cross.real, cross.imag], dim=1)[..., 1:]

    details = []
    # Without the weights, the skin would outweigh everything else.
    for signal in (gradient * weights.sqrt(), weighted):
        details += [signal.diff(), signal, functional.avg_pool2d(signal, (2, 4), ceil_mode=True)]
    products = torch.stack([detail.flatten(1) @ detail.flatten(1).T for detail in details])
    return functional.avg_pool1d(spectra, length // _FFT_LENGTH), products


def _local_sum(values: Tensor) -> Tensor:
    """Sum (slices, rows, columns) over the 3 rows and 5 columns around each pixel."""
    padded = functional.pad(values, (2, 2, 1, 1))
    rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    pairs = rows[..., :-1] + rows[..., 1:]
    return pairs[..., :-3] + pairs[..., 2:-1] + rows[..., 4:]
