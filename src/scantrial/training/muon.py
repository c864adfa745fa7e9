"""Muon (Jordan et al. 2024): momentum, with each layer's step made orthogonal.

Torch's own takes only matrices, and most weights here are convolutions.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from scantrial.device import has_bfloat16
from scantrial.networks.transformer import TransformerBlock

RATE = 3.75  # times AdamW's, which trains the other parameters
_MOMENTUM = 0.95


def hidden_weights(network: nn.Module) -> list[Tensor]:
    """Those of 3 x 3 convolutions and transformer blocks: not the first layer's or the last's."""
    found: list[Tensor] = []
    for module in network.modules():
        if isinstance(module, TransformerBlock):
            found += [own for own in module.parameters() if own.ndim == 2]
        elif isinstance(module, nn.Conv2d) and module.kernel_size == (3, 3):
            found.append(module.weight)
    return found


class Muon(torch.optim.Optimizer):
    def __init__(self, weights: list[Tensor], peak: float, weight_decay: float) -> None:
        super().__init__(weights, {"peak": peak, "lr": 0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        alike: dict[torch.Size, list[Tensor]] = {}
        for weight in group["params"]:
            if weight.grad is not None:
                alike.setdefault(weight.shape, []).append(weight)
        for weights in alike.values():  # those of one shape share each product
            steps = orthogonal(torch.stack([self._direction(weight) for weight in weights]))
            rate = group["lr"] * max(steps.shape[1] / steps.shape[2], 1) ** 0.5
            for weight, step in zip(weights, steps, strict=True):
                rows = weight.mul_(1 - group["lr"] * group["weight_decay"]).movedim(1, -1)
                rows.sub_(step.reshape(rows.shape), alpha=rate)

    def _direction(self, weight: Tensor) -> Tensor:
        """Nesterov's, as a matrix."""
        assert weight.grad is not None
        if not self.state[weight]:
            self.state[weight]["momentum"] = torch.zeros_like(weight)
        momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
        return weight.grad.lerp(momentum, _MOMENTUM).movedim(1, -1).flatten(1)


def orthogonal(matrices: Tensor) -> Tensor:
    """(count, rows, columns) with their singular values near 1, by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonal(matrices.mT).mT
    found = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    found = found.bfloat16() if has_bfloat16() else found
    for _ in range(5):
        gram = found @ found.mT
        found = found.baddbmm(
            gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), found, beta=3.4445
        )
    return found
