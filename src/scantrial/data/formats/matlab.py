"""MATLAB's `.mat` of any version, and so CMRxRecon."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
from scipy import io

from scantrial.base.errors import InputError, format_list, suggest
from scantrial.data.formats.arrays import scan_from_array
from scantrial.data.formats.options import ReadOptions
from scantrial.data.scan import Scan, check_size

_NOT_NUMBERS = ("char", "cell", "struct", "logical", "sparse", "object", "function")
_CMRXRECON_FILE = re.compile(
    r"(cine|lge|aorta)_(sax|lax|lvot|rvot|ot|sag|tra)\w*|T[12]s?(map\w*|rho|w)|perfusion|tagging"
    r"|flow2d|blackblood"
)


def read(path: Path, options: ReadOptions) -> Scan:
    if not h5py.is_hdf5(path):
        shapes = {name: shape for name, shape, kind in io.whosmat(path) if kind not in _NOT_NUMBERS}
        name = _choose_variable(shapes, options.get("part"))
        array = io.loadmat(path, variable_names=[name])[name]
    else:  # version 7.3
        with h5py.File(path, "r") as file:
            shapes = {name: item.shape for name, item in file.items() if hasattr(item, "shape")}
            name = _choose_variable(shapes, options.get("part"))
            stored = file[name]
            if stored.dtype.names:
                parts = stored.astype([("real", "f4"), ("imag", "f4")])[()]
                array = parts.view(np.complex64).T  # HDF5 lists MATLAB's axes backwards
            else:
                array = stored[()].T
    axes = _cmrxrecon_axes(path, name, array.ndim)
    return replace(scan_from_array(array, options, axes), format="cmrxrecon" if axes else "mat")


def _choose_variable(shapes: Mapping[str, tuple[int, ...]], chosen: str | None) -> str:
    """Return the name that the user chose, or else that of the one array that can be a scan."""
    if chosen is None:
        # A scan has at least two axes of four or more samples.
        arrays = [name for name, shape in shapes.items() if sorted((1, 1, *shape))[-2] >= 4]
        named_as_kspace = [name for name in arrays if re.match("ksp|kdata|kus$", name.lower())]
        candidates = named_as_kspace or arrays
        if len(candidates) != 1:
            sizes = [f"{name} ({math.prod(shape):,} values)" for name, shape in shapes.items()]
            raise InputError(
                f"it holds {format_list(sizes) or 'no array'}. Name the variable with --part."
            )
        chosen = candidates[0]
    elif chosen not in shapes:
        raise InputError(f"it has no array '{chosen}'. {suggest(chosen, shapes)}")
    check_size(shapes[chosen])
    return chosen


def _cmrxrecon_axes(path: Path, name: str, ndim: int) -> list[str] | None:
    """Return the axes in MATLAB's order, if this is one of CMRxRecon's variables."""
    if re.fullmatch(r"kspace_single_(full|sub\d+)", name):
        return ["readout", "phase", "slice", "frame"][:ndim]
    # Since 2025 it is plain `kspace`, as anyone's may be, so the file's name must tell.
    is_of_2025 = name == "kspace" and _CMRXRECON_FILE.fullmatch(path.stem)
    if is_of_2025 or re.fullmatch(r"kspace_(full|sub\d+)|kus", name):
        return ["readout", "phase", "coil", "slice", "frame"][:ndim]
    return None
