"""Options that several commands share."""

from collections.abc import Callable
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated

from typer import Option

Json = Annotated[bool, Option("--json", help="Print only JSON.")]
Force = Annotated[bool, Option("--force", help="Replace what is already there.")]
RunFolder = Annotated[Path, Option(help="The run's folder. The same command resumes it.")]
CohortFolder = Annotated[Path, Option(help="The cohort's folder. The same command resumes it.")]
UNITS = "cycles/fov, cycles/pixel, rad/m, ..."
_READ_OPTIONS = {
    "axes": "An array's axes, as slice,coil,readout,phase.",
    "domain": "kspace or image.",
    "part": "A .mat variable, or a DICOM series number.",
    "trajectory_units": UNITS,
}


def reads_files(command: Callable[..., None]) -> Callable[..., None]:
    """Spell out a command's `**options` as `ReadOptions`, for typer to offer."""
    *parameters, _ = signature(command).parameters.values()
    for name, words in _READ_OPTIONS.items():
        option = Option(help=words, rich_help_panel="Only where a file is ambiguous")
        kind = Annotated[str | None, option]
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind))
    command.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {own.name: own.annotation for own in parameters}
    return command
