"""`scantrial demo`, `init`, `run`, `evaluate` and `status`, which set up and run a trial."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import scantrial
from scantrial.cli.comparison import print_comparison
from scantrial.cli.options import EnablingStudy, Force, Json
from scantrial.cli.terminal import print_json, print_table

if TYPE_CHECKING:
    from scantrial.trial.dry_run import DryRun
    from scantrial.trial.run import Run
    from scantrial.trial.status import Status

RunOutput = Annotated[
    Path, Option(help="The folder to write the run to. The same command resumes a stopped run.")
]


def _resource_option(*names: str, help_text: str) -> object:
    return Option(*names, help=help_text, rich_help_panel="Where it runs")


def demo(
    out: RunOutput = Path("runs/demo"),
    heart: Annotated[
        bool, Option("--heart", help="Measure and segment cardiac cines, in place of brain scans.")
    ] = False,
    force: Force = False,
    json: Json = False,
) -> None:
    """Run a whole trial on built-in virtual patients, offline."""
    _print_run(scantrial.demo(out, heart=heart, force=force, progress=True), json)


def init(
    cohort: Annotated[Path, Argument(help="A cohort's folder, from `scantrial import`.")],
    out: Annotated[Path, Option(help="The study file to write.")] = Path("study.toml"),
    target: Annotated[
        str | None, Option(help="The label to answer. By default it is lesion, or else the first.")
    ] = None,
    protocol: Annotated[
        Path | None, Option(help="The file or DICOM series of the protocol to shorten.")
    ] = None,
    force: Force = False,
) -> None:
    """Write a commented study that suits a cohort."""
    path = scantrial.init_study(cohort, out, target=target, protocol=protocol, force=force)
    command = ["scantrial", "run", str(path), "--cohort", str(cohort), "--out", "runs/first"]
    print(f"Wrote {path}. Read it, and then run:\n  {shlex.join(command)}")


def run(
    study: Annotated[
        Path, Argument(help="A study's TOML file. Or a protocol file or DICOM series, to shorten.")
    ],
    cohort: Annotated[Path, Option(help="A cohort's folder, from `scantrial import`.")],
    out: RunOutput,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only check the study, and estimate time, memory and disk.")
    ] = False,
    force: Force = False,
    json: Json = False,
    jobs: Annotated[
        int | None,
        _resource_option(help_text="How many fits run at once. By default, one per GPU or core."),
    ] = None,
    threads: Annotated[int, _resource_option(help_text="How many threads each fit uses.")] = 1,
    devices: Annotated[
        int, _resource_option(help_text="How many GPUs or processes each fit is distributed over.")
    ] = 1,
    slurm: Annotated[
        bool, _resource_option("--slurm", help_text="Run the fits as Slurm jobs.")
    ] = False,
    sbatch: Annotated[
        list[str] | None,
        _resource_option(
            help_text="An option for sbatch, such as gpus=1. Implies --slurm. May be repeated."
        ),
    ] = None,
) -> None:
    """Run or resume a study, and write its report."""
    sbatch_pairs = [assignment.partition("=") for assignment in sbatch or []]
    sbatch_options = {name: value for name, _, value in sbatch_pairs}
    options: dict[str, Any] = {
        "jobs": jobs,
        "threads": threads,
        "devices": devices,
        "slurm": sbatch_options or slurm,
        "force": force,
    }
    if dry_run:
        estimate = scantrial.dry_run(study, cohort, out, **options)
        if json:
            print_json(estimate)
        else:
            _print_estimate(estimate)
        return
    try:
        _print_run(scantrial.run(study, cohort, out, progress=True, **options), json)
    except scantrial.ArmsFailed as error:
        _print_run(error.run, json)  # The other arms still have results.
        raise


def evaluate(
    run: Annotated[Path, Argument(help="A finished run's folder.")],
    cohort: Annotated[Path, Argument(help="A cohort of other patients, with the same labels.")],
    out: RunOutput,
    subgroup: Annotated[
        list[str] | None, Option(help="A column to give results by, such as site. May be repeated.")
    ] = None,
    study: EnablingStudy = None,
    force: Force = False,
    json: Json = False,
    jobs: Annotated[int | None, _resource_option(help_text="How many arms run at once.")] = None,
) -> None:
    """Test a run's models on another cohort, with no training, and write a full report."""
    options: dict[str, Any] = {"subgroups": subgroup or (), "study": study, "jobs": jobs}
    try:
        _print_run(
            scantrial.evaluate(run, cohort, out, force=force, progress=True, **options), json
        )
    except scantrial.ArmsFailed as error:
        _print_run(error.run, json)
        raise


def status(run: Annotated[Path, Argument(help="The run's folder.")], json: Json = False) -> None:
    """Show how far a run has come."""
    run_status = scantrial.status(run)
    if json:
        print_json(run_status)
    else:
        _print_status(run_status, run)


def _print_run(finished_run: Run, json: bool) -> None:
    if json:
        print_json(finished_run.results)
        return
    print_comparison(finished_run.results)
    results = finished_run.results
    for paragraph in filter(None, (results.headline, results.answer)):
        print(f"\n{paragraph}")
    print(f"\nReport: {finished_run.report}")


def _print_status(run_status: Status, folder: Path) -> None:
    from scantrial.base.progress import format_duration

    rows, activities = [], []
    for name, arm in run_status.arms.items():
        fits = f"{arm.fits_done} of {arm.fits} fits" if arm.fits else ""
        rows.append([name, arm.state, fits, _format_percent(arm.share_done)])
        activities += [arm.error] if arm.error else arm.doing
    if rows:
        print_table(rows)
        print()
    if activities:
        print(*dict.fromkeys(activities), sep="\n", end="\n\n")  # Arms may share a step.

    percent = _format_percent(run_status.share_done)
    seconds_left = run_status.seconds_left
    time_left = f", about {format_duration(seconds_left)} left" if seconds_left else ""
    summaries = {
        "running": f"Running: {percent} done{time_left}.",
        "stopped": f"Stopped at {percent}. The same command resumes it.",
        "failed": "Some arms failed. Fix the cause, and the same command resumes the run.",
        "finished": f"Finished. Report: {folder / 'report.html'}",
    }
    print(summaries[run_status.state])


def _print_estimate(estimate: DryRun) -> None:
    from scantrial.base.progress import format_duration

    print(f"The study is valid: {estimate.fits} fits on {estimate.patients} patients.")
    print_table(
        [(arm, format_duration(seconds)) for arm, seconds in estimate.seconds_by_arm.items()]
    )

    time = f"About {format_duration(estimate.seconds)} to go on this {estimate.device.upper()}"
    memory = f"Memory: {_format_size(estimate.memory_gb)}"
    if estimate.jobs > 1:
        time += f", with {estimate.jobs} jobs at once"
        memory += f", or {_format_size(estimate.job_memory_gb)} for each job"
    if estimate.job_gpu_memory_gb:
        memory += f", and {_format_size(estimate.job_gpu_memory_gb)} on each job's GPU"
    disk = (
        f"Disk: {_format_size(estimate.disk_gb)}, with {_format_size(estimate.free_disk_gb)} free"
    )
    if estimate.disk_gb > estimate.free_disk_gb:
        disk += ". That is not enough"
    print(f"{time}.\n{memory}.\n{disk}.")


def _format_percent(fraction: float) -> str:
    """Round down, so that only what is finished reads 100%."""
    return f"{int(100 * fraction + 1e-6)}%"


def _format_size(size_gb: float) -> str:
    return f"{size_gb:,.1f} GB" if size_gb >= 1 else f"{1000 * size_gb:.0f} MB"
