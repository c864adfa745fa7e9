"""The stream's parser, against the ismrmrd package's serialisation and against damage."""

import io
import runpy
import struct
import sys
import tracemalloc
import warnings

import ismrmrd
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scantrial import InputError
from scantrial.data.formats import mrd
from scantrial.data.formats.records import DIRECTIONS, LINE, PARTITION

sizes = st.integers(1, 5)
PIXELS = ["u2", "i2", "u4", "f4", "f8", "c8", "c16"]  # the package cannot write int32


class Trickle(io.BytesIO):
    """Gives a few bytes at a time, as a socket may."""

    def __init__(self, content, step):
        super().__init__(content)
        self.step = step

    def readinto(self, buffer):
        return super().readinto(buffer[: self.step])


def serialise(kind, item):
    stream = io.BytesIO()
    item.serialize_into(stream.write)
    return struct.pack("<H", kind) + stream.getvalue()


@st.composite
def any_message(draw):
    """Draw a message's bytes, and the payload that it carries."""
    rng, kind = np.random.default_rng(draw(st.integers(0, 99))), draw(st.integers(0, 3))
    values = rng.uniform(0, 99, [draw(sizes) for _ in range(3)] + [draw(st.sampled_from([3, 900]))])
    if kind == 0:
        samples = (values[0, 0] + 1j).astype("c8")
        path = rng.random((samples.shape[1], draw(st.integers(0, 3))), "f4")
        readout = ismrmrd.Acquisition.from_array(samples, path)
        return serialise(1008, readout), path.tobytes() + samples.tobytes()
    if kind == 1:
        pixels = values.astype(draw(st.sampled_from(PIXELS)))
        return serialise(1022, ismrmrd.Image.from_array(pixels, transpose=False)), pixels.tobytes()
    if kind == 2:
        return serialise(1026, ismrmrd.Waveform.from_array(values[0, 0].astype("u4"))), None
    text = draw(st.text(st.characters(codec="utf-8", exclude_characters="\0"))).encode()
    return struct.pack("<HI", draw(st.sampled_from([2, 3, 5])), len(text) + 1) + text + b"\0", text


def payload_of(message):
    if isinstance(message, mrd.ReadoutMessage):
        return bytes(message.traj) + bytes(message.data)
    return message.content if isinstance(message, mrd.Text) else message.pixels.tobytes()


sessions = st.lists(any_message(), min_size=1, max_size=6)


def test_a_readouts_fields_lie_at_the_standards_byte_offsets():
    header = bytearray(340)
    struct.pack_into("<Q", header, 2, 2**40)
    struct.pack_into("<3H", header, 34, 128, 32, 8)
    struct.pack_into("<5H", header, 168, 1, 2, 64, 3, 2)
    struct.pack_into("<12f", header, 182, *range(12))
    struct.pack_into("<9H", header, 242, *range(10, 19))
    (head,) = np.frombuffer(header, mrd.READOUT_HEAD)
    expected = {
        "flags": 2**40,
        "number_of_samples": 128,
        "active_channels": 8,
        "discard_pre": 1,
        "discard_post": 2,
        "center_sample": 64,
        "encoding_space_ref": 3,
        "trajectory_dimensions": 2,
    }
    assert {name: head[name] for name in expected} == expected
    assert [x for name in ("position", *DIRECTIONS) for x in head[name]] == list(range(12))
    counters = (LINE, PARTITION, *mrd.COUNTERS, "segment")
    assert [head["idx"][name] for name in counters] == list(range(10, 19))
    fields = mrd.compile_fields(mrd.READOUT_HEAD, *expected, "idx.slice")
    assert fields.unpack_from(header) == (*expected.values(), 13)


def test_a_waveform_and_a_32_bit_image_at_the_standards_byte_offsets_are_read():
    waveform = bytearray(40)
    struct.pack_into("<2H", waveform, 28, 5, 2)  # samples and channels
    header = bytearray(198)
    struct.pack_into("<H", header, 2, 4)  # the data type
    struct.pack_into("<3H3fH3f", header, 16, 3, 2, 1, 30, 20, 5, 1, 7, 8, 9)
    struct.pack_into("<H", header, 98, 6)  # the slice
    pixels = np.arange(-3, 3, dtype="<i4")
    content = struct.pack("<H", 1026) + waveform + bytes(4 * 5 * 2)
    content += struct.pack("<H", 1022) + header + bytes(8) + pixels.tobytes() + b"\4\0"
    (image,) = mrd.read_messages(io.BytesIO(content))
    assert image.pixels.tolist() == [[[[-3, -2, -1], [0, 1, 2]]]]
    assert image.head["field_of_view"].tolist() == [30, 20, 5]
    assert (image.head["slice"], *image.head["position"]) == (6, 7, 8, 9)


def test_importing_the_layouts_leaves_the_programs_warning_filters_alone(monkeypatch):
    for name in [name for name in sys.modules if name.split(".")[0] == "ismrmrd"]:
        monkeypatch.delitem(sys.modules, name)
    filters = list(warnings.filters)
    runpy.run_path(mrd.__file__)
    assert warnings.filters == filters


@given(sessions, st.sampled_from([7, 341, 10**6]))
def test_any_session_is_read_back_however_it_is_cut_into_packets(session, step):
    content = b"".join(encoded for encoded, _ in session) + b"\4\0"
    messages = list(mrd.read_messages(Trickle(content, step)))
    payloads = [payload for _, payload in session if payload is not None]
    assert [payload_of(message) for message in messages] == payloads
    again = b"".join(map(bytes, messages)) + mrd.CLOSING
    assert list(map(payload_of, mrd.read_messages(io.BytesIO(again)))) == list(
        map(payload_of, messages)
    )


@given(sessions, st.floats(0, 1))
def test_a_session_cut_anywhere_is_incomplete(session, fraction):
    content = b"".join(encoded for encoded, _ in session) + b"\4"
    with pytest.raises(InputError, match="incomplete"):
        list(mrd.read_messages(io.BytesIO(content[: round(fraction * len(content))])))


@given(sessions, st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1))
def test_damage_gives_messages_or_a_refusal_and_never_a_large_allocation(session, changes):
    content = bytearray(b"".join(encoded for encoded, _ in session) + b"\4\0")
    for offset, value in changes:
        content[offset % len(content)] = value
    tracemalloc.start()
    try:
        messages = list(mrd.read_messages(io.BytesIO(content), max_bytes=10**7))
        assert sum(len(payload_of(message)) for message in messages) < len(content)
    except InputError as error:
        assert any(word in str(error) for word in ("incomplete", "limit", "define", "unknown"))
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2 * 10**7


def test_the_ismrmrd_package_reads_our_images():
    pixels = np.arange(6, dtype="f4").reshape(2, 3)
    ours = mrd.Image.of(
        pixels, {"ImageComments": ["a <b> \x01é", "c"]}, slice=4, position=(1, 2, 3)
    )
    theirs = ismrmrd.Image.deserialize_from(io.BytesIO(bytes(ours)[2:]).read)
    assert np.array_equal(theirs.data[0, 0], pixels)
    assert (theirs.slice, *theirs.position) == (4, 1, 2, 3)
    assert theirs.meta["ImageComments"] == ours.attributes["ImageComments"] == ["a <b>  é", "c"]
