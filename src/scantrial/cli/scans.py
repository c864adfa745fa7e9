"""The commands that build virtual cohorts, and that inspect and reconstruct scans."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import scantrial
from scantrial.cli.options import EnablingStudy, Force, Json, add_read_options
from scantrial.cli.terminal import print_contents

CohortOutput = Annotated[
    Path, Option(help="The folder to write the cohort to. The same command resumes if stopped.")
]
PatientCount = Annotated[int, Option(min=1, max=100_000, help="How many patients to make.")]
Matrix = Annotated[int, Option(min=16, max=512, help="The pixels along each side of a slice.")]
Seed = Annotated[int, Option(min=0, help="The random seed. The same seed gives the same cohort.")]


@add_read_options
def inspect(
    path: Annotated[Path, Argument(help="A scan's file, a DICOM folder or a cohort.")],
    picture: Annotated[
        Path | None, Option(help="Draw the image and its k-space to this PNG file.")
    ] = None,
    force: Force = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Describe what is in a scan's file or a cohort."""
    print_contents(scantrial.inspect(path, picture=picture, force=force, **options), json)


@add_read_options
def recon(
    path: Annotated[Path, Argument(help="A scan's file, or a DICOM folder.")],
    out: Annotated[Path, Option(help="The image to write: .npy, .nii.gz or .png.")],
    method: Annotated[
        str,
        Option(
            help="rss, espirit, single-coil, cg-sense, qpls, l1-wavelet, or a model's folder. "
            "auto unfolds an accelerated scan by cg-sense, and is otherwise rss."
        ),
    ] = "auto",
    regularisation: Annotated[
        str | None,
        Option(
            help="A solver's regularisation weight, such as 0.01, or auto to choose it by the "
            "quality score."
        ),
    ] = None,
    iterations: Annotated[int | None, Option(help="How many iterations a solver takes.")] = None,
    as_acquired: Annotated[
        bool,
        Option(
            "--as-acquired", help="Give a model the scan as it is, without simulating its protocol."
        ),
    ] = False,
    maps: Annotated[Path | None, Option(help="Write the coil maps to this .npy file.")] = None,
    whiten: Annotated[
        bool, Option("--whiten", help="Decorrelate the coils' noise, using the file's noise scan.")
    ] = False,
    compress: Annotated[int | None, Option(help="Compress to this many virtual coils.")] = None,
    study: EnablingStudy = None,
    force: Force = False,
    **options: Any,
) -> None:
    """Reconstruct a scan's image."""
    if study:
        scantrial.enable_external(study)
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
        notify=print,
        **options,
    )
    print(f"Wrote {out}.")


def virtual(
    out: CohortOutput,
    patients: PatientCount = 60,
    healthy_share: Annotated[
        float, Option(min=0, max=1, help="The fraction of patients with no lesion.")
    ] = 0.25,
    matrix: Matrix = 96,
    slices: Annotated[int, Option(min=2, max=256, help="How many slices each scan has.")] = 12,
    diameter_mm: Annotated[
        tuple[float, float], Option(min=0.5, help="The smallest and the largest lesion diameter.")
    ] = (6, 40),
    shapes: Annotated[
        Path | None, Option(help="A folder of lesion masks to take the lesions' shapes from.")
    ] = None,
    seed: Seed = 0,
    force: Force = False,
    json: Json = False,
) -> None:
    """Build a cohort of virtual brain scans with lesions."""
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
    print_contents(scantrial.inspect(out), json)


def hearts(
    out: CohortOutput,
    patients: PatientCount = 60,
    matrix: Matrix = 64,
    slices: Annotated[int, Option(min=1, max=32, help="How many slices each scan has.")] = 3,
    frames: Annotated[int, Option(min=2, max=64, help="How many frames each cine has.")] = 8,
    seed: Seed = 0,
    force: Force = False,
    json: Json = False,
) -> None:
    """Build a cohort of virtual cardiac cines."""
    size = {"patients": patients, "matrix": matrix, "slices": slices, "frames": frames}
    scantrial.virtual_hearts(out, **size, seed=seed, force=force, progress=True)
    print_contents(scantrial.inspect(out), json)


def insert(
    cohort: Annotated[Path, Argument(help="A cohort with lesion-free scans or slices.")],
    out: CohortOutput,
    diameter_mm: Annotated[
        tuple[float, float] | None, Option(help="The smallest and largest lesion. By default 3 10.")
    ] = None,
    contrast: Annotated[
        tuple[float, float] | None,
        Option(help="The range of the fraction by which a lesion is brighter. By default 0.4 0.8."),
    ] = None,
    contrast_scale: Annotated[
        list[float] | None,
        Option(help="How strongly a contrast shows a lesion. Repeat it for each of the scans'."),
    ] = None,
    shapes: Annotated[
        Path | None, Option(help="A folder of lesion masks to take the lesions' shapes from.")
    ] = None,
    lesions_per_cm: Annotated[
        float | None, Option(help="Lesions for each centimetre of the stack. By default 0.5.")
    ] = None,
    healthy_share: Annotated[
        float | None, Option(help="The fraction of scans that get only shams. By default 0.25.")
    ] = None,
    copies: Annotated[int | None, Option(help="Use each scan this often.")] = None,
    within: Annotated[
        list[int] | None,
        Option(help="The masks' value for the tissue to insert into. May be repeated."),
    ] = None,
    seed: Seed = 0,
    force: Force = False,
    json: Json = False,
) -> None:
    """Build a cohort by inserting lesions into lesion-free scans."""
    options = {
        "diameter_mm": diameter_mm,
        "contrast": contrast,
        "contrast_scales": contrast_scale,
        "shapes": shapes,
        "lesions_per_cm": lesions_per_cm,
        "healthy_share": healthy_share,
        "copies": copies,
        "within": within,
    }
    stated = {key: value for key, value in options.items() if value is not None}
    scantrial.insert_lesions(cohort, out, seed=seed, force=force, progress=True, **stated)
    print_contents(scantrial.inspect(out), json)
