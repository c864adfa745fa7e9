"""Measures the resolution of magnitude images, by themselves or beside a sharp reference.

Anatomy is made of edges, so the spectrum of its gradient is flat or falls slowly. Blur bends that
spectrum down, and noise bends it up. Along each axis it is fitted by

    (anatomy(f) + noise before the blur x D(f)) x |blur(f)|^2 + noise after the blur x D(f),

where D(f) = 4 sin^2(pi f) is the gradient's gain. The blur is a Gaussian, or the sharp cut-off of
k-space that was not measured. The resolution is the width of its point spread at half maximum.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

MIN_SIDE = 24  # pixels: a smaller image has too few to tell a fault from chance
# Scanners interpolate to large matrices, so no pixel counts as finer than 1/256 of the image.
_MAX_MATRIX = 256
_FREQUENCIES = 32
_AVERAGED_ROWS = 3
_MIN_CYCLES = 2  # across the image: slower changes are the body's outline and the coils' shading
_MIN_POWER = 0.01  # of the peak: rounding and taking the magnitude fill in what lies below
_MAX_NOISE_TO_ANATOMY = 30
_SHARPNESS_PREFERENCE = 0.005  # per pixel of width, so that of equal fits the sharpest is chosen
# The power law by which an anatomy's spectrum falls, and the frequency at which a bright layer,
# such as the scalp, adds a peak to it.
_ANATOMIES = [(0, math.inf), (0.5, math.inf), (1, math.inf), (0, 0.05), (0, 0.08), (0, 0.12)]
_LAYER_POWER = 8
_SINC_WIDTH = 0.6  # at half maximum, times the highest frequency
_SHADING_BLOCKS = 4  # a side, in which two images' intensities are matched


def measure_resolution(images: Tensor) -> Tensor:
    """Return the width (2,) of the finest detail down and across the images, in pixels.

    It is at least 1, and NaN if the images are too small or their noise hides their edges.

    Args:
        images: (slices, rows, columns) magnitudes, each in units of its tissue's intensity.
    """
    if not len(images) or min(images.shape[1:]) < MIN_SIDE:
        return torch.full((2,), torch.nan)
    return torch.tensor([_resolution_along_rows(images.mT), _resolution_along_rows(images)])


def measure_edge_contrast(images: Tensor, reference: Tensor) -> float:
    """Return the fraction of a reference's edge contrast that images keep, on their worse axis.

    It is the slope of the images' gradient on the reference's, over that of their intensities.
    Noise lowers it only a little, by filling in the darks.
    Only the central half of each axis counts, as the chemical shift moves the fat around it. A
    blank reference gives NaN.

    Args:
        images, reference: (slices, rows, columns) magnitudes that line up, on any scales.
    """
    rows, columns = (slice(size // 4, size - size // 4) for size in images.shape[1:])
    both = torch.stack([images, reference])[..., rows, columns].double()

    def slope(values: Tensor) -> Tensor:
        return values.prod(dim=0).sum() / values[1].square().sum()

    edges = torch.minimum(slope(both.diff(dim=2)), slope(both.diff(dim=3)))
    return float((edges / slope(functional.adaptive_avg_pool2d(both, _SHADING_BLOCKS))).clamp(0, 1))


def _resolution_along_rows(images: Tensor) -> float:
    columns = images.shape[2]
    # Edges run on from row to row and noise does not, so averaging a few rows brings them out.
    gradient = functional.avg_pool2d(images, (_AVERAGED_ROWS, 1)).diff() * torch.hann_window(
        columns - 1, periodic=False
    )
    power = torch.view_as_real(torch.fft.rfft(gradient, columns)).square().sum(dim=(0, 1)).sum(1)
    if not power.max() > 0:
        return math.nan
    widths, spectra, costs = _candidate_fits(columns)
    best = (costs - 2 * spectra @ _log_shape(_bin(power, columns))).argmin()
    return float(widths[best].clamp_min(1))


@lru_cache(4)
def _candidate_fits(columns: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each fit's width, its spectrum, and the part of its cost that needs no data."""
    fits = torch.cartesian_prod(
        torch.logspace(math.log10(0.7), math.log10(24), 48),
        torch.tensor([0.0, 1.0]),
        torch.arange(len(_ANATOMIES), dtype=torch.float32),
        torch.tensor([0.0, 1.0, 6.0]),
        functional.pad(torch.logspace(-3, 2, 16), (1, 0)),
    )
    width, is_cut_off, kind, noise_before, noise_after = fits.T[..., None]
    shrinkage = min(_MAX_MATRIX / columns, 1)
    frequency = _bin(torch.fft.rfftfreq(columns), columns) / shrinkage
    gain = (2 * (math.pi * frequency * shrinkage).sin() / shrinkage).square()
    gaussian = (-(math.pi * width * frequency).square() / (2 * math.log(2))).exp()
    cut_off = 1 / (1 + (width * frequency / _SINC_WIDTH) ** 12)
    decay, layer_peak = torch.tensor(_ANATOMIES)[kind[:, 0].long()].T[..., None]
    layer = (frequency / layer_peak).square()
    anatomy = (frequency / 0.1) ** -decay + _LAYER_POWER * layer * (1 - layer).exp()
    blurred = (anatomy + noise_before * gain) * torch.lerp(gaussian, cut_off, is_cut_off)
    spectra = _log_shape(blurred + noise_after * gain)
    costs = spectra.square().sum(dim=1) + _FREQUENCIES * _SHARPNESS_PREFERENCE * width[:, 0]
    return width.where(noise_after < _MAX_NOISE_TO_ANATOMY, torch.nan)[:, 0], spectra, costs


def _bin(spectrum: Tensor, columns: int) -> Tensor:
    band = spectrum[None, _MIN_CYCLES : min(columns, _MAX_MATRIX) // 2 + 1]
    return functional.adaptive_avg_pool1d(band, _FREQUENCIES)[0]


def _log_shape(power: Tensor) -> Tensor:
    logarithm = (power / power.amax(dim=-1, keepdim=True) + _MIN_POWER).log()
    return logarithm - logarithm.mean(dim=-1, keepdim=True)
