"""How each training batch is sampled: as the protocol says, at random, or by a learned sampling."""

from functools import cached_property

import numpy as np
from torch import Tensor, nn

from scantrial.data.measurement import Measurement
from scantrial.data.source import Source
from scantrial.protocol import masks
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.sampling import Cartesian
from scantrial.simulation.forward import simulate
from scantrial.training.loop import ParameterGroup


class Acquire:
    """Simulates one batch for a sampling, which never sees the ground truth itself.

    Attributes:
        examples: how many there are in the batch. Each may have several slices.
    """

    def __init__(self, source: Source, protocol: Protocol, rng: np.random.Generator) -> None:
        self._source, self._protocol, self._rng = source, protocol, rng
        self.examples = source.examples

    def __call__(
        self, protocol: Protocol | None = None, trajectory: Tensor | None = None
    ) -> Measurement:
        """Measure under the protocol that was drawn, or under one that needs no other lines."""
        return simulate(self._source, protocol or self._protocol, self._rng, trajectory)


class Sampling(nn.Module):
    """Measures every batch under one protocol. Subclasses vary it, or learn it."""

    def __init__(self, protocol: Protocol) -> None:
        super().__init__()
        self.protocol = protocol

    def draw(self, rng: np.random.Generator) -> Protocol:
        """Return a step's protocol, ahead of the step. The loader reads only what that needs."""
        return self.protocol

    def forward(self, acquire: Acquire, progress: float, rng: np.random.Generator) -> Measurement:
        """Measure a batch, when the fraction `progress` of the training is done."""
        return acquire()

    def penalty(self, progress: float) -> Tensor | float:
        """Return what the sampling adds to the loss."""
        return 0

    def parameter_groups(self) -> list[ParameterGroup]:
        return []

    @cached_property
    def final_protocol(self) -> Protocol:
        """The protocol to deploy. It must not be asked for before the sampling has been learned."""
        return self.protocol


class RandomMasks(Sampling):
    """Draws a new mask of one kind for each step."""

    def __init__(self, protocol: Protocol, settings: Cartesian) -> None:
        super().__init__(protocol)
        self.settings = settings

    def draw(self, rng: np.random.Generator) -> Protocol:
        lines, frames = self.protocol.available_lines, self.protocol.frames
        return self.protocol.with_masks(self.settings.draw_cine(lines, frames, rng))


class RandomRates(Sampling):
    """Draws a random mask for each step, at a rate that is log-uniform between two."""

    def __init__(self, protocol: Protocol, rates: tuple[float, float], centre_share: float) -> None:
        super().__init__(protocol)
        self.rates, self.centre_share = sorted(rates), centre_share

    def draw(self, rng: np.random.Generator) -> Protocol:
        lines = self.protocol.available_lines
        count = masks.line_budget(np.exp(rng.uniform(*np.log(self.rates))), lines)
        return self.protocol.with_masks([masks.random(lines, count, self.centre_share, rng)])


class LearnedSampling(Sampling):
    """Learns by gradient for the first `learning_fraction` of the training.

    The network spends the rest on the final protocol, which is the one that it is deployed with. A
    subclass supplies `explore`, `parameter_groups` and `final_protocol`.
    """

    def __init__(self, protocol: Protocol, learning_fraction: float) -> None:
        super().__init__(protocol)
        self.learning_fraction = learning_fraction

    def explore(self, acquire: Acquire, progress: float, rng: np.random.Generator) -> Measurement:
        """Measure with a gradient for the sampling. `progress` is the fraction of its learning."""
        raise NotImplementedError

    def forward(self, acquire: Acquire, progress: float, rng: np.random.Generator) -> Measurement:
        if progress < self.learning_fraction:
            return self.explore(acquire, progress / self.learning_fraction, rng)
        return acquire(self.final_protocol)
