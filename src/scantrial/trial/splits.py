"""Dividing patients into those that train, validate and test."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scantrial.base.errors import InputError, prefix_errors, suggest
from scantrial.base.tables import column_name
from scantrial.data.cohort import Cohort
from scantrial.models.targets.base import LabelArray, Target
from scantrial.trial.patient_groups import group_by_site, group_patients
from scantrial.trial.study import Study

Counts = Mapping[str, NDArray[np.int64]]  # by patient: (targets, 2) negative and positive slices
_ROLES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_ROLES |= {"val": "validation", "valid": "validation", "validation": "validation"}


@dataclass(frozen=True)
class Split:
    """The patients of one fit. The last fit of a cross-validation has no `fold` and no `test`.

    If a study has nothing to fit, its one split has only `test`.
    """

    fold: int | None
    train: tuple[str, ...]
    validation: tuple[str, ...]
    test: tuple[str, ...]
    tests_on_validation: bool = False

    @property
    def seen(self) -> tuple[str, ...]:
        """Everyone whom the fit learns or chooses anything from."""
        return self.train + self.validation

    @property
    def patients(self) -> tuple[str, ...]:
        """Everyone who takes part. It is the same in every split of a run."""
        return self.train + self.validation + self.test


def split_patients(
    study: Study,
    cohort: Cohort,
    targets: Sequence[Target],
    labels: Sequence[LabelArray],
    only_tests: bool = False,
) -> list[Split]:
    """Divide the patients as the study says, and check that every fit can learn every target.

    Args:
        only_tests: whether the models are trained already.
    """
    counts = count_classes(cohort, _strata(labels, targets))
    fraction, seed = study.validation_share, study.seed
    key = next((key for key in ("split", "test_share", "folds_by") if getattr(study, key)), "folds")
    with prefix_errors("testing" if only_tests else key):
        if study.fits_nothing or only_tests:
            splits = [split_without_training(cohort, study.split, counts)]
        elif study.folds_by:
            sites = group_by_site(cohort, study.folds_by, counts)
            splits = leave_one_out(list(sites.values()), counts, fraction, seed)
        elif study.split:
            splits = [split_by_column(cohort, study.split, counts, fraction, seed)]
        elif study.test_share:
            splits = [held_out(counts, study.test_share, fraction, seed)]
        else:
            splits = cross_validation(counts, study.folds, fraction, seed)
        check_classes(splits, counts, [target.name for target in study.binary_targets])
        for target in targets[len(study.binary_targets) :]:
            is_known = [np.isfinite(values[:, target.column]).any() for values in labels]
            patients = {member.patient for member in compress(cohort.members, is_known)}
            check_known(splits, patients, target.settings.name)
    for column in study.subgroups:  # A mistake here must not wait until all is trained.
        with prefix_errors("subgroups"):
            group_patients(cohort, column, counts)
    return splits


def _strata(labels: Sequence[LabelArray], targets: Sequence[Target]) -> list[LabelArray]:
    """Return each member's (slices, strata) of 0, 1 or NaN."""
    every_slice = np.concatenate(labels)
    columns = [target.strata(every_slice[:, target.column]) for target in targets]
    ends = np.cumsum([len(values) for values in labels])
    return np.split(np.hstack([every_slice[:, :0], *columns]), ends[:-1])


def count_classes(cohort: Cohort, truth: Sequence[LabelArray]) -> Counts:
    """Slices of each class, for each patient with any known label or with none to find."""
    counts: dict[str, NDArray[np.int64]] = {}
    for member, rows in zip(cohort.members, truth, strict=True):
        scan_counts = np.stack([(rows == 0).sum(axis=0), (rows == 1).sum(axis=0)], axis=1)
        counts[member.patient] = counts.get(member.patient, 0) + scan_counts
    return {p: counts[p] for p in sorted(counts) if counts[p].any() or not counts[p].size}


