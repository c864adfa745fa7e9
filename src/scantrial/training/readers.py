"""Teaching a model's reader its targets, and with it any sampling that learns from them."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from scantrial.data.measurement import Measurement
from scantrial.data.source import Labels, Source
from scantrial.device import best_device, mixed_precision, to_device
from scantrial.models.model import Model
from scantrial.models.readers.base import ReaderOutput
from scantrial.models.readers.pretrainable import PretrainableReader
from scantrial.models.targets import prior_logits
from scantrial.models.targets.base import Floats, LabelArray
from scantrial.simulation.augmentation import Augmentation
from scantrial.simulation.forward import simulate
from scantrial.training.batches import Rows, SliceDataset, balancing_weights, draw_rows
from scantrial.training.loop import UNMONITORED, Monitor, Training, train
from scantrial.training.samplings import Sampling
from scantrial.training.simulated_scans import train_on_simulated_scans

_SELF_SUPERVISED_WEIGHT = 4.0
_FROZEN_DRAWS, _FROZEN_BATCH_SIZE = 4, 8  # A frozen encoder reads this many draws of each slice.


def train_reader(
    model: Model,
    sampling: Sampling,
    dataset: SliceDataset,
    *,
    settings: Training,
    seed: int,
    monitor: Monitor = UNMONITORED,
) -> None:
    """Train the reader through the model's reconstruction, which stays as it is.

    With random masks, this is EMRT's Algorithm 1. A rare class is drawn more often than it occurs.
    The loss allows for that, so the reader's outputs stay probabilities at the true prevalence.
    """
    reader, targets, labels = model.require_reader(), model.card.targets, dataset.labels
    weights, oversampling = set_priors(model, labels)
    rows = draw_rows(weights, settings.steps(len(dataset)), settings.batch_size, seed)
    augmentation = choose_augmentation(model, dataset, settings)
    full_protocol = sampling.protocol.fully_sampled()

    def target_loss(output: ReaderOutput, truth: Labels) -> Tensor:
        output = output._replace(logits=output.logits + oversampling)
        return torch.stack([target.loss(output, truth) for target in targets]).sum()

    def task_loss(measurement: Measurement, source: Source, rng: np.random.Generator) -> Tensor:
        assert source.labels is not None
        output = model(measurement)
        loss = target_loss(output, source.labels)
        if output.self_supervised_loss and model.reconstruction is None:
            full = simulate(source, full_protocol, rng)
            loss = loss + _SELF_SUPERVISED_WEIGHT * output.self_supervised_loss(full)
        return loss

    if model.reconstruction:
        model.reconstruction.requires_grad_(False)
    is_fixed = not sampling.parameter_groups()
    if isinstance(reader, PretrainableReader) and reader.only_heads_learn and is_fixed:
        summaries = _summarise_slices(model, reader, sampling, dataset, augmentation, seed, monitor)

        def heads_loss(batch: Rows, rng: np.random.Generator) -> Tensor:
            summary = summaries[rng.integers(_FROZEN_DRAWS, size=len(batch)), batch]
            output = ReaderOutput(reader.logits_of(summary), lambda: summary)
            return target_loss(output, Labels(to_device(labels[batch], summary.device)))

        quiet = replace(monitor, report=UNMONITORED.report, loader_workers=0)
        train(reader.heads, heads_loss, list(rows), settings=settings, seed=seed, monitor=quiet)
        return
    train_on_simulated_scans(
        reader,
        task_loss,
        sampling,
        dataset,
        rows,
        augmentation=augmentation,
        needs_every_line=augmentation.warp,
        settings=settings,
        seed=seed,
        max_grad_norm=1.0 if augmentation.warp else None,
        monitor=monitor,
    )


def set_priors(model: Model, labels: LabelArray) -> tuple[Floats, Tensor]:
    """Give the reader the log odds of the training labels (rows, targets).

    Returns:
        (rows,) how often to draw each row, and (logits,) what that adds to the log odds.
    """
    reader, targets = model.require_reader(), model.card.targets
    weights = balancing_weights(labels[:, [target.is_yes_or_no for target in targets]])
    reader.prior_logits.copy_(prior_logits(targets, labels, np.ones(len(labels))))
    return weights, prior_logits(targets, labels, weights).to(best_device()) - reader.prior_logits


def choose_augmentation(model: Model, dataset: SliceDataset, settings: Training) -> Augmentation:
    """A label map needs warps. A zoom is safe only if the network answers no other target."""
    assert model.card.reader is not None
    has_logits = [target.logit_count > 0 for target in model.card.targets]
    return Augmentation(
        flip=bool(settings.flip),
        warp=model.card.reader.trains_with_warps or bool(dataset.structures),
        zoom=not np.isfinite(dataset.labels[:, has_logits]).any(),
    )


@torch.no_grad()
def _summarise_slices(
    model: Model,
    reader: PretrainableReader,
    sampling: Sampling,
    dataset: SliceDataset,
    augmentation: Augmentation,
    seed: int,
    monitor: Monitor,
) -> Tensor:
    """Return a frozen encoder's mean tokens (draws, rows, width), and standardise the heads' input.

    The encoder then need not run again, so the heads' training takes next to no time.
    """
    reader.eval()
    rng, summaries = np.random.default_rng([seed, 0, 2]), []
    every_row = np.tile(np.arange(len(dataset)), _FROZEN_DRAWS)
    batches = np.array_split(every_row, math.ceil(len(every_row) / _FROZEN_BATCH_SIZE))
    for number, rows in enumerate(batches):
        monitor.report(number / len(batches))
        source = augmentation(dataset.load(rows).to(best_device()), rng)
        with mixed_precision():
            measurement = model.reader_input(simulate(source, sampling.draw(rng), rng))
            summaries.append(reader.summarise(measurement))
    tokens = torch.cat(summaries)
    reader.centre, reader.spread = tokens.mean(dim=0), 4 * tokens.std(dim=0) + 1e-4
    return tokens.unflatten(0, (_FROZEN_DRAWS, -1))
