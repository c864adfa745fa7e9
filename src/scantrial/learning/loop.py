"""The one training loop."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np
import torch
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.optim import Optimizer

from scantrial.base.errors import InputError
from scantrial.base.settings import Settings
from scantrial.learning import muon, sharing
from scantrial.learning.compiling import tuned
from scantrial.learning.device import best_device, mixed_precision, seeded
from scantrial.learning.sharing import StepLoss
from scantrial.learning.storing import store_tensors

CHECKPOINT_EVERY_S = float(os.environ.get("SCANTRIAL_CHECKPOINT_S", 60))
_enough: ContextVar[Callable[[], bool]] = ContextVar("enough", default=bool)


class Training(Settings):
    """How long and how hard to train. Where `flip` is None, a study works it out."""

    epochs: int = Field(6, ge=1, le=10_000)
    batch_size: int = Field(32, ge=2, le=4096)
    learning_rate: float = Field(2e-3, gt=0, le=1)
    weight_decay: float = Field(0.05, ge=0)
    flip: bool | None = None
    optimiser: Literal["adamw", "muon"] = Field("adamw", exclude_if=lambda name: name == "adamw")


class LoopOptions(TypedDict):
    """What callers pass on to `train`."""

    settings: Training
    seed: int
    most_gradient: NotRequired[float | None]
    checkpoint: NotRequired[Path | None]
    after_step: NotRequired[Callable[[int], None]]


def train(
    network: nn.Module,
    loss_at: StepLoss,
    *,
    steps: int,
    settings: Training,
    seed: int,
    own_groups: Sequence[dict[str, Any]] = (),
    most_gradient: float | None = None,
    checkpoint: Path | None = None,
    after_step: Callable[[int], None] = lambda steps: None,
) -> None:
    """Minimise `loss_at(step, rng)` with AdamW or Muon, under a warm-up and a cosine decay.

    Each step has a generator of its own, so a fit resumed from `checkpoint` ends exactly where an
    unbroken one would. `after_step` is told how many more steps are done. The `params` of
    each of `own_groups` learn at its `peak` rate and do not decay; the others' gradient is clipped
    to the norm `most_gradient`.
    """
    network.to(best_device()).to(memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    own = {parameter for group in own_groups for parameter in group["params"]}
    shared = [parameter for parameter in network.parameters() if parameter not in own]
    hidden = muon.hidden_weights(network) if settings.optimiser == "muon" else []
    own.update(hidden)
    rest = [parameter for parameter in shared if parameter not in own]
    groups = [{"params": rest, "peak": settings.learning_rate}]
    groups += [group | {"weight_decay": 0} for group in own_groups]
    optimisers: list[Optimizer] = [
        torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
    ]
    if hidden:
        peak = muon.RATE * settings.learning_rate
        optimisers.append(muon.Muon(hidden, peak, settings.weight_decay))
    first = _restore(checkpoint, network, optimisers) if checkpoint else 0
    after_step(first)
    saved_at = time.monotonic()
    loss_at = sharing.averaged(network, loss_at)
    with tuned(network, steps):
        for step in range(first, steps):
            for group in (group for optimiser in optimisers for group in optimiser.param_groups):
                group["lr"] = group["peak"] * _schedule((step + 0.5) / steps)
            with mixed_precision(), seeded(seed + step):  # dropout draws from torch
                loss = loss_at(step, step_generator(seed, step))
            loss.backward()
            if most_gradient and shared:
                nn.utils.clip_grad_norm_(shared, most_gradient)
            for optimiser in optimisers:
                optimiser.step()
                optimiser.zero_grad()
            after_step(1)
            if _enough.get()():
                break
            if checkpoint and sharing.leads() and time.monotonic() - saved_at >= CHECKPOINT_EVERY_S:
                _check_finite(network)
                _save(checkpoint, network, optimisers, step + 1)
                saved_at = time.monotonic()
    _check_finite(network)
    network.eval()


@contextmanager
def stopping_early(enough: Callable[[], bool]) -> Iterator[None]:
    """For timing: within this block, a training ends after any step at which it is `enough`."""
    token = _enough.set(enough)
    try:
        yield
    finally:
        _enough.reset(token)


def step_generator(seed: int, step: int) -> np.random.Generator:
    return np.random.default_rng([seed, step])


def weights_of(network: nn.Module) -> dict[str, Tensor]:
    """A network's state, as safetensors can store it."""
    return {name: value.cpu().contiguous() for name, value in network.state_dict().items()}


def _schedule(done: float, warm_up: float = 0.2) -> float:
    if done < warm_up:
        return done / warm_up
    return (1 + math.cos(math.pi * (done - warm_up) / (1 - warm_up))) / 2


def _check_finite(network: nn.Module) -> None:
    if not torch.stack([own.isfinite().all() for own in network.parameters()]).all():
        raise InputError("Training diverged. Lower the study's learning_rate.")


def _save(path: Path, network: nn.Module, optimisers: list[Optimizer], step: int) -> None:
    tensors = weights_of(network) | {"/step": torch.tensor(step)}
    for name, state, _ in _states(network, optimisers):
        tensors |= {f"{name}/{key}": value.cpu().contiguous() for key, value in state.items()}
    store_tensors(path, tensors)


def _restore(path: Path, network: nn.Module, optimisers: list[Optimizer]) -> int:
    try:
        tensors = load_file(path, device=str(best_device()))
    except (FileNotFoundError, SafetensorError):
        return 0
    network.load_state_dict({name: value for name, value in tensors.items() if "/" not in name})
    for name, state, parameter in _states(network, optimisers):
        for key in ("step", "exp_avg", "exp_avg_sq", "momentum"):
            if (stored := tensors.get(f"{name}/{key}")) is not None:
                # The fused update needs the parameter's strides.
                state[key] = torch.empty_like(stored if key == "step" else parameter).copy_(stored)
    return int(tensors["/step"])


def _states(
    network: nn.Module, optimisers: list[Optimizer]
) -> Iterator[tuple[str, dict[str, Tensor], Tensor]]:
    """Each parameter's name, what its optimiser keeps of it, and itself."""
    names = {parameter: name for name, parameter in network.named_parameters()}
    for optimiser in optimisers:
        for parameter in (own for group in optimiser.param_groups for own in group["params"]):
            yield names[parameter], optimiser.state[parameter], parameter
