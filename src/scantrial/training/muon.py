"""Muon (Jordan et al. 2024): momentum, with each layer's step made orthogonal.

Torch's own takes only matrices, and most weights here are convolutions.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from scantrial.device import has_bfloat16
from scantrial.networks.transformer import TransformerBlock

LEARNING_RATE_FACTOR = (
    3.75  # Muon's learning rate over that of AdamW, which trains the other parameters
)
_MOMENTUM = 0.95


def hidden_weights(network: nn.Module) -> list[Tensor]:
    """Return the weights that Muon trains: those of 3 x 3 convolutions and transformer blocks."""
    weights: list[Tensor] = []
    for module in network.modules():
        if isinstance(module, TransformerBlock):
            weights += [parameter for parameter in module.parameters() if parameter.ndim == 2]
        elif isinstance(module, nn.Conv2d) and module.kernel_size == (3, 3):
            weights.append(module.weight)
    return weights


class Muon(torch.optim.Optimizer):
    def __init__(self, weights: list[Tensor], peak: float, weight_decay: float) -> None:
        super().__init__(weights, {"peak": peak, "lr": 0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape.setdefault(weight.shape, []).append(weight)
        for weights in by_shape.values():  # Weights of one shape are batched.
            steps = orthogonalise(torch.stack([self._direction(weight) for weight in weights]))
            rate = group["lr"] * max(steps.shape[1] / steps.shape[2], 1) ** 0.5
            for weight, step in zip(weights, steps, strict=True):
                rows = weight.mul_(1 - group["lr"] * group["weight_decay"]).movedim(1, -1)
                rows.sub_(step.reshape(rows.shape), alpha=rate)

    def _direction(self, weight: Tensor) -> Tensor:
        """Update the momentum, and return the Nesterov direction as (outputs, inputs)."""
        assert weight.grad is not None
        if not self.state[weight]:
            self.state[weight]["momentum"] = torch.zeros_like(weight)
        momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
        return weight.grad.lerp(momentum, _MOMENTUM).movedim(1, -1).flatten(1)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Return (count, rows, columns) matrices with their singular values moved near to 1.

    It takes five Newton-Schulz steps, X <- a X + (b G + c G^2) X with G = X X^T.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = 3.4445, -4.775, 2.0315
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    matrices = matrices.bfloat16() if has_bfloat16() else matrices
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = gram.baddbmm(gram, gram, beta=b, alpha=c)
        matrices = matrices.baddbmm(polynomial, matrices, beta=a)
    return matrices
