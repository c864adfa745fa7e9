"""Where tensors live, at what precision networks train, and how results are made repeatable."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from torch import Tensor


@cache
def best_device() -> torch.device:
    """Return a CUDA device if one is visible, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def to_device(array: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array to a device. Unlike `Tensor.to`, this does not wait for a busy GPU."""
    tensor = torch.as_tensor(array)
    if tensor.device.type == device.type or device.type == "cpu":
        return tensor.to(device)
    if device.type == "cuda" and not (tensor.requires_grad or tensor.is_pinned()):
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)


@cache
def has_bfloat16() -> bool:
    """Whether to train in bfloat16: where the hardware has it, unless SCANTRIAL_FLOAT32 is set."""
    if os.environ.get("SCANTRIAL_FLOAT32"):
        return False
    if best_device().type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def mixed_precision() -> torch.autocast:
    """Run convolutions in bfloat16 where that is fast. Complex arithmetic stays in float32."""
    return torch.autocast(best_device().type, torch.bfloat16, enabled=has_bfloat16())


def full_precision(device: torch.device) -> torch.autocast:
    """Suspend `mixed_precision`, for physics and for logits, which would tie in bfloat16."""
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)


def training_precision() -> str:
    """Return the name of the precision that training has on this machine."""
    return "bfloat16" if has_bfloat16() else "float32"


@contextmanager
def thread_limit(count: int) -> Iterator[None]:
    """Compute with this many threads, in torch and in NumPy."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count, "blas"):
            yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's initial weights and dropout within a block, and restore its generator after."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


def all_reduce(values: Tensor) -> Tensor:
    """Return the sum over all processes of a distributed training, with a gradient."""
    return _AllReduce.apply(values) if torch.distributed.is_initialized() else values


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _AllReduce.forward(ctx, gradient)
