"""Assembles a scan from its MRD messages, and images each slice as soon as it is complete."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.data.formats import mrd, mrd_images
from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.formats.pictures import Images, Pictures, reconstruct_pictures
from scantrial.data.formats.played import ExpectedSequence, PlayedReadouts
from scantrial.data.formats.raw_scan import assemble_scan
from scantrial.data.formats.records import (
    LAST_IN_SLICE,
    LINE,
    NOISE,
    PARTITION,
    PHASE_CORRECTION,
    REVERSE,
    is_image,
    select_readouts,
)
from scantrial.data.formats.sequence_use import apply_sequence
from scantrial.data.scan import Scan, check_finite
from scantrial.serving import completeness
from scantrial.serving.header import MAX_SERIES_NUMBER, ScanHeader
from scantrial.serving.limits import BYTES_PER_SAMPLE, MAX_IMAGES, ServerLimits, check_image_count
from scantrial.serving.privacy import redact_parser_errors

# The few fields of a readout's header that are read on arrival: its flags, its encoding space and
# these loop counters. Parsing all of every header would slow the stream down.
_LOOP_COUNTERS = (PARTITION, *mrd.COUNTERS)
_ARRIVAL_FIELDS = mrd.compile_fields(
    mrd.READOUT_HEAD, "flags", "encoding_space_ref", *(f"idx.{name}" for name in _LOOP_COUNTERS)
)
_SLICE_COUNTER = _LOOP_COUNTERS.index("slice")
_MAX_READOUTS = 1_000_000
# A few lines under a vast matrix would cost their sender nothing and the server much memory. So
# beyond a free allowance, each sample that arrives may fill only so many samples of k-space.
_FREE_SAMPLES = 2**22
_MAX_ZERO_FILL_FACTOR = 1000
_POSITION_TOLERANCE_MM = 0.1

SliceCallback = Callable[[Pictures, int], object]


@dataclass
class ReceivedScan:
    """A scan, as far as it arrived.

    Attributes:
        pictures: its zero-filled magnitude images.
        load_scan: assembles its k-space, which takes time and is needed only by a model.
        problem: why it cannot be assessed, if that is already known.
        preview: a slice of what arrived, if there are no `pictures` of it all.
        is_irregular_stack: whether its slices are known not to be evenly spaced and parallel.
    """

    header: ScanHeader = field(default_factory=ScanHeader)
    pictures: Pictures | None = None
    load_scan: Callable[[], Scan] | None = None
    problem: str | None = None
    preview: Pictures | None = None
    is_irregular_stack: bool = False

    def set_scan(self, scan: Scan) -> None:
        check_image_count(math.prod(scan.kspace.shape[:3]))
        self.pictures = Pictures.of(scan)
        self.load_scan = lambda: scan


class ScanAssembler:
    """Collects one scan's messages, in the order in which they arrive.

    Args:
        trajectory_units: those of a trajectory whose header names none.
        reach: how far the trajectory should go, as a fraction of the way to k-space's edge.
        seq: the sequence that was played, or that is expected of data that need one.
        on_slice: is called with each completed slice's images, and the index of the first.

    Attributes:
        keeps_slices: whether completed slices are kept for `finish`. If they are not, end the
            scan with `flush`.
        slice_images: the images of each completed slice, by its slice counter.
        first_head: the MRD header of the first image or image readout.
    """

    def __init__(
        self,
        limits: ServerLimits,
        trajectory_units: str | None,
        reach: float,
        seq: PlayedReadouts | ExpectedSequence | None = None,
        on_slice: SliceCallback | None = None,
    ) -> None:
        self.header = ScanHeader()
        self.keeps_slices = True
        self.slice_images: dict[int, Images] = {}
        self.first_head: NDArray[np.void] | None = None
        self._limits = limits
        self._trajectory_units = trajectory_units
        self._reach = reach
        self._seq = seq
        self._awaits_end = isinstance(seq, PlayedReadouts)  # Counters alone then make no image.
        self._on_slice = on_slice

        self._has_header = False
        self._encoding: EncodingSpace | None = None
        self._encoding_problem = "The scan's readouts came before any XML header."
        self._readouts_per_slice: int | None = None
        self._last_counters: list[int] = []  # those of any slice's last readout

        self._readouts: list[mrd.ReadoutMessage] = []  # of every kind, in the order of arrival
        self._has_noise = False
        self._slice_readouts: dict[int, list[mrd.ReadoutMessage]] = defaultdict(list)
        self._images: list[mrd.Image] = []
        self._imaged_counts: dict[int, int] = {}  # each slice's readouts when it was imaged

        self._readout_count = 0
        self._received_bytes = 0
        self._filled_samples = 0
        self._image_count = 0

    @property
    def has_scan(self) -> bool:
        """Whether the messages are of a scan, and not a connection test or a noise adjustment."""
        return self.first_head is not None or (self._has_header and not self._has_noise)

    def add(self, message: mrd.Message) -> None:
        if isinstance(message, mrd.ReadoutMessage):
            self._add_readout(message)
        elif isinstance(message, mrd.Image):
            self._add_image(message)
        elif message.kind == mrd.HEADER:
            self._add_header(message.content)

    def flush(self) -> str | None:
        """Pass the remaining slices to `on_slice`. Return the problem if some cannot be imaged."""
        for slice_number in list(self._slice_readouts):
            self._image_slice(slice_number)
        if not self._slice_readouts and not self._images:
            return None
        received = self.finish()
        if received.pictures and self._on_slice:
            self._on_slice(received.pictures, min(self._slice_readouts, default=0))
        return received.problem

    def finish(self) -> ReceivedScan:
        """Return the scan, after its last message. `slice_images` is then all of it, or empty."""
        received = ReceivedScan(self.header)
        try:
            with redact_parser_errors("The scan's data"):
                if self._slice_readouts:  # If both came, raw data is the better of the two.
                    self._assemble_readouts(received)
                elif self._images:
                    self._assemble_images(received)
                else:
                    raise InputError("The scan holds no image readouts and no magnitude images.")
        except InputError as error:
            received.problem = str(error)
            received.preview = None if received.pictures else self._image_any_slice()
        return received

    def abandon(self, problem: str) -> ReceivedScan:
        """Return what there is of a scan whose stream broke off."""
        return ReceivedScan(self.header, problem=problem, preview=self._image_any_slice())

    @property
    def _max_samples(self) -> int:
        """How many samples of k-space the readouts so far may fill."""
        earned_samples = _MAX_ZERO_FILL_FACTOR * self._received_bytes // BYTES_PER_SAMPLE
        return min(self._limits.scan_samples, _FREE_SAMPLES + earned_samples)

    def _add_header(self, xml: bytes) -> None:
        if self._has_header:
            raise InputError("The scan has two XML headers. Send one scan in each session.")
        self._has_header = True
        try:
            with redact_parser_errors("The scan's XML header"):
                self.header = ScanHeader.from_xml(xml)
                encoding = EncodingSpace.from_xml(xml)
        except InputError as error:  # Images need no header, so this is not yet a failure.
            self._encoding_problem = str(error)
            return
        units = encoding.trajectory_units or self._trajectory_units
        self._encoding = replace(encoding, trajectory_units=units, reach=self._reach)
        self._last_counters = [
            0 if name == "slice" else self.header.counter_range(name)[-1] for name in _LOOP_COUNTERS
        ]
        if self.header.count(LINE) > 1:
            loops = [name for name in (LINE, *_LOOP_COUNTERS) if name != "slice"]
            self._readouts_per_slice = math.prod(self.header.count(name) for name in loops)

    def _add_image(self, image: mrd.Image) -> None:
        if image.head["image_type"] not in mrd_images.MAGNITUDES or not image.pixels.size:
            return
        if self.first_head is None:
            self.first_head = image.head
            self._note_measurement(image.head)
        self._images.append(image)
        check_image_count(len(self._images))

    def _add_readout(self, readout: mrd.ReadoutMessage) -> None:
        self._readout_count += 1
        if self._readout_count > _MAX_READOUTS:
            raise InputError(f"The scan is over the limit of {_MAX_READOUTS:,} readouts.")
        flags, encoding_space, *counters = _ARRIVAL_FIELDS.unpack_from(readout.head)
        if readout.data or is_image(flags, encoding_space):
            self._readouts.append(readout)
            self._has_noise |= bool(flags & NOISE)
        self._awaits_end |= bool(flags & PHASE_CORRECTION and flags & REVERSE)  # EPI's navigators
        if not is_image(flags, encoding_space):
            return
        if self.first_head is None:
            self.first_head = np.frombuffer(readout.head, mrd.READOUT_HEAD).reshape(())
            self._note_measurement(self.first_head)
            if isinstance(self._seq, ExpectedSequence) and not any(readout.traj):
                is_pulseq = self._encoding is not None and self._encoding.is_pulseq
                self._awaits_end |= self._seq.has_trajectory or is_pulseq
        slice_number = counters[_SLICE_COUNTER]
        readouts = self._slice_readouts[slice_number]
        readouts.append(readout)
        self._received_bytes += len(readout.data)
        # The flag alone will not do: it may be missing, or set in every frame and average.
        is_flagged_last = flags & LAST_IN_SLICE and all(
            map(operator.ge, counters, self._last_counters)
        )
        if is_flagged_last or len(readouts) == self._readouts_per_slice:
            self._image_slice(slice_number)

    def _note_measurement(self, head: NDArray[np.void]) -> None:
        """Keep the scanner's count of its measurements, since raw data often name no series."""
        if 0 < (number := int(head["measurement_uid"])) <= MAX_SERIES_NUMBER:
            self.header = replace(self.header, measurement_number=number)

    def _image_any_slice(self) -> Pictures | None:
        """Return the middle one of the slices that are most nearly whole, if it can be imaged."""
        with suppress(InputError), redact_parser_errors("A slice"):
            if self._slice_readouts and self._encoding and not self._awaits_end:
                slices = [readouts for _, readouts in sorted(self._slice_readouts.items())]
                max_count = max(map(len, slices))
                fullest = [readouts for readouts in slices if len(readouts) == max_count]
                records = mrd.as_records(fullest[len(fullest) // 2])
                check_image_count(_count_images(records.head))
                readouts = select_readouts(records, np.ones(len(records.head), bool))
                encoding = replace(self._encoding, max_samples=self._max_samples)
                return reconstruct_pictures(readouts, encoding)
            if self._images:
                image = self._images[len(self._images) // 2]
                self._limits.check_pixel_count(image.pixels.size)
                return Pictures.of(mrd_images.scan_from_images([image]))
        return None

    def _image_slice(self, slice_number: int) -> None:
        """Try once to image a slice. If that fails, `finish` meets and reports the same error."""
        if self._encoding is None or self._awaits_end or self._image_count > MAX_IMAGES:
            return
        if slice_number in self._imaged_counts:
            return
        self._imaged_counts[slice_number] = len(self._slice_readouts[slice_number])
        encoding = replace(self._encoding, max_samples=self._max_samples - self._filled_samples)
        with suppress(InputError), redact_parser_errors("A slice"):
            records = mrd.as_records(self._slice_readouts[slice_number])
            self._image_count += _count_images(records.head)
            check_image_count(self._image_count)
            readouts = select_readouts(records, np.ones(len(records.head), bool))
            pictures = reconstruct_pictures(readouts, encoding)
            self._filled_samples += int(readouts.coils[0]) * pictures.images.size
            if self._on_slice:  # A 3-D slab gives several slices.
                self._on_slice(pictures, slice_number * len(pictures.images))
            if self.keeps_slices:
                self.slice_images[slice_number] = pictures.images
            else:
                del self._slice_readouts[slice_number], self._imaged_counts[slice_number]
                self._readouts = list(chain.from_iterable(self._slice_readouts.values()))

    def _assemble_images(self, received: ReceivedScan) -> None:
        self._limits.check_pixel_count(sum(image.pixels.size for image in self._images))
        scan = mrd_images.scan_from_images(self._images)
        received.set_scan(scan)
        completeness.check_images(scan, self.header)

    def _assemble_readouts(self, received: ReceivedScan) -> None:
        if self._encoding is None:
            raise InputError(self._encoding_problem)
        encoding = replace(self._encoding, max_samples=self._max_samples)
        arrived = mrd.as_records(self._readouts)
        records, encoding = apply_sequence(arrived, encoding, self._seq)
        image_heads = records.head[records.is_image]
        if encoding.played:  # Every ADC arrived, and the header's counters are not the sequence's.
            received.header = self.header.without_counters()
        else:
            completeness.check_readouts(image_heads, self.header, encoding)
        check_image_count(_count_images(image_heads))
        readouts = select_readouts(records, records.is_image)
        check_finite(np.append(readouts.position, readouts.directions))

        if records is arrived:
            for slice_number in self._slice_readouts:
                self._image_slice(slice_number)
        if records is not arrived or not self._are_slice_images_final():
            self.slice_images = {}
        pictures = reconstruct_pictures(readouts, encoding, self.slice_images)
        received.pictures = pictures
        received.load_scan = lambda: assemble_scan(records, encoding)

        span_mm = np.ptp(readouts.position, axis=0).max()
        has_positions = readouts.directions.any() and span_mm > _POSITION_TOLERANCE_MM
        received.is_irregular_stack = bool(
            has_positions and pictures.affine is not None and not pictures.oriented
        )

    def _are_slice_images_final(self) -> bool:
        """Return whether every slice was imaged from all of its readouts, and in one shape."""
        counts = {number: len(readouts) for number, readouts in self._slice_readouts.items()}
        shapes = {images.shape for images in self.slice_images.values()}
        is_every_slice_imaged = len(self.slice_images) == len(counts)
        return is_every_slice_imaged and counts == self._imaged_counts and len(shapes) == 1


def _count_images(heads: NDArray[np.void]) -> int:
    """Return the most images that readouts can make, but for interpolation between partitions."""
    counters = (heads["idx"][name] for name in _LOOP_COUNTERS if name != "average")
    return math.prod(len(set(values.tolist())) for values in counters if values.any())
