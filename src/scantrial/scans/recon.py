"""From a scan's file to an image's."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np
import torch
from numpy.typing import NDArray

from scantrial.base.errors import InputError, about, suggest
from scantrial.base.files import PathLike, check_output
from scantrial.base.settings import validated
from scantrial.data import coil_arrays
from scantrial.data.formats import read_scan
from scantrial.data.formats.options import ReadOptions
from scantrial.data.formats.writing import write_npy
from scantrial.data.scan import Scan
from scantrial.device import best_device
from scantrial.protocol.compatibility import is_full_scan
from scantrial.recon.base import CineReconstruction, Reconstruction
from scantrial.recon.regularised import SOLVERS, SolverSettings
from scantrial.recon.scans import Maps, by_network, coil_maps, combined_by_maps, encoded, solved
from scantrial.recon.varnet import VarNet
from scantrial.report.images import IMAGE_SUFFIXES, write_image

if TYPE_CHECKING:
    from scantrial.models.model import Model

METHODS = ("rss", "espirit", "single-coil", *SOLVERS)


def reconstruct(
    source: Scan | PathLike,
    *,
    method: "str | Model | PathLike" = "rss",
    out: PathLike | None = None,
    maps: PathLike | None = None,
    whiten: bool = False,
    compress: int | None = None,
    regularisation: float | str | None = None,
    iterations: int | None = None,
    as_acquired: bool = False,
    force: bool = False,
    chosen: Callable[[float], object] = lambda weight: None,
    **options: Unpack[ReadOptions],
) -> NDArray[np.float32]:
    """A magnitude image (slices, contrasts, frames, rows, columns).

    Args:
        method: "rss", "espirit" and "single-coil" combine zero-filled coil images. "cg-sense",
            "qpls" and "l1-wavelet" solve for the image. A model, or its folder, first takes a full
            scan through its own acquisition, unless the scan is to be taken `as_acquired`.
        out: a `.npy`, `.nii`, `.nii.gz` or `.png` file to write it to.
        maps: a `.npy` file to write coil maps (slices, coils, rows, columns) to.
        whiten: first decorrelate the coils' noise, by the file's noise scan.
        compress: then keep this many virtual coils.
        regularisation, iterations: for the three solvers. A `regularisation` of "auto" is chosen
            with the quality score, and `chosen` is called with it.
    """
    name, model = _named(method)
    given = {"regularisation": regularisation, "iterations": iterations}
    given = {key: value for key, value in given.items() if value is not None}
    if given and name not in SOLVERS:
        raise InputError(f"Only {', '.join(SOLVERS)} take {' and '.join(given)}. Leave it out.")
    solver = model.reconstruction if model else None
    automatic = _is_automatic(regularisation)
    if name in SOLVERS:
        given |= {"kind": name} | ({"regularisation": None} if automatic else {})
        settings = validated(SolverSettings, given, name)
        solver = settings.build()
    if compress is not None and compress < 1:
        raise InputError("Compress to one coil or more.")
    inputs = [] if isinstance(source, Scan) or Path(source).is_dir() else [source]
    check_output(out, force, IMAGE_SUFFIXES, inputs)
    check_output(maps, force, (".npy",), inputs)
    if out is not None and maps is not None and Path(out).resolve() == Path(maps).resolve():
        raise InputError(f"The image and the coil maps would both be {out}. Give two names.")
    scan = source if isinstance(source, Scan) else read_scan(source, **options)
    with about("The scan" if isinstance(source, Scan) else source):
        if whiten and scan.noise is None:
            raise InputError("it has no noise scan of several coils to whiten by.")
        scan = coil_arrays.whitened(scan) if whiten else scan
        scan = coil_arrays.compressed(scan, compress) if compress else scan
        by_model = model is not None and _needs_its_protocol(model, scan, as_acquired)
        own_maps = isinstance(solver, VarNet)
        if name == "espirit" or maps is not None or (solver and not by_model and not own_maps):
            sensitivities = coil_maps(scan)
        if automatic:
            chosen(weight := _automatic(scan, sensitivities, settings))
            solver = _weighted(settings, weight)
        if model and by_model:
            frames = model.image(scan, as_acquired=as_acquired)
            image = frames.reshape(len(frames), 1, -1, *frames.shape[-2:])
        elif solver and own_maps:
            image = by_network(scan, solver, best_device())
        elif solver:
            image = solved(scan, sensitivities, solver, best_device())
        elif name == "espirit":
            image = combined_by_maps(scan, sensitivities)
        else:
            image = (coil_arrays.single_coil(scan) if name == "single-coil" else scan).image()
    if maps is not None:
        write_npy(Path(maps), scan.cropped(torch.from_numpy(sensitivities)).numpy())
    if out is not None:
        write_image(Path(out), image, scan)
    return image


def _needs_its_protocol(model: "Model", scan: Scan, as_acquired: bool) -> bool:
    """Or else its reconstruction can solve each slice and frame from whatever samples that has."""
    protocol = model.card.protocol
    simulates = is_full_scan(protocol, scan) and not as_acquired
    return simulates or protocol.is_cine or isinstance(model.reconstruction, CineReconstruction)


def _is_automatic(regularisation: float | str | None) -> bool:
    if str(regularisation).strip().lower() == "auto":
        return True
    try:
        float(regularisation or 0)
    except ValueError:
        raise InputError(
            f"The regularisation must be a number or auto, not '{regularisation}'."
        ) from None
    return False


def _weighted(settings: SolverSettings, weight: float) -> Reconstruction:
    return settings.model_copy(update={"regularisation": weight}).build()


def _automatic(scan: Scan, maps: Maps, settings: SolverSettings) -> float:
    """One weight for the scan, from three slices of its first contrast and frame."""
    from scantrial.quality.regularisation import choose_weight

    indices = sorted({scan.slices * tenths // 10 for tenths in (3, 5, 7)})
    return choose_weight(
        [encoded(scan, maps, (index, 0, 0), best_device()) for index in indices],
        lambda encoding, samples, weight: _weighted(settings, weight).solve(encoding, samples),
    )


def _named(method: "str | Model | PathLike") -> "tuple[str | None, Model | None]":
    """One of `METHODS`, or else a model."""
    if (isinstance(method, str) and not Path(method).is_dir()) or str(method).lower() in METHODS:
        name = str(method).lower().replace("_", "-")
        if name in ("modl", "varnet", "varnet-small"):
            raise InputError(
                f"{name} needs training. Run a study with it, and give RUN/models/ARM."
            )
        if name not in METHODS:
            raise InputError(f"There is no method or model '{method}'. {suggest(name, METHODS)}")
        return name, None
    from scantrial.models.model import Model  # the trial's machinery takes a while to import

    return None, method if isinstance(method, Model) else Model.load(method)
