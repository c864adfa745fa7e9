"""Learning for image quality: a sampling, a reconstruction's weights, or its regularisation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import BeforeValidator, Field, model_validator
from torch import Tensor

from scantrial.acquisition.gradients import Coordinates, Readout
from scantrial.acquisition.measuring import Slices, with_neighbours
from scantrial.acquisition.parametric import Parametric, Rotations, Splines
from scantrial.acquisition.protocol import Acquisition
from scantrial.base.settings import Settings, with_kind
from scantrial.data.measurement import Measurement
from scantrial.data.scan import Scan
from scantrial.learning.device import best_device
from scantrial.learning.examples import Batch, Examples, draw_order
from scantrial.learning.loop import Training
from scantrial.learning.samplers import Sampler, TrajectoryLearner, train_for_task
from scantrial.learning.variation import Variation
from scantrial.physics.fourier import to_kspace
from scantrial.physics.similarity import log_error
from scantrial.recon import ReconstructionSettings
from scantrial.recon.base import Reconstruction, SelfTaught
from scantrial.recon.maps import measured_maps
from scantrial.recon.regularised import SolverSettings
from scantrial.recon.solvers import REGULARISATION
from scantrial.recon.zero_filled import ZeroFilled

TUNING_SLICES, _BATCH = 12, 4


class Learning(Settings):
    """What of a trajectory is learned, and to what end.

    For the image, it is learned with a reconstruction (by default the arm's own). For the diagnosis
    it is learned with the reader, in that one's steps.
    """

    kind: Literal["shape", "angles"]
    goal: Literal["image", "diagnosis"] = "image"
    kernels: int | None = Field(None, ge=4, le=2000)
    reconstruction: ReconstructionSettings | None = None
    steps: int = Field(300, ge=1, le=10_000_000)
    batch_size: int = Field(1, ge=1, le=256)
    learning_rate: float | None = Field(None, gt=0, le=1)

    @model_validator(mode="after")
    def _fits_goal(self) -> Self:
        if self.goal == "diagnosis" and (
            self.reconstruction or (self.steps, self.batch_size) != (300, 1)
        ):
            raise ValueError(
                "for the diagnosis, the arm's training sets the steps. Leave them out."
            )
        return self

    def learner(self, start: Acquisition) -> TrajectoryLearner:
        path = self.parametric(start.coordinates, start.readout)
        if self.goal == "image":
            return TrajectoryLearner(start, 1, path, self.learning_rate or 0.025)
        # A diagnosis's gradient is so noisy that quicker steps wander, and open gaps in a spiral.
        return TrajectoryLearner(start, 0.6, path, self.learning_rate or 5e-5, zoom_rate=0.008)

    def parametric(self, start: Coordinates, readout: Readout) -> Parametric:
        if self.kind == "angles":
            return Rotations(start, readout)
        return Splines(start, readout, self.kernels)


Learn = Annotated[Learning, BeforeValidator(with_kind)]


def train_imaging(
    reconstruction: Reconstruction,
    examples: Examples,
    grid: Acquisition,
    sampler: Sampler,
    *,
    steps: int,
    batch_size: int,
    learning_rate: float,
    seed: int,
    penalty: Callable[[Tensor, Tensor], Tensor] | None = None,
    checkpoint: Path | None = None,
    after_step: Callable[[int], None] = lambda steps: None,
) -> None:
    """Train a reconstruction's weights and a sampling towards the full scan on this `grid`.

    `penalty` gives a further loss of the magnitudes (batch, rows, columns) that it makes, and of
    the true ones.
    """
    order = draw_order(np.ones(len(examples)), steps * batch_size, np.random.default_rng(seed))
    settings = Training(learning_rate=learning_rate, weight_decay=0)
    if isinstance(reconstruction, SelfTaught):
        examples = replace(examples, variation=Variation(grid.still, flip=True))
        settings = Training(learning_rate=learning_rate, optimiser=reconstruction.optimiser)

    def loss(measured: Measurement, batch: Batch, rng: np.random.Generator) -> Tensor:
        taught = None
        if isinstance(reconstruction, SelfTaught):
            full = grid.still.measure(batch.slices, rng, best_device())
            taught = reconstruction.self_loss(measured, full)
            if penalty is None:
                return taught
        reference = grid.references(batch.slices, best_device()).flatten(0, 1)
        images = reconstruction.frames(measured).flatten(0, 1)
        error = reconstruction.loss(images, reference) if taught is None else taught
        return error + penalty(images.abs(), reference) if penalty else error

    train_for_task(
        reconstruction,
        sampler,
        examples,
        order.reshape(steps, -1),
        loss,
        settings=settings,
        most_gradient=1.0,
        seed=seed,
        checkpoint=checkpoint,
        after_step=after_step,
    )


@torch.no_grad()
def tuned_regularisation(
    settings: SolverSettings, examples: Examples, acquisition: Acquisition
) -> float:
    """The weight with the least error on some of the examples, among those a factor of 2 apart."""
    problems = []
    for slices in _batches(examples.slices(spread_over(len(examples), TUNING_SLICES))):
        measured = acquisition.measure(slices, device=best_device())
        reference = acquisition.reference(slices).to(best_device())
        problems.append((measured.encoding(measured_maps(measured)), measured.samples, reference))

    @cache
    def error(power: int) -> float:
        solver = settings.model_copy(update={"regularisation": REGULARISATION * 2**power}).build()
        return sum(float(log_error(solver.solve(a, y), x)) * len(x) for a, y, x in problems)

    power = 0
    for stride in (2, -2, 1, -1):
        while abs(power + stride) <= 12 and error(power + stride) < error(power) - 1e-3:
            power += stride
    return REGULARISATION * 2**power


def spread_over(count: int, most: int | None) -> np.ndarray:
    """At most so many of `count` indices, evenly spread."""
    kept = min(most or count, count)
    return ((np.arange(kept) + 0.5) * count / kept).astype(int)


@torch.no_grad()
def reconstructed(
    scan: Scan,
    acquisition: Acquisition,
    reconstruction: Reconstruction | None,
    indices: Sequence[int] | None = None,
) -> Tensor:
    """Magnitudes (slices, frames, rows, columns) of a prepared scan, in its first contrast. With no
    reconstruction, they are the zero-filled root sum of squares."""
    method = (reconstruction or ZeroFilled()).to(best_device())
    slices = [(scan, index) for index in (range(scan.slices) if indices is None else indices)]
    imaged = acquisition if acquisition.cine else acquisition.parts[0]
    size = 1 if acquisition.cine else _BATCH
    batches = (imaged.measure(batch, device=best_device()) for batch in _batches(slices, size))
    return torch.cat([method.frames(measured).abs().cpu() for measured in batches])


def for_reader(
    scan: Scan,
    acquisition: Acquisition,
    reconstruction: Reconstruction | None,
    indices: Sequence[int] | None = None,
    context: int = 0,
) -> tuple[Scan, Acquisition]:
    """What a reader is to measure, and how: the scan itself, or the whole of its reconstruction.

    Given `indices`, only those slices and their `context` are reconstructed; the rest stay empty.
    """
    if reconstruction is None:
        return scan, acquisition
    wanted = [(scan, index) for index in (range(scan.slices) if indices is None else indices)]
    needed = sorted({index for _, index in with_neighbours(wanted, context)})
    kspace = np.zeros(
        (scan.slices, 1, acquisition.phases or 1, 1, *acquisition.matrix), np.complex64
    )
    kspace[needed, 0, :, 0] = to_kspace(reconstructed(scan, acquisition, reconstruction, needed))
    kspace[[index for index in needed if not scan.kspace[index].any()]] = 0  # and not added noise
    image = Scan(kspace, np.ones(acquisition.matrix[1], bool))
    return image, Acquisition.full_scan([image]).as_cine(acquisition.phases)


def _batches(slices: Slices, size: int = _BATCH) -> Iterator[Slices]:
    return (slices[start : start + size] for start in range(0, len(slices), size))
