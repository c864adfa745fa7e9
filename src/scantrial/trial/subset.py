"""Some of a cohort's scans with their labels: all that a step may learn from or read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from scantrial.base.files import digest
from scantrial.data.cohort import Cohort
from scantrial.models.targets.base import LabelArray, Target, has_known_label
from scantrial.simulation.lesions import Fading


@dataclass(frozen=True, eq=False)
class Subset:
    """The scans of the training, validation or test patients of one split.

    Attributes:
        labels: by member of the cohort, (slices, targets).
        targets: the study's, whose labels those are.
        fading: how an arm makes the lesions fainter, if it does.
    """

    cohort: Cohort
    labels: Mapping[int, LabelArray]
    targets: Sequence[Target]
    fading: Fading | None = None

    @property
    def members(self) -> list[int]:
        return list(self.labels)

    @property
    def slices(self) -> int:
        return sum(len(labels) for labels in self.labels.values())

    @property
    def labelled_slices(self) -> int:
        return sum(int(has_known_label(labels).sum()) for labels in self.labels.values())

    def outlines(self, member: int, target: Target) -> NDArray[np.bool_]:
        """Return (slices, rows, columns): a target's lesions, in the slices that are positive."""
        source, is_positive = target.settings.source, self.labels[member][:, target.column] == 1
        masks = [self.cohort.outline(member, source, index) for index in range(len(is_positive))]
        return np.stack(masks) & is_positive[:, None, None]

    def without_labels(self) -> dict[int, LabelArray]:
        """Return `labels` with no targets, under which every slice can be trained on."""
        return {member: labels[:, :0] for member, labels in self.labels.items()}

    @cached_property
    def content_fingerprint(self) -> str:
        """It changes with any scan, its geometry, patient, labels or segmentation."""
        members = [
            [
                self.cohort.members[index].model_dump(mode="json", exclude=_IRRELEVANT),
                [target.settings.values(self.cohort.members[index]) for target in self.targets],
                labels.tolist(),
                self.cohort.segmentation_fingerprint(index),
            ]
            for index, labels in self.labels.items()
        ]
        return digest(members, self.fading)


_IRRELEVANT = {"source", "folder", "labels"}  # of a member: where it lies, and its other columns
