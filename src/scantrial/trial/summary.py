"""From a run's fits and predictions to what its report needs."""

import platform
from collections.abc import Mapping
from importlib.metadata import version

import numpy as np
import pandas as pd

from scantrial.base.files import digest
from scantrial.base.version import VERSION
from scantrial.report import wording
from scantrial.report.limits import limits
from scantrial.report.results import (
    CohortFacts,
    Masks,
    PatientRanking,
    Results,
    TargetFacts,
)
from scantrial.stats.comparison import compare
from scantrial.stats.operating_point import OperatingPoint, operating_point, threshold_for
from scantrial.stats.patient_calls import chance
from scantrial.stats.predictions import Readings, arrange
from scantrial.stats.roc import estimable, roc_area
from scantrial.trial.fit import Fit
from scantrial.trial.plan import Plan
from scantrial.trial.protocols import protocol_of
from scantrial.trial.robustness import stresses

_SWAPPED = (
    "The split names no labelled test patients, so its validation patients were tested, and masks "
    "and thresholds were chosen on some of its training patients."
)
_NO_GEOMETRY = (
    "The scans give no voxel size, so gradients and times are for 1 mm pixels and 5 mm slices. "
    "State sequence.fov_mm and slice_mm before you export."
)


def cohort_fingerprint(plan: Plan) -> str:
    """Changes if the scans, their labels, lesions or division does."""
    groups = [group for s in plan.splits for group in (s.train, s.validation, s.test)]
    scans = [plan.fingerprint(plan.members(patients)) for patients in groups]
    used = [plan.cohort.members[index] for index in plan.members(plan.splits[0].patients)]
    return digest(
        scans, [m.largest_lesions_mm2(f.source) for m in used for f in plan.study.findings]
    )


def results(
    plan: Plan,
    tested: list[Fit],
    deployed: dict[str, Fit],
    predictions: pd.DataFrame,
    patients: pd.DataFrame | None,
    failed: Mapping[str, str],
) -> Results:
    study = plan.study
    hardware = [stage.hardware.split() for fit in tested for stage in fit.stages.values()]
    by_arm = {name: [fit for fit in tested if fit.name == name] for name in deployed}
    scans = {} if patients is None else arrange(patients, "The patients' calls")
    predicted = set(predictions["target"])
    binary = predictions[predictions["target"].isin([own.name for own in study.findings])]
    comparison = compare(
        predictions,
        reference=study.reference,
        margin=study.margin,
        small_lesion_mm2=study.small_lesion_mm2,
        prevalence=study.prevalence,
        margin_db=study.margin_db,
        margins={t.name: t.margin for t in study.asked if t.kind and t.name in predicted},
    )
    found = Results(
        **dict(comparison),
        cost={name: fit.acquisition.cost() for name, fit in deployed.items()},
        masks={
            n: _masks(fit, by_arm[n]) for n, fit in deployed.items() if not fit.start.trajectory
        },
        protocols={name: protocol_of(fit) for name, fit in deployed.items()},
        chance={
            name: chance(rows["truth"].to_numpy(float) == 1, study.seed)
            for name, rows in _one_reading(binary, study.reference).groupby("target")
        },
        patient_calls=_patient_calls(scans),
        patient_ranking={
            arm: {
                target: _ranking(own, study.sensitivity)
                for target, own in targets.items()
                if estimable(own.truth, own.patient)
            }
            for arm, targets in scans.items()
        },
        declined={
            name: float(np.mean([own for f in fits if f.scoring for own in f.scoring.declined()]))
            for name, fits in by_arm.items()
            if study.asked
        },
        robustness={
            name: stresses(folds)
            for name, fits in by_arm.items()
            if (folds := [fit.robustness for fit in fits if fit.robustness])
        },
        cohort=_cohort_facts(plan),
        seed=study.seed,
        study=study.model_dump(mode="json"),
        versions={"scantrial": VERSION, "python": platform.python_version()}
        | {name: version(name) for name in ("torch", "numpy", "scipy")},
        device=" and ".join(sorted({device for device, _ in hardware})),
        precision=" and ".join(sorted({precision for _, precision in hardware})),
        failed=dict(failed),
    )
    found.answer, found.limits = wording.answer(found), limits(found)
    return found


