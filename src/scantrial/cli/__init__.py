"""The command line: parse, call the public API, show."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import scantrial
from scantrial.cli import quality, rating, runs, scanners, show
from scantrial.cli.options import Axes, Domain, Force, Json, Part, RunFolder, Units, reading

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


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
def demo(
    out: RunFolder = Path("runs/demo"),
    heart: Annotated[bool, Option("--heart", help="Measure and outline beating hearts.")] = False,
    force: Force = False,
    json: Json = False,
) -> None:
    """Run a whole trial on built-in virtual patients, offline."""
    show.run(scantrial.demo(out, heart=heart, force=force, progress=True), json)


@app.command("import")
def import_(
    source: Annotated[Path, Argument(help="A CSV manifest, or a folder of scans.")],
    out: Annotated[Path, Option(help="The cohort's folder. The same command resumes it.")],
    labels: Annotated[
        list[Path] | None, Option(help="A table of labels: your own, fastMRI+ or PI-RADS.")
    ] = None,
    force: Force = False,
    json: Json = False,
    axes: Axes = None,
    domain: Domain = None,
    part: Part = None,
    trajectory_units: Units = None,
) -> None:
    """Build a cohort from scans and their labels."""
    options = reading(axes, domain, part, trajectory_units)
    scantrial.import_cohort(source, out, labels=labels or (), force=force, progress=True, **options)
    show.contents(scantrial.inspect(out), json)


@app.command()
def inspect(
    path: Annotated[Path, Argument(help="A scan's file, a DICOM folder or a cohort.")],
    picture: Annotated[Path | None, Option(help="Draw image and k-space to this PNG.")] = None,
    force: Force = False,
    json: Json = False,
    axes: Axes = None,
    domain: Domain = None,
    part: Part = None,
    trajectory_units: Units = None,
) -> None:
    """Say what is in a file or a cohort."""
    options = reading(axes, domain, part, trajectory_units)
    show.contents(scantrial.inspect(path, picture=picture, force=force, **options), json)


@app.command()
def recon(
    path: Annotated[Path, Argument(help="A scan's file, or a DICOM folder.")],
    out: Annotated[Path, Option(help="The image to write: .npy, .nii.gz or .png.")],
    method: Annotated[
        str, Option(help="rss, espirit, single-coil, cg-sense, qpls, l1-wavelet, or a model.")
    ] = "rss",
    regularisation: Annotated[
        str | None, Option(help="A solver's weight (0.01), or auto: chosen by the quality score.")
    ] = None,
    iterations: Annotated[int | None, Option(help="A solver's steps.")] = None,
    as_acquired: Annotated[
        bool, Option("--as-acquired", help="Skip a model's own acquisition.")
    ] = False,
    maps: Annotated[Path | None, Option(help="Write the coil maps to this .npy.")] = None,
    whiten: Annotated[bool, Option("--whiten", help="Whiten by the noise scan.")] = False,
    compress: Annotated[int | None, Option(help="Keep this many virtual coils.")] = None,
    force: Force = False,
    axes: Axes = None,
    domain: Domain = None,
    part: Part = None,
    trajectory_units: Units = None,
) -> None:
    """Reconstruct a scan's image."""
    options = reading(axes, domain, part, trajectory_units)
    scantrial.reconstruct(
        path,
        method=method,
        out=out,
        maps=maps,
        whiten=whiten,
        compress=compress,
        regularisation=regularisation,
        iterations=iterations,
        as_acquired=as_acquired,
        force=force,
        **options,
    )
    print(f"Wrote {out}.")


app.command()(runs.run)
app.command()(runs.status)


