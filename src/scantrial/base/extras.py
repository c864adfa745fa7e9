"""Heavy or rarely used libraries, which are installed only as extras."""

from importlib import import_module
from typing import Any

from scantrial.base.errors import InputError


def import_extra(module: str, extra: str) -> Any:
    """Return a module, or raise an error that names the extra which installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError:
        raise InputError(
            f"This needs {module}, which is not installed. In a clone of scantrial, run: "
            f"pip install '.[{extra}]'"
        ) from None
