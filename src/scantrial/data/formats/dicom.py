"""One series of DICOM images, classic, enhanced or tiled, sorted into a volume."""

import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import pydicom

from scantrial.base.errors import InputError, prefix_errors
from scantrial.data.formats import dicom_makers
from scantrial.data.formats.dicom_files import open_dataset, suppress_warnings
from scantrial.data.formats.dicom_frames import (
    Frame,
    ImageKind,
    read_frames,
    read_phase_encoding,
    read_settings,
)
from scantrial.data.formats.dicom_series import choose_files, find_series
from scantrial.data.formats.options import ReadOptions
from scantrial.data.geometry import centred_affine
from scantrial.data.scan import Scan, check_size
from scantrial.data.volume import Provenance, Volume

__all__ = [
    "find_series",
    "open_dataset",
    "read_files",
    "read_header",
    "read_headers",
    "read_image",
    "read_series",
    "suppress_warnings",
]

_Stack = list[list[list[Frame]]]  # by slice, contrast and time
_DAY_S = 86_400
_MAX_SLICE_JITTER_MM = 0.02
_UNORDERED = (
    "has instance numbers that do not run through its slices in order, so a slice's number is "
    "unclear. Label it with a mask."
)


def read_image(path: Path, options: ReadOptions) -> Volume:
    """Read one file, or a folder's only or chosen series."""
    return read_files(choose_files(path, options.get("part")))


def read_series(files: Sequence[Path]) -> Scan:
    """Simulate k-space from the magnitude images of one series."""
    return read_files(files).to_scan()


def read_header(path: Path, options: ReadOptions) -> pydicom.Dataset:
    """Return the header of the first file of the scan that `read_image` gives."""
    return _read_parsed_header(choose_files(path, options.get("part"))[0])


def read_headers(path: Path, options: ReadOptions) -> list[pydicom.Dataset]:
    """Return the header of each file of the scan that `read_image` gives."""
    return [_read_parsed_header(file) for file in choose_files(path, options.get("part"))]


def read_files(files: Sequence[Path]) -> Volume:
    """Read the magnitude images of one series, with slices in the order of their numbers."""
    with suppress_warnings():
        frames, image_count = _read_magnitude_frames(files)
        stack = _sort_frames(frames)
        direction = _find_numbering_direction(stack)
        stack = stack[:: direction or 1]
        first = stack[0][0][0]
        steps = first.steps.copy()
        corners = np.array([contrasts[0][0].position for contrasts in stack])
        if len(stack) > 1:
            steps[2] = (corners[-1] - corners[0]) / (len(stack) - 1)
            tolerance_mm = 0.1 * np.linalg.norm(steps[2])
            if not np.allclose(np.diff(corners, axis=0), steps[2], atol=tolerance_mm):
                raise InputError("its slices are not evenly spaced. Is a file missing?")
        if len(files) > 1:
            _refuse_missing_ends(stack, image_count)

        images = [[[frame.pixels for frame in times] for times in kinds] for kinds in stack]
        phase_axis, lines = read_phase_encoding(first)
        uids = (first.header.get(key) for key in ("SeriesInstanceUID", "FrameOfReferenceUID"))
        settings = tuple(read_settings(times[0].header) for times in stack[0])
        return Volume(
            np.array(images).transpose(3, 4, 0, 1, 2),
            centred_affine(steps, corners[0], (0, 0, 0)),
            "dicom",
            slice_axis=2,
            phase_axis=phase_axis,
            acquired_lines=lines,
            contrasts=_name_contrasts([times[0].kind for times in stack[0]]),
            provenance=Provenance(
                header_settings=settings if any(settings) else (),
                dicom_uids=frozenset(str(uid) for uid in uids if uid),
                numbering_doubt="" if direction else _UNORDERED,
            ),
        )


def _read_parsed_header(file: Path) -> pydicom.Dataset:
    with suppress_warnings():
        header = open_dataset(file)
        list(header.iterall())
    return header


def _read_magnitude_frames(files: Sequence[Path]) -> tuple[list[Frame], int]:
    """Return a series' magnitude images, and its number of images of any kind."""
    instances: dict[object, tuple[list[Frame], int]] = {}
    for file in files:
        with prefix_errors(file.name):
            dataset = open_dataset(file, with_pixels=True)
            if "Rows" not in dataset:
                raise InputError("it holds no image, or is cut short. Give an MR series.")
            frames_per_file = dataset.get("NumberOfFrames") or 1
            check_size((len(files), frames_per_file, dataset.Rows, dataset.Columns))
            frames, count = read_frames(dataset)
        # A file that was exported twice counts once. Its UID may be new, or that of every file.
        content = [(frame.kind, frame.counters, *frame.position) for frame in frames[:1]]
        checksums = [zlib.crc32(frame.pixels.tobytes()) for frame in frames]
        key = (dataset.get("InstanceNumber"), *content, *checksums)
        if not frames:
            key += (dataset.get("SOPInstanceUID"),)
        instances[key] = frames, count
    frames = [frame for instance, _ in instances.values() for frame in instance]
    if not frames:
        raise InputError(
            "it holds only phase, real or imaginary images, or a field map. Give the magnitude."
        )
    first = frames[0]
    for frame in frames:
        is_parallel = np.allclose(frame.steps[:2], first.steps[:2], atol=2e-3)
        if frame.pixels.shape != first.pixels.shape or not is_parallel:
            raise InputError("its images differ in size or orientation. Is it a localiser?")
    return frames, sum(count for _, count in instances.values())


