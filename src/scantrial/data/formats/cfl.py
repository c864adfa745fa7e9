"""BART's pair of `.cfl` and `.hdr` files."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from scantrial.base.errors import InputError
from scantrial.base.files import read_text
from scantrial.data.formats.arrays import scan_from_array
from scantrial.data.formats.options import ReadOptions
from scantrial.data.scan import Scan, check_size

_DIMENSIONS = {3: "coil", 5: "contrast", 10: "frame", 13: "slice"}


def read(path: Path, options: ReadOptions) -> Scan:
    lines = read_text(path.with_suffix(".hdr"), limit_mb=1).splitlines()
    size_line = next(line for line in lines if line[:1].isdigit())
    shape = [int(length) for length in size_line.split()]
    check_size(shape)
    if path.stat().st_size != 8 * math.prod(shape):
        raise InputError("its size is not the one that its .hdr gives. Write both again.")
    array = np.fromfile(path, "<c8").reshape(shape, order="F").squeeze()
    dimensions = [axis for axis, length in enumerate(shape) if length > 1]
    # A 2-D scan may lie along any two of BART's three spatial dimensions.
    spatial_dimensions = [dimension for dimension in dimensions if dimension < 3]
    spatial = dict(zip(spatial_dimensions, ("readout", "phase", "partition"), strict=False))
    axes = [(spatial | _DIMENSIONS).get(axis, "") for axis in dimensions]
    if ("" in axes or len(spatial) < 2) and not options.get("axes"):
        raise InputError(f"it uses BART's dimensions {dimensions}. Say what they are with --axes.")
    if shape[0] == 1 and len(spatial) == 2 and not options.get("domain") and _are_spokes(array):
        raise InputError(
            "it looks like spokes or spirals, whose trajectory is not in the file. Convert it to "
            "ISMRMRD with that stored or, if it is Cartesian, pass --domain kspace."
        )
    return replace(scan_from_array(array, options, axes), format="cfl")


def _are_spokes(array: np.ndarray) -> bool:
    """Return whether (readout, lines, ...) looks non-Cartesian.

    Every spoke crosses DC, so all hold much the same energy. Cartesian lines do not.
    """
    power = (np.abs(array) ** 2).sum(axis=tuple(range(2, array.ndim)))

    def flatness(profile: np.ndarray) -> float:
        return float(np.median(profile) / (profile.max() or 1))

    return flatness(power.sum(axis=1)) < 0.05 and flatness(power.sum(axis=0)) > 0.4