@app.command()
def predict(
    model: Annotated[Path, Argument(help="A model's folder: RUN/models/ARM.")],
    inputs: Annotated[list[Path], Argument(help="Scan files or cohorts.")],
    out: Annotated[Path, Option(help="The CSV file to write.")],
    masks: Annotated[Path | None, Option(help="Write outlines to this folder, as NIfTI.")] = None,
    as_acquired: Annotated[
        bool, Option("--as-acquired", help="Require every one of the model's samples.")
    ] = False,
    slices: Annotated[
        bool, Option("--slices", help="For a finding in patients, score each slice too.")
    ] = False,
    force: Force = False,
    axes: Axes = None,
    domain: Domain = None,
    part: Part = None,
    trajectory_units: Units = None,
) -> None:
    """Apply a model to scans. Needs no labels."""
    options = reading(axes, domain, part, trajectory_units)
    table = scantrial.predict(
        model,
        *inputs,
        out=out,
        masks=masks,
        as_acquired=as_acquired,
        slices=slices,
        force=force,
        progress=True,
        **options,
    )
    show.predictions(table, out)
    if "reason" in table:
        raise typer.Exit(1)


@app.command()
def virtual(
    out: Annotated[Path, Option(help="The cohort's folder. The same command resumes it.")],
    patients: Annotated[int, Option(min=1, max=100_000)] = 60,
    healthy_share: Annotated[float, Option(min=0, max=1)] = 0.25,
    matrix: Annotated[int, Option(min=16, max=512)] = 96,
    slices: Annotated[int, Option(min=2, max=256)] = 12,
    diameter_mm: Annotated[tuple[float, float], Option(min=0.5, help="Least and most.")] = (6, 40),
    shapes: Annotated[
        Path | None, Option(help="A folder of lesion masks to take shapes from.")
    ] = None,
    seed: Annotated[int, Option(min=0)] = 0,
    force: Force = False,
    json: Json = False,
) -> None:
    """Build a cohort of virtual patients."""
    scantrial.virtual_cohort(
        out,
        patients=patients,
        healthy_share=healthy_share,
        matrix=matrix,
        slices=slices,
        seed=seed,
        diameter_mm=diameter_mm,
        shapes=shapes,
        force=force,
        progress=True,
    )
    show.contents(scantrial.inspect(out), json)


@app.command()
def hearts(
    out: Annotated[Path, Option(help="The cohort's folder. The same command resumes it.")],
    patients: Annotated[int, Option(min=1, max=100_000)] = 60,
    matrix: Annotated[int, Option(min=16, max=512)] = 64,
    slices: Annotated[int, Option(min=1, max=32)] = 3,
    frames: Annotated[int, Option(min=2, max=64)] = 8,
    seed: Annotated[int, Option(min=0)] = 0,
    force: Force = False,
    json: Json = False,
) -> None:
    """Build a cohort of virtual beating hearts."""
    size = {"patients": patients, "matrix": matrix, "slices": slices, "frames": frames}
    scantrial.virtual_hearts(out, **size, seed=seed, force=force, progress=True)
    show.contents(scantrial.inspect(out), json)


@app.command()
def export(
    model: Annotated[Path, Argument(help="RUN/models/ARM, or RUN for its frontier's winner.")],
    out: Annotated[Path, Option(help="A Pulseq .seq, or a .csv of lines or coordinates.")],
    force: Force = False,
    json: Json = False,
) -> None:
    """Write a model's scan for the scanner, and verify it."""
    show.exported(scantrial.export(model, out, force=force), out, json)


@app.command()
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
        Option(help="Arms to test in a fixed order, longest first, with commas. May be repeated."),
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


app.command()(scanners.simulate)
app.add_typer(scanners.app, name="scanner")
app.add_typer(rating.app, name="rate")
app.add_typer(quality.app, name="quality")


def main() -> None:
    """Run the command line. A user's mistake ends in a message, never a traceback."""
    # Huge pages spare large tensors most of their page faults. Torch reads this when imported.
    if sys.platform == "linux":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        app(prog_name="scantrial")
    except SystemExit as stop:
        if stop.code == 130:  # Ctrl-C
            print("Stopped. The same command resumes a run or an import.", file=sys.stderr)
        raise
    except scantrial.InputError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error}. Check the path, its permissions and the free space.")
