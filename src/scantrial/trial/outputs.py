"""Writing all that a run gives, once its steps are stored."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from scantrial.base.errors import InputError, format_list
from scantrial.base.tables import write_table
from scantrial.report.results import Provenance, Results
from scantrial.report.trial_page import write_report
from scantrial.trial import summary, tables
from scantrial.trial.figures import gather_figures
from scantrial.trial.finished_fit import FinishedFit, deployed_fits
from scantrial.trial.fit import Fit
from scantrial.trial.mistakes import list_calls, tabulate_mistakes
from scantrial.trial.plan import Plan
from scantrial.trial.provenance import hash_file
from scantrial.trial.run_folder import publishing
from scantrial.trial.splits import folds_table
from scantrial.trial.status import STAGES


def write_outputs(
    plan: Plan,
    fits: list[Fit],
    failed: dict[str, str],
    folder: Path,
    provenance: Provenance,
    trained: Results | None = None,
) -> None:
    """Replace the folder's results, tables, models and report.

    Args:
        failed: the reason for each arm whose steps are not all stored.
        trained: the results of the run whose models these fits only test, if they are another's.
    """
    reference, plan = plan.study.reference, _without_failed_arms(plan, failed)
    finished = [FinishedFit(fit, plan, folder / STAGES) for fit in fits if fit.name not in failed]
    predictions, folds = tables.predictions_table(plan, finished), folds_table(plan.splits)
    patients, slices = tables.patients_table(finished), tables.slices_table(finished)
    lesions = tables.lesions_table(finished)
    calls = list_calls(plan.study, predictions, lesions)
    calls["number"] = calls["patient"].map(folds.set_index("patient")["number"])
    results = summary.summarise(
        plan, finished, predictions, patients, lesions, calls, failed, trained
    )
    if reference in failed:
        results.shortest, results.headline = None, ""
        results.answer = (
            f"No answer: the reference, {reference}, failed. The other arms are set beside "
            f"{plan.study.reference} in its place, which is not the comparison that was planned."
        )
    figures = gather_figures(plan, finished, results, predictions, slices, calls)
    with publishing(folder) as staging:
        for name, table in {
            "folds.csv": folds,
            "predictions.csv": predictions,
            "patients.csv": patients,
            "slices.csv": slices,
            "lesions.csv": lesions,
            "tables/mistakes.csv": tabulate_mistakes(calls) if len(calls) else None,
        }.items():
            if table is not None:
                write_table(staging / name, table)
        hashes = provenance.hashes | {"predictions.csv": hash_file(staging / "predictions.csv")}
        results.provenance = Provenance(command=provenance.command, hashes=hashes)
        write_report(staging, results, predictions, figures)
        written = (path.relative_to(staging) for path in staging.rglob("*") if path.is_file())
        results.files = sorted(path.as_posix() for path in written)
        _save_models(finished, staging / "models")
        results.write(staging)


def _save_models(fits: list[FinishedFit], folder: Path) -> None:
    deployed = deployed_fits(fits)
    for fit in fits:
        model_folder = folder / fit.name
        if fit is not deployed[fit.name]:
            repeat = f"-repeat-{fit.repeat}" if fit.repeat else ""
            model_folder = model_folder / "folds" / f"{fit.split.fold}{repeat}"
        fit.load_model().save(model_folder)


def describe_failures(failed: Mapping[str, str]) -> str:
    reasons = format_list(list(dict.fromkeys(failed.values())), separator="\n  ")
    return f"{format_list(list(failed))} failed:\n  {reasons}"


def _without_failed_arms(plan: Plan, failed: Mapping[str, str]) -> Plan:
    """The plan of the other arms. One of them stands in for a failed reference, and a frontier
    ends before its first failure, as its order of testing demands."""
    study = plan.study
    arms = {name: arm for name, arm in study.arms.items() if name not in failed}
    able = [name for name, arm in arms.items() if arm.outlines or not study.segmentation_targets]
    if not able:
        raise InputError(describe_failures(failed))
    reference = study.reference if study.reference in arms else able[0]
    orders = {
        scanner: tested
        for scanner, order in plan.orders.items()
        if (tested := [name for name in takewhile(arms.__contains__, order) if name != reference])
    }
    study = study.model_copy(update={"arms": arms, "reference": reference})
    return replace(plan, study=study, orders=orders)
