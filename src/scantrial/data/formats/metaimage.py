"""MetaImage (`.mha`, and `.mhd` with its data file), as ITK defines it."""

import math
import zlib
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.data.formats import detached_file
from scantrial.data.formats.options import ReadOptions
from scantrial.data.geometry import centred_affine
from scantrial.data.scan import check_size
from scantrial.data.volume import Volume, nominal_affine, with_five_axes

_MAX_HEADER_LINES, _MAX_LINE_BYTES = 10_000, 100_000
_DTYPES = {
    "MET_CHAR": "i1",
    "MET_UCHAR": "u1",
    "MET_SHORT": "i2",
    "MET_USHORT": "u2",
    "MET_INT": "i4",
    "MET_UINT": "u4",
    "MET_LONG": "i4",
    "MET_ULONG": "u4",
    "MET_LONG_LONG": "i8",
    "MET_ULONG_LONG": "u8",
    "MET_FLOAT": "f4",
    "MET_DOUBLE": "f8",
}


def read_image(path: Path, options: ReadOptions) -> Volume:
    """Read a file's voxels as they are stored. A fourth axis, or else its channels, are frames."""
    header, header_bytes = _read_header(path)
    shape = [int(length) for length in header["DimSize"].split()]
    channels = int(header.get("ElementNumberOfChannels", 1))
    check_size([*shape, channels])
    if len(shape) not in (2, 3, 4) or (len(shape) == 4 and channels > 1):
        raise InputError(f"its size is {shape}. Save it with two to four axes.")
    if channels in (3, 4) and header["ElementType"] == "MET_UCHAR":
        raise InputError("it is a colour picture. Save the grey image.")
    values = _read_values(path, header, header_bytes, math.prod(shape) * channels)
    array = np.moveaxis(values.reshape(channels, *shape, order="F"), 0, -1)
    voxels = with_five_axes(array[:, :, None] if len(shape) == 2 else array)

    spacing = _read_numbers(header, "ElementSpacing", "ElementSize") or [1.0] * len(shape)
    directions = _read_numbers(header, "TransformMatrix", "Rotation", "Orientation")
    oriented = bool(directions) and len(shape) > 2
    affine = nominal_affine(voxels.shape, [*spacing, 1])
    if oriented:  # each row of the matrix is the direction of one axis, in LPS
        steps = np.reshape(directions, (len(shape), -1))[:3, :3] * np.array(spacing)[:3, None]
        origin = _read_numbers(header, "Offset", "Position", "Origin") or [0.0] * 3
        affine = centred_affine(steps, np.array(origin[:3]), (0, 0, 0))
    return Volume(voxels, affine, "metaimage", oriented, file_affine=affine)


def list_data_files(path: Path) -> list[Path]:
    """Return the file that holds the voxels, if the header is detached from them."""
    name = _read_header(path)[0]["ElementDataFile"]
    return [] if name.upper() == "LOCAL" else [detached_file(path, name)]


def _read_header(path: Path) -> tuple[dict[str, str], int]:
    """Return the header's fields, and its length in bytes. `ElementDataFile` always ends it."""
    header = {}
    with path.open("rb") as file:
        for line in islice(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), _MAX_HEADER_LINES):
            key, _, value = line.decode(errors="surrogateescape").partition("=")
            header[key.strip()] = value.strip()
            if "ElementDataFile" in header:
                return header, file.tell()
    raise InputError("it has no whole MetaImage header. Copy or export it again.")


def _read_numbers(header: Mapping[str, str], *synonyms: str) -> list[float]:
    text = next((header[key] for key in synonyms if key in header), "")
    return [float(word) for word in text.split()]


def _is_set(header: Mapping[str, str], *synonyms: str) -> bool:
    return any(header.get(key, "").lower() in ("true", "1") for key in synonyms)


def _read_values(
    path: Path, header: Mapping[str, str], header_bytes: int, count: int
) -> NDArray[np.generic]:
    if header["ElementType"] not in _DTYPES or header.get("BinaryData", "").lower() == "false":
        raise InputError("its voxels are not binary numbers. Save it again with ITK or 3D Slicer.")
    is_big_endian = _is_set(header, "BinaryDataByteOrderMSB", "ElementByteOrderMSB")
    dtype = np.dtype((">" if is_big_endian else "<") + _DTYPES[header["ElementType"]])
    size_bytes = count * dtype.itemsize
    data_file, start = path, header_bytes
    if detached := list_data_files(path):
        data_file, start = detached[0], int(header.get("HeaderSize", 0))
        if not data_file.is_file():
            raise InputError(f"its data file {data_file.name} is missing. Copy it too.")
    with data_file.open("rb") as file:
        # A header size of -1 says that the voxels end the file.
        file.seek(start if start >= 0 else max(data_file.stat().st_size - size_bytes, 0))
        content = file.read()
    if _is_set(header, "CompressedData"):
        content = zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(content, size_bytes)
    if len(content) < size_bytes:
        raise InputError("it is cut short: its header promises more data. Copy it again.")
    return np.frombuffer(content, dtype, count)
