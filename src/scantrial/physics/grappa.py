"""Filling skipped lines from their neighbours in all coils, by GRAPPA (Griswold et al. 2002)."""

import torch
from torch import Tensor
from torch.nn import functional

_REACH = 2  # a 5 x 5 kernel
_RIDGE = 0.01


def grappa(kspace: Tensor, calibration: Tensor) -> Tensor:
    """`kspace` (averages, coils, readout, lines) with its empty lines filled where they can be.

    `calibration` (coils, readout, lines) is fully sampled. One set of weights is fitted for each
    pattern of acquired neighbours, and shared by all averages.
    """
    calibration = calibration[..., calibration.flatten(0, 1).any(dim=0)]
    calibration = calibration / calibration.abs().max()
    centres = torch.arange(_REACH, calibration.shape[-1] - _REACH)
    weights: dict[tuple[int, ...], Tensor] = {}
    filled = kspace.clone()
    for average, into in zip(kspace, filled, strict=True):
        acquired = set(average.flatten(0, 1).any(dim=0).nonzero().flatten().tolist())
        holes: dict[tuple[int, ...], list[int]] = {}
        for line in set(range(kspace.shape[-1])) - acquired:
            if steps := tuple(s for s in range(-_REACH, _REACH + 1) if line + s in acquired):
                holes.setdefault(steps, []).append(line)
        for steps, lines in holes.items():
            if steps not in weights:
                sources = _neighbours(calibration, centres, steps)
                gram = (sources @ sources.mH).to(torch.complex128)
                gram.diagonal().add_(_RIDGE * torch.linalg.norm(gram) / len(gram))
                wanted = (calibration[..., centres].flatten(1) @ sources.mH).to(gram.dtype)
                weights[steps] = torch.linalg.solve(gram, wanted, left=False).to(kspace.dtype)
            estimate = weights[steps] @ _neighbours(average, torch.tensor(lines), steps)
            into[..., lines] = estimate.view(*average.shape[:2], -1)
    return filled


def _neighbours(kspace: Tensor, lines: Tensor, steps: tuple[int, ...]) -> Tensor:
    """(coils x steps x 5, readout x lines): the samples round each point of these lines."""
    near = kspace[..., torch.tensor(steps)[:, None] + lines].transpose(1, 2)
    near = functional.pad(near, (0, 0, _REACH, _REACH)).unfold(2, 2 * _REACH + 1, 1)
    return near.permute(0, 1, 4, 2, 3).flatten(0, 2).flatten(1)
