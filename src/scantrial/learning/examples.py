"""Labelled slices of a cohort, and the order in which training meets them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from scantrial.acquisition.measuring import Slices, with_neighbours
from scantrial.acquisition.protocol import Acquisition
from scantrial.data.measurement import Measurement
from scantrial.data.scan import Scan
from scantrial.learning import sharing
from scantrial.learning.device import best_device
from scantrial.learning.structures import Outlines
from scantrial.learning.variation import Variation

Rows = NDArray[np.int64]
Truth = NDArray[np.float32]  # (slices, targets): 1 or 0, a number or a class; NaN where unknown
LEAST_POSITIVE_SHARE = 0.25


class Scans(Protocol):
    """A cohort, or its scans as an acquisition has prepared them."""

    def scan(self, index: int) -> Scan: ...


class Batch(NamedTuple):
    """Some examples, before sampling. The last two are as `outline_loss` takes them."""

    rows: Rows
    slices: Slices
    classes: Tensor | None = None
    omitted: Tensor | None = None

    def share(self) -> "Batch":
        """The part that falls to this process, which is all of it unless devices share it."""
        own = sharing.own(len(self.rows))
        outlines = (None if part is None else part[own] for part in (self.classes, self.omitted))
        return Batch(self.rows[own], self.slices[sharing.own(len(self.slices))], *outlines)


@dataclass(frozen=True)
class Examples:
    """Slices with at least one known target. Training meets them under `variation`, if any."""

    scans: Scans
    member: Rows
    slice: Rows
    truth: Truth
    outlines: Outlines | None = None
    variation: Variation | None = None

    @classmethod
    def of(cls, scans: Scans, truth: Mapping[int, Truth]) -> Self:
        """The slices of those members whose truth is given."""
        member = np.concatenate([np.full(len(rows), index) for index, rows in truth.items()])
        index = np.concatenate([np.arange(len(rows)) for rows in truth.values()])
        values = np.concatenate(list(truth.values()))
        known = is_usable(values)
        return cls(scans, member[known], index[known], values[known])

    def __len__(self) -> int:
        return len(self.member)

    def slices(self, rows: Rows, context: int = 0) -> Slices:
        own = [(self.scans.scan(self.member[row]), int(self.slice[row])) for row in rows]
        return with_neighbours(own, context)

    def batch(self, rows: Rows, context: int, rng: np.random.Generator) -> Batch:
        slices, classes, omitted = self.slices(rows, context), None, None
        if self.outlines:
            members, indices = self.member[rows].tolist(), self.slice[rows].tolist()
            classes, omitted = self.outlines.batch(members, indices)
        if self.variation:
            slices, classes = self.variation(slices, classes, rng)
        return Batch(rows, slices, classes, omitted)

    def measure(self, rows: Rows, acquisition: Acquisition, context: int = 0) -> Measurement:
        """These rows as the acquisition would have measured them, on the device."""
        return acquisition.measure(self.slices(rows, context), device=best_device())


def is_usable(truth: Truth) -> NDArray[np.bool_]:
    """(slices,) which have a known target. If nothing is to be found, all can be imaged."""
    return np.isfinite(truth).any(axis=1) | (truth.shape[1] == 0)


def draw_weights(truth: Truth) -> NDArray[np.float64]:
    """How often to draw each slice, so that a rare class fills about a quarter of a batch."""
    weights = np.ones(len(truth))
    for column in truth.T:
        for rare, common in ((column == 1, column == 0), (column == 0, column == 1)):
            if rare.any():
                odds = LEAST_POSITIVE_SHARE / (1 - LEAST_POSITIVE_SHARE)
                weights[rare] = np.maximum(weights[rare], odds * common.sum() / rare.sum())
    return weights / weights.mean()


def draw_order(weights: NDArray[np.float64], count: int, rng: np.random.Generator) -> Rows:
    """`count` rows in shuffled epochs, each row as near to its weight's worth as can be."""
    epochs = []
    for _ in range(-(-count // len(weights))):
        shuffled = rng.permutation(len(weights))
        marks = np.arange(len(weights)) + rng.uniform(0.001, 0.999)
        epochs.append(rng.permutation(shuffled[np.searchsorted(weights[shuffled].cumsum(), marks)]))
    return np.concatenate(epochs)[:count]
