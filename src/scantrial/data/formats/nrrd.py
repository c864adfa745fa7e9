"""NRRD images and masks, with 3D Slicer's layered segmentations (`.seg.nrrd`)."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import nrrd
import numpy as np

from scantrial.base.errors import InputError
from scantrial.data.formats import detached_file
from scantrial.data.formats.options import ReadOptions
from scantrial.data.geometry import Affine
from scantrial.data.scan import check_size
from scantrial.data.segments import Segment, choose_segments
from scantrial.data.volume import Volume, nominal_affine, with_five_axes

_MM_PER_UNIT = {"m": 1000.0, "cm": 10.0, "um": 0.001, "micron": 0.001, "microns": 0.001}
_SPATIAL_KINDS = ("domain", "space", "???", "none")
_ANATOMY_CATEGORY = "^123037004^"  # SNOMED's "anatomical structure", in a segment's terminology


def read_image(path: Path, options: ReadOptions) -> Volume:
    """Read a file's voxels as they are stored. An axis that is not spatial is frames."""
    header = nrrd.read_header(str(path))
    check_size(header["sizes"].tolist())
    if any("color" in kind.lower() for kind in header.get("kinds", ())):
        raise InputError("it is a colour picture. Save the grey image.")
    for data_file in list_data_files(path):
        if not data_file.is_file():
            raise InputError(f"its data file {data_file.name} is missing. Copy it too.")
    spatial_axes = _find_spatial_axes(header)
    if len(spatial_axes) not in (2, 3) or header["dimension"] > len(spatial_axes) + 1:
        raise InputError(f"its size is {header['sizes']}. Save it with two to four axes.")
    array = np.moveaxis(nrrd.read(str(path))[0], spatial_axes, range(len(spatial_axes)))
    voxels = with_five_axes(array if len(spatial_axes) == 3 else array[:, :, None])
    affine, oriented = _read_affine(header, spatial_axes, voxels.shape)
    volume = Volume(voxels, affine, "nrrd", oriented, file_affine=affine)
    return volume.frames_as_contrasts() if header.get("modality") == "DWMRI" else volume


def read_mask(path: Path, names: Sequence[str]) -> Volume:
    """Read a mask. Of a Slicer segmentation, the chosen segments of all layers become one map."""
    volume, header = read_image(path, {}), nrrd.read_header(str(path))
    indices = [int(match[1]) for key in header if (match := re.fullmatch(r"Segment(\d+)_ID", key))]
    if not indices:
        return volume
    segments = [
        Segment(
            number,
            header.get(f"Segment{index}_Name", ""),
            "ORGAN" if _ANATOMY_CATEGORY in header.get(f"Segment{index}_Tags", "") else "",
        )
        for number, index in enumerate(sorted(indices), 1)
    ]
    labels = np.zeros((*volume.grid.shape, 1, 1), np.int16)
    chosen = choose_segments(segments, names)
    keeps_values = volume.voxels.shape[4] == 1 and len(chosen) == len(segments) and not names
    for number, label in chosen.items():
        index = sorted(indices)[number - 1]
        # Before Slicer 4.11, each segment had a layer to itself, and no stated value.
        layer = volume.voxels[..., int(header.get(f"Segment{index}_Layer", index))]
        value = int(header.get(f"Segment{index}_LabelValue", 0))
        labels[layer == value if value else layer > 0] = value if keeps_values and value else label
    return replace(volume, voxels=labels)


def list_data_files(path: Path) -> list[Path]:
    """Return the file that holds the voxels, if the header is detached from them."""
    header = nrrd.read_header(str(path))
    name = header.get("data file", header.get("datafile"))
    return [detached_file(path, name)] if name else []


def _find_spatial_axes(header: Mapping[str, Any]) -> list[int]:
    if "space directions" in header:
        axes = np.flatnonzero(np.isfinite(header["space directions"]).all(axis=1)).tolist()
    else:
        kinds = header.get("kinds", ["domain"] * header["dimension"])
        axes = [axis for axis, kind in enumerate(kinds) if kind.lower() in _SPATIAL_KINDS]
    return axes[:3]  # ITK gives a fourth axis a direction too


def _read_affine(
    header: Mapping[str, Any], spatial_axes: list[int], shape: Sequence[int]
) -> tuple[Affine, bool]:
    """Return the affine to RAS in mm, and whether the header names anatomical directions."""
    if "space directions" not in header:
        spacings = np.array(header.get("spacings", np.ones(header["dimension"])))[spatial_axes]
        return nominal_affine(shape, [*np.nan_to_num(np.abs(spacings), nan=1), 1]), False
    mm_per_unit = _MM_PER_UNIT.get(header.get("space units", ["mm"])[0], 1)
    steps = mm_per_unit * np.array(header["space directions"])[spatial_axes, :3]
    space = header.get("space", "").lower()
    initials = "".join(word[0] for word in space.split("-")) if "-" in space else space
    signs = {"ras": (1, 1, 1), "las": (-1, 1, 1), "lps": (-1, -1, 1)}.get(initials[:3])
    # ITK names no space for a file of four axes, and means LPS as ever.
    if signs is None and header.get("space dimension") == 4:
        signs = (-1, -1, 1)
    if signs is None:
        return nominal_affine(shape, [*np.linalg.norm(steps, axis=1), 1]), False
    if len(steps) == 2:
        normal = np.cross(*steps)
        steps = np.vstack([steps, normal / np.linalg.norm(normal)])
    origin = mm_per_unit * np.array(header.get("space origin", np.zeros(3)))[:3]
    affine = np.eye(4)
    affine[:3] = np.diag(signs) @ np.column_stack([steps.T, origin])
    return affine, True
