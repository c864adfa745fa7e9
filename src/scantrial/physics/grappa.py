"""GRAPPA (Griswold et al. 2002), which fills skipped lines from their neighbours in all coils."""

import torch
from torch import Tensor
from torch.nn import functional

_KERNEL_RADIUS = 2  # a 5 x 5 kernel
_RIDGE_WEIGHT = 0.01


def grappa(kspace: Tensor, calibration: Tensor) -> Tensor:
    """Fill each empty line that has an acquired line within two lines of it.

    One set of weights is fitted for each pattern of acquired neighbours, and serves all averages.

    Args:
        kspace: (averages, coils, readout, lines), zero in the lines that were skipped.
        calibration: (coils, readout, lines) fully sampled central lines.

    Returns:
        A filled copy of `kspace`, in which the acquired lines are unchanged.
    """
    calibration = calibration[..., calibration.flatten(0, 1).any(dim=0)]
    calibration = calibration / calibration.abs().max()
    weights: dict[tuple[int, ...], Tensor] = {}
    filled = kspace.clone()
    for average, filled_average in zip(kspace, filled, strict=True):
        for offsets, lines in _group_missing_lines(average).items():
            if offsets not in weights:
                weights[offsets] = _fit_weights(calibration, offsets).to(kspace.dtype)
            estimate = weights[offsets] @ _gather_sources(average, torch.tensor(lines), offsets)
            filled_average[..., lines] = estimate.view(*average.shape[:2], -1)
    return filled


def _group_missing_lines(kspace: Tensor) -> dict[tuple[int, ...], list[int]]:
    """Group the empty lines of (coils, readout, lines) by the nearest acquired on each side."""
    acquired = set(kspace.flatten(0, 1).any(dim=0).nonzero().flatten().tolist())
    sides = range(-1, -_KERNEL_RADIUS - 1, -1), range(1, _KERNEL_RADIUS + 1)
    groups: dict[tuple[int, ...], list[int]] = {}
    for line in set(range(kspace.shape[-1])) - acquired:
        nearest = (next((step for step in side if line + step in acquired), 0) for side in sides)
        offsets = tuple(filter(None, nearest))
        if offsets:
            groups.setdefault(offsets, []).append(line)
    return groups


def _fit_weights(calibration: Tensor, offsets: tuple[int, ...]) -> Tensor:
    """Fit W = T S^H (S S^H + lambda I)^-1, which predicts target samples T from their sources S."""
    lines = torch.arange(_KERNEL_RADIUS, calibration.shape[-1] - _KERNEL_RADIUS)
    sources, targets = _gather_sources(calibration, lines, offsets), calibration[..., lines]
    gram = (sources @ sources.mH).to(torch.complex128)
    gram.diagonal().add_(_RIDGE_WEIGHT * torch.linalg.norm(gram) / len(gram))
    correlation = (targets.flatten(1) @ sources.mH).to(gram.dtype)
    return torch.linalg.solve(gram, correlation, left=False)


def _gather_sources(kspace: Tensor, lines: Tensor, offsets: tuple[int, ...]) -> Tensor:
    """Return the samples around each point of `lines`: (coils x offsets x 5, readout x lines)."""
    neighbours = kspace[..., torch.tensor(offsets)[:, None] + lines].transpose(1, 2)
    padded = functional.pad(neighbours, (0, 0, _KERNEL_RADIUS, _KERNEL_RADIUS))
    windows = padded.unfold(2, 2 * _KERNEL_RADIUS + 1, 1)
    return windows.permute(0, 1, 4, 2, 3).flatten(0, 2).flatten(1)
