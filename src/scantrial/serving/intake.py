"""Gathering one scan's messages, and assembling each slice as soon as it is whole."""

import math
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.data.formats import ismrmrd, mrd, mrd_images
from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.formats.pictures import Images, Pictures, pictures_of
from scantrial.data.scan import Scan, check_finite
from scantrial.serving import completeness
from scantrial.serving.facts import Facts
from scantrial.serving.limits import MOST_IMAGES, Limits

# A readout's flags, its encoding space, and these counters.
_ROUTING, _ROUTED = struct.Struct("<2xQ164xH68x7H"), (mrd.PARTITION, *mrd.COUNTERS)
_SLICE = _ROUTED.index("slice")
_MOST_READOUTS = 1_000_000
# A few lines under a vast matrix would cost their sender nothing, and everyone else much.
_MOST_GROWTH, _FREE_SAMPLES = 1000, 2**22


@dataclass
class Arrival:
    """A scan as far as it arrived, and why it cannot be assessed, if that is already known.

    Attributes:
        scan: gives its k-space, which takes time that only a model needs to spend.
        scattered: whether its slices are known not to be an even, parallel stack.
    """

    facts: Facts = field(default_factory=Facts)
    pictures: Pictures | None = None
    scan: Callable[[], Scan] | None = None
    problem: str | None = None
    scattered: bool = False

    def take(self, scan: Scan) -> None:
        _check_planes(math.prod(scan.kspace.shape[:3]))
        self.pictures, self.scan = Pictures.of(scan), lambda: scan


@contextmanager
def unquoted(what: str) -> Iterator[None]:
    """Parsers quote what they stumble on, which may be a patient's name. This does not."""
    try:
        with np.errstate(all="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{what} cannot be read ({type(error).__name__}).") from None


def _check_planes(count: int) -> None:
    if count > MOST_IMAGES:
        raise InputError(f"it is over the limit of {MOST_IMAGES:,} images.")


