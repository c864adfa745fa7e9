"""Trajectories that are learned by gradient, within the scanner's limits."""

import copy
from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator
from torch import Tensor

from scantrial.base.settings import Settings, expand_kind
from scantrial.data.measurement import Measurement
from scantrial.protocol.protocol import Protocol
from scantrial.recon import ReconstructionSettings
from scantrial.training.loop import ParameterGroup
from scantrial.training.samplings import Acquire, LearnedSampling
from scantrial.training.splines import ParametricTrajectory, Rotations, Splines

_ZOOM_RATE = 0.008
_PENALTY_WEIGHT = 100.0  # Beside a loss in nepers, 3% over a limit throughout weighs as 0.4 dB.


class TrajectoryLearning(Settings):
    """What of a trajectory is learned, and to what end.

    Attributes:
        kind: with `shape`, each shot is a sum of quadratic B-splines. With `angles`, it is only
            rotated.
        goal: what it is learned for. `diagnosis` takes no `reconstruction`, `steps` or
            `batch_size`.
        kernels: the B-splines in a shot. By default they are the fewest of 40, 80, 160 and so on
            that fit the start.
        reconstruction: the one that it is learned for. By default it is the arm's, or else
            `cg-sense`. A network trains together with it.
        steps, batch_size: the length of the learning. A network's own take their place.
        learning_rate: Adam's step as a fraction of k-space's radius. The default is 0.025, or
            0.00005 for the diagnosis. Kernels near the centre move up to 20 times more slowly.
    """

    kind: Literal["shape", "angles"]
    goal: Literal["image", "diagnosis"] = "image"
    kernels: int | None = Field(None, ge=4, le=2000)
    reconstruction: ReconstructionSettings | None = None
    steps: int = Field(300, ge=1, le=10_000_000)
    batch_size: int = Field(1, ge=1, le=256)
    learning_rate: float | None = Field(None, gt=0, le=1)

    @model_validator(mode="after")
    def _suits_goal(self) -> Self:
        sets_training = self.reconstruction or (self.steps, self.batch_size) != (300, 1)
        if self.goal == "diagnosis" and sets_training:
            raise ValueError(
                "for the diagnosis, the arm's training sets the steps. Leave them out."
            )
        return self


Learn = Annotated[TrajectoryLearning, BeforeValidator(expand_kind)]


class LearnedTrajectory(LearnedSampling):
    """Starts from the protocol's trajectory.

    The scanner's limits are a soft penalty while it learns, and are strictly met at the end.
    """

    def __init__(self, protocol: Protocol, settings: TrajectoryLearning) -> None:
        is_for_image = settings.goal == "image"
        super().__init__(protocol, learning_fraction=1 if is_for_image else 0.6)
        start, readout = protocol.coordinates(), protocol.readout
        self.curve: ParametricTrajectory = (
            Splines(start, readout, settings.kernels)
            if settings.kind == "shape"
            else Rotations(start, readout)
        )
        # The rate is a fraction of k-space's radius. A diagnosis's gradient is so noisy that larger
        # steps wander, and open gaps in a spiral.
        rate = settings.learning_rate or (0.025 if is_for_image else 5e-5)
        self._rates: dict[Tensor, float] = {self.curve.values: rate * readout.edge.max()}
        if isinstance(self.curve, Splines) and not is_for_image:
            self._rates[self.curve.zoom.requires_grad_()] = _ZOOM_RATE

    def parameter_groups(self) -> list[ParameterGroup]:
        return [{"params": [parameter], "peak": rate} for parameter, rate in self._rates.items()]

    def explore(self, acquire: Acquire, progress: float, rng: np.random.Generator) -> Measurement:
        return acquire(trajectory=self.curve())

    def penalty(self, progress: float) -> Tensor | float:
        if progress >= self.learning_fraction:
            return 0
        return _PENALTY_WEIGHT * self.curve.excess(self.curve())

    @cached_property
    def final_protocol(self) -> Protocol:
        return self.protocol.with_trajectory(copy.deepcopy(self.curve).playable())
