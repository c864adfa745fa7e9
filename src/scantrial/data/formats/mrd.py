"""The messages of the MRD streaming protocol: little-endian, each led by a 16-bit ID."""

import io
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

import numpy as np
from numpy.lib.recfunctions import require_fields
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.data.formats.encoding import parse_xml, texts_at
from scantrial.data.formats.ismrmrd import Records

CONFIG_NAME, CONFIG_TEXT, HEADER, CLOSE, TEXT = 1, 2, 3, 4, 5
_READOUT, _IMAGE, _WAVEFORM = 1008, 1022, 1026
MOST_MESSAGE_BYTES, MOST_TEXT_BYTES = 64_000_000, 2_000_000
_SLAB_BYTES = 2**22
COUNTERS = ("average", "slice", "contrast", "phase", "repetition", "set")
LINE, PARTITION = "kspace_encode_step_1", "kspace_encode_step_2"
DIRECTIONS = ("read_dir", "phase_dir", "slice_dir")


def _fields(kind: str, *names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names]


_PLACE = _fields("<3f4", "position", *DIRECTIONS, "patient_table_position")
_TIME = [("acquisition_time_stamp", "<u4"), ("physiology_time_stamp", "<3u4")]
_USER = [("user_int", "<8i4"), ("user_float", "<8f4")]
READOUT_HEAD = np.dtype([
    ("version", "<u2"), ("flags", "<u8"), *_fields("<u4", "measurement_uid", "scan_counter"),
    *_TIME, *_fields("<u2", "number_of_samples", "available_channels", "active_channels"),
    ("channel_mask", "<16u8"), *_fields("<u2", "discard_pre", "discard_post", "center_sample"),
    *_fields("<u2", "encoding_space_ref", "trajectory_dimensions"), ("sample_time_us", "<f4"),
    *_PLACE, ("idx", [*_fields("<u2", LINE, PARTITION, *COUNTERS, "segment"), ("user", "<8u2")]),
    *_USER,
])  # fmt: skip
IMAGE_HEAD = np.dtype([
    ("version", "<u2"), ("data_type", "<u2"), ("flags", "<u8"), ("measurement_uid", "<u4"),
    ("matrix_size", "<3u2"), ("field_of_view", "<3f4"), ("channels", "<u2"), *_PLACE,
    *_fields("<u2", *COUNTERS), *_TIME,
    *_fields("<u2", "image_type", "image_index", "image_series_index"), *_USER,
    ("attribute_string_len", "<u4"),
])  # fmt: skip
_PIXELS = dict(
    enumerate(map(np.dtype, ["<u2", "<i2", "<u4", "<i4", "<f4", "<f8", "<c8", "<c16"]), start=1)
)
# A header's samples, channels and trajectory dimensions; a waveform's samples and channels.
_READOUT_SIZES, _WAVEFORM_HEAD = struct.Struct("<34xH2xH136xH"), struct.Struct("<28xHH8x")

Attributes = Mapping[str, str | Sequence[str]]


class Text(NamedTuple):
    """A config's name or text, the XML header, or a line for a log, as `kind` says."""

    kind: int
    content: bytes

    def __bytes__(self) -> bytes:
        if self.kind == CONFIG_NAME:
            return struct.pack("<H1023sx", self.kind, self.content)
        return struct.pack("<HI", self.kind, len(self.content) + 1) + self.content + b"\0"


class Readout(NamedTuple):
    """A header laid out as `READOUT_HEAD`, and the bytes of its coordinates and samples."""

    head: bytes | memoryview
    traj: bytes | memoryview
    data: bytes | memoryview

    def __bytes__(self) -> bytes:
        return b"".join((struct.pack("<H", _READOUT), *self))


class Image(NamedTuple):
    """An `IMAGE_HEAD`, its attributes as XML, and pixels (channels, z, y, x)."""

    head: NDArray[np.void]
    meta: bytes
    pixels: NDArray[Any]

    @classmethod
    def of(cls, pixels: NDArray[Any], attributes: Attributes, **fields: object) -> "Image":
        """A magnitude image (y, x), with these fields of its header set."""
        metas = []
        for name, values in attributes.items():
            cells = [values] if isinstance(values, str) else values
            tagged = "".join(f"<value>{escape(printable(cell))}</value>" for cell in cells)
            metas.append(f"<meta><name>{escape(name)}</name>{tagged}</meta>")
        text, head = (
            f"<ismrmrdMeta>{''.join(metas)}</ismrmrdMeta>".encode(),
            np.zeros((), IMAGE_HEAD),
        )
        own = {"version": 1, "channels": 1, "image_type": 1, "attribute_string_len": len(text)}
        kind = next(number for number, dtype in _PIXELS.items() if dtype == pixels.dtype)
        sizes = {"data_type": kind, "matrix_size": (*pixels.shape[::-1], 1)}
        for name, field in (own | sizes | fields).items():
            head[name] = field
        return cls(head, text, pixels[None, None])

    @property
    def attributes(self) -> dict[str, list[str]]:
        if not self.meta:
            return {}
        metas = parse_xml(self.meta).iterfind("{*}meta")
        return {"".join(texts_at(meta, "name")): texts_at(meta, "value") for meta in metas}

    def __bytes__(self) -> bytes:
        start = struct.pack("<H198sQ", _IMAGE, self.head.tobytes(), len(self.meta))
        return start + self.meta + self.pixels.tobytes()


