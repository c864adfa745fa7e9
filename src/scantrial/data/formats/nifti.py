"""NIfTI and Analyze images and masks, in any orientation. A fourth axis is frames."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.base.files import read_text
from scantrial.data.formats import provenance, stem_of
from scantrial.data.formats.options import ReadOptions
from scantrial.data.geometry import Affine
from scantrial.data.scan import check_size
from scantrial.data.volume import ContrastSettings, Provenance, Volume, with_five_axes

COMMENT = 6  # the code of a header extension that holds text
_MAX_GZIP_RATIO = 1100  # no file unzips to more than this many times its size
_MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
_SIDECAR_KEYS = {  # each setting's key in BIDS, and the factor from its unit there
    "tr_ms": ("RepetitionTime", 1000),
    "te_ms": ("EchoTime", 1000),
    "ti_ms": ("InversionTime", 1000),
    "flip_deg": ("FlipAngle", 1),
    "field_t": ("MagneticFieldStrength", 1),
}


def read_image(path: Path, options: ReadOptions) -> Volume:
    """Read a file's voxels as they are stored, with what its header and sidecars say."""
    image = _open(path)
    header: Any = image.header
    slice_axis = phase_axis = None
    if isinstance(image, nibabel.Nifti1Pair):
        _, phase_axis, slice_axis = header.get_dim_info()
        oriented = bool(header["sform_code"] or header["qform_code"])
    else:  # Analyze has no orientation that programs agree on, but SPM keeps one beside it.
        oriented = path.with_name(f"{stem_of(path)}.mat").is_file()
    volume = Volume(
        with_five_axes(np.asarray(image.dataobj)),
        _read_affine(image),
        "nifti" if isinstance(image, nibabel.Nifti1Pair) else "analyze",
        oriented,
        slice_axis,
        phase_axis,
        file_affine=_read_affine(image, as_stated=True),
        origins=_read_origins(header),
    )
    if path.with_name(f"{stem_of(path)}.bval").is_file():  # the images of a diffusion scan
        volume = volume.frames_as_contrasts()
    if settings := _read_sidecar(path.with_name(f"{stem_of(path)}.json")):
        volume = replace(volume, provenance=Provenance((settings,) * volume.voxels.shape[3]))
    return volume


def read_volume(path: Path) -> tuple[NDArray[Any], Affine, bool]:
    """Return the image (rows, columns, slices, frames), its affine and whether it was resliced."""
    volume = read_image(path, {}).in_slices()
    return volume.voxels.reshape(*volume.grid.shape, -1), volume.affine, volume.resliced


def read_origins(path: Path) -> tuple[str, ...]:
    """Return the identities of the scans that `simulate` made this file from, if it did."""
    return _read_origins(_open(path).header)


def read_affine(path: Path) -> Affine:
    """Return a file's affine in mm, without reading its voxels."""
    return _read_affine(_open(path))


def _open(path: Path) -> nibabel.AnalyzeImage:
    image = nibabel.load(path)
    if not isinstance(image, nibabel.AnalyzeImage):  # NIfTI's classes derive from it
        raise InputError("it is neither NIfTI nor Analyze. Convert it.")
    check_size(image.shape)
    if len(image.shape) < 2 or sum(length > 1 for length in image.shape[3:]) > 1:
        raise InputError(f"its shape is {image.shape}. Save it with two to four axes.")
    if image.get_data_dtype().names:
        raise InputError("it is a colour picture. Save the grey image.")
    promised_bytes = math.prod(image.shape) * image.get_data_dtype().itemsize
    if promised_bytes > _MAX_GZIP_RATIO * path.stat().st_size:
        raise InputError("it is cut short: its header promises far more data. Copy it again.")
    return image


def _read_origins(header: Any) -> tuple[str, ...]:
    return tuple(
        origin
        for extension in getattr(header, "extensions", ())
        if extension.get_code() == COMMENT
        for origin in provenance.from_record(extension.get_content())
    )


def _read_affine(image: Any, as_stated: bool = False) -> Affine:
    """Return the affine in mm. Unless `as_stated`, one with unit steps gets the voxel size."""
    affine = np.array(image.affine, dtype=float)
    voxel = np.array((*image.header.get_zooms(), 1)[:3], dtype=float)
    lacks_voxel_size = np.allclose(np.linalg.norm(affine[:3, :3], axis=0), 1) and (voxel > 0).all()
    if lacks_voxel_size and not as_stated:
        affine[:3, :3] *= voxel  # ACDC's affines give directions only
    if isinstance(image, nibabel.Nifti1Pair):
        header: Any = image.header
        affine[:3] *= _MM_PER_UNIT.get(header.get_xyzt_units()[0], 1)
    return affine


def _read_sidecar(path: Path) -> ContrastSettings:
    """Return the timing and field in a BIDS sidecar. Any other file of its name states none."""
    try:
        sidecar = dict(json.loads(read_text(path, limit_mb=10)))
    except (InputError, ValueError, TypeError):
        return {}
    return {
        name: round(factor * value, 6)
        for name, (key, factor) in _SIDECAR_KEYS.items()
        if isinstance(value := sidecar.get(key), int | float) and 0 < value < math.inf
    }
