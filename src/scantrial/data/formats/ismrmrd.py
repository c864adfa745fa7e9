"""MRD (ISMRMRD) files of raw data or of images, as HDF5 or in the stream format."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import h5py
import numpy as np
from numpy.lib.recfunctions import require_fields

from scantrial.base.errors import InputError, format_list, suggest
from scantrial.data.formats import mrd
from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.formats.mrd_images import MAGNITUDES, scan_from_images
from scantrial.data.formats.options import ReadOptions
from scantrial.data.formats.raw_scan import read_raw_scan
from scantrial.data.formats.records import Records, is_image
from scantrial.data.scan import MAX_SAMPLES, Scan, check_size

MAX_READOUTS = 5_000_000
_MAX_BYTES = 12 * MAX_SAMPLES
_STREAM_OPENINGS = (mrd.CONFIG_NAME, mrd.CONFIG_TEXT, mrd.HEADER, mrd.TEXT, mrd.READOUT, mrd.IMAGE)
T = TypeVar("T")


class MrdContent(NamedTuple):
    """One scan of a file: its XML header, which images may lack, and its readouts or its images."""

    xml: bytes
    records: Records | None = None
    images: Sequence[mrd.Image] = ()


class _Part(NamedTuple):
    xml: bytes
    load: Callable[[], MrdContent]
    is_raw: bool = True


def read(path: Path, options: ReadOptions) -> Scan:
    xml, records, images = read_content(path, options.get("part"))
    if records is not None:
        return read_raw_scan(records, EncodingSpace.from_xml(xml), options)
    return scan_from_images(
        images, EncodingSpace.from_xml(xml).slices if b"encodedSpace" in xml else 1
    )


def is_mrd(path: Path) -> bool:
    """Return whether a file is an MRD stream, or HDF5 with a group of MRD readouts or images."""
    if not h5py.is_hdf5(path):
        with path.open("rb") as file:
            return int.from_bytes(file.read(2), "little") in _STREAM_OPENINGS
    with h5py.File(path, "r") as file:
        return "kspace" not in file and any(_holds_mrd(group) for group in file.values())


def read_content(path: Path, part: str | None = None) -> MrdContent:
    """Return the scan of a file that `part` names, or its only one. Adjustments do not count."""
    if path.stat().st_size > _MAX_BYTES:
        raise InputError("it is over the limit of 12 GB. Split it.")
    if not h5py.is_hdf5(path):
        return _choose_scan(_list_stream_parts(path), part).load()
    with h5py.File(path, "r") as file:
        return _choose_scan(_list_hdf5_parts(file), part).load()


def read_xml(path: Path, part: str | None = None) -> bytes:
    """Return the XML header of the scan that `part` names, or else the last's. It may be empty."""
    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            parts = _list_hdf5_parts(file)
    else:
        parts = _list_stream_parts(path)
    return _choose_scan(parts, part, default_to_last=True).xml


def choose_part(parts: Mapping[str, T], name: str | None) -> T:
    """Return the part of a raw file that `--part` names, or else its only one."""
    if not parts:
        raise InputError(
            "it holds no image readouts and no magnitude images. Give the scan itself."
        )
    if name is not None:
        name = name.strip("/")
        if name not in parts:
            raise InputError(f"it holds no scan '{name}'. {suggest(name, parts)}")
        return parts[name]
    if len(parts) > 1:
        raise InputError(
            f"it holds {len(parts)} scans: {format_list(list(parts))}. Choose one with --part."
        )
    return next(iter(parts.values()))


def _choose_scan(parts: dict[str, _Part], name: str | None, default_to_last: bool = False) -> _Part:
    """Unless a part is named, raw data come before images, which were probably made from them."""
    if name is None:
        parts = {key: part for key, part in parts.items() if part.is_raw} or parts
        name = next(reversed(parts), None) if default_to_last else None
    return choose_part(parts, name)


def _holds_mrd(group: object) -> bool:
    if not isinstance(group, h5py.Group):
        return False
    return {"xml", "data"} <= set(group) or any(_holds_images(item) for item in group.values())


def _holds_images(group: object) -> bool:
    return isinstance(group, h5py.Group) and {"header", "data"} <= set(group)