class Intake:
    """Takes a session's messages in turn.

    Args:
        made: is called with each slice's pictures and number, as soon as it is whole.
        units: of a trajectory whose header names none.
        reach: as in `EncodingSpace`.

    Attributes:
        keeps: whether slices are kept for `finish`. If not, `flush` ends the scan.
    """

    def __init__(
        self,
        limits: Limits,
        units: str | None = None,
        reach: float = 1,
        made: Callable[[Pictures, int], object] = lambda *_: None,
    ) -> None:
        self.facts = Facts()
        self.has_header, self.keeps = False, True
        self.finished: dict[int, Images] = {}
        self.head: NDArray[np.void] | None = None  # of the first image or image readout
        self.noise: list[mrd.Readout] = []
        self._units, self._reach, self._made = units, reach, made
        self._most_samples, self._arrived = limits.scan_bytes // 8, 0
        self._encoding: EncodingSpace | str = "its readouts came before any XML header."
        self._slices: dict[int, list[mrd.Readout]] = defaultdict(list)
        self._images: list[mrd.Image] = []
        self._tried: dict[int, int] = {}  # how many readouts each slice had when it was assembled
        self._readouts = self._per_slice = self._filled = self._planes = 0
        self._last: list[int] = []

    @property
    def _room(self) -> int:
        """How many samples the readouts so far may fill."""
        return min(self._most_samples, _FREE_SAMPLES + _MOST_GROWTH * self._arrived // 8)

    def add(self, message: mrd.Message) -> None:
        if isinstance(message, mrd.Readout):
            self._add_readout(message)
        elif isinstance(message, mrd.Image):
            if message.head["image_type"] in mrd_images.MAGNITUDES and message.pixels.size:
                self.head = message.head if self.head is None else self.head
                self._images.append(message)
            _check_planes(len(self._images))
        elif message.kind == mrd.HEADER:
            self._add_header(message.content)

    def _add_header(self, header: bytes) -> None:
        if self.has_header:
            raise InputError("it has two XML headers. Send one scan in each session.")
        self.has_header = True
        try:
            with unquoted("its XML header"):
                self.facts = Facts.from_xml(header)
                stated = EncodingSpace.from_xml(header)
        except InputError as error:  # images do without one
            self._encoding = str(error)
            return
        units = stated.trajectory_units or self._units
        self._encoding = replace(stated, trajectory_units=units, reach=self._reach)
        self._last = [self.facts.counters.get(name, [0])[-1] for name in _ROUTED]
        if self.facts.count(mrd.LINE) > 1:
            loops = [name for name in (mrd.LINE, *_ROUTED) if name != "slice"]
            self._per_slice = math.prod(map(self.facts.count, loops))

    def _add_readout(self, readout: mrd.Readout) -> None:
        self._readouts += 1
        if self._readouts > _MOST_READOUTS:
            raise InputError(f"it is over the limit of {_MOST_READOUTS:,} readouts.")
        flags, space, *counters = _ROUTING.unpack_from(readout.head)
        if flags & ismrmrd.NOISE and readout.data:
            self.noise.append(readout)
        if not ismrmrd.is_image(flags, space):
            return
        if self.head is None:
            self.head = np.frombuffer(readout.head, mrd.READOUT_HEAD).reshape(())
        number, counters[_SLICE] = counters[_SLICE], 2**16
        (own := self._slices[number]).append(readout)
        self._arrived += len(readout.data)
        # The flag alone will not do: it may be missing, or set in every frame and average.
        if len(own) == self._per_slice or (
            flags & ismrmrd.LAST_IN_SLICE and all(map(int.__ge__, counters, self._last))
        ):
            self._finish_slice(number)

    def _finish_slice(self, number: int) -> None:
        if number in self._tried or self._planes > MOST_IMAGES or isinstance(self._encoding, str):
            return
        self._tried[number] = len(self._slices[number])
        encoding = replace(self._encoding, most_samples=self._room - self._filled)
        # Whatever is wrong with a slice comes up again, and is reported, with the whole scan.
        with suppress(InputError), unquoted("a slice"):
            records = mrd.as_records(self._slices[number])
            self._planes += _planes(records.head)
            _check_planes(self._planes)
            readouts = ismrmrd.readouts_of(records, np.ones(len(records.head), bool))
            pictures = pictures_of(readouts, encoding)
            self._filled += int(readouts.coils[0]) * pictures.images.size
            self._made(pictures, number * len(pictures.images))
            if self.keeps:
                self.finished[number] = pictures.images
            else:
                del self._slices[number], self._tried[number]

    def flush(self) -> str | None:
        """Make the slices that are left. If some cannot be made, say why."""
        for number in list(self._slices):
            self._finish_slice(number)
        if self._slices or self._images:
            arrival = self.finish()
            if arrival.pictures:
                self._made(arrival.pictures, min(self._slices, default=0))
            return arrival.problem
        return None

    def finish(self) -> Arrival:
        """The scan, once no more will come. Afterwards `finished` is all of it, or empty."""
        arrival = Arrival(self.facts)
        try:
            with unquoted("its data"):
                if self._slices:  # raw data is the better of the two
                    self._from_readouts(arrival)
                elif self._images:
                    self._from_images(arrival)
                else:
                    raise InputError("it holds no image readouts and no magnitude images.")
        except InputError as error:
            arrival.problem = str(error)
        return arrival

    def _from_images(self, arrival: Arrival) -> None:
        if (pixels := sum(image.pixels.size for image in self._images)) > self._most_samples:
            raise InputError(f"it has {pixels:,} pixels, over the limit of {self._most_samples:,}.")
        arrival.take(scan := mrd_images.scan_of(self._images))
        completeness.check_images(scan, self.facts)

    def _from_readouts(self, arrival: Arrival) -> None:
        if isinstance(self._encoding, str):
            raise InputError(self._encoding)
        encoding = replace(self._encoding, most_samples=self._room)
        streamed = [readout for own in self._slices.values() for readout in own]
        records = mrd.as_records(streamed + self.noise)
        heads = records.head[: len(streamed)]
        completeness.check_readouts(heads, self.facts, encoding)
        _check_planes(_planes(heads))
        readouts = ismrmrd.readouts_of(records, np.arange(len(records.head)) < len(heads))
        check_finite(np.append(readouts.position, readouts.directions))
        for number in self._slices:
            self._finish_slice(number)
        counts = {number: len(own) for number, own in self._slices.items()}
        shapes = {images.shape for images in self.finished.values()}
        if counts != self._tried or len(self.finished) < len(counts) or len(shapes) > 1:
            self.finished = {}
        arrival.pictures = pictures = pictures_of(readouts, encoding, self.finished)
        arrival.scan = lambda: ismrmrd.scan_of(records, encoding)
        placed = readouts.directions.any() and np.ptp(readouts.position, axis=0).max() > 0.1
        arrival.scattered = bool(placed and pictures.affine is not None and not pictures.oriented)


def _planes(heads: NDArray[np.void]) -> int:
    """How many images these readouts make at most, but for interpolation between partitions."""
    counters = (heads["idx"][name] for name in _ROUTED if name != "average")
    return math.prod(len(set(own.tolist())) if own.any() else 1 for own in counters)
