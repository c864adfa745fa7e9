"""Teaching a reader its targets, and with it any sampling that learns from them."""

import copy
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import special
from torch import Tensor
from torch.nn import functional

from scantrial.acquisition.measuring import with_neighbours
from scantrial.acquisition.outlines import to_source
from scantrial.acquisition.protocol import Acquisition
from scantrial.data.measurement import Measurement
from scantrial.data.scan import Scan
from scantrial.data.targets import Segmentation
from scantrial.learning.augmentation import Augmentation
from scantrial.learning.device import best_device, mixed_precision
from scantrial.learning.examples import Batch, Examples, Rows, Truth, draw_order, draw_weights
from scantrial.learning.loop import LoopOptions, Training, train
from scantrial.learning.samplers import Sampler, train_for_task
from scantrial.learning.task import Task, outline_loss
from scantrial.physics.transfer import sent
from scantrial.readers.base import Reader
from scantrial.readers.pretrainable import Pretrainable

BANK = 4  # draws of each slice that a frozen encoder reads
_FILLING_WEIGHT, _MOST_PLANES = 4.0, 8


def class_odds(truth: Truth, weights: NDArray[np.float64]) -> tuple[Tensor, Tensor]:
    """(targets,) the log odds of a positive, and how much drawing by `weights` raises them."""
    positive, known = truth == 1, np.isfinite(truth)
    natural, drawn = (
        torch.from_numpy(special.logit((w @ positive + 0.5) / (w @ known + 1))).float()
        for w in (np.ones(len(truth)), weights)
    )
    return natural, (drawn - natural).to(best_device())


def training_steps(examples: int, settings: Training) -> int:
    return settings.epochs * math.ceil(examples / settings.batch_size)


def train_reader(
    reader: Reader,
    examples: Examples,
    sampler: Sampler,
    *,
    settings: Training,
    seed: int,
    task: Task | None = None,
    steps: int | None = None,
    checkpoint: Path | None = None,
    after_step: Callable[[int], None] = lambda steps: None,
) -> None:
    """Train on batches that `sampler` measures. With random masks, this is EMRT's Algorithm 1.

    A rare class is drawn more often than it occurs. The loss allows for that, so the reader's
    outputs stay probabilities at the true prevalence. Without a `task`, every target is binary.
    """
    task = task or Task(examples.truth.shape[1])
    steps = steps or training_steps(len(examples), settings)
    weights = draw_weights(task.yes_or_no(examples.truth))
    order = draw_order(weights, steps * settings.batch_size, np.random.default_rng(seed))
    natural, oversampling = (
        functional.pad(own, (0, task.width - task.binary))
        for own in class_odds(examples.truth[:, : task.binary], weights)
    )
    reader.prior_logits.copy_(natural)
    batches, device = order.reshape(steps, -1), best_device()
    options = LoopOptions(
        settings=settings, seed=seed, checkpoint=checkpoint, after_step=after_step
    )

    def of_logits(logits: Tensor, rows: Rows) -> Tensor:
        truth = sent(examples.truth[rows], device)
        return task.loss(logits + oversampling, truth).mean()

    def loss(measured: Measurement, batch: Batch, rng: np.random.Generator) -> Tensor:
        found = reader.read(measured, Augmentation(rng, bool(settings.flip)))
        total = of_logits(found.logits, batch.rows)
        if found.outlines is not None and batch.classes is not None and batch.omitted is not None:
            classes, omitted = sent(batch.classes, device), sent(batch.omitted, device)
            total = total + outline_loss(found.outlines, classes, omitted)
        if found.error and examples.variation:
            full = examples.variation.grid.measure(batch.slices, rng, device)
            total = total + _FILLING_WEIGHT * found.error(full)
        return total

    if isinstance(reader, Pretrainable) and reader.only_heads_learn:
        _train_heads(reader, examples, sampler, batches, of_logits, **options)
        return
    options["most_gradient"] = 1.0 if examples.variation else None
    train_for_task(reader, sampler, examples, batches, loss, context=reader.context, **options)


def _train_heads(
    reader: Pretrainable,
    examples: Examples,
    sampler: Sampler,
    batches: Rows,
    loss: Callable[[Tensor, Rows], Tensor],
    **options: Unpack[LoopOptions],
) -> None:
    """A frozen encoder reads a few draws of each slice once, and the heads learn from those."""
    reader.to(best_device()).eval()
    rng, summaries = np.random.default_rng([options["seed"], 0, 2]), []
    every = np.tile(np.arange(len(examples)), BANK)
    with torch.no_grad(), mixed_precision():
        for rows in np.array_split(every, math.ceil(len(every) / _MOST_PLANES)):
            measured, _ = sampler(examples.batch(rows, 0, rng).slices, rng, 1)
            summaries.append(reader.summary(measured))
    bank = torch.cat(summaries)
    reader.centre, reader.spread = bank.mean(dim=0), 4 * bank.std(dim=0) + 1e-4

    def loss_at(step: int, rng: np.random.Generator) -> Tensor:
        rows = batches[step]
        drawn = bank[rows + len(examples) * rng.integers(BANK, size=len(rows))]
        return loss(reader.logits_of(drawn), rows)

    train(reader.heads, loss_at, steps=len(batches), **options)


def for_inference(reader: Reader) -> Reader:
    """A faster copy that can no longer learn, on the device."""
    frozen = copy.deepcopy(reader).eval()
    frozen.fold()
    frozen.to(best_device()).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return frozen.requires_grad_(False)


class SliceReadings(NamedTuple):
    logits: Tensor  # (slices, logits)
    descriptions: Tensor  # (slices, channels), for `Familiarity`
    has_signal: Tensor  # (slices,)
    classes: Segmentation | None


@torch.no_grad()
def read_slices(
    reader: Reader,
    scan: Scan,
    acquisition: Acquisition,
    indices: Sequence[int] | None = None,
    onto: tuple[Acquisition, Scan] | None = None,
) -> SliceReadings:
    """In float32, where scores do not depend on which slices share a batch.

    Given the acquisition and the scan that this one was made from, outlines go `onto` its grid.
    """
    slices = [(scan, index) for index in (range(scan.slices) if indices is None else indices)]
    batches, outlines, context = [], [], reader.context
    size = max(_MOST_PLANES // (acquisition.phases or 1), 1)
    for start in range(0, len(slices), size):
        stacks = with_neighbours(slices[start : start + size], context)
        measured = acquisition.measure(stacks, device=best_device())
        found = reader.read(measured)
        has_signal = measured.has_signal()[context :: 2 * context + 1]
        batches.append((found.logits, found.description(), has_signal))
        if onto and found.outlines is not None:
            outlines.append(to_source(*onto, found.outlines.softmax(dim=2)))
    logits, descriptions, has_signal = (torch.cat(own).cpu() for own in zip(*batches, strict=True))
    # An empty slice stays empty, whatever noise a simulated scanner adds to it.
    has_signal &= torch.tensor([bool(scan.kspace[index].any()) for _, index in slices])
    classes = np.concatenate(outlines) * has_signal.view(-1, 1, 1, 1).numpy() if outlines else None
    return SliceReadings(logits, descriptions, has_signal, classes)
