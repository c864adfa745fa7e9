"""A cohort's outlines as the classes that a reader learns."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scantrial.acquisition.outlines import from_source, outlined_frames
from scantrial.acquisition.protocol import Acquisition
from scantrial.data.cohort import Cohort
from scantrial.data.targets import Segmentation

Structures = Sequence[Sequence[int]]  # for each class but the background, its labels


@dataclass(frozen=True)
class Outlines:
    cohort: Cohort
    grid: Acquisition
    structures: Structures
    _drawn: dict[int, NDArray[np.bool_]] = field(default_factory=dict)

    def of(self, member: int, slices: slice = slice(None)) -> Segmentation:
        """(slices, frames, rows, columns) classes on the source's grid, and -1 where unknown."""
        scan, labels = self.cohort.scan(member), self.cohort.segmentation(member)
        if labels is None:
            labels = np.full((scan.slices, 1, *scan.image_shape), -1, np.int16)
        labels = outlined_frames(self.grid, scan, labels)[slices]
        classes = np.minimum(labels, 0)
        for number, own in enumerate(self.structures, start=1):
            classes[np.isin(labels, own)] = number
        return classes

    def omitted(self, member: int) -> NDArray[np.bool_]:
        """(frames, structures). A cine's structures are always there, so one that no slice of a
        frame shows was not drawn on it. In a still it is absent, as a lesion may be."""
        if member not in self._drawn:
            classes = self.of(member)
            numbers = range(1, len(self.structures) + 1)
            self._drawn[member] = np.stack([(classes == n).any((0, 2, 3)) for n in numbers], axis=1)
        return ~self._drawn[member] & self.grid.cine

    def batch(self, members: Sequence[int], indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Some slices' classes and omissions on the acquisition's grid, as `outline_loss` takes."""
        classes, omitted = [], []
        for member, index in zip(members, indices, strict=True):
            scan, outlines = self.cohort.scan(member), self.of(member, slice(index, index + 1))
            drawn = np.asarray(~self.omitted(member).all(axis=1))
            own, frames = from_source(self.grid, scan, outlines, drawn)
            classes.append(own[0])
            omitted.append(self.omitted(member)[frames])
        return torch.from_numpy(np.stack(classes)).long(), torch.from_numpy(np.stack(omitted))
