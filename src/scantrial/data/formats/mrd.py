"""The messages of the MRD streaming protocol: little-endian, each led by a 16-bit ID.

The headers' layouts come from the ismrmrd package. Its reader is not used, as it copies every
readout and allocates whatever length a message declares.
"""

import io
import math
import struct
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

import numpy as np
from numpy.lib.recfunctions import require_fields
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.data.formats.encoding import parse_xml, texts_at
from scantrial.data.formats.records import Records

with warnings.catch_warnings():  # importing it would turn on every warning in the user's program
    import ismrmrd  # type: ignore[import-untyped]

# The IDs that lead the messages
CONFIG_NAME, CONFIG_TEXT, HEADER, CLOSE, TEXT = 1, 2, 3, 4, 5
READOUT, IMAGE, _WAVEFORM, _ARRAY = 1008, 1022, 1026, 1030
MAX_MESSAGE_BYTES = 64_000_000
MAX_TEXT_BYTES = 2_000_000
_MIN_SLAB_BYTES, _MAX_SLAB_BYTES = 2**16, 2**22

READOUT_HEAD = ismrmrd.hdf5.acquisition_header_dtype
IMAGE_HEAD = ismrmrd.hdf5.image_header_dtype
WAVEFORM_HEAD = ismrmrd.hdf5.waveform_header_dtype
COUNTERS = ("average", "slice", "contrast", "phase", "repetition", "set")
_PIXEL_TYPES = {  # the package's table gives DATATYPE_INT 64 bits, where the standard has 32
    **ismrmrd.image.dtype_mapping,
    ismrmrd.DATATYPE_INT: np.dtype("<i4"),
}


def compile_fields(layout: np.dtype[np.void], *paths: str) -> struct.Struct:
    """Return a struct that unpacks some fields of a header, much faster than NumPy indexes one.

    Args:
        layout: the header's dtype, such as `READOUT_HEAD`.
        paths: unsigned integer fields in the header's order, such as "flags" or "idx.slice".
    """
    codes, end = "<", 0
    for path in paths:
        field, offset = layout, 0
        for name in path.split("."):
            assert field.fields is not None
            field, inner_offset = field.fields[name][:2]
            offset += inner_offset
        code = {2: "H", 4: "I", 8: "Q"}[field.itemsize]
        codes += f"{offset - end}x{code}"
        end = offset + field.itemsize
    return struct.Struct(codes)


_READOUT_SIZES = compile_fields(
    READOUT_HEAD, "number_of_samples", "active_channels", "trajectory_dimensions"
)
_WAVEFORM_SIZES = compile_fields(WAVEFORM_HEAD, "number_of_samples", "channels")

Attributes = Mapping[str, str | Sequence[str]]


class Text(NamedTuple):
    """A config's name or text, the XML header, or a line for a log, as `kind` says."""

    kind: int
    content: bytes

    def __bytes__(self) -> bytes:
        if self.kind == CONFIG_NAME:
            return struct.pack("<H1023sx", self.kind, self.content)
        return struct.pack("<HI", self.kind, len(self.content) + 1) + self.content + b"\0"


class ReadoutMessage(NamedTuple):
    """A header laid out as `READOUT_HEAD`, and the bytes of its coordinates and samples."""

    head: bytes | memoryview
    traj: bytes | memoryview
    data: bytes | memoryview

    def __bytes__(self) -> bytes:
        return b"".join((struct.pack("<H", READOUT), *self))


class Image(NamedTuple):
    """An `IMAGE_HEAD`, its attributes as XML, and pixels (channels, z, y, x)."""

    head: NDArray[np.void]
    meta: bytes
    pixels: NDArray[Any]

    @classmethod
    def of(cls, pixels: NDArray[Any], attributes: Attributes, **fields: object) -> "Image":
        """Make a magnitude image of (y, x) pixels, with these fields of its header set."""
        meta = _attributes_to_xml(attributes)
        data_type = next(code for code, dtype in _PIXEL_TYPES.items() if dtype == pixels.dtype)
        defaults = {
            "version": 1,
            "channels": 1,
            "image_type": ismrmrd.IMTYPE_MAGNITUDE,
            "attribute_string_len": len(meta),
            "data_type": data_type,
            "matrix_size": (*pixels.shape[::-1], 1),
        }
        head = np.zeros((), IMAGE_HEAD)
        for name, value in (defaults | fields).items():
            head[name] = value
        return cls(head, meta, pixels[None, None])

    @property
    def attributes(self) -> dict[str, list[str]]:
        if not self.meta:
            return {}
        metas = parse_xml(self.meta).iterfind("{*}meta")
        return {"".join(texts_at(meta, "name")): texts_at(meta, "value") for meta in metas}

    def __bytes__(self) -> bytes:
        header = struct.pack("<H", IMAGE) + self.head.tobytes()
        return header + struct.pack("<Q", len(self.meta)) + self.meta + self.pixels.tobytes()


Message = Text | ReadoutMessage | Image
CLOSING = struct.pack("<H", CLOSE)


