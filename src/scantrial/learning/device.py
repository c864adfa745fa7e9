"""Where and at what precision networks run."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from threadpoolctl import threadpool_limits


@cache
def best_device() -> torch.device:
    """A CUDA device if one is visible, else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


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


def hardware() -> str:
    """The kind of device and the precision that training has here, as in "cuda bfloat16"."""
    return f"{best_device().type} {'bfloat16' if has_bfloat16() else 'float32'}"


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Compute with so many threads, in torch and in NumPy."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count, "blas"):
            yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the initial weights of networks built inside, and leave the caller's generator alone."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:  # dropout there draws from it
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


@contextmanager
def forwarding(module: torch.nn.Module, forward: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Compute a module in another way for a while. Its parameters keep their names."""
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
