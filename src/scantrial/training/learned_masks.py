"""Masks that are learned by gradient: from the diagnosis, or for the image as LOUPE does."""

import math
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from scantrial.data.measurement import Measurement
from scantrial.protocol import masks
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.sampling import Learned, Loupe
from scantrial.training.loop import ParameterGroup
from scantrial.training.samplings import Acquire, LearnedSampling

_BLOCK_ODDS = 3  # At these, the central block is nearly always drawn, and yet can be unlearned.
_FIRST_BUDGET_FACTOR = 3
_TEMPERATURE = 0.25
_RELIANCE_MOMENTUM = 0.05
_LAST_SPREAD_LINES = 2.5  # how far the last draws stray from the best lines


class LearnedMask(LearnedSampling):
    """Has a score for each line of each image. The highest are deployed.

    All contrasts and frames share one budget of lines.

    Args:
        central_lines: how many lines at the centre of each image are always measured.
    """

    is_fixed: Tensor

    def __init__(
        self, protocol: Protocol, learning_fraction: float, learning_rate: float, central_lines: int
    ) -> None:
        super().__init__(protocol.fully_sampled(), learning_fraction)
        self.budget, self.learning_rate = protocol.readouts, learning_rate
        self.images, lines = len(protocol.masks), protocol.available_lines
        self.values = nn.Parameter(torch.zeros(self.images * len(lines)))
        is_central = np.isin(lines, masks.centre(lines, min(central_lines, len(protocol.masks[0]))))
        self.register_buffer("is_fixed", torch.from_numpy(is_central).repeat(self.images), False)

    def parameter_groups(self) -> list[ParameterGroup]:
        return [{"params": [self.values], "peak": self.learning_rate}]

    def scores(self) -> Tensor:
        """Return (images x lines,), by which the deployed lines are chosen."""
        return self.values

    def draw_weights(self, count: int, progress: float, rng: np.random.Generator) -> Tensor:
        """Return (count, images x lines): a soft mask for each of `count` examples."""
        raise NotImplementedError

    def explore(self, acquire: Acquire, progress: float, rng: np.random.Generator) -> Measurement:
        full = acquire()
        weights = self.draw_weights(acquire.examples, progress, rng)
        weights = weights.repeat_interleave(len(full.samples) // len(weights), dim=0)
        weights = weights.view(len(weights), full.contrasts, full.frames, -1)
        full = replace(full, samples=full.samples * weights[:, :, :, None, None], weights=weights)
        is_used = self._is_worth_reading(weights).cpu().numpy()
        if is_used.all():
            return full
        lines = self.protocol.available_lines
        return full.restricted_to(lines, [[lines[row] for row in rows] for rows in is_used])

    def _is_worth_reading(self, weights: Tensor) -> Tensor:
        """Return (contrasts, frames, lines): the lines that any example of the batch has."""
        return weights.detach().amax(dim=0) > 0.01

    @cached_property
    def final_protocol(self) -> Protocol:
        scores = self.scores().detach().masked_fill(self.is_fixed, math.inf).cpu()
        is_chosen = np.zeros(len(scores), bool)
        is_chosen[scores.topk(self.budget).indices] = True
        lines = self.protocol.available_lines
        return self.protocol.with_masks([lines[row] for row in is_chosen.reshape(self.images, -1)])


class GumbelTopK(LearnedMask):
    """Each example draws its lines without replacement, by Gumbel's trick, with soft edges.

    At first the draws are the random prior's, at a wider budget, so that the reader meets every
    line. Then the budget narrows, and the draws close in on the highest scores.

    Attributes:
        reliance: (images,) each image's recent fraction of the loss's squared gradient.
    """

    log_prior: Tensor
    steps: Tensor
    reliance: Tensor

    def __init__(self, protocol: Protocol, settings: Learned, central_lines: int = 1) -> None:
        super().__init__(protocol, 0.7, settings.learning_rate, central_lines)
        lines, count = protocol.available_lines, len(protocol.masks[0])
        prior = masks.prior_weights(lines)
        self.last_spread = _LAST_SPREAD_LINES / prior.max()
        block = masks.centre(lines, masks.block_size(count, settings.centre_share / self.images))
        prior[np.isin(lines, block)] *= _BLOCK_ODDS * len(lines) / count
        log_prior = torch.from_numpy(np.log(prior)).float().repeat(self.images)
        self.register_buffer("log_prior", log_prior, persistent=False)
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("reliance", torch.full((self.images,), 1 / self.images))

    def scores(self) -> Tensor:
        return self._logits(self.last_spread)

    def _logits(self, spread: float) -> Tensor:
        """Return (images x lines,) the prior plus what was learned, sharpened by 1 / `spread`.

        Most lines hardly matter, and their values wander. So a line leaves the prior only as far as
        its value stands out from theirs (Donoho and Johnstone's universal threshold).
        """
        values = self.values.detach()
        offsets = values - values.median()
        # If many lines matter, their spread overstates chance. Adam's random walk bounds it.
        random_walk = 0.8 * self.learning_rate * self.steps.sqrt()
        noise_sd = torch.minimum(1.4826 * offsets.abs().median(), random_walk)
        threshold = noise_sd * math.sqrt(2 * math.log(len(values)))
        evidence = offsets - offsets.clamp(-threshold, threshold)
        # Evidence too thin for any one line still shows in which contrast the reader relies on.
        preference = self.reliance.log().repeat_interleave(len(values) // self.images)
        # The last term is zero. It gives a gradient that keeps one scale as the spread falls.
        return (self.log_prior + evidence) / spread + preference + (self.values - values)

    def draw_weights(self, count: int, progress: float, rng: np.random.Generator) -> Tensor:
        budget = round(self.budget * _FIRST_BUDGET_FACTOR ** max(1 - 2 * progress, 0))
        budget = max(min(budget, len(self.values) // 2), self.budget)
        if budget == len(self.values):
            return self.values.new_ones(count, budget)
        self.steps += 1
        noise = torch.from_numpy(rng.gumbel(size=(count, len(self.values)))).to(self.values)
        keys = self._logits(self.last_spread ** (progress**2)) + noise
        keys = keys.masked_fill(self.is_fixed, 1e6) / _TEMPERATURE
        cut_off = keys.detach().topk(budget + 1).values[:, -2:].mean(dim=1, keepdim=True)
        soft_mask = torch.sigmoid(keys.detach() - cut_off)
        # The budget is fixed, so a line comes in only at the cost of those at the cut-off.
        derivatives = soft_mask * (1 - soft_mask) + 1e-12
        shift = (derivatives * (keys - keys.detach())).sum(1, True) / derivatives.sum(1, True)
        weights = torch.sigmoid(keys - cut_off - shift)
        weights.register_hook(partial(self._update_reliance, soft_mask * ~self.is_fixed))
        return weights

    def _update_reliance(self, soft_mask: Tensor, gradients: Tensor) -> None:
        power, lines = (
            values.sum(dim=0).view(self.images, -1).sum(dim=1)
            for values in (soft_mask * gradients.square(), soft_mask)
        )
        power = power / (lines + 1) + 1e-30
        self.reliance.lerp_(power / power.sum(), _RELIANCE_MOMENTUM)


class LoupeMask(LearnedMask):
    """Independent lines, whose probabilities are rescaled to the budget (Bahadir et al. 2020).

    The mask is 0 or 1 in the forward pass, and has the gradient of LOUPE's sigmoid.
    """

    def __init__(self, protocol: Protocol, settings: Loupe, central_lines: int) -> None:
        block = masks.block_size(len(protocol.masks[0]), settings.centre_share)
        super().__init__(protocol, 0.6, settings.learning_rate, max(block, central_lines))

    def probabilities(self) -> Tensor:
        """Return (images x lines,), which add up to the budget."""
        is_free = ~self.is_fixed
        rate = (self.budget - self.is_fixed.sum()) / is_free.sum().clamp_min(1)
        unscaled = torch.sigmoid(5 * self.values)
        mean = unscaled[is_free].mean()
        if mean >= rate:
            return (unscaled * rate / mean).where(is_free, 1)
        return (1 - (1 - unscaled) * (1 - rate) / (1 - mean)).where(is_free, 1)

    def draw_weights(self, count: int, progress: float, rng: np.random.Generator) -> Tensor:
        uniform = torch.from_numpy(rng.random((count, len(self.values)))).to(self.values)
        margin = self.probabilities() - uniform
        soft_mask = torch.sigmoid(12 * margin)
        return (margin > 0).float() + soft_mask - soft_mask.detach()

    def _is_worth_reading(self, weights: Tensor) -> Tensor:
        return torch.ones_like(weights[0], dtype=torch.bool)  # A line left out has a gradient too.