def make_printable(text: str) -> str:
    """Replace the characters that XML cannot hold, or that terminals obey, with spaces."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text)


def _attributes_to_xml(attributes: Attributes) -> bytes:
    elements = []
    for name, values in attributes.items():
        texts = [values] if isinstance(values, str) else values
        tagged = "".join(f"<value>{escape(make_printable(text))}</value>" for text in texts)
        elements.append(f"<meta><name>{escape(name)}</name>{tagged}</meta>")
    return f"<ismrmrdMeta>{''.join(elements)}</ismrmrdMeta>".encode()


class _SlabReader:
    """A stream, read into large blocks and handed out as views, so that no sample is copied."""

    def __init__(self, stream: io.RawIOBase | io.BytesIO, max_total_bytes: float) -> None:
        self._stream = stream
        self._max_total_bytes = max_total_bytes
        self._total_bytes = 0
        self._slab = memoryview(b"")
        self._start = self._end = 0  # the part of the slab that has arrived and is not yet taken

    def take(self, count: int, max_count: int = MAX_MESSAGE_BYTES) -> memoryview:
        """Return the next `count` bytes, waiting for them if need be."""
        self._total_bytes += count
        if count > max_count:
            raise InputError(
                f"a message declares {count:,} bytes, over the limit of {max_count:,}."
            )
        if self._total_bytes > self._max_total_bytes:
            raise InputError(
                f"it is over the limit of {self._max_total_bytes:,} bytes for one scan."
            )
        if self._start + count > self._end:
            self._fill(count)
        self._start += count
        return self._slab[self._start - count : self._start]

    @property
    def taken_bytes(self) -> int:
        return self._total_bytes

    def _fill(self, count: int) -> None:
        if self._start + count > len(self._slab):
            pending = self._slab[self._start : self._end]
            # Slabs grow with the stream, so that a short session allocates little.
            size = max(count, min(self._total_bytes, _MAX_SLAB_BYTES), _MIN_SLAB_BYTES)
            self._slab = np.empty(size, np.uint8).data
            self._slab[: len(pending)] = pending
            self._start, self._end = 0, len(pending)
        while self._start + count > self._end:
            if not (arrived := self._stream.readinto(self._slab[self._end :])):
                raise InputError("it is incomplete: its stream ended before the scan did.")
            self._end += arrived


def read_messages(
    stream: io.RawIOBase | io.BytesIO, max_bytes: float = math.inf, file_bytes: int | None = None
) -> Iterator[Message]:
    """Yield an unbuffered stream's messages up to its close, skipping waveforms and arrays.

    A declared length is checked against the limits before any of it is read or allocated.

    Args:
        file_bytes: the size of a file, which is read to its end, past any close.
    """
    reader = _SlabReader(stream, max_bytes)
    take = reader.take
    max_image_bytes = file_bytes or MAX_MESSAGE_BYTES

    def take_text(length: int) -> bytes:
        return bytes(take(length, MAX_TEXT_BYTES)).partition(b"\0")[0]

    kind = None
    while reader.taken_bytes != file_bytes:
        kind = int.from_bytes(take(2), "little")
        if kind == CLOSE:
            if file_bytes is None:
                return
        elif kind == READOUT:
            head = take(READOUT_HEAD.itemsize)
            samples, channels, dimensions = _READOUT_SIZES.unpack_from(head)
            trajectory_bytes = 4 * samples * dimensions
            body = take(trajectory_bytes + 8 * samples * channels)
            yield ReadoutMessage(head, body[:trajectory_bytes], body[trajectory_bytes:])
        elif kind == IMAGE:
            image_head = np.frombuffer(take(IMAGE_HEAD.itemsize), IMAGE_HEAD).reshape(())
            dtype = _find_pixel_type(int(image_head["data_type"]))
            meta = take_text(int.from_bytes(take(8), "little"))
            shape = (int(image_head["channels"]), *image_head["matrix_size"][::-1].tolist())
            pixels = np.frombuffer(take(math.prod(shape) * dtype.itemsize, max_image_bytes), dtype)
            yield Image(image_head, meta, pixels.reshape(shape))
        elif kind == _WAVEFORM:
            samples, channels = _WAVEFORM_SIZES.unpack_from(take(WAVEFORM_HEAD.itemsize))
            take(4 * samples * channels)
        elif kind == _ARRAY:
            data_type, _, dimensions = struct.unpack("<3H", take(6))
            size = math.prod(np.frombuffer(take(8 * dimensions), "<u8").tolist())
            take(size * _find_pixel_type(data_type).itemsize)
        elif kind == CONFIG_NAME:
            yield Text(kind, take_text(1024))
        elif kind in (CONFIG_TEXT, HEADER, TEXT):
            yield Text(kind, take_text(int.from_bytes(take(4), "little")))
        else:  # messages carry no overall length, so there is no skipping one
            raise InputError(f"a message has the ID {kind}, which MRD does not define.")
    if kind != CLOSE:
        raise InputError("it is cut short: its stream has no close message. Export it again.")


def _find_pixel_type(code: int) -> np.dtype[Any]:
    if code not in _PIXEL_TYPES:
        raise InputError(f"an image has the unknown data type {code}.")
    return _PIXEL_TYPES[code]


def as_records(readouts: Sequence[ReadoutMessage]) -> Records:
    """Return streamed readouts as a file holds them, with no sample copied."""
    heads, trajectories, data = zip(*readouts, strict=True)
    return Records(np.frombuffer(b"".join(heads), READOUT_HEAD), data, trajectories)


def as_readouts(records: Records) -> Iterator[ReadoutMessage]:
    """Yield a file's readouts as they would be streamed."""
    heads = require_fields(records.head, READOUT_HEAD)
    for head, data, traj in zip(heads, records.data, records.traj, strict=True):
        packed = head.tobytes()
        samples, channels, dimensions = _READOUT_SIZES.unpack_from(packed)
        if data.nbytes != 8 * samples * channels or traj.nbytes < 4 * samples * dimensions:
            raise InputError("a readout is not as long as its header says. Export it again.")
        yield ReadoutMessage(packed, traj[: samples * dimensions].tobytes(), data.tobytes())
