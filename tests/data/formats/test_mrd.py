"""The stream's parser, against the ismrmrd package's serialisation and against damage."""

import io
import struct
import tracemalloc

import ismrmrd
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scantrial import InputError
from scantrial.data.formats import mrd

sizes = st.integers(1, 5)
PIXELS = ["u2", "i2", "u4", "f4", "f8", "c8", "c16"]  # the package cannot write int32


class Trickle(io.BytesIO):
    """Gives a few bytes at a time, as a socket may."""

    def __init__(self, content, step):
        super().__init__(content)
        self.step = step

    def readinto(self, buffer):
        return super().readinto(buffer[: self.step])


def serialised(kind, item):
    stream = io.BytesIO()
    item.serialize_into(stream.write)
    return struct.pack("<H", kind) + stream.getvalue()


@st.composite
def any_message(draw):
    """Its bytes, and what it carries."""
    rng, kind = np.random.default_rng(draw(st.integers(0, 99))), draw(st.integers(0, 3))
    values = rng.uniform(0, 99, [draw(sizes) for _ in range(3)] + [draw(st.sampled_from([3, 900]))])
    if kind == 0:
        samples = (values[0, 0] + 1j).astype("c8")
        path = rng.random((samples.shape[1], draw(st.integers(0, 3))), "f4")
        readout = ismrmrd.Acquisition.from_array(samples, path)
        return serialised(1008, readout), path.tobytes() + samples.tobytes()
    if kind == 1:
        pixels = values.astype(draw(st.sampled_from(PIXELS)))
        return serialised(1022, ismrmrd.Image.from_array(pixels, transpose=False)), pixels.tobytes()
    if kind == 2:
        return serialised(1026, ismrmrd.Waveform.from_array(values[0, 0].astype("u4"))), None
    text = draw(st.text(st.characters(codec="utf-8", exclude_characters="\0"))).encode()
    return struct.pack("<HI", draw(st.sampled_from([2, 3, 5])), len(text) + 1) + text + b"\0", text


def carried(message):
    if isinstance(message, mrd.Readout):
        return bytes(message.traj) + bytes(message.data)
    return message.content if isinstance(message, mrd.Text) else message.pixels.tobytes()


sessions = st.lists(any_message(), min_size=1, max_size=6)


def test_the_headers_are_laid_out_as_the_ismrmrd_packages():
    assert ismrmrd.hdf5.acquisition_header_dtype == mrd.READOUT_HEAD
    assert ismrmrd.hdf5.image_header_dtype == mrd.IMAGE_HEAD


@given(sessions, st.sampled_from([7, 341, 10**6]))
def test_any_session_is_read_back_however_it_is_cut_into_packets(session, step):
    content = b"".join(own for own, _ in session) + b"\4\0"
    found = list(mrd.messages(Trickle(content, step)))
    assert [carried(own) for own in found] == [own for _, own in session if own is not None]
    again = b"".join(map(bytes, found)) + mrd.CLOSING
    assert list(map(carried, mrd.messages(io.BytesIO(again)))) == list(map(carried, found))


@given(sessions, st.floats(0, 1))
def test_a_session_cut_anywhere_is_incomplete(session, share):
    content = b"".join(own for own, _ in session) + b"\4"
    with pytest.raises(InputError, match="incomplete"):
        list(mrd.messages(io.BytesIO(content[: round(share * len(content))])))


@given(sessions, st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1))
def test_damage_gives_messages_or_a_refusal_and_never_a_large_allocation(session, changes):
    content = bytearray(b"".join(own for own, _ in session) + b"\4\0")
    for place, value in changes:
        content[place % len(content)] = value
    tracemalloc.start()
    try:
        found = list(mrd.messages(io.BytesIO(content), most_bytes=10**7))
        assert sum(len(carried(own)) for own in found) < len(content)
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