def cross_validation(counts: Counts, folds: int, validation_share: float, seed: int) -> list[Split]:
    """Stratified folds that test every patient once, then a last fit that tests none."""
    if len(counts) < max(folds, 4):
        raise InputError(f"{len(counts)} labelled patients are too few for {folds} folds.")
    rng = np.random.default_rng([seed, 0])
    ordered = _stratified(list(counts), counts, rng)
    dealt = np.concatenate([rng.permutation(folds) for _ in range(0, len(ordered), folds)])
    fold_of = dict(zip(ordered, dealt.tolist(), strict=False))
    return _split_by_fold(fold_of, counts, validation_share, seed)


def leave_one_out(
    sites: Sequence[Sequence[str]], counts: Counts, validation_share: float, seed: int
) -> list[Split]:
    """A fold for each site's patients, then a last fit that tests none."""
    if len(sites) < 2 or len(counts) - max(map(len, sites)) < 3:
        raise InputError(
            "every fold needs at least three patients of other sites to learn from. Name a column "
            "with more sites, or leave folds_by out."
        )
    fold_of = {patient: fold for fold, patients in enumerate(sites) for patient in patients}
    return _split_by_fold(fold_of, counts, validation_share, seed)


def _split_by_fold(
    fold_of: Mapping[str, int], counts: Counts, validation_share: float, seed: int
) -> list[Split]:
    splits, folds = [], max(fold_of.values()) + 1
    for fold in [*range(folds), None]:
        test = tuple(patient for patient in counts if fold_of[patient] == fold)
        others = [patient for patient in counts if fold_of[patient] != fold]
        rng = np.random.default_rng([seed, 1, folds if fold is None else fold])
        splits.append(Split(fold, *_hold_out(others, counts, validation_share, rng), test))
    return splits


def held_out(counts: Counts, test_share: float, validation_share: float, seed: int) -> Split:
    """One stratified split."""
    if not 2 <= round(test_share * len(counts)) <= len(counts) - 3:
        tested = round(test_share * len(counts))
        raise InputError(
            f"{test_share:g} leaves {tested} of the {len(counts)} patients for testing, and "
            f"{len(counts) - tested} for the rest. A study needs at least 2 and 3. Change it."
        )
    others, test = _hold_out(list(counts), counts, test_share, np.random.default_rng([seed, 0]))
    rng = np.random.default_rng([seed, 1, 0])
    return Split(0, *_hold_out(others, counts, validation_share, rng), test)


def split_by_column(
    cohort: Cohort, column: str, counts: Counts, validation_share: float, seed: int
) -> Split:
    """The split that a patient-level column names. Patients with no value in it take no part."""
    train, validation, test = _read_roles(cohort, column, counts)
    if swapped := not test:  # as in public sets whose test labels are secret
        validation, test = (), validation
    if not train or not test:
        raise InputError(f"'{column}' must name labelled patients both to train and to test.")
    if not validation:
        rng = np.random.default_rng([seed, 1, 0])
        train, validation = _hold_out(train, counts, validation_share, rng)
    return Split(0, train, validation, test, swapped)


def split_without_training(cohort: Cohort, column: str | None, counts: Counts) -> Split:
    """Test every patient, or those that a column names, as a model may have seen the others."""
    if column is None:
        return Split(0, (), (), tuple(counts))
    _, validation, test = _read_roles(cohort, column, counts)
    return Split(0, (), (), test or validation)


def _read_roles(cohort: Cohort, column: str, counts: Counts) -> list[tuple[str, ...]]:
    """Return the training, validation and test patients that a column names."""
    column = column_name(column)
    if column not in cohort.targets:
        raise InputError(f"the cohort has no column '{column}'. {suggest(column, cohort.targets)}")
    role_of: dict[str, str] = {}
    for member in cohort.members:
        if (value := member.labels.get(column)) is None:
            continue
        role = _ROLES.get(str(value).lower())
        if role is None:
            raise InputError(f"'{column}' holds {value!r:.40}. Write train, validation or test.")
        if role_of.setdefault(member.patient, role) != role:
            raise InputError(f"'{column}' puts one patient's scans in two sets. Keep them in one.")
    return [
        tuple(patient for patient in counts if role_of.get(patient) == role)
        for role in ("train", "validation", "test")
    ]


