"""Finding the Python function or module that a study names."""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import util
from pathlib import Path
from typing import Any

from scantrial.base.errors import InputError
from scantrial.base.files import digest, expand_home

Function = Callable[..., Any]
_REGISTERED: dict[str, Function] = {}


def register_function(name: str, function: Function) -> None:
    """Let a study say `{ kind = "external", function = NAME }`, as a reader or a reconstruction.

    Args:
        name: what the study calls it.
        function: `function(voxels, affine)` gets a float32 array (contrasts, x, y, z) and the
            (4, 4) affine to RAS in mm. It returns an array (x, y, z) or (channels, x, y, z). A
            `torch.nn.Module` gets a tensor (1, contrasts, x, y, z) alone, and is never trained.

    Example:
        >>> register_function("bright", lambda voxels, affine: voxels[0] > 0.8 * voxels.max())
    """
    _REGISTERED[name] = function


def registered_function(name: str) -> Function | None:
    return _REGISTERED.get(name)


def file_of(name: str, folder: Path) -> Path | None:
    """Return the file that "FILE.py:NAME" names, or None for any other kind of name."""
    place = name.rpartition(":")[0]
    return folder / expand_home(place) if place.endswith(".py") else None


def import_function(name: str, folder: Path) -> Function:
    """Import "FILE.py:NAME" or "PACKAGE.MODULE:NAME". Both are looked for from `folder`."""
    if ":" not in name:
        raise InputError(
            'it is unknown. Write "FILE.py:NAME" or "MODULE:NAME", or call '
            "scantrial.register_function first."
        )
    file = file_of(name, folder)
    if file is None:
        with importing_from(folder):
            return pkgutil.resolve_name(name)
    spec = util.spec_from_file_location(f"_scantrial_{digest(str(file))}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    with importing_from(file.parent):
        # Python's cached bytecode could outlive an edit that was made within the same second.
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return getattr(module, name.rpartition(":")[2])


@contextmanager
def importing_from(folder: Path) -> Iterator[None]:
    """Let the user's code import its neighbours in a folder."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
