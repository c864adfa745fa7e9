"""Running a study, or resuming it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from scantrial.base.errors import InputError, suggest
from scantrial.base.files import PathLike, lock_output_folder
from scantrial.base.settings import validate_settings
from scantrial.base.version import VERSION
from scantrial.data.cohort import Cohort
from scantrial.models.model import Model
from scantrial.report.page import render
from scantrial.report.results import Results
from scantrial.trial.arm_summary import fit_fingerprint
from scantrial.trial.cohort_summary import cohort_fingerprint
from scantrial.trial.executor import Executor
from scantrial.trial.fit import Fit, plan_fits
from scantrial.trial.inserted_lesions import cohort_to_read
from scantrial.trial.outputs import describe_failures, write_outputs
from scantrial.trial.plan import Plan, make_plan
from scantrial.trial.provenance import trace_run
from scantrial.trial.reader_sharing import list_family_arms
from scantrial.trial.resources import Resources
from scantrial.trial.run_folder import TABLES, check_free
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

    def _repr_html_(self) -> str:
        return render("run-summary.html", results=self.results, report=self.report)

    def table(self, name: str = "predictions") -> pd.DataFrame:
        """Return the run's `predictions`, `patients`, `slices`, `lesions` or `folds`."""
        names = [Path(file).stem for file in TABLES if (self.folder / file).is_file()]
        if name not in names:
            raise InputError(f"{self.folder} has no table '{name}'. {suggest(name, names)}")
        # An ID such as 007 or NA is text.
        as_text = dict.fromkeys(("patient", "arm", "target"), str)
        path = self.folder / f"{name}.csv"
        return pd.read_csv(path, dtype=as_text, keep_default_na=False, na_values=[""])

    def model(self, arm: str) -> Model:
        """An arm's deployable model."""
        return Model.load(self.folder / "models" / arm)


class ArmsFailed(InputError):
    """Some arms failed. The report and results of the others are written, and are its `run`."""

    def __init__(self, run: Run) -> None:
        super().__init__(
            f"{describe_failures(run.results.failed)}\n{run.report} has the other arms. Put "
            "the cause right, and the same command resumes."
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
        study: a study, or its file. A protocol file or a DICOM series stands for the default
            search for a shorter scan that finds the cohort's lesions as well.
        jobs: how many fits run at once. By default, as many as the GPUs or cores allow.
        threads, devices: those of each fit. Several devices share each batch, through DDP.
        slurm: run the fits on a cluster. A mapping gives options of sbatch, such as `partition`.

    Raises:
        ArmsFailed: once the results of the arms that did not fail are written.
    """
    resources = Resources.of(jobs, threads, devices, slurm)
    folder = Path(out)
    plan = make_plan(study, cohort_to_read(study, cohort, folder, force, progress))
    resources.check(plan)
    with lock_output_folder(folder, "run", force):
        check_free(folder, plan.study.arms)
        plan = plan if force else keep_reader_family(plan, folder)
        fits = plan_fits(plan)
        if not force:
            refuse_change(plan, fits, folder)
        provenance = trace_run(study, plan.cohort, resources)  # before the study can be edited
        executor = Executor(plan, fits, folder, resources)
        failed = executor.run(progress)
        write_outputs(plan, fits, failed, folder, provenance)
        executor.clean_up()
    if failed:
        raise ArmsFailed(Run(folder))
    return Run(folder)


def keep_reader_family(plan: Plan, folder: Path) -> Plan:
    """Have arms that are added to a finished run read by its shared reader, as that is."""
    if plan.states_reader_family or not (folder / Results.FILE).exists():
        return plan
    stored = Results.read(folder).study.get("reader_family") or ()
    names = [name for name in stored if name in plan.study.arms]
    study = plan.study.model_copy(update={"reader_family": tuple(names) if names else None})
    return replace(plan, study=study.model_copy(update={"reader_family": list_family_arms(study)}))


def refuse_change(plan: Plan, fits: list[Fit], folder: Path) -> None:
    """Raise if running this plan would replace results that the folder holds."""
    if not (folder / Results.FILE).exists():
        return
    old = Results.read(folder)
    # Through the settings, so that keys which the stored study lacks take their defaults.
    # The frontier's arms are among the stored ones already.
    stored = validate_settings(Study, old.study | {"frontier": None}, folder / Results.FILE)
    was = stored.model_dump(mode="json")
    was["frontier"] = old.study.get("frontier")
    for name in old.finalists:  # They are stored as they turned out, and not as they were planned.
        del was["arms"][name]
    new = plan.study.model_dump(mode="json")
    if plan.study.reference in old.failed:  # another arm stood in for it
        was["reference"] = plan.study.reference
    ignored = ["arms", "title", "subgroups"]  # The last two only describe the same results.
    ignored += [] if plan.states_reader_family else ["reader_family"]
    changed = [key for key in new if key not in ignored and new[key] != was[key]]
    changed += [f"arms.{name}" for name, arm in was["arms"].items() if new["arms"].get(name) != arm]
    if old.versions.get("scantrial") != VERSION:  # Releases name the same cohort differently.
        changed.append("the version of scantrial")
    elif old.cohort.fingerprint != cohort_fingerprint(plan):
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
