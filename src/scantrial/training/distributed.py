"""One training on several devices, through DDP, with the update that one device would make.

Every process simulates the same batch, and gives the network only its own shard of it. What couples
a batch's examples is taken over all shards: batch norm, the draws of random layers, and Dice.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from scantrial.device import all_reduce, best_device
from scantrial.networks.layers import RandomGamma

Loss = Callable[..., Tensor]


@contextmanager
def process_group(rank: int, size: int, rendezvous: Path) -> Iterator[None]:
    """Train as one of `size` processes, which find each other through a new file."""
    backend = "nccl" if best_device().type == "cuda" else "gloo"
    store = distributed.FileStore(str(rendezvous), size)  # type: ignore[attr-defined]
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(hours=1)
    )
    try:
        yield
    finally:
        distributed.destroy_process_group()


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def is_main() -> bool:
    """Whether this is the process that writes."""
    return not distributed.is_initialized() or distributed.get_rank() == 0


def shard(count: int) -> slice:
    """Return this process's part of `count` items. If they do not divide evenly, it is all."""
    size, remainder = divmod(count, world_size())
    if remainder or world_size() == 1:
        return slice(0, count)
    return slice(distributed.get_rank() * size, (distributed.get_rank() + 1) * size)


def with_averaged_gradients(network: nn.Module, compute_loss: Loss) -> Loss:
    """Return the loss function, with the network's gradient averaged over the processes."""
    if world_size() == 1:
        return compute_loss
    # A step may leave parameters out: a decoder that is not needed, or a sampling that has settled.
    module = _LossModule(network, compute_loss)
    return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)


class _LossModule(nn.Module):
    def __init__(self, network: nn.Module, compute_loss: Loss) -> None:
        super().__init__()
        self.network, self._compute_loss = network, compute_loss
        # DDP prints a warning whenever it looks for unused parameters and finds none.
        self.never_used = nn.Parameter(torch.zeros(1, device=best_device()))

    def forward(self, *arguments: Any) -> Tensor:
        return self._compute_loss(*arguments)


@contextmanager
def synchronised_layers(network: nn.Module, batch_size: int) -> Iterator[None]:
    """Make the network's batch norms and random layers act as on the whole batch."""
    with ExitStack() as stack:
        for module in network.modules() if shard(batch_size) != slice(0, batch_size) else ():
            if _is_ordinary_batch_norm(module):
                stack.enter_context(_replaced_forward(module, partial(_batch_norm, module)))
            elif isinstance(module, nn.Dropout | RandomGamma):
                forward = partial(_as_in_whole_batch, module.forward)
                stack.enter_context(_replaced_forward(module, forward))
        yield


@contextmanager
def _replaced_forward(module: nn.Module, forward: Callable[..., Tensor]) -> Iterator[None]:
    """Compute a module in another way for a while. Its parameters keep their names."""
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


def _is_ordinary_batch_norm(module: nn.Module) -> TypeGuard[nn.BatchNorm2d]:
    """Any other kind, in a network of the user's own, sees only its shard."""
    is_ordinary = isinstance(module, nn.BatchNorm2d) and module.affine and module.momentum
    return bool(is_ordinary and module.track_running_stats)


def _batch_norm(norm: nn.BatchNorm2d, maps: Tensor) -> Tensor:
    """This stands in for torch's SyncBatchNorm, which refuses tensors on a CPU."""
    if not norm.training:
        return nn.BatchNorm2d.forward(norm, maps)
    rank, size = distributed.get_rank(), world_size()
    moments = torch.stack(torch.var_mean(maps.float(), (0, 2, 3), correction=0))
    by_rank = all_reduce(functional.pad(moments[None], (0, 0, 0, 0, rank, size - 1 - rank)))
    variances, means = by_rank.unbind(1)
    mean, variance = means.mean(0), variances.mean(0) + means.var(0, correction=0)
    assert norm.running_mean is not None and norm.running_var is not None and norm.momentum
    with torch.no_grad():
        count = size * maps.numel() // len(mean)
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
        norm.get_buffer("num_batches_tracked").add_(1)
    scale = norm.weight * (variance + norm.eps).rsqrt()
    shift = norm.bias - mean * scale
    return torch.addcmul(shift[:, None, None], maps, scale[:, None, None]).to(maps.dtype)


def _as_in_whole_batch(forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Give a shard the random draws that it would have got in its place in the whole batch."""
    whole_batch = torch.cat([inputs] * world_size())
    return forward(whole_batch)[shard(len(whole_batch))]
