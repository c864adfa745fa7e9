"""What only a long training on a GPU earns back: compiled blocks, and timed convolutions."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from scantrial.device import best_device
from scantrial.networks import resnet, transformer
from scantrial.training.distributed import replaced_forward, world_size

MIN_STEPS = 5000
BLOCKS = (resnet.ResidualBlock, transformer.TransformerBlock)


@contextmanager
def tuned_kernels(network: nn.Module, steps: int) -> Iterator[None]:
    """For a training of so many steps. Batch norms that processes share are not compiled."""
    with ExitStack() as stack:
        if best_device().type == "cuda" and steps >= MIN_STEPS:
            stack.callback(
                setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark
            )
            torch.backends.cudnn.benchmark = True
            if world_size() == 1:
                stack.enter_context(compiled(network))
        yield


@contextmanager
def compiled(network: nn.Module, backend: str = "inductor") -> Iterator[None]:
    """Only the repeated blocks: they are real-valued, and their shapes stay as masks change."""
    from torch._dynamo import config

    with ExitStack() as stack:
        # A node without a C compiler then trains as it would have, and does not fail.
        stack.enter_context(config.patch(suppress_errors=True, cache_size_limit=64))
        for module in network.modules():
            if isinstance(module, BLOCKS):
                forward = torch.compile(module.forward, backend=backend, dynamic=False)
                stack.enter_context(replaced_forward(module, forward))
        yield
