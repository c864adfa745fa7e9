"""Reconstructs a scan's image. This is `scantrial recon`.

Models and the quality gate are slow to import, so they are imported only when they are used.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np
import torch
from numpy.typing import NDArray

from scantrial.base.errors import InputError, prefix_errors, suggest
from scantrial.base.files import PathLike, check_output
from scantrial.base.settings import validate_settings
from scantrial.data import coil_arrays
from scantrial.data.formats import read_scan
from scantrial.data.formats.options import ReadOptions
from scantrial.data.formats.writers import write_npy
from scantrial.data.scan import Scan
from scantrial.device import best_device
from scantrial.protocol.compatibility import is_full_scan
from scantrial.recon.base import CineReconstruction, Reconstruction
from scantrial.recon.external import ExternalReconstruction
from scantrial.recon.regularised import SOLVERS, SolverSettings
from scantrial.recon.scans import (
    Maps,
    coil_maps,
    combine_coils,
    encode_slice,
    is_undersampled,
    reconstruct_with_network,
    reconstruct_with_solver,
    restore_slices,
)
from scantrial.recon.varnet import VarNet
from scantrial.report.images import IMAGE_SUFFIXES, write_image

if TYPE_CHECKING:
    from scantrial.models.model import Model

_UNFOLDING_METHOD = "cg-sense"
_METHODS = ("auto", "rss", "espirit", "single-coil", *SOLVERS)
_TRAINED_METHODS = ("modl", "varnet", "varnet-small")


def reconstruct(
    source: Scan | PathLike,
    *,
    method: str | Model | PathLike = "auto",
    out: PathLike | None = None,
    maps: PathLike | None = None,
    whiten: bool = False,
    compress: int | None = None,
    regularisation: float | str | None = None,
    iterations: int | None = None,
    as_acquired: bool = False,
    force: bool = False,
    chosen: Callable[[float], object] = lambda weight: None,
    notify: Callable[[str], object] = lambda note: None,
    **options: Unpack[ReadOptions],
) -> NDArray[np.float32]:
    """Return a scan's magnitude image (slices, contrasts, frames, rows, columns).

    Args:
        source: a scan, or its file.
        method: "rss", "espirit" and "single-coil" combine zero-filled coil images. "cg-sense",
            "qpls" and "l1-wavelet" solve for the image. "auto" is "cg-sense" for an accelerated
            Cartesian scan, and otherwise "rss". A model, or its folder, first takes a full scan
            through its protocol.
        out: a `.npy`, `.nii`, `.nii.gz` or `.png` file to write the image to.
        maps: a `.npy` file to write the coil maps (slices, coils, rows, columns) to.
        whiten: whether to decorrelate the coils' noise first, by the file's noise scan.
        compress: the number of virtual coils to keep after that.
        regularisation: a solver's weight, or "auto" to choose it by the quality score.
        iterations: a solver's number of steps.
        as_acquired: whether a model takes a full scan as it is, without simulating its protocol.
        force: whether to replace existing files.
        chosen: is called with the weight that "auto" chooses.
        notify: is called with a sentence on what the method "auto" did to an accelerated scan.
        options: how to read the file, as for `read_scan`.

    Example:
        >>> reconstruct("knee.h5", method="cg-sense", out="knee.nii.gz").shape  # doctest: +SKIP
        (36, 1, 1, 320, 320)
    """
    method = _resolve_method(method)
    solver = _solver_settings(method, regularisation, iterations)
    if compress is not None and compress < 1:
        raise InputError(f"--compress must keep at least 1 virtual coil, not {compress}.")
    inputs = [] if isinstance(source, Scan) or Path(source).is_dir() else [source]
    check_output(out, force, IMAGE_SUFFIXES, inputs)
    check_output(maps, force, (".npy",), inputs)
    if out is not None and maps is not None and Path(out).resolve() == Path(maps).resolve():
        raise InputError(f"The image and the coil maps would both be {out}. Give two names.")

    scan = source if isinstance(source, Scan) else read_scan(source, **options)
    with prefix_errors("The scan" if isinstance(source, Scan) else source):
        planes = scan.across_readout and replace(scan.across_readout, noise=scan.noise)
        scan = _prepare_coils(scan, whiten, compress)
        estimate_maps = cache(partial(coil_maps, scan))  # They are slow, and not always needed.
        if maps is not None:
            estimate_maps()  # A scan that gives no maps is refused before it is reconstructed.
        # A 3-D scan that skips partitions is solved in the planes of ky and kz.
        solved = _prepare_coils(planes, whiten, compress) if planes else scan
        solver_maps = cache(partial(coil_maps, solved)) if planes else estimate_maps
        if method == "auto" and is_undersampled(scan):
            solver = _choose_unfolding(solved, solver_maps, notify)
        if solver is not None:
            if _is_auto(regularisation):
                weight = _choose_weight(solved, solver_maps(), solver)
                chosen(weight)
                solver = solver.model_copy(update={"regularisation": weight})
            image = reconstruct_with_solver(solved, solver_maps(), solver.build(), best_device())
            image = restore_slices(image, scan) if planes else image
        elif isinstance(method, str):
            image = _combine_coils(scan, method, estimate_maps)
        else:
            image = _apply_model(scan, method, as_acquired, estimate_maps)
    if maps is not None:
        write_npy(Path(maps), scan.cropped(torch.from_numpy(estimate_maps())).numpy())
    if out is not None:
        write_image(Path(out), image, scan)
    return image


def _resolve_method(method: str | Model | PathLike) -> str | Model:
    """Return the name of a built-in method, or else a loaded model."""
    is_name = isinstance(method, str) and not Path(method).is_dir()
    if is_name or str(method).lower() in _METHODS:
        name = str(method).lower().replace("_", "-")
        if name in _TRAINED_METHODS:
            raise InputError(
                f"{name} needs training. Run a study with it, and give RUN/models/ARM."
            )
        if name not in _METHODS:
            raise InputError(f"There is no method or model '{method}'. {suggest(name, _METHODS)}")
        return name
    from scantrial.models.model import Model

    return method if isinstance(method, Model) else Model.load(method)


def _solver_settings(
    method: str | Model, regularisation: float | str | None, iterations: int | None
) -> SolverSettings | None:
    """Check the solvers' options, and return them if the method is a solver."""
    options = {"regularisation": regularisation, "iterations": iterations}
    options = {name: value for name, value in options.items() if value is not None}
    if method not in SOLVERS:
        if options:
            raise InputError(
                f"Only {', '.join(SOLVERS)} take {' and '.join(options)}. Choose one of those "
                "methods, or leave the option out."
            )
        return None
    if _is_auto(regularisation):
        del options["regularisation"]
    elif isinstance(regularisation, str):
        try:
            float(regularisation)
        except ValueError:
            raise InputError(
                f"The regularisation must be a number or auto, not '{regularisation}'."
            ) from None
    return validate_settings(SolverSettings, {"kind": method, **options}, method)


