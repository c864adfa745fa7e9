"""A cohort's labelled slices, and the batches in which training meets them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from scantrial.data.loader import load_source, with_neighbours
from scantrial.data.source import Labels, Source
from scantrial.models.targets.base import LabelArray, has_known_label
from scantrial.protocol.masks import Mask
from scantrial.protocol.protocol import Protocol
from scantrial.simulation import grids
from scantrial.simulation.forward import lines_needed
from scantrial.simulation.preparation import PreparedCohort
from scantrial.training.samplings import Sampling

Rows = NDArray[np.int64]
MIN_RARE_FRACTION = 0.25  # of a batch, for the rarer class of a yes-or-no label


class SliceDataset:
    """The slices that have at least one known label. Each is a row.

    Args:
        labels: by member of the cohort, (slices, targets).
        structures: what to segment, if anything.
        context: how many neighbours on either side are loaded with each slice.
    """

    def __init__(
        self,
        scans: PreparedCohort,
        labels: Mapping[int, LabelArray],
        structures: grids.Structures = (),
        context: int = 0,
    ) -> None:
        self.scans, self.structures, self.context = scans, structures, context
        every_label = np.concatenate(list(labels.values()))
        is_known = has_known_label(every_label)
        slice_counts = [len(values) for values in labels.values()]
        self.labels = every_label[is_known]
        self._members = np.repeat(list(labels), slice_counts)[is_known]
        self._indices = np.concatenate([np.arange(count) for count in slice_counts])[is_known]
        self._undrawn: dict[int, NDArray[np.bool_]] = {}

    def __len__(self) -> int:
        return len(self.labels)

    def load(self, rows: Rows, lines: Mask | None = None) -> Source:
        """Read these rows from disk, with their labels. Without `lines`, every line is read."""
        places = list(zip(self._members[rows].tolist(), self._indices[rows].tolist(), strict=True))
        slices = with_neighbours(
            [(self.scans[member], index) for member, index in places], self.context
        )
        source = load_source(slices, self.scans.protocol.matrix, lines, 2 * self.context + 1)
        labels = [self.labels[rows]]
        if self.structures:
            labels += map(
                np.stack, zip(*(self._label_map(*place) for place in places), strict=True)
            )
        return replace(source, labels=Labels(*map(torch.from_numpy, labels)))

    def _label_map(self, member: int, index: int) -> tuple[NDArray[np.int16], NDArray[np.bool_]]:
        """Return one slice's classes (frames, *matrix) and undrawn (frames, structures)."""
        cohort, protocol = self.scans.cohort, self.scans.protocol
        scan, segmentation = cohort.scan(member), cohort.segmentation(member)
        if member not in self._undrawn:
            classes = grids.class_map(segmentation, self.structures, protocol, scan)
            self._undrawn[member] = grids.undrawn_structures(
                classes, len(self.structures), protocol
            )
        undrawn = self._undrawn[member]
        frames = grids.labelled_frames(protocol, np.asarray(~undrawn.all(axis=1)))
        one_slice = None if segmentation is None else segmentation[index : index + 1]
        classes = grids.class_map(one_slice, self.structures, protocol, scan)[0, frames]
        return grids.classes_on_matrix(classes, protocol, scan), undrawn[frames]


class Batch(NamedTuple):
    """One step's ground truth, the protocol drawn for it, and the fraction of training done."""

    source: Source
    protocol: Protocol
    progress: float


class TrainingBatches(Sequence[Batch]):
    """The batch of each step, which is read from disk when it is asked for.

    Args:
        rows: (steps, batch) of the dataset.
        needs_every_line: if false, only the lines that a step measures are read.
    """

    def __init__(
        self,
        dataset: SliceDataset,
        rows: Rows,
        sampling: Sampling,
        needs_every_line: bool,
        seed: int,
    ) -> None:
        self._dataset, self._rows, self._sampling = dataset, rows, sampling
        self._needs_every_line, self._seed = needs_every_line, seed

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, step: int) -> Batch:  # type: ignore[override]
        protocol = self._sampling.draw(np.random.default_rng([self._seed, step, 1]))
        lines = None if self._needs_every_line else lines_needed(protocol)
        return Batch(self._dataset.load(self._rows[step], lines), protocol, step / len(self))


def balancing_weights(labels: LabelArray) -> NDArray[np.float64]:
    """Return how often to draw each row of 0, 1 or NaN, so that no class is rare in a batch."""
    weights, odds = np.ones(len(labels)), MIN_RARE_FRACTION / (1 - MIN_RARE_FRACTION)
    for column in labels.T:
        for rare, common in ((column == 1, column == 0), (column == 0, column == 1)):
            if rare.any():
                weights[rare] = np.maximum(weights[rare], odds * common.sum() / rare.sum())
    return weights / weights.mean()


def draw_rows(weights: NDArray[np.float64], steps: int, batch_size: int, seed: int) -> Rows:
    """Return (steps, batch) rows in shuffled epochs, each about as often as its weight says."""
    rng, epochs = np.random.default_rng(seed), []
    for _ in range(-(-steps * batch_size // len(weights))):
        shuffled = rng.permutation(len(weights))
        marks = np.arange(len(weights)) + rng.uniform(0.001, 0.999)  # systematic resampling
        epochs.append(rng.permutation(shuffled[np.searchsorted(weights[shuffled].cumsum(), marks)]))
    return np.concatenate(epochs)[: steps * batch_size].reshape(steps, batch_size)
