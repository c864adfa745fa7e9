"""One training on several devices, through DDP, with the update that one device would make.

Every process draws the same batch, and takes its own share. What couples a batch's examples is
taken over all shares: batch norm, dropout's and augmentation's draws, and Dice.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from scantrial.learning.device import best_device, forwarding
from scantrial.readers.classifier import Classifier

StepLoss = Callable[[int, np.random.Generator], Tensor]


@dataclass
class _Team:
    """This process among those of one training. `shares` is 1 unless batches are being split."""

    rank: int = 0
    size: int = 1
    shares: int = 1


_team = _Team()


@contextmanager
def joined(rank: int, size: int, meeting: Path) -> Iterator[None]:
    """Train as one of `size` processes, which find each other through the new file `meeting`."""
    backend = "nccl" if best_device().type == "cuda" else "gloo"
    store = distributed.FileStore(str(meeting), size)  # type: ignore[attr-defined]
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(hours=1)
    )
    _team.rank, _team.size = rank, size
    try:
        yield
    finally:
        _team.rank, _team.size = 0, 1
        distributed.destroy_process_group()


def alone() -> bool:
    return _team.size == 1


def leads() -> bool:
    """Whether this is the process that writes."""
    return _team.rank == 0


def averaged(network: nn.Module, loss_at: StepLoss) -> StepLoss:
    """`loss_at`, with the gradient averaged over the processes."""
    if alone():
        return loss_at
    # Others may leave parameters out: a decoder that is not needed, or a sampling once it settles.
    unused = not isinstance(network, Classifier)
    return nn.parallel.DistributedDataParallel(
        _Step(network, loss_at), find_unused_parameters=unused
    )


class _Step(nn.Module):
    def __init__(self, network: nn.Module, loss_at: StepLoss) -> None:
        super().__init__()
        self.network, self._loss_at = network, loss_at

    def forward(self, step: int, rng: np.random.Generator) -> Tensor:
        return self._loss_at(step, rng)


@contextmanager
def splitting(network: nn.Module, batch_size: int) -> Iterator[None]:
    """Share batches of this size, if they divide evenly. If not, each process takes them whole."""
    with ExitStack() as stack:
        if not alone() and batch_size % _team.size == 0:
            _team.shares = _team.size
            stack.callback(setattr, _team, "shares", 1)
            for module in network.modules():
                if _is_usual_norm(module):
                    stack.enter_context(forwarding(module, partial(_batch_norm, module)))
                elif isinstance(module, nn.Dropout):
                    stack.enter_context(forwarding(module, partial(_dropout, module)))
        yield


def whole(count: int) -> int:
    """How many a batch holds, given how many this process has."""
    return count * _team.shares


def own(count: int) -> slice:
    """This process's part of a whole batch of so many."""
    each, place = count // _team.shares, _team.rank % _team.shares
    return slice(place * each, (place + 1) * each)


def summed(values: Tensor) -> Tensor:
    """Over all shares of the batch, with a gradient."""
    return values if _team.shares == 1 else _Sum.apply(values)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Sum.forward(ctx, gradient)


def _is_usual_norm(module: nn.Module) -> TypeGuard[nn.BatchNorm2d]:
    """Any other, in a network of the user's own, sees only its share."""
    usual = isinstance(module, nn.BatchNorm2d) and module.affine and module.momentum
    return bool(usual and module.track_running_stats)


def _batch_norm(norm: nn.BatchNorm2d, maps: Tensor) -> Tensor:
    """Torch's SyncBatchNorm runs only on GPUs, and makes the host wait for them."""
    if not norm.training:
        return nn.BatchNorm2d.forward(norm, maps)
    mine = torch.stack(torch.var_mean(maps.float(), (0, 2, 3), correction=0))
    places = (0, 0, 0, 0, _team.rank, _team.shares - 1 - _team.rank)
    variances, means = summed(functional.pad(mine[None], places)).unbind(1)
    mean, variance = means.mean(0), variances.mean(0) + means.var(0, correction=0)
    assert norm.running_mean is not None and norm.running_var is not None and norm.momentum
    with torch.no_grad():
        count = whole(maps.numel() // len(mean))
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
        norm.get_buffer("num_batches_tracked").add_(1)
    scale = norm.weight * (variance + norm.eps).rsqrt()
    shift = norm.bias - mean * scale
    return torch.addcmul(shift[:, None, None], maps, scale[:, None, None]).to(maps.dtype)


def _dropout(dropout: nn.Dropout, features: Tensor) -> Tensor:
    every = features.new_ones(whole(len(features)), *features.shape[1:])
    return features * functional.dropout(every, dropout.p, dropout.training)[own(len(every))]
