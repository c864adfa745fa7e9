"""Who took part in a run: the counts of `results.json`, and of a paper's table of patients."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from scantrial.base.files import digest
from scantrial.models.targets.binary import BinaryTarget
from scantrial.report.results import CohortFacts, TargetFacts
from scantrial.trial.patient_groups import Groups, group_by_site, group_patients
from scantrial.trial.plan import Plan

_VALIDATION_WAS_TESTED = (
    "The split names no labelled test patients, so its validation patients were tested, and masks "
    "and thresholds were chosen on some of its training patients."
)
_NO_GEOMETRY = (
    "The scans give no voxel size, so gradients and times are for 1 mm pixels and 5 mm slices. "
    "State sequence.fov_mm and slice_mm before you export."
)


def cohort_fingerprint(plan: Plan) -> str:
    """Return a name that changes with the scans, their labels, or their division into folds."""
    groups = [
        group for split in plan.splits for group in (split.train, split.validation, split.test)
    ]
    return digest([plan.subset(patients).content_fingerprint for patients in groups])


def describe_cohort(plan: Plan) -> CohortFacts:
    cohort, split = plan.cohort, plan.splits[0]
    members = [cohort.members[index] for index in plan.members(split.patients)]
    tested = plan.members([patient for fold in plan.splits for patient in fold.test])
    notes = list(cohort.notes)
    if split.tests_on_validation:
        notes.append(_VALIDATION_WAS_TESTED)
    if all(member.scan.affine is None for member in members) and not plan.study.sequence.fov_mm:
        notes.append(_NO_GEOMETRY)
    subgroups = list_subgroups(plan)
    return CohortFacts(
        imported_patients=len(cohort.patients),
        sets={name: _count_set(plan, some, subgroups) for name, some in _list_sets(plan).items()},
        fingerprint=cohort_fingerprint(plan),
        patients=len({member.patient for member in members}),
        test_patients=len({cohort.members[index].patient for index in tested}),
        scans=len(members),
        slices=sum(member.scan.shape[0] for member in members),
        matrix=plan.matrix,
        simulated_scans=sum(member.scan.simulated for member in members),
        virtual_scans=sum(member.scan.source_format == "virtual" for member in members),
        resampled_scans=sum(member.scan.shape[-2:] != plan.matrix for member in members),
        unused_scans=len(cohort) - len(members),
        skipped_on_import=len(cohort.skipped),
        notes=notes,
        formats=sorted({member.scan.source_format for member in members}),
        targets={
            target.settings.name: _describe_target(plan, target, tested)
            for target in plan.binary_targets
        },
    )


def _describe_target(plan: Plan, target: BinaryTarget, tested: list[int]) -> TargetFacts:
    members = [plan.cohort.members[index] for index in tested]
    areas_mm2 = [member.largest_lesions_mm2(target.settings.source).values() for member in members]
    scans = {
        "label": [np.fmax.reduce(plan.labels[index][:, target.column]) for index in tested],
        "area_mm2": [max(areas, default=np.nan) for areas in areas_mm2],
    }
    patients = pd.DataFrame(scans).groupby(np.array([member.patient for member in members])).max()
    return TargetFacts(
        level=target.level,
        affected_patients=int((patients["label"] == 1).sum()),
        clear_patients=int((patients["label"] == 0).sum()),
        small_only_patients=int((patients["area_mm2"] < plan.study.small_lesion_mm2).sum()),
    )


def list_subgroups(plan: Plan) -> dict[str, Groups]:
    """Return the groups of each column that the study names, and of the one that made its folds."""
    study, patients = plan.study, plan.splits[0].patients
    groups = {column: group_patients(plan.cohort, column, patients) for column in study.subgroups}
    if study.folds_by:
        groups[study.folds_by] = group_by_site(plan.cohort, study.folds_by, patients)
    return groups


def _list_sets(plan: Plan) -> dict[str, tuple[str, ...]]:
    """Return the patients of each part of the division, after all of them."""
    first = plan.splits[0]
    if len(plan.splits) == 1:
        parts = {"Training": first.train, "Validation": first.validation, "Test": first.test}
        return {"All": first.patients} | (parts if first.seen else {})
    names = [f"Fold {split.fold}" for split in plan.splits[:-1]]
    if column := plan.study.folds_by:
        sites = group_by_site(plan.cohort, column, first.patients)
        names = [f"{name} ({site})" for name, site in zip(names, sites, strict=True)]
    tested = (split.test for split in plan.splits[:-1])
    return {"All": first.patients} | dict(zip(names, tested, strict=True))


def _count_set(
    plan: Plan, patients: Collection[str], subgroups: dict[str, Groups]
) -> dict[str, int]:
    members = plan.members(patients)
    counts = {"Patients": len(patients), "Scans": len(members)}
    counts["Slices"] = sum(len(plan.labels[index]) for index in members)
    for target in plan.binary_targets:
        positives = {index: (plan.labels[index][:, target.column] == 1).sum() for index in members}
        affected = {plan.cohort.members[index].patient for index in members if positives[index]}
        counts[f"Patients with {target.settings.name}"] = len(affected)
        if target.level == "slice":
            counts[f"Slices with {target.settings.name}"] = sum(positives.values())
    for column, groups in subgroups.items():
        for name, group in groups.items():
            counts[f"Patients, {column}: {name}"] = len({*group} & {*patients})
    return counts