def _sort_frames(frames: list[Frame]) -> _Stack:
    """Nest the frames by slice, along the normal, and then by contrast and time.

    Kinds are compared within each slice, as a scanner may vary TE or TI a little between slices.
    """
    normal = frames[0].steps[2]
    heights_mm = np.array([frame.position @ normal for frame in frames]) / np.linalg.norm(normal)
    sorted_mm = np.sort(heights_mm)
    slice_starts_mm = sorted_mm[1:][np.diff(sorted_mm) > _MAX_SLICE_JITTER_MM]
    slices = np.searchsorted(slice_starts_mm, heights_mm, "right").tolist()
    latest_s = max(frame.clock_s for frame in frames)

    def time_of(frame: Frame) -> tuple[float, ...]:
        is_after_midnight = latest_s - frame.clock_s > _DAY_S / 2
        clock_s = frame.clock_s + _DAY_S if is_after_midnight else frame.clock_s
        return *frame.counters, clock_s, *frame.number

    by_kind: list[dict[ImageKind, list[Frame]]] = [{} for _ in range(max(slices) + 1)]
    for index, frame in sorted(zip(slices, frames, strict=True), key=lambda pair: time_of(pair[1])):
        by_kind[index].setdefault(frame.kind, []).append(frame)
    stack = [[kinds[kind] for kind in sorted(kinds)] for kinds in by_kind]
    if len({tuple(map(len, contrasts)) for contrasts in stack}) > 1:
        raise InputError("its slices have different numbers of images. Is a file missing?")
    if _are_time_series(stack[0]):
        return stack
    return [[[frame] for times in contrasts for frame in times] for contrasts in stack]


def _are_time_series(contrasts: list[list[Frame]]) -> bool:
    """Return whether a slice's images of each kind are frames, and not unlike in some other way."""
    first = contrasts[0][0]
    has_directions = any(times[0].kind.b_value for times in contrasts)
    if has_directions or len(set(map(len, contrasts))) > 1:
        return False
    counts = map(first.header.number, ("NumberOfTemporalPositions", "CardiacNumberOfImages"))
    return max(counts) > 1 or len({(frame.counters, frame.clock_s) for frame in contrasts[0]}) > 1


def _find_numbering_direction(stack: _Stack) -> int:
    """Return 1 if image numbers rise from slice to slice, -1 if they fall, and else 0."""
    pairs = [
        (before.number, after.number)
        for lower, upper in pairwise(stack)
        for before, after in zip(lower[0], upper[0], strict=True)
    ]
    if all(before < after for before, after in pairs):
        return 1
    return -1 if all(before > after for before, after in pairs) else 0


def _refuse_missing_ends(stack: _Stack, image_count: int) -> None:
    """Refuse a series whose header shows that it lacks its first or last slices or frames."""
    remedy = "Is a file missing? If it was trimmed on purpose, convert it to NIfTI."
    frames = [frame for contrasts in stack for times in contrasts for frame in times]
    first, slices = frames[0], len(stack)
    header = first.header
    phases = header.number("CardiacNumberOfImages")
    if 1 < len(stack[0][0]) < phases:
        raise InputError(f"it has {len(stack[0][0])} of its {phases:g} cardiac phases. {remedy}")
    if slices == 1:
        return  # stacks of cines are often stored as one series for each slice
    # A reformatted image inherits its source's count of slices.
    made_slices = 0 if "DERIVED" in first.kind.image_type else dicom_makers.read_slice_count(header)
    made_images = int(header.number("ImagesInAcquisition"))
    # GE counts slices that it discards, and images that it puts in other series.
    if made_slices > slices and made_images != image_count and made_images != slices:
        raise InputError(f"it has {slices} of its {made_slices} slices. {remedy}")
    if made_images > image_count and made_slices != slices:
        raise InputError(f"it has {image_count} of its {made_images} images. {remedy}")
    numbers = sorted(frame.number[0] for frame in frames)
    is_one_run = image_count == slices and numbers[-1] - numbers[0] + 1 == slices
    lowest = min(frame.header.number("InStackPositionNumber") for frame in frames)
    is_counted_whole = slices in (made_slices, made_images)
    # Numbers that carry on from another series start higher.
    if not is_counted_whole and (lowest > 1 or (is_one_run and 1 < numbers[0] <= slices)):
        raise InputError(f"its slices are numbered from {max(lowest, numbers[0]):g}. {remedy}")


def _name_contrasts(kinds: Sequence[ImageKind]) -> tuple[str, ...]:
    """Name a series' contrasts by what differs among them, as in "water", "te80" or "b1000_2"."""
    if len(kinds) == 1:
        return ()
    columns = [
        [dicom_makers.name_dixon_image(kind.image_type) for kind in kinds],
        [f"te{kind.te_ms:g}" for kind in kinds],
        [f"b{kind.b_value:g}" for kind in kinds],
        [f"ti{kind.ti_ms:g}" for kind in kinds],
        [f"flip{kind.flip_deg:g}" for kind in kinds],
    ]
    telling = [column for column in columns if len(set(column)) > 1]
    if len(set(columns[0])) == len(kinds):
        telling = columns[:1]
    if not telling:
        return ()
    names = ["_".join(filter(None, words)) or "image" for words in zip(*telling, strict=True)]
    return tuple(
        f"{name}_{Counter(names[: index + 1])[name]}" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    )
