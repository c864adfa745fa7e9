"""Options that several commands share."""

from collections.abc import Callable
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated

from typer import Option

Json = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]
EnablingStudy = Annotated[
    Path | None,
    Option(help="The study that names the model's external programs. Without it, none is run."),
]
Force = Annotated[bool, Option("--force", help="Replace the output if it already exists.")]
PageHost = Annotated[
    str, Option(help="The address to serve the page on. Anyone who can reach it can answer.")
]
PagePort = Annotated[int, Option(help="The page's port. 0 takes any free one.")]

TRAJECTORY_UNITS_HELP = "The units of a trajectory, such as cycles/fov, cycles/pixel or rad/m."
SEQ_HELP = (
    "The Pulseq file that the raw data were acquired with, for their trajectory and counters."
)
_READ_OPTION_HELP = {
    "axes": "An array's axes in order, such as slice,coil,readout,phase.",
    "domain": "What an array holds: kspace or image.",
    "part": "A .mat variable, a raw file's scan, or a DICOM series' number, contrast or name.",
    "trajectory_units": TRAJECTORY_UNITS_HELP,
    "seq": SEQ_HELP,
}


def add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace `**options` in a command's signature by the keys of `ReadOptions`, for typer."""
    *parameters, _ = signature(command).parameters.values()
    for name, help_text in _READ_OPTION_HELP.items():
        option = Option(help=help_text, rich_help_panel="Needed only if a file is ambiguous")
        annotation = Annotated[str | None, option]
        parameters.append(
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        )
    command.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
