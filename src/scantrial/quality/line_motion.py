"""Measures motion between the central lines of a Cartesian scan, in three ways.

Which trace a movement leaves depends on the order of the lines, which a scan need not record. Each
function takes the `centre` of k-space (images, readout, lines) from `select_centre`, in which a
line has one shift in all slices and coils.
"""

import math

import torch
from torch import Tensor

_MIN_LINES, _MAX_LINES = 8, 32
_MAX_SAMPLES = 48  # of the readout
_SHIFT_STEPS = 256  # across the field of view
_PROFILE_POINTS = 128
_AIR_FRACTION = 0.15  # of the field of view
_MIN_PROFILE_POWER = 0.01  # of its mean
_READOUT_BANDS = 6
_PHASE_DAMPING = 0.1


def select_centre(samples: Tensor, lines: Tensor) -> Tensor | None:
    """Return the unbroken centre of k-space with its edges emphasised, or None if it is too small.

    Args:
        samples: (slices, coils, readout, lines).
        lines: (lines,) their offsets from the centre, in ascending order.
    """
    measured, half = set(lines.tolist()), 0
    while 2 * half < _MAX_LINES and {half, -half - 1} <= measured:
        half += 1
    reach, middle = min(_MAX_SAMPLES, samples.shape[2]) // 2, samples.shape[2] // 2
    if 2 * min(half, reach) < _MIN_LINES:
        return None
    centre = samples[:, :, middle - reach : middle + reach, (lines >= -half) & (lines < half)]
    radius = torch.hypot(_offsets(2 * reach)[:, None], _offsets(2 * half))
    return centre.flatten(0, 1) * (radius + 2) * _taper(2 * reach)[:, None]


def measure_half_shift(centre: Tensor) -> float:
    """Return how far the two halves of k-space place the anatomy apart, as a fraction of the FOV.

    Either half shows every edge, whatever the image's phase, so this finds a patient who moved as
    the scan passed the centre.
    """
    _, samples, lines = centre.shape
    offsets = _offsets(lines)
    tapered = centre * (2 * math.pi * offsets / lines).sin().abs().sqrt()
    first, second = (
        torch.fft.rfft2(torch.fft.ifft2(tapered * is_half, (2 * samples, 2 * lines)).abs())
        for is_half in (offsets > 0, offsets < 0)
    )
    # The spectrum is padded about its centre, for a finer grid of shifts.
    spectrum = torch.fft.fftshift((first * second.conj()).sum(dim=0), dim=0)
    correlation = torch.fft.ifft(torch.fft.ifft(spectrum, _SHIFT_STEPS, dim=1), _SHIFT_STEPS, dim=0)
    shifts = torch.fft.fftfreq(_SHIFT_STEPS)
    correlation = (correlation * (-2j * math.pi * samples * shifts[:, None]).exp()).real
    return float(torch.hypot(shifts[:, None], shifts).flatten()[correlation.argmax()])


def measure_ghosting(centre: Tensor) -> float:
    """Return the amplitude of the edges in the emptiest part of the image, over their RMS.

    Lines that were measured in turn in two positions put a copy of each edge in the air.
    """
    profile = _profile(centre)
    return float(profile.sort().values[: round(_AIR_FRACTION * len(profile))].mean().sqrt())


def measure_phase_steps(centre: Tensor) -> float:
    """Return the RMS step in phase between neighbouring lines, in radians, that is not anatomy.

    A patient who is narrower than the field of view makes each line predictable from the others.
    The phases that best clear the air of signal follow from a linear least-squares problem.
    """
    lines = torch.arange(centre.shape[2])
    weights = torch.fft.fft(1 / (_profile(centre) + _MIN_PROFILE_POWER), norm="forward")
    precision, steps = weights[lines[:, None] - lines], []
    # A shift along the readout changes the phase along it.
    for band in centre.tensor_split(_READOUT_BANDS, dim=1):
        values = _equalise_lines(band).flatten(0, 1)
        products = precision * (values.T.conj() @ values)
        curvature = products.real + _PHASE_DAMPING * torch.eye(len(lines))
        steps.append(torch.linalg.solve(curvature, products.imag.sum(dim=1)).diff())
    return float(torch.stack(steps).square().mean().sqrt())


def _profile(centre: Tensor) -> Tensor:
    """Return the power at each position across the image, with a mean of 1."""
    hybrid = torch.fft.ifft(_equalise_lines(centre) * _taper(centre.shape[2]), _PROFILE_POINTS)
    power = torch.view_as_real(hybrid).square().sum(dim=(0, 1)).sum(dim=1)
    return power / power.mean().clamp_min(1e-30)


def _equalise_lines(centre: Tensor) -> Tensor:
    """Give each line one energy, or the decay along an echo train would look like motion."""
    return centre / centre.abs().square().sum(dim=(0, 1)).sqrt().clamp_min(1e-30)


def _offsets(size: int) -> Tensor:
    return torch.arange(size, dtype=torch.float32) - size // 2


def _taper(size: int) -> Tensor:
    return (math.pi * torch.arange(1, size + 1) / (size + 1)).sin()
