"""The commands that use a run's models."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import scantrial
from scantrial.cli import show
from scantrial.cli.options import Force, Json, reads_files


@reads_files
def predict(
    model: Annotated[Path, Argument(help="A model's folder: RUN/models/ARM.")],
    inputs: Annotated[list[Path], Argument(help="Scan files or cohorts.")],
    out: Annotated[Path, Option(help="The CSV file to write.")],
    masks: Annotated[Path | None, Option(help="Write outlines to this folder, as NIfTI.")] = None,
    as_acquired: Annotated[
        bool, Option("--as-acquired", help="Simulate nothing, and require all the model's samples.")
    ] = False,
    slices: Annotated[
        bool, Option("--slices", help="For a finding in patients, score each slice too.")
    ] = False,
    force: Force = False,
    **options: Any,
) -> None:
    """Apply a model to scans. Needs no labels."""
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


def export(
    model: Annotated[Path, Argument(help="RUN/models/ARM, or RUN for its frontier's winner.")],
    out: Annotated[Path, Option(help="A Pulseq .seq, or a .csv of lines or coordinates.")],
    force: Force = False,
    json: Json = False,
) -> None:
    """Write a model's scan for the scanner, and verify it."""
    show.exported(scantrial.export(model, out, force=force), out, json)
