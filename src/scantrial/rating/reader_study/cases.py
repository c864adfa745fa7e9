"""Chooses the cases of a detection study: which patients, and which of their slices."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from scantrial.base.files import digest
from scantrial.base.tables import PATIENT_COLUMNS, read_table
from scantrial.data.cohort import Cohort
from scantrial.data.identity import was_seen
from scantrial.models.targets.binary import BinaryTarget
from scantrial.rating.reader_study.slices import ArmVolume
from scantrial.trial.run import Run


class CaseSlices(NamedTuple):
    """A cohort's member, the slices of it that are shown, and whether they hold the finding.

    `position` is that of a slab in its scan, from 0 to 1. A whole scan has none.
    """

    member: int
    slices: list[int]
    truth: bool
    position: float | None = None


def list_test_members(run: Run, cohort: Cohort, arms: Sequence[str]) -> list[int]:
    """Return each patient's first scan, if the run tested that patient or never saw them."""
    folds = read_table(run.folder / "folds.csv", {"patient": PATIENT_COLUMNS, "fold": ["fold"]})
    tested = set(folds.cells["patient"][~folds.unknown("fold")])
    seen = [identity for arm in arms for identity in run.model(arm).card.seen]
    return [
        index
        for index, member in enumerate(cohort.members)
        if member.visit == 0 and (member.patient in tested or not was_seen(member, seen))
    ]


def read_labels(target: BinaryTarget, cohort: Cohort, index: int) -> NDArray[np.float64]:
    """Return 1, 0 or NaN for each of a member's slices, or once for the patient."""
    values = target.settings.values(cohort.members[index])
    return np.array([np.nan if value is None else target.encode(value) for value in values], float)


def draw_members(
    cohort: Cohort, labels: dict[int, NDArray[np.float64]], count: int | None, seed: int
) -> dict[int, bool]:
    """Draw members whose truth is known, positive and negative in turn. Return their truths."""
    shuffled = sorted(labels, key=lambda index: digest(seed, cohort.members[index].patient))
    positives = [(index, True) for index in shuffled if (labels[index] == 1).any()]
    negatives = [(index, False) for index in shuffled if (labels[index] == 0).all()]
    in_turn = filter(None, chain.from_iterable(zip_longest(positives, negatives)))
    return dict(list(in_turn)[:count])


def take_whole_scans(cohort: Cohort, truths: dict[int, bool]) -> list[CaseSlices]:
    return [
        CaseSlices(index, np.argsort(cohort.scan(index).slice_positions).tolist(), truth)
        for index, truth in truths.items()
    ]


def draw_slabs(
    cohort: Cohort, labels: dict[int, NDArray[np.float64]], depth: int, rng: np.random.Generator
) -> list[CaseSlices]:
    """Draw from each member up to two slabs of `depth` slices: one with a lesion, and one without.

    Lesions favour some levels of the body. So that the level does not give the truth away, each
    clear slab is taken as near as it can be to where some positive one lies.
    """
    slabs = {index: _list_slabs(cohort, index, labels[index], depth) for index in labels}
    cases = []
    for index, table in slabs.items():
        if len(positives := table[table["truth"] == 1]):
            slab = positives.iloc[rng.integers(len(positives))]
            cases.append(CaseSlices(index, slab["slices"], True, slab["position"]))
    positions = [case.position for case in cases]
    wanted_positions = np.resize(rng.permutation(np.array(positions or [0.5], float)), len(slabs))
    for (index, table), position in zip(slabs.items(), wanted_positions, strict=True):
        if len(clear := table[table["truth"] == 0]):
            slab = clear.iloc[(clear["position"] - position).abs().argmin()]
            cases.append(CaseSlices(index, slab["slices"], False, slab["position"]))
    return cases


def _list_slabs(
    cohort: Cohort, index: int, labels: NDArray[np.float64], depth: int
) -> pd.DataFrame:
    """Return the `slices`, `truth` and relative `position` of each slab that shows anatomy."""
    scan = cohort.scan(index)
    if depth > scan.slices:
        return pd.DataFrame(columns=["slices", "truth", "position"])
    volume = ArmVolume.on_grid_of("", scan.image()[:, 0, 0], scan)
    slabs = sliding_window_view(volume.slice_order, depth)
    slabs = slabs[volume.has_anatomy[slabs[:, depth // 2]]]
    # An unlabelled slice leaves a slab unknown, unless another of its slices has a lesion.
    truth = np.where((labels[slabs] == 1).any(axis=1), 1, labels[slabs].max(axis=1))
    position = scan.slice_positions[slabs].mean(axis=1)
    return pd.DataFrame({"slices": slabs.tolist(), "truth": truth, "position": position})
