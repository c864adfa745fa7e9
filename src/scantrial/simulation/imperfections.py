"""Drawing a batch's off-resonance, T2* decay, gradient delays and head positions."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scantrial.data.source import Source
from scantrial.physics.simulation import smooth_fields
from scantrial.protocol.imperfections import TRAINING_REACH, Imperfections

_FIELD_TERMS = 4  # along each axis of the smooth off-resonance field


class ImperfectionDraw(NamedTuple):
    """The imperfections of each image of a batch.

    Attributes:
        field_weights: (images, 4, 4) the weights of the smooth shapes of the off-resonance.
        off_resonance_hz: (images,) its largest size.
        r2_star_hz: (images,) 1 / T2*.
        shift_mm: (images, 2) the head's displacement, down and across.
        rotation_rad: (images,) the head's rotation within the slice.
        delay_s: (2,) the gradients' delay, down and across. The batch shares it.
    """

    field_weights: Tensor
    off_resonance_hz: Tensor
    r2_star_hz: Tensor
    shift_mm: Tensor
    rotation_rad: Tensor
    delay_s: Tensor

    def field_hz(self, shape: tuple[int, int]) -> Tensor:
        """Return (images, rows, columns), whose peak is reached where a head lies."""
        coarse = smooth_fields(self.field_weights, 32, 32)
        position = (torch.arange(32) + 0.5) / 16 - 1
        peak = coarse[:, torch.hypot(position[:, None], position) < 0.8].abs().amax(dim=1)
        fields = smooth_fields(self.field_weights / peak.view(-1, 1, 1), *shape)
        return fields.clamp_(-1, 1).mul_(self.off_resonance_hz.view(-1, 1, 1))


def draw_imperfections(
    stated: Imperfections, source: Source, images_per_slice: int, rng: np.random.Generator | None
) -> ImperfectionDraw:
    """Draw each example's imperfections for training, or without `rng` each scan's for testing."""
    if rng:
        factors = _training_factors(source.examples, rng).repeat(source.slices_per_example, axis=0)
        delays = TRAINING_REACH * rng.uniform(-1, 1, 2)
    else:
        seeds = [info.noise.seed if info.noise else 0 for info in source.slices]
        factors = np.array([_test_factors(seed, stated.move_in_testing) for seed in seeds])
        # Delays that were alike on both axes would only rotate a spiral.
        delays = np.array([1.0, -1])
    values = torch.from_numpy(factors.repeat(images_per_slice, axis=0)).float()
    order = torch.arange(_FIELD_TERMS)
    field_weights = values[:, 5:].view(-1, _FIELD_TERMS, _FIELD_TERMS)
    return ImperfectionDraw(
        field_weights=field_weights / (1 + order[:, None] + order),
        off_resonance_hz=values[:, 0] * stated.off_resonance_hz,
        r2_star_hz=values[:, 1] * (1e3 / stated.t2_star_ms if stated.t2_star_ms else 0),
        shift_mm=values[:, 2:4] * stated.shift_mm,
        rotation_rad=values[:, 4] * math.radians(stated.turn_deg),
        delay_s=torch.from_numpy(delays) * stated.gradient_delay_us * 1e-6,
    )


def _training_factors(count: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Return (count, 21): multiples of the stated off-resonance, decay, two shifts and rotation,
    and then the field's weights."""
    sizes = rng.uniform(0, TRAINING_REACH, (count, 2))
    motion = TRAINING_REACH * rng.uniform(-1, 1, (count, 3))
    return np.hstack([sizes, motion, rng.standard_normal((count, _FIELD_TERMS**2))])


def _test_factors(seed: int, moves: bool) -> list[float]:
    """Return one row as `_training_factors` does, with every size just as it is stated."""
    rng = np.random.default_rng([seed, 2**31])
    heading = rng.uniform(0, math.tau)
    motion = [math.cos(heading), math.sin(heading), rng.choice([-1, 1])]
    return [1, 1, *(motion if moves else [0, 0, 0]), *rng.standard_normal(_FIELD_TERMS**2)]
