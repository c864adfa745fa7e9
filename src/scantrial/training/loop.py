"""The one training loop."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from scantrial.base.errors import InputError
from scantrial.base.files import write_bytes
from scantrial.base.settings import Settings
from scantrial.device import best_device, mixed_precision, seeded
from scantrial.training import distributed, muon

BatchT = TypeVar("BatchT")
ParameterGroup = dict[str, Any]  # "params", and their "peak" learning rate
CHECKPOINT_EVERY_S = float(os.environ.get("SCANTRIAL_CHECKPOINT_S", 60))
_WARM_UP_FRACTION = 0.2


class Training(Settings):
    """How long and how hard to train.

    Attributes:
        epochs: the passes over the training slices. By default, a classifier with under 1,000 of
            them gets more, up to 20. It gets 20 if it starts from scratch, as do outlines. The
            dense reader's follow the data too.
        batch_size: the slices of a step. The default is 8 for outlines, and 12 for the dense
            reader.
        learning_rate: the peak, between a warm-up and a cosine decay.
        weight_decay: that of AdamW.
        flip: whether images are mirrored at random. By default they are, unless a target is a
            patient's. Set it false if left and right matter.
        optimiser: with `muon`, the hidden layers' steps are made orthogonal.
    """

    epochs: int = Field(6, ge=1, le=10_000)
    batch_size: int = Field(32, ge=2, le=4096)
    learning_rate: float = Field(2e-3, gt=0, le=1)
    weight_decay: float = Field(0.05, ge=0)
    flip: bool | None = None
    optimiser: Literal["adamw", "muon"] = Field("adamw", exclude_if=lambda name: name == "adamw")

    def steps(self, examples: int) -> int:
        return self.epochs * math.ceil(examples / self.batch_size)


@dataclass(frozen=True)
class Monitor:
    """How a long computation reports and resumes. None of this changes a finished result.

    Attributes:
        report: is told what fraction of the work is done.
        checkpoint: the file that a training resumes from, and saves itself to now and then.
        loader_workers: how many processes read batches ahead of the training.
    """

    report: Callable[[float], None] = lambda fraction: None
    checkpoint: Path | None = None
    loader_workers: int = 0


UNMONITORED = Monitor()


def train(
    network: nn.Module,
    compute_loss: Callable[[BatchT, np.random.Generator], Tensor],
    batches: Sequence[BatchT],
    *,
    settings: Training,
    seed: int,
    extra_groups: Sequence[ParameterGroup] = (),
    max_grad_norm: float | None = None,
    monitor: Monitor = UNMONITORED,
) -> None:
    """Minimise a loss with AdamW or Muon, under a warm-up and a cosine decay.

    Args:
        compute_loss: gets a batch and the step's generator. Since each step has its own generator,
            a training that resumes from a checkpoint ends exactly where an unbroken one would.
        batches: one for each step. Each is asked for only shortly before its step.
        extra_groups: parameters of `network` with learning rates of their own. They do not decay,
            and their gradients are not clipped.
    """
    network.to(best_device()).to(memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    extra_parameters = {parameter for group in extra_groups for parameter in group["params"]}
    parameters = [
        parameter for parameter in network.parameters() if parameter not in extra_parameters
    ]
    optimisers = _build_optimisers(network, parameters, extra_groups, settings)
    checkpoint, steps = monitor.checkpoint, len(batches)
    first_step = _load_checkpoint(checkpoint, network, optimisers) if checkpoint else 0
    remaining_steps = range(first_step, steps)
    loader = DataLoader(
        batches,  # type: ignore[arg-type,var-annotated]
        batch_size=None,
        sampler=remaining_steps,
        collate_fn=_unchanged,
        num_workers=monitor.loader_workers,
        multiprocessing_context="fork" if monitor.loader_workers else None,
        generator=torch.Generator(),  # The loader would otherwise draw from the caller's.
    )
    compute_loss = distributed.with_averaged_gradients(network, compute_loss)
    monitor.report(first_step / steps)
    saved_at = time.monotonic()
    for step, batch in zip(remaining_steps, loader, strict=True):
        for group in (group for optimiser in optimisers for group in optimiser.param_groups):
            group["lr"] = group["peak"] * _learning_rate_factor((step + 0.5) / steps)
        with mixed_precision(), seeded(seed + step):  # Dropout draws from torch's generator.
            loss = compute_loss(batch, np.random.default_rng([seed, step]))
        loss.backward()
        if max_grad_norm and parameters:
            nn.utils.clip_grad_norm_(parameters, max_grad_norm)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
        monitor.report((step + 1) / steps)
        is_due = time.monotonic() - saved_at >= CHECKPOINT_EVERY_S
        if checkpoint and is_due and distributed.is_main():
            _check_finite(network)
            _save_checkpoint(checkpoint, network, optimisers, step + 1)
            saved_at = time.monotonic()
    _check_finite(network)
    network.eval()


def _unchanged(batch: BatchT) -> BatchT:
    return batch


def _build_optimisers(
    network: nn.Module,
    parameters: list[nn.Parameter],
    extra_groups: Sequence[ParameterGroup],
    settings: Training,
) -> list[Optimizer]:
    muon_weights = muon.hidden_weights(network) if settings.optimiser == "muon" else []
    is_regular = set(parameters).__contains__
    muon_weights = list(filter(is_regular, muon_weights))
    is_muons = set(muon_weights).__contains__
    adamw_parameters = [parameter for parameter in parameters if not is_muons(parameter)]
    groups = [{"params": adamw_parameters, "peak": settings.learning_rate}]
    groups += [group | {"weight_decay": 0} for group in extra_groups]
    adamw = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
    if not muon_weights:
        return [adamw]
    peak = muon.LEARNING_RATE_FACTOR * settings.learning_rate
    return [adamw, muon.Muon(muon_weights, peak, settings.weight_decay)]


def _learning_rate_factor(progress: float) -> float:
    if progress < _WARM_UP_FRACTION:
        return progress / _WARM_UP_FRACTION
    return (1 + math.cos(math.pi * (progress - _WARM_UP_FRACTION) / (1 - _WARM_UP_FRACTION))) / 2


def _check_finite(network: nn.Module) -> None:
    if not torch.stack([parameter.isfinite().all() for parameter in network.parameters()]).all():
        raise InputError("Training diverged. Lower the study's learning_rate.")


def _save_checkpoint(
    path: Path, network: nn.Module, optimisers: list[Optimizer], step: int
) -> None:
    tensors = network.state_dict() | {"/step": torch.tensor(step)}
    for name, state, _ in _optimiser_states(network, optimisers):
        tensors |= {f"{name}/{key}": value for key, value in state.items()}
    write_bytes(path, save({name: value.cpu().contiguous() for name, value in tensors.items()}))


def _load_checkpoint(path: Path, network: nn.Module, optimisers: list[Optimizer]) -> int:
    """Return the step to resume from, which is 0 if there is no whole checkpoint."""
    try:
        tensors = load_file(path, device=str(best_device()))
    except (FileNotFoundError, SafetensorError):
        return 0
    network.load_state_dict({name: value for name, value in tensors.items() if "/" not in name})
    for name, state, parameter in _optimiser_states(network, optimisers):
        for key in ("step", "exp_avg", "exp_avg_sq", "momentum"):
            if (stored := tensors.get(f"{name}/{key}")) is not None:
                # The fused update needs the parameter's strides.
                state[key] = torch.empty_like(stored if key == "step" else parameter).copy_(stored)
    return int(tensors["/step"])


def _optimiser_states(
    network: nn.Module, optimisers: list[Optimizer]
) -> Iterator[tuple[str, dict[str, Tensor], Tensor]]:
    """Yield each parameter's name, what its optimiser keeps of it, and the parameter itself."""
    names = {parameter: name for name, parameter in network.named_parameters()}
    for optimiser in optimisers:
        for group in optimiser.param_groups:
            for parameter in group["params"]:
                yield names[parameter], optimiser.state[parameter], parameter