def _one_reading(predictions: pd.DataFrame, arm: str) -> pd.DataFrame:
    rows = predictions[(predictions["arm"] == arm) & predictions["truth"].notna()]
    return rows[rows["repeat"] == 0] if "repeat" in rows else rows


def _masks(deployed: Fit, folds: list[Fit]) -> Masks:
    first, *others = (
        Masks(
            available=part.available,
            deployed=part.lines,
            folds=[fit.acquisition.parts[number].lines for fit in folds],
            contrast=str(part.contrast) if deployed.grid.others and not part.cine else None,
            frame=part.frame if part.cine else None,
        )
        for number, part in enumerate(deployed.acquisition.parts)
    )
    return first.model_copy(update={"others": others})


def _ranking(scans: Readings, sensitivity: float) -> PatientRanking:
    area, clear = roc_area(scans.truth, scans.score, scans.patient), ~scans.truth
    alarms = [
        (own[clear] >= threshold_for(scans.truth, own, sensitivity)).sum() for own in scans.score
    ]
    return PatientRanking(
        auc=area.estimate().value,
        auc_ci=area.interval(),
        false_positives=np.mean(alarms),
        clear_scans=clear.sum(),
    )


def _patient_calls(scans: dict[str, dict[str, Readings]]) -> dict[str, dict[str, OperatingPoint]]:
    return {
        arm: {
            target: operating_point(own.truth, own.call, own.patient, None)
            for target, own in targets.items()
            if own.call is not None
        }
        for arm, targets in scans.items()
    }


def _cohort_facts(plan: Plan) -> CohortFacts:
    cohort, split = plan.cohort, plan.splits[0]
    used = plan.members(split.patients)
    members = [cohort.members[index] for index in used]
    tested = plan.members([patient for own in plan.splits for patient in own.test])
    patients = np.array([cohort.members[index].patient for index in tested])
    targets = {}
    for target, finding in enumerate(plan.study.findings):
        highest = pd.Series([np.fmax.reduce(plan.truth[index][:, target]) for index in tested])
        highest = highest.groupby(patients).max()
        largest: dict[str, float] = {}
        for member in (cohort.members[index] for index in tested):
            for area in member.largest_lesions_mm2(finding.source).values():
                largest[member.patient] = max(largest.get(member.patient, 0), area)
        targets[finding.name] = TargetFacts(
            level=plan.levels[target],
            affected_patients=int((highest == 1).sum()),
            clear_patients=int((highest == 0).sum()),
            small_only_patients=sum(a < plan.study.small_lesion_mm2 for a in largest.values()),
        )
    unmeasured = all(member.scan.affine is None for member in members)
    return CohortFacts(
        fingerprint=cohort_fingerprint(plan),
        patients=len({member.patient for member in members}),
        test_patients=len(set(patients)),
        scans=len(members),
        slices=sum(member.scan.shape[0] for member in members),
        matrix=plan.grids[-1].matrix,
        simulated_scans=sum(member.scan.simulated for member in members),
        virtual_scans=sum(member.scan.source_format == "virtual" for member in members),
        resampled_scans=sum(m.scan.shape[-2:] != plan.grids[-1].matrix for m in members),
        unused_scans=len(cohort) - len(members),
        skipped_on_import=len(cohort.skipped),
        notes=cohort.notes
        + [_SWAPPED] * split.tests_on_validation
        + [_NO_GEOMETRY] * (unmeasured and not plan.study.sequence.fov_mm),
        formats=sorted({member.scan.source_format for member in members}),
        targets=targets,
    )
