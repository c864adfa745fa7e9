"""Where a reader looks: Grad-CAM (Selvaraju et al. 2017) at its first stage and at its last."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from scantrial.data.measurement import Measurement
from scantrial.models.readers.classifier import Classifier


def activation_maps(reader: Classifier, measurement: Measurement, target: int) -> Tensor:
    """(batch, early and late, rows, columns) the evidence for a target, each with a peak of 1."""
    seen: list[Tensor] = []

    def keep(_: nn.Module, __: object, maps: Tensor) -> Tensor:
        seen.append(maps if seen else maps.detach().requires_grad_())
        return seen[-1].clone()  # later layers work in place

    stages = reader.backbone.stages
    hooks = [stage.register_forward_hook(keep) for stage in (stages[0], stages[-1])]
    try:
        with torch.enable_grad():
            slopes = torch.autograd.grad(reader(measurement).logits[:, target].sum(), seen)
    finally:
        for hook in hooks:
            hook.remove()
    # Early channels mean different things in different places, so there each pixel keeps its own
    # gradient as the weight. Late ones take the mean, as in the original.
    weights = slopes[0], slopes[1].mean((2, 3), keepdim=True)
    evidence = [
        (w * maps.detach()).sum(1, True).relu() for w, maps in zip(weights, seen, strict=True)
    ]
    evidence[0] = functional.avg_pool2d(evidence[0], 3, 1, 1)
    sized = torch.cat(
        [functional.interpolate(e, measurement.shape, mode="bilinear") for e in evidence], 1
    )
    return sized / sized.amax((2, 3), keepdim=True).clamp_min(1e-20)
