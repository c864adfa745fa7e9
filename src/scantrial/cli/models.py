"""`scantrial predict`, `export` and `images`, which use a run's models."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import scantrial
from scantrial.base.errors import format_list
from scantrial.cli.options import EnablingStudy, Force, Json, add_read_options
from scantrial.cli.terminal import format_value, print_json, print_table

if TYPE_CHECKING:
    import pandas as pd

_MAX_PRINTED_NOTES = 10


@add_read_options
def predict(
    model: Annotated[Path, Argument(help="A model's folder: RUN/models/ARM.")],
    inputs: Annotated[list[Path], Argument(help="Scan files or cohorts.")],
    out: Annotated[Path, Option(help="The CSV file to write.")],
    masks: Annotated[
        Path | None, Option(help="Write the segmentations to this folder, as NIfTI.")
    ] = None,
    as_acquired: Annotated[
        bool,
        Option(
            "--as-acquired",
            help="Simulate nothing. Each scan must hold all the samples that the model reads.",
        ),
    ] = False,
    slices: Annotated[
        bool, Option("--slices", help="For a patient-level target, score each slice too.")
    ] = False,
    study: EnablingStudy = None,
    force: Force = False,
    **options: Any,
) -> None:
    """Apply a model to scans, which need no labels."""
    if study:
        scantrial.enable_external(study)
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
    # A multiclass target has a row for each class, and is counted once.
    cases = _drop_repeats(table, ["patient", "scan", "slice", "target"])
    calls = ", ".join(f"{count} {call}" for call, count in cases["call"].value_counts().items())
    print(f"Wrote {out}: {calls or f'{len(table)} rows'}.")
    if "note" in table:
        _print_abstentions(table)
    if "reason" in table:
        for reason in table["reason"].dropna().unique():
            print(f"Not assessed: {reason}", file=sys.stderr)
        raise typer.Exit(1)


def export(
    model: Annotated[
        Path,
        Argument(help="A protocol file, RUN/models/ARM, or RUN for the shortest scan that passed."),
    ],
    out: Annotated[
        Path, Option(help="The file to write: a Pulseq .seq, or a .csv of lines or coordinates.")
    ],
    force: Force = False,
    json: Json = False,
) -> None:
    """Write a protocol for the scanner, and verify it."""
    exported = scantrial.export(model, out, force=force)
    if json:
        print_json(exported)
        return
    print(f"Wrote {out}: {exported.shots} readouts a slice.")
    if exported.sequence and exported.verified:
        _print_section("Sequence", exported.sequence)
        _print_section("Verified on reading it back", exported.verified)
        print(f"\n{exported.orientation}\n{exported.caution}")


def images(
    run: Annotated[Path, Argument(help="A finished run's folder.")],
    cohort: Annotated[Path, Option(help="The cohort whose scans are imaged.")],
    out: Annotated[Path, Option(help="The folder to write the images and masks to.")],
    arm: Annotated[
        list[str] | None, Option(help="Write this arm, and not all. May be repeated.")
    ] = None,
    dicom: Annotated[bool, Option("--dicom", help="Write DICOM series, and not NIfTI.")] = False,
    study: EnablingStudy = None,
    force: Force = False,
) -> None:
    """Write each arm's images of a cohort, for other programs."""
    if study:
        scantrial.enable_external(study)
    table = scantrial.write_images(
        run, cohort, out, arms=arm or (), dicom=dicom, force=force, progress=True
    )
    print(f"Wrote {len(table)} images. {out / 'images.csv'} says whose each is.")


def _print_section(title: str, values: Mapping[str, object]) -> None:
    print(f"\n{title}:")
    print_table([(f"  {name}", format_value(value)) for name, value in values.items()])


def _print_abstentions(table: "pd.DataFrame") -> None:
    """Print each cause of abstention with its number of scans, the commonest first."""
    scans = _drop_repeats(table.dropna(subset="note"), ["patient", "scan"])
    lines = [
        f"Not fully assessed ({count} {'scan' if count == 1 else 'scans'}): {note}"
        for note, count in scans["note"].value_counts().items()
    ]
    print(format_list(lines, _MAX_PRINTED_NOTES, "\n"), file=sys.stderr)
    print("The table's note column gives the cause for each scan.", file=sys.stderr)


def _drop_repeats(table: "pd.DataFrame", key_columns: list[str]) -> "pd.DataFrame":
    """Keep one row for each key. The table need not have all of the columns."""
    return table.drop_duplicates(table.columns.intersection(key_columns))
