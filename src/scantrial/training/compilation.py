"""torch.compile and cuDNN's benchmark mode, whose start-up only a long GPU training repays."""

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
    """Speed up a training of this many steps, if it is long enough to gain."""
    with ExitStack() as stack:
        if best_device().type == "cuda" and steps >= MIN_STEPS:
            cudnn = torch.backends.cudnn
            stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            cudnn.benchmark = True
            if world_size() == 1:  # Batch norms that processes share are not compiled.
                stack.enter_context(compile_blocks(network))
        yield


@contextmanager
def compile_blocks(network: nn.Module, backend: str = "inductor") -> Iterator[None]:
    """Compile the repeated blocks, which are real-valued and keep their shapes as masks change."""
    from torch._dynamo import config

    with ExitStack() as stack:
        # A node without a C compiler then trains as it would have, and does not fail.
        stack.enter_context(config.patch(suppress_errors=True, cache_size_limit=64))
        for module in network.modules():
            if isinstance(module, BLOCKS):
                forward = torch.compile(module.forward, backend=backend, dynamic=False)
                stack.enter_context(replaced_forward(module, forward))
        yield