def check_classes(splits: Sequence[Split], counts: Counts, names: Sequence[str]) -> None:
    """Every fit must train and validate on both classes, and the statistics need two of each."""
    groups = [("test", [patient for split in splits for patient in split.test], 2)]
    if len(groups[0][1]) < 2:
        raise InputError("an interval needs two test patients. Add some.")
    for split in (split for split in splits if split.seen):
        groups += [("training", list(split.train), 1), ("validation", list(split.validation), 1)]
    for role, patients, min_patients in groups:
        having = np.sum([counts[patient] > 0 for patient in patients], axis=0)
        is_too_few = np.reshape(having, (-1, 2))[: len(names)] < min_patients
        for target, positive in np.argwhere(is_too_few):
            everyone = sum(slices[target, positive] > 0 for slices in counts.values())
            raise InputError(
                f"too few {role} patients have a {'positive' if positive else 'negative'} "
                f"'{names[target]}' ({everyone} in the whole cohort). Add patients, or drop it."
            )


def check_known(splits: Sequence[Split], having: Collection[str], name: str) -> None:
    """Every fit must train on two of the patients `having` a target, and two must be tested."""
    groups = [("test", [patient for split in splits for patient in split.test])]
    for role, patients in groups + [
        ("training", list(split.train)) for split in splits if split.seen
    ]:
        if sum(patient in having for patient in patients) < 2:
            raise InputError(
                f"too few {role} patients have a known '{name}' ({len(having)} in the whole "
                "cohort). Add patients, or drop it."
            )


def folds_table(splits: Sequence[Split]) -> pd.DataFrame:
    """A row for each patient: the fold that tests them, and the fits that validate on them.

    Reports know a patient only by the `number` here.
    """
    fold = {patient: split.fold for split in splits for patient in split.test}
    validates: dict[str, list[str]] = {}
    for split in splits:
        for patient in split.validation:
            name = "last" if split.fold is None else str(split.fold)
            validates.setdefault(patient, []).append(name)
    patients = sorted(splits[0].patients)
    return pd.DataFrame(
        {
            "patient": patients,
            "fold": pd.array([fold.get(patient) for patient in patients], dtype="Int64"),
            "validates": [" ".join(validates.get(patient, [])) for patient in patients],
            "number": range(1, len(patients) + 1),
        }
    )


def _stratified(patients: Sequence[str], counts: Counts, rng: np.random.Generator) -> list[str]:
    """Patients in an order that puts alike ones together, the rarest finding counting most."""
    shuffled = [patients[index] for index in rng.permutation(len(patients))]
    slices = np.array([counts[patient] for patient in shuffled])
    affected = slices[:, :, 1] > 0
    burden = slices[:, :, 1].sum(axis=1) / np.maximum(slices.sum(axis=(1, 2)), 1)
    keys = [burden, *affected.T[np.argsort(-affected.sum(axis=0), kind="stable")]]
    return [shuffled[index] for index in np.lexsort(keys)[::-1]]


def _hold_out(
    patients: Sequence[str], counts: Counts, share: float, rng: np.random.Generator
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Training and validation patients, the latter spread evenly over the strata."""
    ordered = _stratified(patients, counts, rng)
    size = max(round(share * len(ordered)), 1)
    places = (np.arange(size) + rng.random()) * len(ordered) / size
    held = {ordered[int(place)] for place in places}
    for cell in np.ndindex(counts[ordered[0]].shape):  # a threshold needs both classes
        having = [patient for patient in ordered if counts[patient][cell]]
        if len(having) > 1 and held.isdisjoint(having):
            held.add(having[rng.integers(len(having))])
    return tuple(sorted(set(ordered) - held)), tuple(sorted(held))
