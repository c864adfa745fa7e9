"""`scantrial simulate` and `scanner fit`, which simulate another scanner."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import scantrial
from scantrial.cli.help import App
from scantrial.cli.options import Force, Json, add_read_options
from scantrial.cli.terminal import print_json, print_table

if TYPE_CHECKING:
    from scantrial.report.scanner_fit import ScannerFit

app = App(help="Describe a real scanner, so that it can be simulated.")


@add_read_options
def simulate(
    source: Annotated[Path, Argument(help="A scan's file, a DICOM folder or a cohort.")],
    scanner: Annotated[
        str,
        Option(help="A preset (64mT, 0.3T, 0.55T, 1.5T, 3T or 64mT-paper), or a scanner's file."),
    ],
    out: Annotated[
        Path, Option(help="The .nii.gz, .npy or .png file to write, or a folder for a cohort.")
    ],
    mask: Annotated[
        Path | None, Option(help="A segmentation to resample too. It is written beside --out.")
    ] = None,
    seed: Annotated[int, Option(help="The random seed of the noise.")] = 0,
    noise: Annotated[bool, Option(help="Add the scanner's noise.")] = True,
    force: Force = False,
    **options: Any,
) -> None:
    """Simulate how a scan or a cohort would look on another scanner."""
    simulated = scantrial.simulate(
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
    if isinstance(simulated, scantrial.Scan) and simulated.voxel_mm:
        voxel = " x ".join(f"{size_mm:.2f}" for size_mm in simulated.voxel_mm)
        print(f"Wrote {out}, with voxels of {voxel} mm.")
    else:
        print(f"Wrote {out}.")


@app.command()
def fit(
    pairs: Annotated[
        Path, Argument(help="A CSV file with the columns patient, high_field and low_field.")
    ],
    out: Annotated[
        Path, Option(help="The .toml file to write. A page of checks is written beside it.")
    ],
    kind: Annotated[
        str, Option(help="The kind of simulation to fit: empirical, physical or paper.")
    ] = "empirical",
    base: Annotated[str | None, Option(help="A preset to take gradients and timing from.")] = None,
    keep_poor: Annotated[
        bool, Option("--keep-poor", help="Save the scanner even if its fit is judged poor.")
    ] = False,
    force: Force = False,
    json: Json = False,
) -> None:
    """Fit a scanner to scans of the same patients at high and low field, and judge the fit."""
    show = print_json if json else _print_fit
    try:
        fitted = scantrial.fit_scanner(
            pairs, out, kind=kind, base=base, keep_poor=keep_poor, force=force, progress=True
        )
    except scantrial.PoorFit as error:
        show(error.fit)
        raise
    show(fitted)
    if not json:
        print(f"\nWrote {out}. Check the registration in {fitted.page}.")


def _print_fit(fitted: "ScannerFit") -> None:
    agreement = fitted.agreement
    entropies = (agreement.entropy_high, agreement.entropy_simulated, agreement.entropy_real)
    distances_db = (agreement.spectrum_db_high, agreement.spectrum_db_simulated, 0)
    correlations = (f"{agreement.correlation_of_blur:.3f} blurred", f"{agreement.correlation:.3f}")
    print("With each patient left out:" if fitted.left_out else "On the one patient fitted:")
    print_table(
        [
            ["", "high field", "simulated", "real"],
            ["gradient entropy, bits", *(f"{entropy:.2f}" for entropy in entropies)],
            ["spectrum's distance, dB", *(f"{distance:.1f}" for distance in distances_db)],
            ["correlation", *correlations, ""],
        ]
    )
    print(f"\nThe fit is {fitted.verdict}.")
    for check in fitted.checks:
        print(f"  {check.name}, {check.verdict}: {check.reason}")
    for pair in fitted.pairs:
        if reasons := [check.reason for check in pair.checks if check.verdict != "good"]:
            print(f"  Row {pair.row}, {pair.verdict}: {' '.join(reasons)}")
