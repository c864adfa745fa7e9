"""Choosing a mask by validation likelihood: EMRT's Algorithm 2, without scoring every pair."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from scantrial.device import best_device, mixed_precision
from scantrial.models.model import Model
from scantrial.protocol.masks import Mask
from scantrial.simulation.forward import lines_needed, simulate
from scantrial.training.batches import Rows, SliceDataset
from scantrial.training.loop import UNMONITORED, Monitor

Losses = Callable[[Rows, Rows], NDArray[np.float64]]  # from (candidates,) and (slices,) to a table
_PILOTS, _FINALISTS = 4, 3


def search_mask(
    model: Model, dataset: SliceDataset, masks: Sequence[Mask], monitor: Monitor = UNMONITORED
) -> Mask:
    """Return the mask under which the model finds the dataset's labels most likely."""
    first_places = np.unique(np.array(masks), axis=0, return_index=True)[1]
    masks = [masks[place] for place in sorted(first_places)]
    scored, total = 0, count_evaluations(len(masks), len(dataset))
    batch_size = 16 if best_device().type == "cpu" else 64  # what a cache holds, or fills a GPU

    def losses(candidates: Rows, rows: Rows) -> NDArray[np.float64]:
        nonlocal scored
        chosen, columns = [masks[candidate] for candidate in candidates], []
        for start in range(0, len(rows), batch_size):
            monitor.report(scored / total)
            columns.append(mask_losses(model, dataset, chosen, rows[start : start + batch_size]))
            scored += columns[-1].numel()
        return torch.cat(columns, dim=1).double().cpu().numpy()

    return masks[best_candidate(losses, len(masks), len(dataset))]


@torch.no_grad()
def mask_losses(
    model: Model, dataset: SliceDataset, masks: Sequence[Mask], rows: Rows
) -> torch.Tensor:
    """Return (masks, rows) negative log likelihoods in nats. Each slice is simulated only once."""
    lines = np.unique(np.concatenate(masks))
    protocol = model.card.protocol.with_masks([lines])
    source = dataset.load(rows, lines_needed(protocol)).to(best_device())
    assert source.labels is not None
    every_line, losses = simulate(source, protocol), []
    for mask in masks:
        with mixed_precision():
            measurement = every_line.restricted_to(lines, protocol.with_masks([mask]).lines)
            output = model.frozen_reader(model.reader_input(measurement))
        by_target = [target.example_losses(output, source.labels) for target in model.card.targets]
        losses.append(torch.stack(by_target).sum(dim=0))
    return torch.stack(losses)


def best_candidate(losses: Losses, candidates: int, slices: int) -> int:
    """Return the candidate with the least total loss, by successive halving.

    Most slices are easy or hopeless under any mask. A few pilot masks, scored on all slices, show
    which are not. The other masks meet those slices first, the worse ones drop out round by round,
    and the finalists are scored on everything.
    """
    pilots = np.arange(min(_PILOTS, candidates))
    pilot_losses = losses(pilots, np.arange(slices))
    order = np.argsort(-pilot_losses.std(axis=0), kind="stable")
    alive = np.arange(len(pilots), candidates)
    totals = np.zeros(len(alive))
    for size, start, stop in _rounds(len(alive), slices):
        best = np.argsort(totals, kind="stable")[:size]
        alive = alive[best]
        totals = totals[best] + losses(alive, order[start:stop]).sum(axis=1)
    finalists = np.concatenate([pilots, alive])
    return int(finalists[np.concatenate([pilot_losses.sum(axis=1), totals]).argmin()])


def count_evaluations(candidates: int, slices: int) -> int:
    """How many (mask, slice) pairs a search scores."""
    pilots = min(_PILOTS, candidates)
    rounds = _rounds(candidates - pilots, slices)
    return pilots * slices + sum(size * (stop - start) for size, start, stop in rounds)


def _rounds(candidates: int, slices: int) -> Iterator[tuple[int, int, int]]:
    """For each round: how many masks are left, and the span of slices that is new to them."""
    start, stop = 0, max(12, slices // 24)
    while candidates and start < slices:
        stop = slices if candidates <= _FINALISTS else min(stop, slices)
        yield candidates, start, stop
        candidates = max(math.ceil(0.4 * candidates), _FINALISTS)
        start, stop = stop, int(1.7 * stop)
