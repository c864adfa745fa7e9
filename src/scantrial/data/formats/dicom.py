"""DICOM images, classic and enhanced, sorted by geometry and time."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray

from scantrial.base.errors import InputError, format_list, prefix_errors
from scantrial.data.formats import format_of
from scantrial.data.formats.options import ReadOptions
from scantrial.data.geometry import centred_affine, to_radiological_view
from scantrial.data.scan import Scan, check_size

_WARNINGS_LOCK = threading.Lock()
_FUNCTIONAL_GROUPS = {  # where an enhanced file keeps what a classic one has at its top level
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
    "EffectiveEchoTime": "MREchoSequence",
    "DiffusionBValue": "MRDiffusionSequence",
    "TemporalPositionIndex": "FrameContentSequence",
    "NominalCardiacTriggerDelayTime": "CardiacSynchronizationSequence",
    "ComplexImageComponent": "MRImageFrameTypeSequence",
}
_TIME_KEYWORDS = (  # a slice's frames are sorted by these, in this order
    "TemporalPositionIndex",
    "TemporalPositionIdentifier",
    "NominalCardiacTriggerDelayTime",
    "TriggerTime",
    "AcquisitionNumber",
    "AcquisitionTime",
    "InstanceNumber",
)


@dataclass
class Series:
    """The files of one series. `patient` is from the header, for grouping, and is never stored."""

    number: str
    patient: str | None
    files: list[Path]


@dataclass(frozen=True)
class _Frame:
    pixels: NDArray[np.float32]
    position: NDArray[np.float64]
    steps: NDArray[np.float64]  # LPS mm from one row, column and slice to the next
    contrast: tuple[float, ...]
    time: tuple[float, ...]
    is_magnitude: bool


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Hide pydicom's warnings, which quote malformed values and so can identify a patient."""
    with _WARNINGS_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom")
        yield


def read(path: Path, options: ReadOptions) -> Scan:
    return read_series(_choose_files(path, options))


def read_header(path: Path, options: ReadOptions) -> pydicom.Dataset:
    """Return the header of the first file of the scan that `read` gives."""
    first_file = _choose_files(path, options)[0]
    with suppress_warnings():
        header = pydicom.dcmread(first_file, stop_before_pixels=True)
        list(header.iterall())  # values are parsed, and warned of, when they are first used
    return header


def _choose_files(path: Path, options: ReadOptions) -> list[Path]:
    """Return a single file, or else the files of a folder's only or chosen series."""
    if path.is_file():
        return [path]
    files = sorted(file for file in path.rglob("*") if file.is_file() and file.name[0] != ".")
    all_series, unreadable = find_series([file for file in files if format_of(file) == "dicom"])
    if unreadable:
        raise InputError(f"{unreadable[0].name} is not a whole DICOM file. Copy it again.")
    if not all_series:
        raise InputError("it is a folder with no DICOM images. Give one scan's file, or import it.")
    part = options.get("part")
    chosen = [series for series in all_series if part is None or str(part) == series.number]
    if len(chosen) != 1:
        numbers = format_list([series.number for series in all_series])
        raise InputError(f"it holds the series {numbers}. Choose one with --part, or import it.")
    return chosen[0].files


def find_series(files: Sequence[Path]) -> tuple[list[Series], list[Path]]:
    """Return the image series among these files, and the files that cannot be read."""
    by_uid: dict[str, Series] = {}
    unreadable = []
    for file in files:
        try:
            with suppress_warnings():
                header = pydicom.dcmread(file, stop_before_pixels=True)
                if "Rows" in header:
                    number, patient = str(header.get("SeriesNumber", "")), header.get("PatientID")
                    series = Series(number, str(patient) if patient else None, [])
                    uid = header.get("SeriesInstanceUID", "")
                    by_uid.setdefault(uid, series).files.append(file)
                elif "MR Image" in header.file_meta.MediaStorageSOPClassUID.name:
                    unreadable.append(file)  # cut short before its size
        except Exception:  # pydicom meets damage with every kind of exception
            unreadable.append(file)
    return list(by_uid.values()), unreadable


def read_series(files: Sequence[Path]) -> Scan:
    """Simulate k-space from the magnitude images of one series."""
    frames = _read_magnitude_frames(files)
    stacks = _sort_frames(frames)
    steps = frames[0].steps.copy()
    corners = np.array([contrasts[0][0].position for contrasts in stacks])
    if len(stacks) > 1:
        steps[2] = (corners[-1] - corners[0]) / (len(stacks) - 1)
        if not np.allclose(np.diff(corners, axis=0), steps[2], atol=0.1 * np.linalg.norm(steps[2])):
            raise InputError("its slices are not evenly spaced. Is a file missing?")
    images = np.array(
        [[[frame.pixels for frame in times] for times in contrasts] for contrasts in stacks]
    )
    affine = centred_affine(steps, corners[0], (0, 0, 0))
    volume, affine = to_radiological_view(images.transpose(3, 4, 0, 1, 2), affine, slice_axis=2)
    return replace(Scan.from_image(volume.transpose(2, 3, 4, 0, 1), affine), format="dicom")


