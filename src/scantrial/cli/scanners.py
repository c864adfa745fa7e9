"""`scantrial simulate` and `scantrial scanner`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import scantrial
from scantrial.cli import show
from scantrial.cli.options import Force, Json, reads_files

app = typer.Typer(no_args_is_help=True, help="Make a scanner's file.")


@reads_files
def simulate(
    source: Annotated[Path, Argument(help="A scan's file, a DICOM folder or a cohort.")],
    scanner: Annotated[
        str, Option(help="64mT, 0.3T, 0.55T, 1.5T, 3T, 64mT-paper, or a scanner's file.")
    ],
    out: Annotated[Path, Option(help="A .nii.gz, .npy or .png; for a cohort, a folder.")],
    mask: Annotated[Path | None, Option(help="Outlines to carry along, beside --out.")] = None,
    seed: Annotated[int, Option(help="Another seed gives other noise.")] = 0,
    noise: Annotated[bool, Option(help="Add the scanner's noise.")] = True,
    force: Force = False,
    **options: Any,
) -> None:
    """Show a scan or a cohort as another scanner would have."""
    made = scantrial.simulate(
        source,
        scanner,
        out,
        mask=mask,
        seed=seed,
        noise=noise,
        force=force,
        progress=True,
        **options,
    )
    voxel_mm = made.voxel_mm if isinstance(made, scantrial.Scan) else None
    size = f", with voxels of {' x '.join(f'{mm:.2f}' for mm in voxel_mm)} mm" if voxel_mm else ""
    print(f"Wrote {out}{size}.")


@app.command("fit")
def fit_scanner(
    pairs: Annotated[Path, Argument(help="A CSV of patient, high_field and low_field.")],
    out: Annotated[Path, Option(help="The .toml to write. A page of checks goes beside it.")],
    kind: Annotated[str, Option(help="empirical, physical or paper.")] = "empirical",
    base: Annotated[str | None, Option(help="A preset to take gradients and timing from.")] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Fit a scanner to scans of the same patients at high and low field."""
    found = scantrial.fit_scanner(pairs, out, kind=kind, base=base, force=force, progress=True)
    show.scanner_fit(found, out, json)
