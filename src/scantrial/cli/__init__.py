"""The command line: parse, call the public API, show."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import scantrial
from scantrial.cli import show

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Json = Annotated[bool, Option("--json", help="Print only JSON.")]
Force = Annotated[bool, Option("--force", help="Replace what is already there.")]
RunFolder = Annotated[Path, Option(help="The run's folder. The same command resumes it.")]


def _version(asked: bool) -> None:
    if asked:
        print(scantrial.__version__)
        raise typer.Exit


@app.callback()
def _scantrial(
    version: Annotated[
        bool, Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """How short and how cheap can this MRI scan be and still find the disease?"""


@app.command()
def demo(out: RunFolder = Path("runs/demo"), force: Force = False, json: Json = False) -> None:
    """Run a whole trial on built-in virtual patients, offline."""
    show.run(scantrial.demo(out, force=force, progress=True), json)


@app.command("import")
def import_(
    source: Annotated[Path, Argument(help="A CSV manifest, or a folder that holds one.")],
    out: Annotated[Path, Option(help="The cohort's folder. The same command resumes it.")],
    slice_labels: Annotated[
        Path | None, Option(help="A table of patient, slice and a column for each target.")
    ] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Build a cohort from scans and their labels."""
    scantrial.import_cohort(source, out, slice_labels=slice_labels, force=force, progress=True)
    show.contents(scantrial.inspect(out), json)


@app.command()
def inspect(
    path: Annotated[Path, Argument(help="A scan's file, or a cohort.")], json: Json = False
) -> None:
    """Say what is in a file or a cohort."""
    show.contents(scantrial.inspect(path), json)


@app.command()
def run(
    study: Annotated[Path, Argument(help="The study's TOML file.")],
    cohort: Annotated[Path, Option(help="A folder made by `import`.")],
    out: RunFolder,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only check, and estimate the time.")
    ] = False,
    force: Force = False,
    json: Json = False,
) -> None:
    """Run or resume a study, and write its report."""
    if dry_run:
        show.dry_run(scantrial.dry_run(study, cohort, out), json)
    else:
        show.run(scantrial.run(study, cohort, out, force=force, progress=True), json)


@app.command()
def predict(
    model: Annotated[Path, Argument(help="A model's folder: RUN/models/ARM.")],
    inputs: Annotated[list[Path], Argument(help="Scan files or cohorts.")],
    out: Annotated[Path, Option(help="The CSV file to write.")],
    as_acquired: Annotated[
        bool, Option("--as-acquired", help="Require every one of the model's lines.")
    ] = False,
    force: Force = False,
) -> None:
    """Apply a model to scans. Needs no labels."""
    table = scantrial.predict(
        model, *inputs, out=out, as_acquired=as_acquired, force=force, progress=True
    )
    show.predictions(table, out)
    if "reason" in table:
        raise typer.Exit(1)


@app.command()
def compare(
    predictions: Annotated[Path, Argument(help="A CSV of arm, patient, truth and score.")],
    reference: Annotated[str, Option(help="The arm to compare the others with.")],
    margin: Annotated[float, Option(help="The loss of AUROC that would not matter.")] = 0.02,
    small_lesion_mm2: Annotated[float, Option(help="Lesions under this are small.")] = 400,
    prevalence: Annotated[float | None, Option(help="Give PPV and NPV at this.")] = None,
    json: Json = False,
) -> None:
    """Compute the statistics alone, on anyone's predictions."""
    comparison = scantrial.compare(
        predictions,
        reference=reference,
        margin=margin,
        small_lesion_mm2=small_lesion_mm2,
        prevalence=prevalence,
    )
    show.comparison(comparison, json)


def main() -> None:
    """Run the command line. A user's mistake ends in a message, never a traceback."""
    # Huge pages spare large tensors most of their page faults. Torch reads this when imported.
    if sys.platform == "linux":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        app(prog_name="scantrial")
    except scantrial.InputError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error}. Check the path, its permissions and the free space.")