def _choose_unfolding(
    scan: Scan, estimate_maps: Callable[[], Maps], notify: Callable[[str], object]
) -> SolverSettings | None:
    """Return the solver for an accelerated scan, or None if its coils cannot unfold it."""
    folded = "The scan is undersampled and has {}, so its image is zero-filled and may be folded."
    if scan.coils == 1:
        notify(folded.format("one coil") + " Try --method l1-wavelet.")
        return None
    try:
        estimate_maps()
    except InputError:
        notify(folded.format("no central or reference lines to estimate its coil maps from"))
        return None
    notify(f"The scan is accelerated, so {_UNFOLDING_METHOD} unfolded it. --method rss does not.")
    return _solver_settings(_UNFOLDING_METHOD, None, None)


def _is_auto(regularisation: float | str | None) -> bool:
    return str(regularisation).strip().lower() == "auto"


def _choose_weight(scan: Scan, maps: Maps, solver: SolverSettings) -> float:
    """Choose one weight for the scan, from three slices of its first contrast and frame."""
    from scantrial.quality.regularisation import choose_weight

    def build_solver(weight: float) -> Reconstruction:
        return solver.model_copy(update={"regularisation": weight}).build()

    indices = sorted({scan.slices * tenths // 10 for tenths in (3, 5, 7)})
    return choose_weight(
        [encode_slice(scan, maps, (index, 0, 0), best_device()) for index in indices],
        lambda encoding, samples, weight: build_solver(weight).solve(encoding, samples),
    )


def _prepare_coils(scan: Scan, whiten: bool, compress: int | None) -> Scan:
    if whiten:
        if scan.noise is None:
            raise InputError(
                "it has no noise scan of several coils to whiten by. Leave out --whiten."
            )
        scan = coil_arrays.whiten(scan)
    return coil_arrays.compress(scan, compress) if compress else scan


def _combine_coils(
    scan: Scan, method: str, estimate_maps: Callable[[], Maps]
) -> NDArray[np.float32]:
    if method == "espirit":
        return combine_coils(scan, estimate_maps())
    if method == "single-coil":
        return coil_arrays.emulate_single_coil(scan).image()
    return scan.image()


def _apply_model(
    scan: Scan, model: Model, as_acquired: bool, estimate_maps: Callable[[], Maps]
) -> NDArray[np.float32]:
    protocol, reconstruction = model.card.protocol, model.reconstruction
    is_simulated = is_full_scan(protocol, scan) and not as_acquired
    takes_whole_scans = isinstance(reconstruction, CineReconstruction | ExternalReconstruction)
    if is_simulated or protocol.is_cine or takes_whole_scans:
        images = model.image(scan, as_acquired=as_acquired)
        return images.reshape(len(images), 1, -1, *images.shape[-2:])
    # Otherwise each slice and frame is solved from the samples that it holds, in any pattern.
    if reconstruction is None:
        return scan.image()
    if isinstance(reconstruction, VarNet):  # It estimates coil maps itself.
        return reconstruct_with_network(scan, reconstruction, best_device())
    return reconstruct_with_solver(scan, estimate_maps(), reconstruction, best_device())
