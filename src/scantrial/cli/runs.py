"""The commands for trials: running, following and comparing."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import scantrial
from scantrial.cli import show
from scantrial.cli.options import Force, Json, RunFolder

if TYPE_CHECKING:
    from scantrial.trial.dry_run import DryRun

_WHERE = "Where it runs"


def demo(
    out: RunFolder = Path("runs/demo"),
    heart: Annotated[bool, Option("--heart", help="Measure and outline beating hearts.")] = False,
    force: Force = False,
    json: Json = False,
) -> None:
    """Run a whole trial on built-in virtual patients, offline."""
    show.run(scantrial.demo(out, heart=heart, force=force, progress=True), json)


def run(
    study: Annotated[Path, Argument(help="The study's TOML file.")],
    cohort: Annotated[Path, Option(help="A folder made by `import`.")],
    out: RunFolder,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only check, and estimate time, memory and disk.")
    ] = False,
    force: Force = False,
    json: Json = False,
    jobs: Annotated[
        int | None,
        Option(help="Fits at once. By default, one for each GPU or core.", rich_help_panel=_WHERE),
    ] = None,
    threads: Annotated[int, Option(help="Threads for each fit.", rich_help_panel=_WHERE)] = 1,
    devices: Annotated[
        int, Option(help="GPUs or processes that share each fit.", rich_help_panel=_WHERE)
    ] = 1,
    slurm: Annotated[
        bool, Option("--slurm", help="Run the fits as Slurm jobs.", rich_help_panel=_WHERE)
    ] = False,
    sbatch: Annotated[
        list[str] | None,
        Option(
            help="An option of sbatch, as in gpus=1. Implies --slurm. May be repeated.",
            rich_help_panel=_WHERE,
        ),
    ] = None,
) -> None:
    """Run or resume a study, and write its report."""
    cluster = {key: value for key, _, value in (own.partition("=") for own in sbatch or [])}
    where: dict[str, Any] = {"jobs": jobs, "threads": threads, "devices": devices}
    where |= {"slurm": cluster or slurm, "force": force}
    if dry_run:
        _show_estimate(scantrial.dry_run(study, cohort, out, **where), json)
        return
    try:
        show.run(scantrial.run(study, cohort, out, progress=True, **where), json)
    except scantrial.ArmsFailed as error:
        show.run(error.run, json)
        raise


def status(run: Annotated[Path, Argument(help="The run's folder.")], json: Json = False) -> None:
    """Show how far a run has come."""
    from scantrial.base.progress import duration

    found = scantrial.status(run)
    if json:
        print(found.model_dump_json(indent=1))
        return
    rows = [
        [
            name,
            arm.state,
            f"{arm.fits_done} of {arm.fits} fits" if arm.fits else "",
            _percent(arm.share_done),
        ]
        for name, arm in found.arms.items()
    ]
    show.columns(rows)
    said = (
        line for arm in found.arms.values() for line in ([arm.error] if arm.error else arm.doing)
    )
    if lines := list(dict.fromkeys(said)):
        print("", *lines, sep="\n")
    left = f", about {duration(found.seconds_left)} left" if found.seconds_left else ""
    summary = {
        "running": f"Running: {_percent(found.share_done)} done{left}.",
        "stopped": f"Stopped at {_percent(found.share_done)}. The same command resumes it.",
        "failed": "Some arms failed. Put the cause right, and the same command resumes it.",
        "finished": f"Finished. Report: {run / 'report.html'}",
    }
    print("\n" * bool(rows) + summary[found.state])


def compare(
    predictions: Annotated[Path, Argument(help="A CSV of arm, patient, truth and score.")],
    reference: Annotated[str, Option(help="The arm to compare the others with.")],
    margin: Annotated[float, Option(help="The loss of AUROC that would not matter.")] = 0.02,
    small_lesion_mm2: Annotated[float, Option(help="Lesions under this are small.")] = 400,
    prevalence: Annotated[float | None, Option(help="Give PPV and NPV at this.")] = None,
    margin_db: Annotated[float, Option(help="The loss of PSNR that would not matter.")] = 1,
    margin_of: Annotated[
        list[str] | None,
        Option(help="TARGET=MARGIN for a number, a class or an outline. May be repeated."),
    ] = None,
    in_order: Annotated[
        list[str] | None,
        Option(
            help="Arms to test in a fixed order, longest first, with commas. May be repeated. "
            "A run's table holds its own order."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Compute the statistics alone, on anyone's predictions."""
    try:
        pairs = (own.rpartition("=") for own in margin_of or [])
        margins = {target.strip(): float(value) for target, _, value in pairs}
    except ValueError:
        raise scantrial.InputError("Write --margin-of as in lv_ef_percent=2.5.") from None
    comparison = scantrial.compare(
        predictions,
        reference=reference,
        margin=margin,
        small_lesion_mm2=small_lesion_mm2,
        prevalence=prevalence,
        margin_db=margin_db,
        margins=margins,
        in_order={own: [arm.strip() for arm in own.split(",")] for own in in_order or []},
    )
    show.comparison(comparison, json)


def _percent(share: float) -> str:
    return f"{int(100 * share + 1e-6)}%"


def _show_estimate(estimate: DryRun, json: bool) -> None:
    from scantrial.base.progress import duration

    if json:
        print(estimate.model_dump_json(indent=1))
        return
    print(f"The study is valid: {estimate.fits} fits on {estimate.patients} patients.")
    show.columns([(arm, duration(seconds)) for arm, seconds in estimate.seconds_by_arm.items()])
    at_once = f", with {estimate.jobs} jobs at once" if estimate.jobs > 1 else ""
    print(f"About {duration(estimate.seconds)} to go on this {estimate.device.upper()}{at_once}.")
    each = f", or {_size(estimate.job_memory_gb)} for each job" if estimate.jobs > 1 else ""
    if estimate.job_gpu_memory_gb:
        each += f", and {_size(estimate.job_gpu_memory_gb)} on each job's GPU"
    print(f"Memory: {_size(estimate.memory_gb)}{each}.")
    short = " That is not enough." * (estimate.disk_gb > estimate.free_disk_gb)
    print(f"Disk: {_size(estimate.disk_gb)}, with {_size(estimate.free_disk_gb)} free.{short}")


def _size(gb: float) -> str:
    return f"{gb:,.1f} GB" if gb >= 1 else f"{1000 * gb:.0f} MB"
