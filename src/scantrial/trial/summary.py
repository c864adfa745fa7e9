"""From a run's fits and predictions to `results.json`."""

import platform
from collections.abc import Mapping
from importlib.metadata import version

import numpy as np
import pandas as pd

from scantrial.base.version import VERSION
from scantrial.report.answer import compose_answer
from scantrial.report.headline import compose_headline
from scantrial.report.limits import describe_limits
from scantrial.report.results import (
    PatientRanking,
    Results,
    RobustnessPoint,
)
from scantrial.stats.comparison import compare
from scantrial.stats.observer import Detectability, measure_detectability
from scantrial.stats.operating_point import measure_operating_point, threshold_for_sensitivity
from scantrial.stats.patient_calls import simulate_chance
from scantrial.stats.predictions import Readings, arrange
from scantrial.stats.roc import is_estimable, roc_area
from scantrial.stats.subgroups import describe_subgroup
from scantrial.trial.arm_summary import (
    as_it_turned_out,
    summarise_finalist,
    summarise_masks,
    summarise_protocol,
)
from scantrial.trial.cohort_summary import describe_cohort, list_subgroups
from scantrial.trial.finished_fit import FinishedFit, deployed_fits
from scantrial.trial.mistakes import count_mistakes
from scantrial.trial.plan import Plan


def summarise(
    plan: Plan,
    fits: list[FinishedFit],
    predictions: pd.DataFrame,
    patients: pd.DataFrame | None,
    lesions: pd.DataFrame | None,
    calls: pd.DataFrame,
    failed: Mapping[str, str],
    trained: Results | None,
) -> Results:
    """Return the results of a run.

    Args:
        predictions, patients, lesions: the tables of the CSV files with those names.
        calls: the table of `list_calls`.
        failed: the reason for each arm that has no fits.
        trained: the results of the run whose models these fits only test, if they are another's.
    """
    study, deployed = plan.study, deployed_fits(fits)
    tested = {
        name: [fit for fit in fits if fit.name == name and fit.split.test] for name in deployed
    }
    finalists = {name: one for name, one in plan.finalists.items() if name in deployed}
    arms = study.arms | {name: as_it_turned_out(deployed[name]) for name in finalists}
    by_patient = {} if patients is None else arrange(patients, "The patients' calls")
    predicted = set(predictions["target"])
    comparison = compare(
        predictions,
        reference=study.reference,
        margin=study.margin,
        small_lesion_mm2=study.small_lesion_mm2,
        prevalence=study.prevalence,
        margin_db=study.margin_db,
        margins={t.name: t.margin for t in study.reader_targets if t.kind and t.name in predicted},
        lesions=lesions,
        endpoint=study.endpoint,
    )
    results = Results(
        **dict(comparison),
        cost={name: fit.card.protocol.timing() for name, fit in deployed.items()},
        masks={
            name: summarise_masks(fit, tested[name])
            for name, fit in deployed.items()
            if not fit.card.protocol.trajectory
        },
        protocols={name: summarise_protocol(plan, fit) for name, fit in deployed.items()},
        chance={
            target.name: simulate_chance(
                _reference_truth(plan, predictions, target.name), study.seed
            )
            for target in study.binary_targets
        },
        patient_calls={
            arm: {
                target: measure_operating_point(scans.truth, scans.call, scans.patient, None)
                for target, scans in targets.items()
                if scans.call is not None
            }
            for arm, targets in by_patient.items()
        },
        patient_ranking={
            arm: {
                target: _rank_patients(scans, study.sensitivity)
                for target, scans in targets.items()
                if is_estimable(scans.truth, scans.patient)
            }
            for arm, targets in by_patient.items()
        },
        declined={
            name: float(np.mean(np.concatenate([fit.evaluation.declined for fit in folds])))
            for name, folds in tested.items()
            if plan.targets
        },
        robustness={
            name: curves for name, folds in tested.items() if (curves := _robustness(folds))
        },
        detectability={
            name: result for name, folds in tested.items() if (result := _detectability(folds))
        },
        finalists={
            name: summarise_finalist(finalist, deployed[name], tested[name])
            for name, finalist in finalists.items()
        },
        mistakes=count_mistakes(calls),
        subgroups={
            column: {
                name: describe_subgroup(group, predictions, lesions, comparison)
                for name, group in groups.items()
            }
            for column, groups in list_subgroups(plan).items()
        },
        nothing_fitted=trained.nothing_fitted if trained else not plan.splits[0].seen,
        is_evaluation=trained is not None,
        cohort=describe_cohort(plan),
        seed=study.seed,
        study=study.model_copy(update={"arms": arms}).model_dump(mode="json"),
        versions={"scantrial": VERSION, "python": platform.python_version()}
        | {name: version(name) for name in ("torch", "numpy", "scipy")},
        device=_hardware(fits, "device"),
        precision=_hardware(fits, "precision"),
        failed=dict(failed),
    )
    for name, finalist in trained.finalists.items() if trained else ():
        if name in deployed:  # Here the saved protocol itself is tested, and no fold's.
            results.finalists[name] = finalist.model_copy(update={"folds": []})
    results.headline = compose_headline(results)
    results.answer, results.limits = compose_answer(results), describe_limits(results)
    return results


def _hardware(fits: list[FinishedFit], key: str) -> str:
    return " and ".join(sorted({name for fit in fits for name in fit.hardware(key)}))


def _reference_truth(plan: Plan, predictions: pd.DataFrame, target: str) -> np.ndarray:
    rows = predictions[
        (predictions["arm"] == plan.study.reference) & (predictions["target"] == target)
    ]
    rows = rows[rows["repeat"] == 0] if "repeat" in rows else rows
    return rows["truth"].to_numpy(float) == 1


def _rank_patients(scans: Readings, sensitivity: float) -> PatientRanking:
    area, is_clear = roc_area(scans.truth, scans.score, scans.patient), ~scans.truth
    false_positives = [
        (scores[is_clear] >= threshold_for_sensitivity(scans.truth, scores, sensitivity)).sum()
        for scores in scans.score
    ]
    return PatientRanking(
        auc=area.estimate().value,
        auc_ci=area.interval(),
        false_positives=np.mean(false_positives),
        clear_scans=is_clear.sum(),
    )


def _robustness(folds: list[FinishedFit]) -> dict[str, dict[str, list[RobustnessPoint]]]:
    """Return, by target and imperfection, the AUROC over one arm's folds at each size."""
    curves: dict[str, dict[str, list[RobustnessPoint]]] = {}
    tables = [table for fit in folds if len(table := fit.table("robustness"))]
    if not tables:
        return curves
    conditions = pd.concat(tables).groupby(["target", "factor", "times"], sort=False)
    for (target, factor, times), rows in conditions:
        truth, patient = rows["truth"].to_numpy() == 1, np.array(rows["patient"], str)
        if is_estimable(truth, patient):
            area = roc_area(truth, rows["score"], patient)
            point = RobustnessPoint(times=times, auc=area.estimate().value, auc_ci=area.interval())
            curves.setdefault(target, {}).setdefault(factor, []).append(point)
    return curves


def _detectability(folds: list[FinishedFit]) -> Detectability | None:
    """Return the Hotelling observer's d' over one arm's folds. It has no seed to repeat."""
    tables = [table for fit in folds if not fit.repeat and len(table := fit.table("sites"))]
    if not tables:
        return None
    sites = pd.concat(tables)
    return measure_detectability(sites["truth"], sites["score"], np.array(sites["patient"], str))
