"""From a reader's logits and outlines to numbers, classes, volumes and Dice."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy import special

from scantrial.acquisition.remaking import NOMINAL_VOXEL_MM
from scantrial.data.cohort import Member
from scantrial.data.scan import Scan
from scantrial.data.targets import Level, Segmentation
from scantrial.learning.structures import Structures
from scantrial.learning.task import Head
from scantrial.stats.predictions import CLASS, LEAST_OF_A_NUMBER
from scantrial.stats.volumetry import FromVolumes
from scantrial.trial.abstention import Assessable
from scantrial.trial.findings import Finding
from scantrial.trial.outputs import Floats, Volume


class Measure(BaseModel):
    """A number or a class. A patient's is the mean over their slices, or comes `from_volumes`."""

    finding: Finding
    level: Level
    head: Head
    from_volumes: FromVolumes | None = None

    def values(self, volume: Volume) -> Floats:
        """(slices or 1, width) the number, or each class's probability."""
        number = self.head.kind == "number"
        if self.from_volumes:
            found = self.from_volumes(volume.sizes)[None]
            return found if number else special.softmax(found, axis=1)
        logits = volume.logits.astype(float) if self.level == "slice" else volume.filled
        found = (
            logits * self.head.sd + self.head.mean if number else special.softmax(logits, axis=1)
        )
        return found if self.level == "slice" else found.mean(axis=0, keepdims=True)

    def rows(self, volume: Volume) -> pd.DataFrame:
        """Of `slice`, `target` and `score`. A class has one for each `class`."""
        values = self.values(volume)
        places = np.repeat(range(len(values)), self.head.width) if self.level == "slice" else None
        table = pd.DataFrame(
            {"slice": places, "target": self.finding.name, "score": values.ravel()}
        )
        if self.finding.classes:
            table[CLASS] = list(self.finding.classes) * len(values)
        return table.astype({"slice": "Int64"})

    def abstains(self, assessable: Assessable) -> NDArray[np.bool_]:
        """Return, for each of `rows`, whether the model answers "cannot assess"."""
        assessed = assessable.slices if self.level == "slice" else [assessable.doubt is None]
        return ~np.repeat(assessed, self.head.width)

    def truths(self, member: Member) -> Floats:
        """One for each of `rows`."""
        truth = self.finding.truth(member, float)[: None if self.level == "slice" else 1, None]
        if self.finding.classes:
            truth = np.where(np.isnan(truth), np.nan, truth == np.arange(self.head.width))
        return truth.ravel()


def from_volumes(finding: Finding, members: Sequence[Member], sizes: Floats) -> FromVolumes:
    """Fitted to these scans. A rule's finding comes from a model of the column that it is of."""
    known = [place for place, member in enumerate(members) if finding.truth(member)[0] > -np.inf]
    members, sizes = [members[place] for place in known], sizes[known]
    truth = np.array([finding.truth(member, float)[0] for member in members])
    if finding.kind == "number":
        return FromVolumes.of_number(sizes, truth)
    if finding.kind == "class":
        return FromVolumes.of_classes(sizes, truth.astype(int), len(finding.classes))
    values = np.array([finding.values(member)[0] for member in members])
    _, first, codes = np.unique(values, return_index=True, return_inverse=True)
    cut = finding.at_least if finding.below is None else finding.below
    if cut is not None and len(first) >= LEAST_OF_A_NUMBER:
        return FromVolumes.of_cut(sizes, values, cut, above=finding.below is None)
    model = FromVolumes.of_classes(sizes, codes, len(first))
    return model.model_copy(update={"positive": (truth[first] == 1).tolist()})


def structures_of(targets: Sequence[Finding]) -> list[tuple[int, ...]]:
    """The fewest classes of which each target's labels are a union."""
    groups: dict[tuple[bool, ...], list[int]] = {}
    for label in sorted({label for target in targets for label in target.label}):
        groups.setdefault(tuple(label in target.label for target in targets), []).append(label)
    return [tuple(labels) for labels in groups.values()]


def parts_of(target: Finding, structures: Structures) -> NDArray[np.bool_]:
    """(structures,) which belong to a target."""
    return np.array([own[0] in target.label for own in structures])


def volumes_ml(classes: Segmentation, scan: Scan, structures: int) -> Floats:
    """(frames, structures)."""
    frames = classes.swapaxes(0, 1)
    counts = np.array([np.bincount(own.ravel(), minlength=1 + structures)[1:] for own in frames])
    return counts * math.prod(scan.voxel_mm or NOMINAL_VOXEL_MM) / 1000


def dice(
    found: Segmentation, true: Segmentation, parts: NDArray[np.bool_], omitted: NDArray[np.bool_]
) -> float:
    """Of each frame's volume, averaged over the frames that show the target; NaN if none does."""
    inside = np.concatenate([[False], parts, [False]])  # unknown is -1, and so last
    ours, theirs, over = inside[found] & (true >= 0), inside[true], (0, 2, 3)
    shown = theirs.any(axis=over) & ~omitted[:, parts].any(axis=1)
    overlap, total = (ours & theirs).sum(axis=over), ours.sum(axis=over) + theirs.sum(axis=over)
    return float(np.mean(2 * overlap[shown] / total[shown])) if shown.any() else math.nan
