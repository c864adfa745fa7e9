"""`scantrial protocol`, which prints a protocol's card."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import scantrial
from scantrial.cli.options import Force, Json
from scantrial.cli.terminal import print_json


def protocol(
    source: Annotated[
        Path,
        Argument(help="A protocol file, a DICOM series, RUN/models/ARM, or RUN for its winner."),
    ],
    series: Annotated[
        str | None, Option(help="The series to read, if a DICOM folder holds several.")
    ] = None,
    stock: Annotated[
        bool, Option("--stock", help="Of a run, the shortest scan that a stock scanner can run.")
    ] = False,
    out: Annotated[
        Path | None, Option(help="Write a DICOM series' protocol to this .toml file, to edit.")
    ] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Print the settings to type into a scanner, and the scan's time."""
    card = scantrial.protocol_card(source, series=series, stock=stock, out=out, force=force)
    if json:
        print_json(card)
    else:
        print(card)