def _list_hdf5_parts(file: h5py.File) -> dict[str, _Part]:
    """Return each group's raw data, or else each of its series of magnitude images."""

    def sort_by_number(name: str) -> list[object]:
        return [int(piece) if piece.isdigit() else piece for piece in re.split(r"(\d+)", name)]

    groups = {name: file[name] for name in sorted(file, key=sort_by_number)}
    groups = {name: group for name, group in groups.items() if _holds_mrd(group)}
    parts = {}
    for name, group in groups.items():
        xml = bytes(np.ravel(group["xml"][()])[0]) if "xml" in group else b""
        if isinstance(readouts := group.get("data"), h5py.Dataset):
            if len(readouts) > MAX_READOUTS:
                raise InputError(f"it is over the limit of {MAX_READOUTS:,} readouts. Split it.")
            if len(groups) == 1 or _is_scan(xml, readouts.fields("head")[:]):
                parts[name] = _Part(xml, partial(_load_records, xml, readouts))
            continue
        for series_name in sorted(group, key=sort_by_number):
            series = group[series_name]
            if _holds_images(series) and np.isin(series["header"]["image_type"], MAGNITUDES).any():
                key = f"{name}/{series_name}" if len(groups) > 1 else series_name
                parts[key] = _Part(xml, partial(_load_images, xml, series), is_raw=False)
    return parts


def _is_scan(xml: bytes, heads: np.ndarray) -> bool:
    """Return whether readouts are of a scan, and not of the adjustments that come before one."""
    is_adjustment = re.search(rb"protocolName>\s*Adj[A-Z]", xml)  # such as Siemens' AdjCoilSens
    return not is_adjustment and is_image(heads["flags"], heads["encoding_space_ref"]).any()


def _load_records(xml: bytes, readouts: h5py.Dataset) -> MrdContent:
    rows = readouts[:]  # in one read: one at a time is about 50 times slower
    return MrdContent(xml, Records(rows["head"], rows["data"], rows["traj"]))


def _load_images(xml: bytes, series: h5py.Group) -> MrdContent:
    check_size(series["data"].shape)
    pixels = series["data"][()]
    if pixels.dtype.names:
        pixels = pixels["real"] + 1j * pixels["imag"]
    heads = require_fields(series["header"][()], mrd.IMAGE_HEAD)
    metas = series["attributes"][()] if "attributes" in series else [b""] * len(heads)
    images = [
        mrd.Image(np.array(head), bytes(meta), planes)
        for head, meta, planes in zip(heads, metas, pixels, strict=True)
        if head["image_type"] in MAGNITUDES
    ]
    return MrdContent(xml, images=images)


def _list_stream_parts(path: Path) -> dict[str, _Part]:
    """Return the raw data that follow each header, by number, or else their series of images."""
    sessions = list(_read_sessions(path))
    parts = {}
    for number, (xml, readouts, images) in enumerate(sessions, start=1):
        if readouts:
            records = mrd.as_records(readouts)
            if len(sessions) == 1 or _is_scan(xml, records.head):
                parts[str(number)] = _Part(xml, partial(MrdContent, xml, records))
            continue
        images = [image for image in images if image.head["image_type"] in MAGNITUDES]
        for index in sorted({int(image.head["image_series_index"]) for image in images}):
            series = [image for image in images if image.head["image_series_index"] == index]
            key = f"{number}/image_{index}" if len(sessions) > 1 else f"image_{index}"
            parts[key] = _Part(xml, partial(MrdContent, xml, None, series), is_raw=False)
    return parts


def _read_sessions(path: Path) -> Iterator[tuple[bytes, list[mrd.ReadoutMessage], list[mrd.Image]]]:
    """Yield each header of a stream file, with the readouts and the images that follow it."""
    xml = b""
    readouts: list[mrd.ReadoutMessage] = []
    images: list[mrd.Image] = []
    with path.open("rb", buffering=0) as file:
        for message in mrd.read_messages(file, file_bytes=path.stat().st_size):
            if isinstance(message, mrd.ReadoutMessage):
                readouts.append(message)
            elif isinstance(message, mrd.Image):
                images.append(message)
            elif message.kind == mrd.HEADER:
                if readouts or images:
                    yield xml, readouts, images
                xml, readouts, images = message.content, [], []
    yield xml, readouts, images
