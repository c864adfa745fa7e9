"""What measures each training batch: a given sampling, or one that is being learned."""

import copy
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any, Unpack

import numpy as np
from torch import Tensor, nn

from scantrial.acquisition.measuring import Slices
from scantrial.acquisition.parametric import Parametric, Splines
from scantrial.acquisition.protocol import Acquisition
from scantrial.data.measurement import Measurement
from scantrial.learning import sharing
from scantrial.learning.device import best_device
from scantrial.learning.examples import Batch, Examples, Rows
from scantrial.learning.loop import LoopOptions, step_generator, train
from scantrial.learning.prefetching import prefetched, touch

Acquire = Callable[[np.random.Generator], Acquisition]
TaskLoss = Callable[[Measurement, Batch, np.random.Generator], Tensor]
_Measured = tuple[Measurement, Tensor | float, Batch]
_PENALTY = 100.0  # beside a loss in nepers: 3% over a limit throughout weighs as 0.4 dB


class Sampler(nn.Module):
    """Measures with `acquire(rng)`, and learns nothing."""

    def __init__(self, acquire: Acquire) -> None:
        super().__init__()
        self.acquire = acquire

    @property
    def groups(self) -> list[dict[str, Any]]:
        """Its parameters, with their own options for the optimiser."""
        return []

    def draws_for(self, slices: Slices) -> bool:
        """Whether measuring takes random numbers for each slice: a mask, noise or flaws."""
        return bool(self.groups) or any(scan.added_noise for scan, _ in slices)

    def forward(
        self, slices: Slices, rng: np.random.Generator, done: float, group: int = 1
    ) -> tuple[Measurement, Tensor | float]:
        """A batch, and a penalty to add to the loss, with the share `done` of training behind.

        Each `group` of slices in a row are neighbours, and are measured alike.
        """
        return self.acquire(rng).measure(slices, rng, best_device(), group=group), 0


class Learner(Sampler):
    """Learns its sampling for the share `until` of training. The network spends the rest of it on
    the settled sampling, which is the one that it will be deployed with."""

    def __init__(self, start: Acquisition, until: float) -> None:
        super().__init__(lambda _: self.settled)
        self.start, self.until = start, until

    @cached_property
    def settled(self) -> Acquisition:
        """To be asked for only once learning is over."""
        raise NotImplementedError

    def explore(
        self, slices: Slices, rng: np.random.Generator, done: float, group: int
    ) -> tuple[Measurement, Tensor | float]:
        """As `forward`, with a gradient for the sampling. `done` is the share of its learning."""
        raise NotImplementedError

    def forward(
        self, slices: Slices, rng: np.random.Generator, done: float, group: int = 1
    ) -> tuple[Measurement, Tensor | float]:
        if done < self.until:
            return self.explore(slices, rng, done / self.until, group)
        return super().forward(slices, rng, done, group)


class TrajectoryLearner(Learner):
    """`rate` is a share of the radius of k-space. With a `zoom_rate`, splines may zoom too."""

    def __init__(
        self, start: Acquisition, until: float, path: Parametric, rate: float, zoom_rate: float = 0
    ) -> None:
        super().__init__(start, until)
        self.path = path
        self._rates: dict[Tensor, float] = {path.values: rate * path.readout.edge.max()}
        if zoom_rate and isinstance(path, Splines):
            self._rates[path.zoom.requires_grad_()] = zoom_rate

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [{"params": [parameter], "peak": rate} for parameter, rate in self._rates.items()]

    @cached_property
    def settled(self) -> Acquisition:
        return self.start.with_trajectory(copy.deepcopy(self.path).playable())

    def explore(
        self, slices: Slices, rng: np.random.Generator, done: float, group: int
    ) -> tuple[Measurement, Tensor]:
        positions = self.path()
        measured = self.start.measure(slices, rng, best_device(), positions, group)
        return measured, _PENALTY * self.path.excess(positions)


def train_for_task(
    network: nn.Module,
    sampler: Sampler,
    examples: Examples,
    batches: Rows,
    loss: TaskLoss,
    *,
    context: int = 0,
    **options: Unpack[LoopOptions],
) -> None:
    """Train a network and its sampling together, on `batches` (steps, batch) of the examples.

    The task is whatever `loss(measurement, batch, rng)` makes it: finding, measuring, outlining or
    imaging. Each slice is measured with `context` neighbours on either side.
    """
    seed, steps, group = options["seed"], len(batches), 2 * context + 1

    def measured(step: int, batch: Batch, rng: np.random.Generator) -> _Measured:
        """This process's share. Where slices draw in turn, it must measure the others' too."""
        own = batch.share()
        if len(own.rows) == len(batch.rows) or not sampler.draws_for(batch.slices):
            measurement, penalty = sampler(own.slices, rng, step / steps, group)
            return measurement, penalty, own
        every, penalty = sampler(batch.slices, rng, step / steps, group)
        return every.of_slices(sharing.own(len(batch.slices))), penalty, own

    def prepared(step: int) -> tuple[Batch, np.random.Generator, _Measured | None]:
        rng = step_generator(seed, step)
        batch = examples.batch(batches[step], context, rng)
        if sampler.groups:  # what it measures waits for the step before
            touch(batch.slices)
            return batch, rng, None
        return batch, rng, measured(step, batch, rng)

    with ExitStack() as stack:
        coming = None

        def loss_at(step: int, _: np.random.Generator) -> Tensor:
            nonlocal coming  # only the loop knows the step that it resumes from
            coming = coming or stack.enter_context(
                closing(prefetched(prepared, range(step, steps)))
            )
            batch, rng, ready = next(coming)
            measurement, penalty, own = ready or measured(step, batch, rng)
            return loss(measurement, own, rng) + penalty

        stack.enter_context(sharing.splitting(network, batches.shape[1]))
        both = nn.ModuleList([network, sampler]) if sampler.groups else network
        train(both, loss_at, steps=steps, own_groups=sampler.groups, **options)
