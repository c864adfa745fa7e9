"""From a scan's file to an image's."""

from pathlib import Path
from typing import Unpack

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError, about, suggest
from scantrial.base.files import PathLike, check_output
from scantrial.data import coil_arrays
from scantrial.data.formats import read_scan
from scantrial.data.formats.options import ReadOptions
from scantrial.data.formats.writing import write_nifti, write_npy
from scantrial.data.scan import Scan
from scantrial.recon.direct import coil_maps, combined_by_maps

METHODS = ("rss", "espirit", "single-coil")


def reconstruct(
    source: Scan | PathLike,
    *,
    method: str = "rss",
    out: PathLike | None = None,
    maps: PathLike | None = None,
    whiten: bool = False,
    compress: int | None = None,
    force: bool = False,
    **options: Unpack[ReadOptions],
) -> NDArray[np.float32]:
    """A magnitude image (slices, contrasts, frames, rows, columns), zero-filled where unmeasured.

    Args:
        method: how coils are combined: "rss", by "espirit" maps, or as an emulated "single-coil".
        out: a `.npy`, `.nii`, `.nii.gz` or `.png` file to write it to.
        maps: a `.npy` file to write ESPIRiT maps (slices, coils, rows, columns) to.
        whiten: first decorrelate the coils' noise, by the file's noise scan.
        compress: then keep this many virtual coils.
    """
    method = method.lower()
    if method not in METHODS:
        raise InputError(f"There is no method '{method}'. {suggest(method, METHODS)}")
    if compress is not None and compress < 1:
        raise InputError("Compress to one coil or more.")
    check_output(out, force, (".npy", ".nii", ".nii.gz", ".png"))
    check_output(maps, force, (".npy",))
    scan = source if isinstance(source, Scan) else read_scan(source, **options)
    with about("The scan" if isinstance(source, Scan) else source):
        if whiten and scan.noise is None:
            raise InputError("it has no noise scan of several coils to whiten by.")
        scan = coil_arrays.whitened(scan) if whiten else scan
        scan = coil_arrays.compressed(scan, compress) if compress else scan
        if method == "espirit" or maps is not None:
            sensitivities = coil_maps(scan)
    if method == "espirit":
        image = combined_by_maps(scan, sensitivities)
    else:
        image = (coil_arrays.single_coil(scan) if method == "single-coil" else scan).image()
    if maps is not None:
        write_npy(Path(maps), sensitivities)
    if out is not None:
        _write(Path(out), image, scan)
    return image


def _write(path: Path, image: NDArray[np.float32], scan: Scan) -> None:
    if path.suffix.lower() == ".png":
        from scantrial.report.pictures import write_montage

        write_montage(path, image, scan.pixel_aspect)
    elif path.suffix.lower() == ".npy":
        write_npy(path, image)
    else:
        write_nifti(path, image, scan)
