"""Measures motion between the shots of a spiral or radial scan, where they meet in k-space.

Near the centre, the shots measure k-space more densely than the field of view needs, so each one
predicts the others. A patient who has moved by d multiplies a shot by exp(-2 pi i k.d), and spoils
that prediction. The shifts that best restore it follow from a linear least-squares problem.
"""

import math

import torch
from torch import Tensor

_MAX_RADIUS = 3  # cycles/FOV
_CENTRE_RADIUS = 0.15  # cycles/FOV, within which a sample measures the shot's whole signal
_MAX_POINTS = 400
_NOISE_TO_SIGNAL = 1e-5  # in power, of a sample at the centre
_CONTRAST_CHANGE = 3e-3  # in power: the part of a shot's image that the other shots do not share
_OFF_RESONANT = 1.0  # in power beside the rest: what drifts in phase along a readout, as fat does
_DEPHASING_TIME = 0.05  # of a readout
_PRIOR_SHIFT = 0.03  # of the field of view: the SD that is expected of a shot's shift
_MIN_DEGREES_OF_FREEDOM = 0.5


def measure_shot_shift(samples: Tensor, trajectory: Tensor) -> float:
    """Return the RMS of the shots' shifts about their mean, as a fraction of the field of view.

    Only the part of a shift that makes the shots disagree is seen, so this is an underestimate. It
    is NaN if no shift would, as when the shots do not meet.

    Args:
        samples: (slices, coils, readout, shots). A shot has one shift in all of the slices.
        trajectory: (readout, shots, 2) in cycles/FOV.
    """
    radius = trajectory.norm(dim=2)
    times, shots = (radius <= _MAX_RADIUS).nonzero().T
    if len(shots) > _MAX_POINTS:
        chosen = torch.randperm(len(shots), generator=torch.Generator().manual_seed(0))
        times, shots = times[chosen[:_MAX_POINTS]], shots[chosen[:_MAX_POINTS]]
    present, shot_indices = shots.unique(return_inverse=True)
    if len(present) < 2:
        return math.nan
    points = trajectory[times, shots].double()
    values = (
        samples[:, :, times, shots].to(torch.cdouble) / _shot_gains(samples, radius)[..., shots]
    )
    values = values.flatten(0, 1) / values.abs().square().sum(dim=(0, 1)).max().sqrt()

    # The covariance of the samples of any object within the field of view, whose spectrum decays.
    decay = 1 / (1 + points.square().sum(dim=1)).sqrt()
    covariance = (points[:, None] - points).sinc().prod(dim=2) * torch.outer(decay, decay)
    lags = (times[:, None] - times).double() / (_DEPHASING_TIME * len(trajectory))
    is_same_shot = (shots[:, None] == shots).double()
    covariance *= 1 + _OFF_RESONANT * (-lags.square()).exp() + _CONTRAST_CHANGE * is_same_shot
    precision = torch.linalg.inv(covariance + _NOISE_TO_SIGNAL * torch.eye(len(points)))
    products = precision * (values.T.conj() @ values)

    # Each column is the phase that one shot gains from a unit shift along one axis.
    is_in_shot = torch.eye(len(present))[shot_indices]
    phases = 2 * math.pi * (is_in_shot[..., None] * points[:, None]).flatten(1)
    curvature = phases.T @ products.real @ phases
    gradient = phases.T @ products.imag.sum(dim=1)
    posterior = torch.linalg.inv(curvature + torch.eye(len(curvature)) / _PRIOR_SHIFT**2)
    if (posterior @ curvature).trace() < _MIN_DEGREES_OF_FREEDOM:
        return math.nan
    shifts = (posterior @ gradient).view(-1, 2)
    return float(shifts.var(dim=0, correction=0).sum().sqrt())


def _shot_gains(samples: Tensor, radius: Tensor) -> Tensor:
    """Return (slices, 1, shots) each shot's relative signal, which decays along an echo train."""
    nearest, times = radius.min(dim=0)
    centres = samples[:, :, times, torch.arange(len(times))].abs().norm(dim=1, keepdim=True)
    if nearest.max() > _CENTRE_RADIUS:
        return torch.ones_like(centres)
    return (centres / centres.mean(dim=2, keepdim=True).clamp_min(1e-30)).clamp_min(0.01)