Message = Text | Readout | Image
CLOSING = struct.pack("<H", CLOSE)


def printable(text: str) -> str:
    """Without the characters that XML cannot hold and terminals obey."""
    return (
        text if text.isprintable() else "".join(own if own.isprintable() else " " for own in text)
    )


class _Slabs:
    """A stream, read into large blocks and handed out as views, so that no sample is copied."""

    def __init__(self, stream: io.RawIOBase | io.BytesIO, most_bytes: float) -> None:
        self._stream, self._most_bytes = stream, most_bytes
        self._slab = memoryview(b"")
        self._start = self._end = self._taken = 0

    def take(self, count: int, most: int = MOST_MESSAGE_BYTES) -> memoryview:
        self._taken += count
        if count > most:
            raise InputError(f"a message declares {count:,} bytes, over the limit of {most:,}.")
        if self._taken > self._most_bytes:
            raise InputError(f"it is over the limit of {self._most_bytes:,} bytes for one scan.")
        if self._start + count > self._end:
            self._fill(count)
        self._start += count
        return self._slab[self._start - count : self._start]

    def _fill(self, count: int) -> None:
        if self._start + count > len(self._slab):
            begun = self._slab[self._start : self._end]
            self._slab = np.empty(max(count, min(self._taken, _SLAB_BYTES), 2**16), "u1").data
            self._slab[: len(begun)], self._start, self._end = begun, 0, len(begun)
        while self._start + count > self._end:
            if not (arrived := self._stream.readinto(self._slab[self._end :])):
                raise InputError("it is incomplete: the connection ended before the scan did.")
            self._end += arrived


def messages(stream: io.RawIOBase | io.BytesIO, most_bytes: float = math.inf) -> Iterator[Message]:
    """An unbuffered stream's messages up to its close, without waveforms.

    A declared length is checked against the limits before any of it is read or allocated.
    """
    take = _Slabs(stream, most_bytes).take

    def text(length: int) -> bytes:
        return bytes(take(length, MOST_TEXT_BYTES)).partition(b"\0")[0]

    while (kind := int.from_bytes(take(2), "little")) != CLOSE:
        if kind == _READOUT:
            head = take(READOUT_HEAD.itemsize)
            samples, channels, dimensions = _READOUT_SIZES.unpack_from(head)
            split = 4 * samples * dimensions
            body = take(split + 8 * samples * channels)
            yield Readout(head, body[:split], body[split:])
        elif kind == _IMAGE:
            fields = np.frombuffer(take(IMAGE_HEAD.itemsize), IMAGE_HEAD).reshape(())
            if (dtype := _PIXELS.get(int(fields["data_type"]))) is None:
                raise InputError(f"an image has the unknown data type {fields['data_type']}.")
            meta = text(int.from_bytes(take(8), "little"))
            shape = (int(fields["channels"]), *fields["matrix_size"][::-1].tolist())
            pixels = np.frombuffer(take(math.prod(shape) * dtype.itemsize), dtype)
            yield Image(fields, meta, pixels.reshape(shape))
        elif kind == _WAVEFORM:
            take(4 * math.prod(_WAVEFORM_HEAD.unpack(take(_WAVEFORM_HEAD.size))))
        elif kind == CONFIG_NAME:
            yield Text(kind, text(1024))
        elif kind in (CONFIG_TEXT, HEADER, TEXT):
            yield Text(kind, text(int.from_bytes(take(4), "little")))
        else:  # messages carry no overall length, so there is no skipping one
            raise InputError(f"a message has the ID {kind}, which MRD does not define.")


def as_records(readouts: Sequence[Readout]) -> Records:
    """Streamed readouts as a file holds them, with no sample copied."""
    heads, trajectories, data = zip(*readouts, strict=True)
    return Records(np.frombuffer(b"".join(heads), READOUT_HEAD), data, trajectories)


def as_readouts(records: Records) -> Iterator[Readout]:
    """A file's readouts as they would be streamed."""
    heads = require_fields(records.head, READOUT_HEAD)
    for head, data, traj in zip(heads, records.data, records.traj, strict=True):
        samples, channels, dimensions = _READOUT_SIZES.unpack_from(packed := head.tobytes())
        if data.nbytes != 8 * samples * channels or traj.nbytes < 4 * samples * dimensions:
            raise InputError("a readout is not as long as its header says. Export it again.")
        yield Readout(packed, traj[: samples * dimensions].tobytes(), data.tobytes())
