"""Bare arrays, which say neither what their axes are nor whether they hold k-space."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

from scantrial.base.errors import InputError, suggest
from scantrial.data.formats.options import ReadOptions
from scantrial.data.scan import Scan, check_finite
from scantrial.physics.fourier import resize_centred, to_image, to_kspace

AXES = ("slice", "partition", "contrast", "frame", "coil", "readout", "phase")
_SPELLINGS = {
    "line": "phase",
    "time": "frame",
    "channel": "coil",
    "echo": "contrast",
    "row": "readout",
    "column": "phase",
    "kx": "readout",
    "ky": "phase",
    "kz": "partition",
}
_DETAIL_MATRIX = 24  # the central block of k-space from which coils are told from slices


def scan_from_array(
    array: NDArray[Any], options: ReadOptions, axes: Sequence[str] | None = None
) -> Scan:
    """Make a scan of an array of k-space or images.

    Args:
        axes: the names of its axes, if the format defines them. Those in `options` take priority,
            and with neither they are inferred from the data.
    """
    if array.dtype.kind not in "iufc":
        raise InputError(f"it holds {array.dtype}, not numbers. Save a complex or real array.")
    check_finite(array)
    if user_axes := options.get("axes"):
        axes = _parse_axes(user_axes if isinstance(user_axes, str) else " ".join(user_axes))
    if axes is None or len(axes) != array.ndim:
        array = array.squeeze()
    if axes is None:
        axes = _infer_axes(array)
    if len(axes) != array.ndim:
        raise InputError(f"its shape is {array.shape}, but --axes names {len(axes)}. Name each.")
    ordered = array.transpose([axes.index(name) for name in AXES if name in axes])
    ordered = np.expand_dims(ordered, [i for i, name in enumerate(AXES) if name not in axes])
    ordered = np.array(ordered, np.complex64 if array.dtype.kind == "c" else np.float32, order="C")
    if min(ordered.shape[-2:]) < 2:
        raise InputError(f"its shape is {array.shape}: no slice has two axes. Check --axes.")
    data = torch.from_numpy(ordered)
    if _is_image(data, options.get("domain")):
        if data.shape[4] == 1:
            return Scan.from_image(data.flatten(0, 1)[:, :, :, 0].numpy())
        return Scan.from_kspace(to_kspace(data.flatten(0, 1)).numpy())
    # A 3-D scan's partitions become its slices.
    if data.shape[1] > 1:
        data = to_image(data, (1,))
    return Scan.from_kspace(data.flatten(0, 1))


def _parse_axes(text: str) -> list[str]:
    names = [word.removesuffix("s") for word in re.findall(r"\w+", text.lower())]
    names = [_SPELLINGS.get(name, name) for name in names]
    for name in names:
        if name not in AXES:
            raise InputError(f"--axes has the unknown axis '{name}'. {suggest(name, AXES)}")
    if len(set(names)) < len(names) or not {"readout", "phase"} <= set(names):
        raise InputError("--axes must name readout and phase, and no axis twice.")
    return names


def _infer_axes(array: NDArray[Any]) -> list[str]:
    """Name the axes if the data leave no doubt: a plane, and perhaps coils and slices."""
    shape, plane = array.shape, ["readout", "phase"]
    if array.ndim < 2:
        raise InputError(f"its shape is {shape}, and a scan has two axes or more.")
    for first in (array.ndim - 2, 0):  # the plane comes last in NumPy, and first in MATLAB
        others = [axis for axis in range(array.ndim) if axis not in (first, first + 1)]
        plane_size = min(shape[first : first + 2])
        if len(others) > 2 or any(1.5 * shape[axis] > plane_size for axis in others):
            continue
        stack = np.moveaxis(array, (first, first + 1), (-2, -1))
        names = [_classify_axis(np.moveaxis(stack, axis, 0)) for axis in range(len(others))]
        if all(names) and len(set(names)) == len(names):
            return plane + names if first < len(others) else names + plane
    example = ",".join(["slice", "contrast", "frame", "coil", *plane][-min(array.ndim, 6) :])
    if min(shape[:2]) > min(shape[-2:]):  # the plane seems to come first
        example = ",".join([*plane, "coil", "slice", "frame", "contrast"][: array.ndim])
    raise InputError(
        f"its shape is {shape}, and the data do not show which axis is which. Name them in order, "
        f"as in --axes {example}, from: {', '.join(AXES)}."
    )


def _classify_axis(stack: NDArray[Any]) -> str:
    """Return whether the first axis of (n, ..., rows, columns) is "coil" or "slice", or else "".

    Coils see the same detail under smooth weights, so their images agree within any small patch
    far better than over the whole field. Slices differ in their detail, so a patch is little help.
    """
    if stack.dtype.kind != "c":
        return "slice"
    planes = stack[:, stack.shape[1] // 2] if stack.ndim == 4 else stack
    kspace = torch.from_numpy(np.array(planes[:: max(len(planes) // 8, 1)], np.complex64))
    if min(kspace.shape[1:]) < _DETAIL_MATRIX or _central_energy_fraction(kspace) < 0.3:
        return ""  # there is no anatomy to judge by
    kspace = resize_centred(resize_centred(kspace, _DETAIL_MATRIX, 1), _DETAIL_MATRIX, 2)
    edge = _DETAIL_MATRIX // 2
    frequencies = torch.arange(float(_DETAIL_MATRIX)) - edge
    radius = torch.hypot(frequencies[:, None], frequencies)
    band_pass = torch.sin(torch.pi * radius.clamp(max=edge) / edge) ** 2 * radius
    detail = to_image(kspace.to(torch.complex128) * band_pass).numpy()
    covariances = np.einsum("ayx,byx->yxab", detail, detail.conj())

    global_residual = _rank_one_residual(covariances.sum(axis=(0, 1)))
    patch_residual = _rank_one_residual(ndimage.uniform_filter(covariances, (3, 3, 1, 1)))
    if global_residual < 0.02:
        return ""  # the planes are all alike
    if patch_residual < 0.2 * global_residual:
        return "coil"
    return "slice" if patch_residual > 0.4 * global_residual else ""


def _rank_one_residual(covariances: NDArray[Any]) -> float:
    """Return the fraction of the power in (..., n, n) that lies outside each first eigenvector."""
    eigenvalues = np.linalg.eigvalsh(covariances)
    return float(eigenvalues[..., :-1].sum() / max(eigenvalues.sum(), 1e-300))


def _is_image(data: torch.Tensor, domain: str | None) -> bool:
    """Return whether an array with all of `AXES` holds images, or refuse it if that is in doubt."""
    if domain is not None:
        if domain.lower().replace("-", "") not in ("kspace", "image"):
            raise InputError(f"unknown domain '{domain}'. Write --domain kspace or --domain image.")
        if domain.lower() != "image" and not data.is_complex():
            raise InputError("it is real, and k-space is complex. Save it as complex numbers.")
        return domain.lower() == "image"
    if not data.is_complex():
        return True
    planes = data[len(data) // 2, data.shape[1] // 2, 0, 0]
    threshold = max(2 * _central_energy_fraction(planes), 0.5)
    if _central_energy_fraction(to_kspace(planes)) > threshold:
        raise InputError(
            "it looks like a complex image, not k-space. Say which with --domain image or kspace."
        )
    if _central_energy_fraction(torch.fft.fftshift(planes, (-2, -1))) > threshold:
        raise InputError("its k-space has DC in the corners. Centre it with fftshift, and save it.")
    return False


def _central_energy_fraction(planes: torch.Tensor) -> float:
    """Return the fraction of the energy that lies in the middle quarter of the last two axes."""
    power = planes.abs().double().square()
    rows, columns = (max(length // 4, 1) for length in planes.shape[-2:])
    centre = resize_centred(resize_centred(power, rows, -2), columns, -1)
    return float(centre.sum() / power.sum().clamp_min(1e-300))
