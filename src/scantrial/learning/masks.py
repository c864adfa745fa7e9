"""Masks learned by gradient: from the diagnosis, or for the image as LOUPE does."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from scantrial.acquisition import masks
from scantrial.acquisition.measuring import Slices
from scantrial.acquisition.protocol import Acquisition
from scantrial.acquisition.sampling import Learned, Loupe
from scantrial.data.measurement import Measurement
from scantrial.learning.device import best_device
from scantrial.learning.samplers import Learner

_BLOCK_ODDS = 3  # at which the central block is nearly always drawn, and yet can be unlearned
_WIDER, _SOFTNESS, _FAVOUR, _MEMORY = 3, 0.25, 1.0, 0.05
_LAST_SPREAD_LINES = 2.5  # how far the last draws stray from the best lines


class MaskLearner(Learner):
    """A score for each line of each contrast. The highest are deployed, and each contrast's DC."""

    fixed: Tensor

    def __init__(self, start: Acquisition, until: float, rate: float, fixed: int) -> None:
        """The `fixed` central lines of each contrast always stay."""
        super().__init__(start.full, until)
        self.budget, self.rate, lines = start.readouts, rate, start.available_lines
        contrasts = len(start.parts)
        self.values = nn.Parameter(torch.zeros(contrasts * len(lines)))
        kept = torch.from_numpy(np.isin(lines, masks.centre(lines, fixed)))
        self.register_buffer("fixed", kept.repeat(contrasts), persistent=False)

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [{"params": [self.values], "peak": self.rate}]

    def scores(self) -> Tensor:
        return self.values

    def weights(self, count: int, rng: np.random.Generator, done: float) -> Tensor:
        """(count, contrasts x lines) a mask for each of so many slices."""
        raise NotImplementedError

    @cached_property
    def settled(self) -> Acquisition:
        scores = self.scores().detach().masked_fill(self.fixed, math.inf).cpu()
        chosen = np.zeros(len(scores), bool)
        chosen[scores.topk(self.budget).indices] = True
        lines = self.start.available_lines
        return self.start.with_masks([lines[own] for own in chosen.reshape(-1, len(lines))])

    def explore(
        self, slices: Slices, rng: np.random.Generator, done: float, group: int
    ) -> tuple[Measurement, float]:
        lines = self.start.available_lines
        drawn = self.weights(len(slices) // group, rng, done).repeat_interleave(group, dim=0)
        by_contrast = drawn.split(len(lines), dim=1)
        used = [self._used(own) for own in by_contrast]
        needed = self.start.with_masks([lines[own.cpu().numpy()] for own in used])
        measured = needed.measure(slices, rng, best_device(), group=group)
        parts = [
            replace(own, samples=own.samples * w[:, None, None, kept], weights=w[:, kept])
            for own, w, kept in zip(measured.parts, by_contrast, used, strict=True)
        ]
        return replace(parts[0], others=tuple(parts[1:])), 0

    def _used(self, weights: Tensor) -> Tensor:
        """(lines,) those worth reading."""
        return weights.detach().amax(dim=0) > 0.01


class DiagnosisMask(MaskLearner):
    """Each slice draws its lines without replacement, by Gumbel's trick, with soft edges.

    At first the draws are the random prior's, at a wider budget, so that the reader meets every
    line. Then the budget narrows, and the draws close in on the highest scores.
    """

    prior: Tensor
    steps: Tensor
    reliance: Tensor  # (contrasts,) each one's recent share of the loss's squared gradient

    def __init__(self, start: Acquisition, settings: Learned, least_centre: int = 1) -> None:
        lines, count, contrasts = start.available_lines, len(start.lines), len(start.parts)
        super().__init__(start, 0.7, settings.learning_rate, min(least_centre, count))
        chances = masks.chances(lines)
        self.last_spread = _LAST_SPREAD_LINES / chances.max()
        block = masks.centre(lines, masks.block_size(count, settings.centre_share / contrasts))
        chances[np.isin(lines, block)] *= _BLOCK_ODDS * len(lines) / count
        prior = torch.from_numpy(np.log(chances)).float().repeat(contrasts)
        self.register_buffer("prior", prior, persistent=False)
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("reliance", torch.full((contrasts,), 1 / contrasts))

    def scores(self) -> Tensor:
        return self._keys(self.last_spread)

    def _keys(self, spread: float) -> Tensor:
        """Most lines hardly matter, and their values wander. So a line leaves the prior only as
        far as its value stands out from theirs (Donoho and Johnstone's universal threshold)."""
        values = self.values.detach()
        offsets = values - values.median()
        # If many lines matter, their spread overstates chance. Adam's random walk bounds it.
        wander = torch.minimum(1.4826 * offsets.abs().median(), 0.8 * self.rate * self.steps.sqrt())
        chance = wander * math.sqrt(2 * math.log(len(values)))
        shown = offsets - offsets.clamp(-chance, chance)
        # Evidence too thin for any one line still shows in which contrast the reader relies on.
        favours = _FAVOUR * self.reliance.log().repeat_interleave(len(values) // len(self.reliance))
        # The gradient keeps one scale as the spread falls.
        return (self.prior + shown) / spread + favours + (self.values - values)

    def weights(self, count: int, rng: np.random.Generator, done: float) -> Tensor:
        budget = round(self.budget * _WIDER ** max(1 - 2 * done, 0))
        budget = max(min(budget, len(self.values) // 2), self.budget)
        if budget == len(self.values):
            return self.values.new_ones(count, budget)
        self.steps += 1
        noise = torch.from_numpy(rng.gumbel(size=(count, len(self.values)))).to(self.values)
        keys = self._keys(self.last_spread ** (done**2)) + noise
        keys = keys.masked_fill(self.fixed, 1e6) / _SOFTNESS
        edge = keys.detach().topk(budget + 1).values[:, -2:].mean(dim=1, keepdim=True)
        soft = torch.sigmoid(keys.detach() - edge)
        # The budget is fixed, so a line comes in only at the cost of those at the edge.
        slopes = soft * (1 - soft) + 1e-12
        shift = (slopes * (keys - keys.detach())).sum(1, True) / slopes.sum(1, True)
        weights = torch.sigmoid(keys - edge - shift)
        weights.register_hook(partial(self._note_reliance, soft * ~self.fixed))
        return weights

    def _note_reliance(self, held: Tensor, slopes: Tensor) -> None:
        each = (held * slopes.square(), held)
        power, lines = (own.sum(dim=0).view(len(self.reliance), -1).sum(dim=1) for own in each)
        power = power / (lines + 1) + 1e-30
        self.reliance.lerp_(power / power.sum(), _MEMORY)


class LoupeMask(MaskLearner):
    """Independent lines, whose chances are rescaled to the rate. The mask is 0 or 1 going forward,
    and has the slope of LOUPE's sigmoid going back."""

    def __init__(self, start: Acquisition, settings: Loupe, least_centre: int) -> None:
        count = len(start.lines)
        fixed = max(masks.block_size(count, settings.centre_share), least_centre)
        super().__init__(start, 0.6, settings.learning_rate, min(fixed, count))

    def chances(self) -> Tensor:
        """(lines,) which add up to the budget."""
        free = ~self.fixed
        rate = (self.budget - self.fixed.sum()) / free.sum().clamp_min(1)
        chances = torch.sigmoid(5 * self.values)
        mean = chances[free].mean()
        rescaled = (
            chances * rate / mean if mean >= rate else 1 - (1 - chances) * (1 - rate) / (1 - mean)
        )
        return rescaled.where(free, 1)

    def weights(self, count: int, rng: np.random.Generator, done: float) -> Tensor:
        draws = torch.from_numpy(rng.random((count, len(self.values))))
        room = self.chances() - draws.to(self.values)
        soft = torch.sigmoid(12 * room)
        return (room > 0).float() + soft - soft.detach()

    def _used(self, weights: Tensor) -> Tensor:
        return torch.ones_like(weights[0], dtype=torch.bool)  # a line left out has a slope too
