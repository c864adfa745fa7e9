"""Choosing a mask by validation likelihood: EMRT's Algorithm 2, without scoring every pair."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scantrial.acquisition.masks import Mask
from scantrial.acquisition.protocol import Acquisition
from scantrial.data.measurement import Measurement
from scantrial.learning.device import best_device, mixed_precision
from scantrial.learning.examples import Examples, Rows
from scantrial.learning.prefetching import prefetched
from scantrial.learning.supervised import for_inference
from scantrial.learning.task import Task
from scantrial.physics.transfer import sent
from scantrial.readers.base import Reader

Losses = Callable[[Rows, Rows], NDArray[np.float64]]  # (candidates, slices) to their losses
_PILOTS, _FINALISTS = 4, 3


def mask_losses(
    reader: Reader,
    examples: Examples,
    acquisition: Acquisition,
    masks: Sequence[Mask],
    task: Task | None = None,
    after_pairs: Callable[[int], None] = lambda pairs: None,
) -> Losses:
    """A function that scores some of the masks on some of the slices, in nats."""
    frozen, loss = for_inference(reader), (task or Task(examples.truth.shape[1])).loss
    size = 16 if best_device().type == "cpu" else 64  # what a cache holds, or what fills a GPU

    def losses(candidates: Rows, slices: Rows) -> NDArray[np.float64]:
        chosen = [masks[candidate] for candidate in candidates]
        needed = acquisition.with_lines(np.unique(np.concatenate(chosen)))
        lines, columns = [sent(mask, best_device()) for mask in chosen], []

        def read(start: int) -> tuple[Measurement, Tensor]:  # each slice once, for all masks
            rows = slices[start : start + size]
            measured = examples.measure(rows, needed, reader.context)
            return measured, sent(examples.truth[rows], best_device())

        with torch.no_grad(), mixed_precision():
            for measured, truth in prefetched(read, range(0, len(slices), size)):
                logits = (frozen(measured.keep(own)) for own in lines)
                columns.append(torch.stack([loss(z, truth) for z in logits]))
                after_pairs(len(lines) * len(truth))
        return torch.cat(columns, dim=1).double().cpu().numpy()

    return losses


def search_mask(
    reader: Reader,
    examples: Examples,
    acquisition: Acquisition,
    masks: Sequence[Mask],
    task: Task | None = None,
    after_pairs: Callable[[int], None] = lambda pairs: None,
) -> Mask:
    """The mask under which `reader` finds the examples' labels most likely.

    `after_pairs` is told how many more pairs of a mask and a slice have been scored.
    """
    distinct = list(np.unique(np.array(masks), axis=0, return_index=True)[1])
    masks = [masks[index] for index in sorted(distinct)]
    losses = mask_losses(reader, examples, acquisition, masks, task, after_pairs)
    return masks[best_candidate(losses, len(masks), len(examples))]


def best_candidate(losses: Losses, candidates: int, slices: int) -> int:
    """Successive halving, starting with the slices that tell masks apart.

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
        kept = np.argsort(totals, kind="stable")[:size]
        alive = alive[kept]
        totals = totals[kept] + losses(alive, order[start:stop]).sum(axis=1)
    finalists = np.concatenate([pilots, alive])
    return int(finalists[np.concatenate([pilot_losses.sum(axis=1), totals]).argmin()])


def evaluations(candidates: int, slices: int) -> int:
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
