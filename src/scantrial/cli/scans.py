"""The commands for scans and cohorts."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import scantrial
from scantrial.cli import show
from scantrial.cli.options import CohortFolder, Force, Json, reads_files


@reads_files
def import_(
    source: Annotated[Path, Argument(help="A CSV manifest, or a folder of scans.")],
    out: CohortFolder,
    labels: Annotated[
        list[Path] | None, Option(help="A table of labels: your own, fastMRI+ or PI-RADS.")
    ] = None,
    keep_column: Annotated[
        list[str] | None,
        Option(help="Store this column although it is not plainly a target. Repeatable."),
    ] = None,
    force: Force = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Build a cohort from scans and their labels."""
    scantrial.import_cohort(
        source,
        out,
        labels=labels or (),
        keep_columns=keep_column or (),
        force=force,
        progress=True,
        **options,
    )
    show.contents(scantrial.inspect(out), json)


@reads_files
def inspect(
    path: Annotated[Path, Argument(help="A scan's file, a DICOM folder or a cohort.")],
    picture: Annotated[Path | None, Option(help="Draw image and k-space to this PNG.")] = None,
    force: Force = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Say what is in a file or a cohort."""
    show.contents(scantrial.inspect(path, picture=picture, force=force, **options), json)


@reads_files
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
    **options: Any,
) -> None:
    """Reconstruct a scan's image."""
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
        chosen=lambda weight: print(f"Chose --regularisation {weight:g}."),
        **options,
    )
    print(f"Wrote {out}.")


def virtual(
    out: CohortFolder,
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


def hearts(
    out: CohortFolder,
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
