"""The command line. Each command parses its arguments, calls the public API and prints the result.

Nothing heavy is imported at the top of these modules, so that `--help` does not wait for torch.
"""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer
from typer import Option

import scantrial
from scantrial.cli import (
    cohorts,
    comparison,
    models,
    protocols,
    quality,
    rating,
    runs,
    scanners,
    scans,
    serving,
)
from scantrial.cli.help import App

_CTRL_C_EXIT_CODE = 130

app = App(add_completion=False, pretty_exceptions_enable=False)


def _add_commands(panel: str, *commands: Callable[..., None]) -> None:
    for command in commands:
        app.command(command.__name__.rstrip("_"), rich_help_panel=panel)(command)


_add_commands("Trials", runs.demo, runs.init, runs.run, runs.status)
_add_commands("Trials", runs.evaluate, comparison.compare)
_add_commands("Scans and cohorts", cohorts.import_, cohorts.series, scans.inspect, scans.recon)
_add_commands("Scans and cohorts", scans.virtual, scans.hearts, scans.insert)
_add_commands("Protocols and scanners", protocols.protocol, scanners.simulate)
_add_commands("Using a model", models.predict, models.export, models.images)
_add_commands("Using a model", serving.serve, serving.send)
app.add_typer(scanners.app, name="scanner", rich_help_panel="Protocols and scanners")
app.add_typer(quality.app, name="quality", rich_help_panel="Judging images")
app.add_typer(rating.app, name="rate", rich_help_panel="Judging images")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(scantrial.__version__)
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """How short and how cheap can this MRI scan be and still find the disease?"""


def main() -> None:
    """Run the command line. A user's mistake ends in a message, never in a traceback."""
    # Huge pages spare large tensors most of their page faults. Torch reads this when imported.
    if sys.platform == "linux":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Full garbage collections of torch's objects, at import and at exit, take a fifth of the
    # start-up time. The first line makes them rare, and the second skips the one at exit.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="scantrial")
    except SystemExit as stop:
        if stop.code == _CTRL_C_EXIT_CODE:
            print("Stopped. The same command resumes a run or an import.", file=sys.stderr)
        raise
    except scantrial.InputError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error}. Check the path, its permissions and the free space.")
