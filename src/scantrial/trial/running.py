"""Running a study, or resuming it."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from scantrial.base.errors import InputError, listing
from scantrial.base.files import PathLike, owning, write_text
from scantrial.base.settings import validated
from scantrial.base.tables import write_table
from scantrial.data.cohort import Cohort
from scantrial.report.results import Results
from scantrial.report.trial_page import trial_page
from scantrial.trial import summary, tables
from scantrial.trial.exhibits import exhibits
from scantrial.trial.fit import Fit, fits_of
from scantrial.trial.model import Model
from scantrial.trial.plan import Plan, make_plan
from scantrial.trial.protocols import fit_fingerprint
from scantrial.trial.resources import Resources
from scantrial.trial.run_folder import check_free, publishing
from scantrial.trial.scheduling import Schedule
from scantrial.trial.splits import folds_table
from scantrial.trial.study import Study


class Run:
    """A finished run's folder."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        self.results = Results.read(self.folder)
        self.report = self.folder / "report.html"
        self.predictions = self.folder / "predictions.csv"

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}: {self.results.answer})"

    def model(self, arm: str) -> Model:
        """An arm's deployable model."""
        return Model.load(self.folder / "models" / arm)


class ArmsFailed(InputError):
    """Some arms failed. The report and results of the others are written, and are its `run`."""

    def __init__(self, run: Run) -> None:
        super().__init__(
            f"{_failures(run.results.failed)}\n{run.report} has the other arms. Put the cause "
            "right, and the same command resumes."
        )
        self.run = run


def run(
    study: Study | PathLike,
    cohort: Cohort | PathLike,
    out: PathLike,
    *,
    force: bool = False,
    progress: bool = False,
    jobs: int | None = None,
    threads: int = 1,
    devices: int = 1,
    slurm: bool | Mapping[str, object] = False,
) -> Run:
    """Run a study on a cohort, and write its report, results, predictions and models to `out`.

    Whatever `out` already holds of the work is reused. Arms can be added to a finished run; any
    other change would replace its results, and needs `force`.

    Args:
        jobs: how many fits run at once. By default, as many as the GPUs or cores allow.
        threads, devices: those of each fit. Several devices share each batch, through DDP.
        slurm: run the fits on a cluster. A mapping gives options of sbatch, such as `partition`.

    Raises:
        ArmsFailed: once the results of the arms that did not fail are written.
    """
    resources = Resources.of(jobs, threads, devices, slurm)
    plan, folder = make_plan(study, cohort), Path(out)
    resources.check(plan)
    with owning(folder, "run", force):
        check_free(folder, plan.study.arms)
        fits = fits_of(plan, folder)
        if not force:
            refuse_change(plan, fits, folder)
        schedule = Schedule(plan, fits, folder, resources)
        failed = schedule.complete(progress)
        _write_outputs(plan, [fit for fit in fits if fit.name not in failed], failed, folder)
        schedule.tidy()
    if failed:
        raise ArmsFailed(Run(folder))
    return Run(folder)


def _failures(failed: Mapping[str, str]) -> str:
    reasons = listing(list(dict.fromkeys(failed.values())), separator="\n  ")
    return f"{listing(list(failed))} failed:\n  {reasons}"


def _without(plan: Plan, failed: Mapping[str, str]) -> Plan:
    """The plan of the other arms. One of them stands in for a failed reference, and a frontier
    ends before its first failure, as its order of testing demands."""
    study = plan.study
    arms = {name: arm for name, arm in study.arms.items() if name not in failed}
    able = [name for name, arm in arms.items() if arm.outlines or not study.outlines]
    if not able:
        raise InputError(_failures(failed))
    reference = study.reference if study.reference in arms else able[0]
    orders = {
        scanner: kept
        for scanner, order in plan.orders.items()
        if (kept := [name for name in takewhile(arms.__contains__, order) if name != reference])
    }
    study = study.model_copy(update={"arms": arms, "reference": reference})
    return replace(plan, study=study, orders=orders)


def refuse_change(plan: Plan, fits: list[Fit], folder: Path) -> None:
    """Raise if running this plan would replace results that the folder holds."""
    if not (folder / Results.FILE).exists():
        return
    old = Results.read(folder)
    # Through the settings, so that keys which the stored study lacks take their defaults.
    # The frontier's arms are among the stored ones already.
    stored = validated(Study, old.study | {"frontier": None}, folder / Results.FILE)
    was = stored.model_dump(mode="json")
    was["frontier"] = old.study.get("frontier")
    new = plan.study.model_dump(mode="json")
    if plan.study.reference in old.failed:  # another arm stood in for it
        was["reference"] = plan.study.reference
    changed = [key for key in new if key not in ("arms", "title") and new[key] != was[key]]
    changed += [f"arms.{name}" for name, arm in was["arms"].items() if new["arms"].get(name) != arm]
    if old.cohort.fingerprint != summary.cohort_fingerprint(plan):
        changed.append("the cohort")
    deployed = {fit.name: fit for fit in fits if fit.repeat == 0}
    changed = (
        changed
        or [
            f"the version of scantrial, or a network or file that arms.{name} names"
            for name in old.arms
            if name not in old.protocols
            or old.protocols[name].fingerprint != fit_fingerprint(deployed[name])
        ][:1]
    )
    if changed:
        raise InputError(
            f"{folder} holds the results of a study that differs in: {', '.join(changed)}. Choose "
            "another folder, or pass --force to replace them (fits that still apply are reused)."
        )


def _write_outputs(plan: Plan, fits: list[Fit], failed: dict[str, str], folder: Path) -> None:
    reference, plan = plan.study.reference, _without(plan, failed)
    for fit in fits:
        fit.plan = plan
    tested = [fit for fit in fits if fit.test]
    predictions = tables.predictions_table(plan, fits)
    patients = tables.patients_table(tested)
    deployed = {fit.name: fit for fit in fits if fit.repeat == 0}  # each arm's last
    results = summary.results(plan, tested, deployed, predictions, patients, failed)
    if reference in failed:
        results.shortest = None
        results.answer = (
            f"No answer: the reference, {reference}, failed. The other arms are set beside "
            f"{plan.study.reference} in its place, which is not the comparison that was planned."
        )
    shown = exhibits(plan, tested, deployed, predictions)
    page = trial_page(results, predictions, shown)

    with publishing(folder) as staging:
        for name, fit in deployed.items():
            fit.model().save(staging / "models" / name)
        for fit in tested:
            if fit is not deployed[fit.name]:
                fold = f"{fit.split.fold}-repeat-{fit.repeat}" if fit.repeat else fit.split.fold
                fit.model().save(staging / "models" / fit.name / "folds" / str(fold))
        for file, table in {
            "folds.csv": folds_table(plan.splits),
            "predictions.csv": predictions,
            "patients.csv": patients,
            "slices.csv": tables.slices_table(tested),
        }.items():
            if table is not None:
                write_table(staging / file, table)
        write_text(staging / "report.html", page)
        results.write(staging)
