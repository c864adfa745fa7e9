"""Training the quality networks, through the one training loop."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from scantrial.base.progress import Progress
from scantrial.learning.device import best_device
from scantrial.learning.loop import Training, train
from scantrial.quality.tissue import BLOCK, Levelled

_SIDE = 96
Example = tuple[Tensor, ...]


def patches(seen: Levelled, rng: np.random.Generator, *targets: Tensor) -> list[Example]:
    """A random square of each slice, turned at random, with its tissue and `targets` (slices,).

    Of three tries, the square with most tissue is taken.
    """
    blocks, found = _SIDE // BLOCK, []
    for image, tissue, *own in zip(seen.images, seen.tissue, *targets, strict=True):
        corners = rng.integers(np.maximum(np.subtract(tissue.shape, blocks), 0) + 1, size=(3, 2))
        top, left = max(corners, key=lambda at: float(_cut(tissue, at[0], at[1], blocks).sum()))
        pair = _cut(image, top * BLOCK, left * BLOCK, _SIDE), _cut(tissue, top, left, blocks)
        turns = int(rng.integers(4))
        if pair[1].any():
            found.append((*(part.rot90(turns).half() for part in pair), *own))
    return found


def _cut(plane: Tensor, top: int, left: int, side: int) -> Tensor:
    part = plane[top : top + side, left : left + side]
    return functional.pad(part, (0, side - part.shape[1], 0, side - part.shape[0]))


def fit(
    network: nn.Module,
    examples: Sequence[Example],
    loss: Callable[..., Tensor],
    *,
    steps: int,
    settings: Training,
    seed: int,
    progress: Progress,
) -> None:
    """Minimise `loss` of batches of the examples' parts. The network ends on the CPU."""
    parts = [torch.stack(part) for part in zip(*examples, strict=True)]

    def loss_at(step: int, rng: np.random.Generator) -> Tensor:
        chosen = torch.from_numpy(rng.integers(len(examples), size=settings.batch_size))
        batch = [part[chosen].to(best_device()).float() for part in parts]
        if batch[0].ndim == 3:  # patches and their tissue may be mirrored
            dims = [dim for dim in (1, 2) if rng.random() < 0.5]
            batch[:2] = (part.mT.flip(dims) if step % 2 else part.flip(dims) for part in batch[:2])
        return loss(*batch)

    train(
        network,
        loss_at,
        steps=steps,
        settings=settings,
        seed=seed,
        most_gradient=1,
        after_step=progress.advance,
    )
    network.cpu()
