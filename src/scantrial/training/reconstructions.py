"""Learning for image quality: a reconstruction's weights or regularisation, or a sampling."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from scantrial.data.loader import evenly_spaced
from scantrial.data.measurement import Measurement
from scantrial.data.source import Source
from scantrial.device import best_device
from scantrial.physics.similarity import log_error
from scantrial.protocol.protocol import Protocol
from scantrial.recon.base import Reconstruction, SelfSupervised
from scantrial.recon.maps import estimate_maps
from scantrial.recon.regularised import SolverSettings
from scantrial.recon.solvers import REGULARISATION
from scantrial.simulation.augmentation import Augmentation
from scantrial.simulation.forward import simulate
from scantrial.simulation.tissue_signals import reference_images
from scantrial.training.batches import SliceDataset, draw_rows
from scantrial.training.loop import UNMONITORED, Monitor, Training
from scantrial.training.samplings import Sampling
from scantrial.training.simulated_scans import train_on_simulated_scans

TUNING_SLICES, _TUNING_BATCH_SIZE = 12, 4
_MAX_DOUBLINGS = 12


def train_reconstruction(
    reconstruction: Reconstruction,
    sampling: Sampling,
    dataset: SliceDataset,
    *,
    steps: int,
    batch_size: int,
    learning_rate: float,
    seed: int,
    extra_loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    monitor: Monitor = UNMONITORED,
) -> None:
    """Train a reconstruction's weights, and a sampling's, towards the full scan's images.

    Args:
        sampling: its protocol must not move the head, or no image would match its reference.
        extra_loss: gets the reconstructed and the true magnitudes (batch, rows, columns).
    """
    full_protocol = sampling.protocol.fully_sampled()

    def task_loss(measurement: Measurement, source: Source, rng: np.random.Generator) -> Tensor:
        loss = None
        if isinstance(reconstruction, SelfSupervised):
            full = simulate(source, full_protocol, rng)
            loss = reconstruction.self_supervised_loss(measurement, full)
            if extra_loss is None:
                return loss
        images = reconstruction.images(measurement).flatten(0, 2)
        reference = reference_images(source, sampling.protocol).flatten(0, 2)
        loss = reconstruction.loss(images, reference) if loss is None else loss
        return loss + extra_loss(images.abs(), reference) if extra_loss else loss

    settings, augmentation = Training(learning_rate=learning_rate, weight_decay=0), None
    if isinstance(reconstruction, SelfSupervised):
        settings = Training(learning_rate=learning_rate, optimiser=reconstruction.optimiser)
        augmentation = Augmentation(flip=True, warp=True)
    train_on_simulated_scans(
        reconstruction,
        task_loss,
        sampling,
        dataset,
        draw_rows(np.ones(len(dataset)), steps, batch_size, seed),
        augmentation=augmentation,
        needs_every_line=True,
        settings=settings,
        seed=seed,
        max_grad_norm=1.0,
        monitor=monitor,
    )


@torch.no_grad()
def tune_regularisation(
    settings: SolverSettings, dataset: SliceDataset, protocol: Protocol
) -> SolverSettings:
    """Return the solver with the weight, among those a factor of 2 apart, that errs the least."""
    rows, problems = np.array(evenly_spaced(len(dataset), TUNING_SLICES)), []
    for start in range(0, len(rows), _TUNING_BATCH_SIZE):
        source = dataset.load(rows[start : start + _TUNING_BATCH_SIZE]).to(best_device())
        measurement = simulate(source, protocol).select(0, 0)
        encoding = measurement.encoding(estimate_maps(measurement))
        reference = reference_images(source, protocol)[:, 0, 0]
        problems.append((encoding, measurement.samples, reference))

    def with_weight(doublings: int) -> SolverSettings:
        return settings.model_copy(update={"regularisation": REGULARISATION * 2**doublings})

    @cache
    def error(doublings: int) -> float:
        solver = with_weight(doublings).build()
        return sum(
            float(log_error(solver.solve(encoding, samples), reference)) * len(reference)
            for encoding, samples, reference in problems
        )

    best = 0
    for stride in (2, -2, 1, -1):
        while abs(best + stride) <= _MAX_DOUBLINGS and error(best + stride) < error(best) - 1e-3:
            best += stride
    return with_weight(best)
