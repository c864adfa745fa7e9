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
_SPELLINGS = {"line": "phase", "time": "frame", "channel": "coil", "echo": "contrast"}
_SPELLINGS |= {"row": "readout", "column": "phase", "kx": "readout", "ky": "phase"}
_SPELLINGS |= {"kz": "partition"}


def scan_from_array(
    array: NDArray[Any], options: ReadOptions, axes: Sequence[str] | None = None
) -> Scan:
    """`axes` are the format's own, if it has any; the user's come first."""
    if array.dtype.kind not in "iufc":
        raise InputError(f"it holds {array.dtype}, not numbers. Save a complex or real array.")
    check_finite(array)
    if given := options.get("axes"):
        axes = _parse_axes(given if isinstance(given, str) else " ".join(given))
    if axes is None or len(axes) != array.ndim:
        array = array.squeeze()
    if axes is None:
        axes = _evident_axes(array)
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
    return Scan.from_kspace((to_image(data, (1,)) if data.shape[1] > 1 else data).flatten(0, 1))


def _parse_axes(given: str) -> list[str]:
    names = [word.removesuffix("s") for word in re.findall(r"\w+", given.lower())]
    names = [_SPELLINGS.get(name, name) for name in names]
    for name in names:
        if name not in AXES:
            raise InputError(f"--axes has the unknown axis '{name}'. {suggest(name, AXES)}")
    if len(set(names)) < len(names) or not {"readout", "phase"} <= set(names):
        raise InputError("--axes must name readout and phase, and no axis twice.")
    return names


def _evident_axes(array: NDArray[Any]) -> list[str]:
    """The axes, where the data leave no doubt: a plane, and perhaps coils and slices."""
    shape, plane = array.shape, ["readout", "phase"]
    if array.ndim < 2:
        raise InputError(f"its shape is {shape}, and a scan has two axes or more.")
    for first in (array.ndim - 2, 0):  # the plane comes last in NumPy, and first in MATLAB
        others = [axis for axis in range(array.ndim) if axis not in (first, first + 1)]
        if len(others) > 2 or any(1.5 * shape[a] > min(shape[first : first + 2]) for a in others):
            continue
        stack = np.moveaxis(array, (first, first + 1), (-2, -1))
        names = [_coil_or_slice(np.moveaxis(stack, axis, 0)) for axis in range(len(others))]
        if "" not in names and len(set(names)) == len(names):
            return plane + names if first < len(others) else names + plane
    example = ",".join(["slice", "contrast", "frame", "coil", *plane][-min(array.ndim, 6) :])
    raise InputError(
        f"its shape is {shape}, and the data do not show which axis is which. Name them in order, "
        f"as in --axes {example}, from: {', '.join(AXES)}."
    )


def _coil_or_slice(stack: NDArray[Any]) -> str:
    """What the first axis of (n, ..., rows, columns) is, or "" if that is not plain.

    Coils see the same detail under smooth weights, so their images agree within any small patch
    far better than over the whole field. Slices differ in their detail, so a patch is little help.
    """
    if stack.dtype.kind != "c":
        return "slice"
    planes = stack[:, stack.shape[1] // 2] if stack.ndim == 4 else stack
    kspace = torch.from_numpy(np.array(planes[:: max(len(planes) // 8, 1)], np.complex64))
    if min(kspace.shape[1:]) < 24 or _centre_share(kspace) < 0.3:
        return ""  # no anatomy to judge by
    kspace = resize_centred(resize_centred(kspace, 24, 1), 24, 2).to(torch.complex128)
    radius = torch.hypot(*torch.meshgrid(*[torch.arange(24.0) - 12] * 2, indexing="ij"))
    band = torch.sin(torch.pi * radius.clamp(max=12) / 12) ** 2 * radius
    detail = to_image(kspace * band).numpy()
    products = np.einsum("ayx,byx->yxab", detail, detail.conj())

    def unexplained(matrices: NDArray[Any]) -> float:
        power = np.linalg.eigvalsh(matrices)
        return float(power[..., :-1].sum() / max(power.sum(), 1e-300))

    whole = unexplained(products.sum(axis=(0, 1)))
    patches = unexplained(ndimage.uniform_filter(products, (3, 3, 1, 1)))
    if whole < 0.02:
        return ""  # all alike
    return "coil" if patches < 0.2 * whole else "slice" if patches > 0.4 * whole else ""


def _is_image(data: torch.Tensor, domain: str | None) -> bool:
    if domain is not None:
        if domain.lower().replace("-", "") not in ("kspace", "image"):
            raise InputError(f"unknown domain '{domain}'. Write --domain kspace or --domain image.")
        if domain.lower() != "image" and not data.is_complex():
            raise InputError("it is real, and k-space is complex. Save it as complex numbers.")
        return domain.lower() == "image"
    if not data.is_complex():
        return True
    planes = data[len(data) // 2, data.shape[1] // 2, 0, 0]
    enough = max(2 * _centre_share(planes), 0.5)
    if _centre_share(to_kspace(planes)) > enough:
        raise InputError(
            "it looks like a complex image, not k-space. Say which with --domain image or kspace."
        )
    if _centre_share(torch.fft.fftshift(planes, (-2, -1))) > enough:
        raise InputError("its k-space has DC in the corners. Centre it with fftshift, and save it.")
    return False


def _centre_share(planes: torch.Tensor) -> float:
    """The share of the energy that lies in the middle quarter of each axis."""
    power = planes.abs().double().square()
    rows, columns = (max(length // 4, 1) for length in planes.shape[-2:])
    centre = resize_centred(resize_centred(power, rows, -2), columns, -1)
    return float(centre.sum() / power.sum().clamp_min(1e-300))
