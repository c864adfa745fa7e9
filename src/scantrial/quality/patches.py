"""Cuts training patches from images, and fits a quality network to them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from scantrial.base.progress import Progress
from scantrial.device import best_device
from scantrial.quality.tissue import BLOCK_SIZE, NormalisedImages
from scantrial.training.loop import Monitor, Training, train

_PATCH_SIDE = 96  # pixels
_PATCH_BLOCKS = _PATCH_SIDE // BLOCK_SIZE
_CANDIDATE_PATCHES = 3

TrainingExample = tuple[Tensor, ...]  # a network's inputs, and then its targets


def draw_patches(
    normalised: NormalisedImages, rng: np.random.Generator, *targets: Tensor
) -> list[TrainingExample]:
    """Cut one random patch from each slice, and rotate it by a random multiple of 90 degrees.

    Of three candidates, the one with the most tissue is taken. A patch with none is dropped.

    Args:
        normalised: the slices.
        rng: draws the positions and the rotations.
        targets: each is (slices,), and a patch gets the value of its slice.

    Returns:
        Each patch's pixels (96, 96), its tissue mask (24, 24) and its targets.
    """
    examples = []
    slices = zip(normalised.images, normalised.tissue_mask, *targets, strict=True)
    for image, tissue_mask, *slice_targets in slices:
        last_corner = np.maximum(np.subtract(tissue_mask.shape, _PATCH_BLOCKS), 0)
        corners = rng.integers(last_corner + 1, size=(_CANDIDATE_PATCHES, 2))
        masks = [_crop(tissue_mask, top, left, _PATCH_BLOCKS) for top, left in corners]
        best = int(np.argmax([float(mask.sum()) for mask in masks]))
        top, left = corners[best] * BLOCK_SIZE
        patch, mask = _crop(image, top, left, _PATCH_SIDE), masks[best]
        turns = int(rng.integers(4))
        if mask.any():
            examples.append((patch.rot90(turns).half(), mask.rot90(turns).half(), *slice_targets))
    return examples


def fit_network(
    network: nn.Module,
    examples: Sequence[TrainingExample],
    loss: Callable[..., Tensor],
    *,
    steps: int,
    settings: Training,
    seed: int,
    progress: Progress,
) -> None:
    """Train a network in place on random batches of examples, and leave it on the CPU.

    Args:
        network: the network to train.
        examples: patches from `draw_patches`, which are also flipped at random, or other features.
        loss: takes a batch of each part of the examples, and returns a scalar.
        steps: the number of optimiser steps.
        settings: the batch size and the optimiser's settings.
        seed: decides the batches.
        progress: advances by one for each step.
    """
    parts = [torch.stack(part) for part in zip(*examples, strict=True)]
    are_patches = examples[0][0].ndim == 2

    def batch_loss(step: int, rng: np.random.Generator) -> Tensor:
        indices = torch.from_numpy(rng.integers(len(examples), size=settings.batch_size))
        batch = [part[indices].to(best_device()).float() for part in parts]
        if are_patches:
            dims = [dim for dim in (1, 2) if rng.random() < 0.5]
            batch[:2] = (part.mT.flip(dims) if step % 2 else part.flip(dims) for part in batch[:2])
        return loss(*batch)

    train(
        network,
        batch_loss,
        range(steps),
        settings=settings,
        seed=seed,
        max_grad_norm=1,
        monitor=Monitor(lambda fraction: progress.advance(1 if fraction else 0)),
    )
    network.cpu()


def _crop(image: Tensor, top: int, left: int, side: int) -> Tensor:
    """Return a square (side, side), padded with zeros where it overhangs the image."""
    square = image[top : top + side, left : left + side]
    return functional.pad(square, (0, side - square.shape[1], 0, side - square.shape[0]))
