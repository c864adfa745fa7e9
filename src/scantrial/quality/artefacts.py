"""Detects gross artefacts in magnitude images, each by the artefact's physical cause.

No detector is learned. Each returns a severity for every slice, scaled so that 1 is where the
artefact is reported. Unless stated, `images` is (slices, rows, columns), and each slice is in units
of its tissue's mean intensity.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from scantrial.quality.resolution import MIN_SIDE

# A ghost of this severity is about as bright as the anatomy, as when lines were skipped.
FOLD_OVER_SEVERITY = 4.4

_MIN_AFFECTED_FRACTION = 0.4  # of the slices, for an artefact to count as the whole stack's

_MIN_SPIKE_CYCLES = 5  # across the image: coarser stripes cannot be told from anatomy
_MIN_SPIKE_PROMINENCE = 5.0
_MIN_SPIKE_AMPLITUDE = 0.08  # of the image's SD
_SPIKE_CANDIDATES = 8

_ZIPPER_SEGMENTS = 8
_ZIPPER_STANDARD_ERRORS = 4.0
_MIN_ZIPPER_ROUGHNESS = 0.1
_MIN_ZIPPER_BRIGHTNESS = 0.2

_MIN_GHOST_CORRELATION = 0.2
_CHANCE_Z_SCORE, _CERTAIN_Z_SCORE = 4.0, 8.0
_EDGE_SATURATION = 0.1

_MIN_COMB_SD = 0.2  # of the logarithm of a line's power
_COMB_LINES = 9  # over which the anatomy's own spectrum is smooth
_COMB_STANDARD_ERRORS = 4.0

_MIN_WRAP_COVERAGE = 0.25
_MIN_WRAP_SMOOTHNESS = 0.7
_MIN_WRAP_CORRELATION = 0.5
_MIN_WRAP_INTENSITY = 0.4

_MAX_BLANK_INTENSITY = 0.3  # of the other slices' tissue


class Severities(NamedTuple):
    """The severity (slices,) of each artefact. It is 0 for a slice that was not examined."""

    spike: Tensor
    zipper: Tensor
    ghost: Tensor
    wrap_around: Tensor
    aliasing: Tensor
    blank: Tensor


def detect_artefacts(volume: Tensor, intensity: Tensor, tissue_area: Tensor) -> Severities:
    """Run every detector on one volume, along both of its axes.

    Args:
        volume: (slices, rows, columns) magnitudes.
        intensity: (slices,) the mean intensity of each slice's tissue.
        tissue_area: (slices,) each slice's area of tissue, or 0 where it has no anatomy.
    """
    has_anatomy = tissue_area > 0
    severities = torch.zeros(5, len(volume))
    if has_anatomy.any() and min(volume.shape[1:]) >= MIN_SIDE:
        images = volume[has_anatomy] / intensity[has_anatomy, None, None]
        severities[:, has_anatomy] = torch.stack(
            [
                detect_spike(images),
                torch.maximum(detect_zipper(images), detect_zipper(images.mT)),
                detect_ghost(images),
                torch.maximum(detect_wrap_around(images), detect_wrap_around(images.mT)),
                torch.maximum(detect_aliasing(images), detect_aliasing(images.mT)),
            ]
        )
    spike, zipper, ghost, wrap_around, aliasing = severities
    blank = detect_blank_slices(intensity, tissue_area).float()
    return Severities(spike, zipper, ghost, wrap_around, aliasing, blank)


def detect_spike(images: Tensor) -> Tensor:
    """Return the severity (slices,) of stripes from a corrupt sample of k-space.

    A spike at k adds A exp(2 pi i k.r) to the image, which leaves an isolated peak at k in the
    spectrum of the magnitude. Anatomy makes ridges and rings there, but no isolated peak, so each
    of the highest peaks is compared with the largest value 3 to 4 samples away from it.
    """
    slices, rows, columns = images.shape
    # Without a window, the edges of a cropped image would leak along the spectrum's axes.
    window = torch.outer(_sine_window(rows), _sine_window(columns))
    centred = images - images.mean(dim=(1, 2), keepdim=True)
    amplitudes = torch.fft.rfft2(centred * window).abs() * (2 / window.sum())

    cycles_down = torch.fft.fftfreq(rows, 1 / rows)[:, None]
    cycles = torch.hypot(cycles_down, torch.fft.rfftfreq(columns, 1 / columns))
    # The spectrum of anatomy falls roughly as 1 / |k|.
    whitened = amplitudes * torch.where(cycles >= _MIN_SPIKE_CYCLES, cycles, 0)
    candidates = whitened.flatten(1).topk(_SPIKE_CANDIDATES).indices
    peaks = amplitudes.flatten(1).gather(1, candidates)

    offsets = torch.cartesian_prod(torch.arange(-4, 5), torch.arange(-4, 5))
    ring = offsets[offsets.abs().amax(dim=1) >= 3]
    ring_rows = candidates[..., None] // amplitudes.shape[2] + ring[:, 0]
    ring_columns = (candidates[..., None] % amplitudes.shape[2] + ring[:, 1]) % columns
    # Only half of the spectrum is stored. The other half is its mirror image.
    mirror = torch.where(ring_columns > columns // 2, -1, 1)
    surroundings = amplitudes[
        torch.arange(slices)[:, None, None],
        mirror * ring_rows % rows,
        mirror * ring_columns % columns,
    ].amax(dim=2)

    prominence = peaks / surroundings.clamp_min(1e-9)
    amplitude = peaks / centred.std(dim=(1, 2)).clamp_min(1e-3)[:, None]
    severity = torch.minimum(prominence / _MIN_SPIKE_PROMINENCE, amplitude / _MIN_SPIKE_AMPLITUDE)
    return severity.amax(dim=1)


def detect_zipper(images: Tensor) -> Tensor:
    """Return the severity (slices,) of radio-frequency interference in a few columns.

    Interference at one frequency lands at one readout position. It is not phase encoded, so it runs
    the whole length of the image, through air and tissue alike. Those columns are rougher than
    their neighbours all the way down or, if the interference is steady, brighter.
    """
    max_width = 2 * max(images.shape[2] // 32, 3)
    steps = images.diff(dim=1).abs()
    roughness = _column_excess(steps, max_width)
    # One segment may be hidden by the anatomy's own edges.
    rough = roughness.kthvalue(2, dim=1).values.amax(dim=1)
    # Anatomy can be a long bright line too, but not in one column of most slices.
    brightness = _column_excess(images, max_width).amin(dim=1)
    bright = torch.minimum(brightness, brightness.median(dim=0).values).amax(dim=1)
    # Noise alone makes some columns stand out, and more so where a segment has few rows.
    typical_step = steps.mean(dim=1).median(dim=1).values
    chance = _ZIPPER_STANDARD_ERRORS * typical_step / (images.shape[1] / _ZIPPER_SEGMENTS) ** 0.5
    return torch.maximum(
        rough / chance.clamp_min(_MIN_ZIPPER_ROUGHNESS),
        bright / chance.clamp_min(_MIN_ZIPPER_BRIGHTNESS),
    )


def detect_ghost(images: Tensor) -> Tensor:
    """Return the severity (slices,) of a shifted copy of the anatomy, along either axis.

    Modulating the lines of k-space with a period of P lines adds copies at multiples of FOV / P.
    Skipping lines is the extreme case. A copy of relative amplitude g gives the autocorrelation of
    the image's fine detail a sharp peak at its shift, of about g / (1 + g^2), or twice that at
    FOV / 2. The peak counts only if it stands out from the shifts just off the axis.
    """
    step = max(min(images.shape[1:]) // 128, 2)
    padded = functional.pad(images, (0, step - 1, 0, step - 1), mode="circular")
    detail = functional.avg_pool2d(padded, step, stride=1)
    # The mixed derivative ignores edges along either axis, which resemble themselves at any shift.
    for dim in (1, 2):
        detail = detail - detail.roll(step, dim)
    # Saturation keeps the skin's few strong edges from outweighing all the others.
    spectrum = torch.fft.rfft2((detail / _EDGE_SATURATION).tanh())
    autocorrelation = torch.fft.irfft2(spectrum * spectrum.conj(), images.shape[1:])
    autocorrelation /= autocorrelation[:, :1, :1].clamp_min(1e-9)

    severities, peak_radius = [], 2 * step + 1
    for by_shift in (autocorrelation, autocorrelation.mT):
        size = by_shift.shape[2]
        by_shift = by_shift[..., max(size // 10, peak_radius + 1) : size // 2 + 1]
        peak = by_shift[:, 0].abs().amax(dim=1)
        chance = by_shift[:, peak_radius : peak_radius + 12].square().mean(dim=(1, 2)).sqrt()
        z_score = peak / chance.clamp_min(1e-9)
        confidence = (z_score - _CHANCE_Z_SCORE) / (_CERTAIN_Z_SCORE - _CHANCE_Z_SCORE)
        severities.append(confidence.clamp(0, 1) * peak / _MIN_GHOST_CORRELATION)
    severity = torch.maximum(*severities)
    # A peak in one slice alone may be chance, so it must be twice as high.
    return torch.maximum(_cap_at_stack(severity), severity / 2)


def detect_wrap_around(images: Tensor) -> Tensor:
    """Return the severity (slices,) of anatomy that leaves by one side and enters by the other.

    Tissue at both edges is not enough, since a cropped image has that too. A field of view that is
    too small makes the image periodic, so its last column runs on into its first as smoothly as any
    two neighbours do, and with the same detail. A cropped image has a step at that seam.
    """
    coverage = (torch.minimum(images[..., 0], images[..., -1]) > _MIN_WRAP_INTENSITY).float()
    seam = max(images.shape[2] // 16, 4)
    strip = torch.cat([images[..., -seam - 1 :], images[..., : seam + 1]], dim=2)
    strip = functional.avg_pool2d(strip, (3, 1), stride=1)

    # Fourier interpolation spreads a crop's step over a few columns, so wider steps are tried too.
    smoothness = []
    for lag in (1, 3):
        steps = (strip[..., lag:] - strip[..., :-lag]).square().mean(dim=1)
        elsewhere = torch.cat([steps[:, : seam - lag], steps[:, seam + 2 :]], dim=1).mean(dim=1)
        smoothness.append(elsewhere / steps[:, seam - lag // 2].clamp_min(1e-9))

    lag = max(images.shape[1] // 32, 2)
    detail = strip[:, lag:] - strip[:, :-lag]
    correlation = functional.cosine_similarity(detail[..., seam], detail[..., seam + 1])
    evidence = [
        coverage.mean(dim=1) / _MIN_WRAP_COVERAGE,
        torch.minimum(*smoothness) / _MIN_WRAP_SMOOTHNESS,
        correlation.relu() / _MIN_WRAP_CORRELATION,
    ]
    severity = torch.stack(evidence).amin(dim=0)
    # One slice's edges may match by chance, but the field of view is the whole stack's.
    return _cap_at_stack(severity)


def detect_aliasing(images: Tensor) -> Tensor:
    """Return the severity (slices,) of aliasing along the rows, from lines skipped irregularly.

    The gaps survive in the spectrum of the magnitude, as a comb that is the same all along the
    readout. The anatomy's own ups and downs are not, so the comb is what two halves of the readout
    have in common. A comb with one period is a ghost, and is taken out first.
    """
    columns = images.shape[2]
    spectrum = torch.fft.rfft2(images.diff(dim=1) * _sine_window(images.shape[1] - 1)[:, None])
    power = torch.view_as_real(spectrum[..., columns // 20 : columns * 3 // 8]).square().sum(dim=3)
    if power.shape[2] < 2 * _COMB_LINES:
        return torch.zeros(len(images))
    # Alternate bands of the readout's frequencies make up the halves.
    band = (torch.fft.fftfreq(power.shape[1]).abs() * 16).long()
    power = power / power.mean(dim=2, keepdim=True).clamp_min(1e-12).sqrt()
    halves = torch.stack([power[:, band % 2 == half].mean(dim=1) for half in (0, 1)], dim=1)
    halves = (halves + 1e-12).log()
    margin = _COMB_LINES // 2
    combs = halves[..., margin:-margin] - functional.avg_pool1d(halves, _COMB_LINES, 1)
    first, second = torch.fft.rfft(combs, norm="forward").unbind(dim=1)
    by_period = 2 * (first * second.conj()).real
    irregular = by_period.sort(dim=1).values[:, : -max(by_period.shape[1] // 8, 2)]
    chance = (
        _COMB_STANDARD_ERRORS * (first - second).abs().square().sum(dim=1) / combs.shape[2] ** 0.5
    )
    severity = irregular.sum(dim=1).relu() / chance.clamp_min(_MIN_COMB_SD**2)
    return _cap_at_stack(severity.sqrt())


def detect_blank_slices(intensity: Tensor, tissue_area: Tensor) -> Tensor:
    """Return which slices (slices,) lack anatomy that they should have.

    A stack may reach past the anatomy at either end. A dark slice is blank if it lies between two
    with anatomy, or if half of the stack is dark and the anatomy stops short rather than tapering.

    Args:
        intensity: (slices,) the mean intensity of each slice's tissue, or else of its noise.
        tissue_area: (slices,) each slice's area of tissue, or 0 where it has no anatomy.
    """
    has_anatomy = tissue_area > 0
    if not has_anatomy.any():
        return ~has_anatomy
    is_blank = ~has_anatomy & (intensity < _MAX_BLANK_INTENSITY * intensity[has_anatomy].median())
    is_mostly_dark = 2 * is_blank.sum() >= len(is_blank)
    first, last = has_anatomy.nonzero()[[0, -1], 0].tolist()
    for end, beyond in ((first, slice(None, first)), (last, slice(last + 1, None))):
        stops_short = tissue_area[end] > 0.5 * tissue_area.max()
        is_blank[beyond] &= is_mostly_dark & stops_short
    return is_blank


def _cap_at_stack(severity: Tensor) -> Tensor:
    """Limit each slice's severity to what a good part of the stack reaches."""
    return torch.minimum(severity, severity.quantile(1 - _MIN_AFFECTED_FRACTION))


def _sine_window(size: int) -> Tensor:
    return (torch.pi * (torch.arange(size) + 0.5) / size).sin()


def _column_excess(values: Tensor, max_width: int) -> Tensor:
    """Return how far each segment of each column stands above its neighbours.

    This is a white top-hat across the columns, so a step or a band wider than `max_width` columns
    has no excess. The result is (slices, segments, columns).
    """
    means = torch.stack([rows.mean(dim=1) for rows in values.tensor_split(_ZIPPER_SEGMENTS, 1)], 1)
    eroded = -functional.max_pool1d(-means, max_width + 1, 1, max_width // 2)
    return means - functional.max_pool1d(eroded, max_width + 1, 1, max_width // 2)
