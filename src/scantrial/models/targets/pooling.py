"""From the log odds of a volume's slices to the patient's."""

import math
from typing import Literal

import torch
from torch import Tensor

Pooling = Literal["window", "mean", "max", "learned", "volumes"]
# The logarithms of a width in slices, of sharpness and of gain, and an offset.
Weights = tuple[float, float, float, float]
INITIAL_WEIGHTS: Weights = (math.log(0.7), math.log(3), 0, 0)


def learned_pool(logits: Tensor, weights: Tensor) -> Tensor:
    """(targets,) from `logits` (slices, targets) and `weights` (4, targets).

    Slices are first smoothed along the stack, since a false alarm seldom has its neighbours'
    support. Then comes a soft maximum, whose sharpness runs from their mean to the highest of them.
    """
    (width, sharpness, gain), offset = weights[:3].exp(), weights[3]
    place = torch.arange(len(logits), device=logits.device)
    kernels = (-(((place[:, None] - place)[..., None] / width) ** 2) / 2).softmax(dim=1)
    smoothed = (kernels * logits).sum(dim=1)
    pooled = (torch.logsumexp(sharpness * smoothed, dim=0) - math.log(len(logits))) / sharpness
    return gain * pooled + offset
