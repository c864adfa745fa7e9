"""The commands that take a user's scans into a cohort."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import scantrial
from scantrial.cli.options import Force, Json, add_read_options
from scantrial.cli.scans import CohortOutput
from scantrial.cli.terminal import format_value, print_contents, print_json, print_table


@add_read_options
def import_(
    source: Annotated[
        Path, Argument(help="A folder of scans, such as a PACS export, or a manifest.")
    ],
    out: CohortOutput,
    labels: Annotated[
        list[Path] | None,
        Option(help="A CSV or Excel table: your own, fastMRI+ or PI-RADS. May be repeated."),
    ] = None,
    series: Annotated[
        list[str] | None,
        Option(
            help="The DICOM or BIDS series to import: a contrast such as flair, or words of its "
            "description or sequence. Repeat it for several contrasts."
        ),
    ] = None,
    segment: Annotated[
        list[str] | None,
        Option(help="The structure to read from SEG, RTSTRUCT or Slicer masks. May be repeated."),
    ] = None,
    keep_column: Annotated[
        list[str] | None,
        Option(help="Store this column although it is not clearly a target. May be repeated."),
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
        series=series or (),
        segments=segment or (),
        keep_columns=keep_column or (),
        force=force,
        progress=True,
        **options,
    )
    print_contents(scantrial.inspect(out), json)


def series(
    folder: Annotated[Path, Argument(help="A DICOM export.")],
    pseudonyms: Annotated[
        bool, Option("--pseudonyms", help="Also show what a cohort calls each patient ID.")
    ] = False,
    json: Json = False,
) -> None:
    """List the kinds of series in a DICOM export, to choose from with import --series."""
    contents = scantrial.list_series(folder, pseudonyms=pseudonyms)
    if json:
        print_json(contents)
        return
    rows = [kind.model_dump() for kind in contents.series]
    print_table([list(rows[0]), *([format_value(cell) for cell in row.values()] for row in rows)])
    print(f"\nDICOM segmentations and structure sets: {contents.masks}")
    if contents.pseudonyms:
        print()
        print_table([("patient ID", "pseudonym"), *contents.pseudonyms.items()])