def _read_magnitude_frames(files: Sequence[Path]) -> list[_Frame]:
    """Read a series' magnitude images, which must share one size and orientation."""
    instances: dict[object, list[_Frame]] = {}
    for file in files:
        with suppress_warnings(), prefix_errors(file.name):
            dataset = pydicom.dcmread(file)
            frames_per_file = dataset.get("NumberOfFrames") or 1
            check_size((len(files), frames_per_file, dataset.Rows, dataset.Columns))
            frames = _read_frames(dataset)
            # A file that was copied twice counts once.
            instances[dataset.get("SOPInstanceUID"), frames[0].time, *frames[0].position] = frames
    frames = [frame for instance in instances.values() for frame in instance if frame.is_magnitude]
    if not frames:
        raise InputError("it holds phase or real and imaginary images only. Give the magnitude.")
    first = frames[0]
    for frame in frames:
        is_parallel = np.allclose(frame.steps[:2], first.steps[:2], atol=2e-3)
        if frame.pixels.shape != first.pixels.shape or not is_parallel:
            raise InputError("its images differ in size or orientation. Is it a localiser?")
    return frames


def _sort_frames(frames: list[_Frame]) -> list[list[list[_Frame]]]:
    """Return the frames nested by slice, contrast and time."""
    normal = frames[0].steps[2]
    heights_mm = np.array([frame.position @ normal for frame in frames]) / np.linalg.norm(normal)
    sorted_mm = np.sort(heights_mm)
    slice_starts_mm = sorted_mm[1:][np.diff(sorted_mm) > 0.02]
    slices = np.searchsorted(slice_starts_mm, heights_mm, "right").tolist()
    contrasts = sorted({frame.contrast for frame in frames})
    stacks: list[list[list[_Frame]]] = [[[] for _ in contrasts] for _ in range(max(slices) + 1)]
    for index, frame in sorted(zip(slices, frames, strict=True), key=lambda pair: pair[1].time):
        stacks[index][contrasts.index(frame.contrast)].append(frame)
    if len({len(times) for stack in stacks for times in stack}) > 1:
        raise InputError("its slices have different numbers of images. Is a file missing?")
    return stacks


def _read_frames(dataset: pydicom.Dataset) -> list[_Frame]:
    image_types = {str(word).upper() for word in dataset.get("ImageType", [])}
    if "MOSAIC" in image_types:
        raise InputError("it is a Siemens mosaic. Convert it to NIfTI with dcm2niix.")
    if dataset.get("Modality", "MR") != "MR" or dataset.get("SamplesPerPixel", 1) != 1:
        raise InputError("it is not a grey MR image. Give the MR series.")
    try:
        planes = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
    except (RuntimeError, NotImplementedError):
        raise InputError(
            "its pixels are compressed in a way that needs a decoder. "
            "Run: pip install pylibjpeg pylibjpeg-libjpeg pylibjpeg-openjpeg"
        ) from None
    except (ValueError, AttributeError):
        raise InputError("it is cut short: its pixels are missing. Copy it again.") from None
    per_frame = dataset.get("PerFrameFunctionalGroupsSequence", [])
    if len(planes) > 1 and len(per_frame) != len(planes):
        raise InputError("it has several frames, and no geometry for each. Export it again.")
    shared = dataset.get("SharedFunctionalGroupsSequence", [])
    return [
        _read_frame(plane, dataset, [*per_frame[index : index + 1], *shared], image_types)
        for index, plane in enumerate(planes)
    ]


def _read_frame(
    pixels: NDArray[Any], dataset: Any, groups: list[Any], image_types: set[str]
) -> _Frame:
    """Describe one image from its functional groups, or else from the file's top level."""

    def get(keyword: str, default: Any = None) -> Any:
        items = []
        if keyword in _FUNCTIONAL_GROUPS:
            items = [
                item for group in groups for item in group.get(_FUNCTIONAL_GROUPS[keyword], [])
            ]
        values = (item.get(keyword) for item in [*items, dataset])
        return next((value for value in values if value not in (None, "")), default)

    geometry = [get("ImagePositionPatient"), get("ImageOrientationPatient"), get("PixelSpacing")]
    if any(value is None for value in geometry):
        raise InputError("it lacks its position, orientation or pixel size. Export it again.")
    position, cosines, spacing = (np.array(value, float) for value in geometry)
    across, down = cosines[:3], cosines[3:]
    normal = np.cross(across, down) * (float(get("SliceThickness", 0)) or 1)
    slope, intercept = float(get("RescaleSlope", 1)), float(get("RescaleIntercept", 0))
    component = get("ComplexImageComponent", "MAGNITUDE")
    return _Frame(
        pixels=pixels.astype(np.float32) * slope + intercept,
        position=position,
        steps=np.array([down * spacing[0], across * spacing[1], normal]),
        contrast=tuple(
            round(float(get(keyword, 0)), 1)
            for keyword in ("EffectiveEchoTime", "EchoTime", "DiffusionBValue")
        ),
        time=tuple(float(str(get(keyword, 0)).replace(":", "")) for keyword in _TIME_KEYWORDS),
        is_magnitude=component == "MAGNITUDE" and not image_types & {"P", "PHASE", "R", "I"},
    )
