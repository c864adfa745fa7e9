"""Training a network, and with it a sampling, on batches that are simulated as it goes."""

from collections.abc import Callable

import numpy as np
from torch import Tensor, nn

from scantrial.data.measurement import Measurement
from scantrial.data.source import Source
from scantrial.device import best_device
from scantrial.simulation.augmentation import Augmentation
from scantrial.training import distributed
from scantrial.training.batches import Batch, Rows, SliceDataset, TrainingBatches
from scantrial.training.loop import Monitor, Training, train
from scantrial.training.samplings import Acquire, Sampling

TaskLoss = Callable[[Measurement, Source, np.random.Generator], Tensor]


def train_on_simulated_scans(
    network: nn.Module,
    task_loss: TaskLoss,
    sampling: Sampling,
    dataset: SliceDataset,
    rows: Rows,
    *,
    augmentation: Augmentation | None,
    needs_every_line: bool,
    settings: Training,
    seed: int,
    max_grad_norm: float | None,
    monitor: Monitor,
) -> None:
    """Take each batch from disk through augmentation and the forward model to the task's loss.

    Args:
        rows: (steps, batch) of the dataset.
        needs_every_line: whether the augmentation or the loss needs the full scan.
    """

    def compute_loss(batch: Batch, rng: np.random.Generator) -> Tensor:
        source = batch.source.to(best_device())
        if augmentation:
            source = augmentation(source, rng)
        measurement = sampling(Acquire(source, batch.protocol, rng), batch.progress, rng)
        examples = distributed.shard(source.examples)
        measurement = measurement.of_slices(source.slices_of(examples))
        loss = task_loss(measurement, source.of_examples(examples), rng)
        return loss + sampling.penalty(batch.progress)

    groups = sampling.parameter_groups()
    with distributed.synchronised_layers(network, rows.shape[1]):
        train(
            nn.ModuleList([network, sampling]) if groups else network,
            compute_loss,
            TrainingBatches(dataset, rows, sampling, needs_every_line, seed),
            settings=settings,
            seed=seed,
            extra_groups=groups,
            max_grad_norm=max_grad_norm,
            monitor=monitor,
        )
