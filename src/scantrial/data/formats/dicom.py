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

from scantrial.base.errors import InputError, about, listing
from scantrial.data.formats import format_of
from scantrial.data.formats.options import ReadOptions
from scantrial.data.geometry import as_viewed, centred_affine
from scantrial.data.scan import Scan, check_size

_QUIET = threading.Lock()
_GROUPS = {  # where an enhanced file keeps what a classic one has at its top level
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
_WHEN = ["TemporalPositionIndex", "TemporalPositionIdentifier", "NominalCardiacTriggerDelayTime"]
_WHEN += ["TriggerTime", "AcquisitionNumber", "AcquisitionTime", "InstanceNumber"]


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
    when: tuple[float, ...]
    magnitude: bool


@contextmanager
def _quietly() -> Iterator[None]:
    """pydicom warns of each malformed value by quoting it, and those can identify a patient."""
    with _QUIET, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom")
        yield


def read(path: Path, options: ReadOptions) -> Scan:
    if path.is_file():
        return read_series([path])
    files = sorted(file for file in path.rglob("*") if file.is_file() and file.name[0] != ".")
    found, unreadable = find_series([file for file in files if format_of(file) == "dicom"])
    if unreadable:
        raise InputError(f"{unreadable[0].name} is not a whole DICOM file. Copy it again.")
    if not found:
        raise InputError("it is a folder with no DICOM images. Give one scan's file, or import it.")
    chosen = [series for series in found if str(options.get("part")) in ("None", series.number)]
    if len(chosen) != 1:
        numbers = listing([series.number for series in found])
        raise InputError(f"it holds the series {numbers}. Choose one with --part, or import it.")
    return read_series(chosen[0].files)


def find_series(files: Sequence[Path]) -> tuple[list[Series], list[Path]]:
    """The image series among these files, and the files that cannot be read."""
    found: dict[str, Series] = {}
    unreadable = []
    for file in files:
        try:
            with _quietly():
                header = pydicom.dcmread(file, stop_before_pixels=True)
                if "Rows" in header:
                    number, patient = str(header.get("SeriesNumber", "")), header.get("PatientID")
                    series = Series(number, str(patient) if patient else None, [])
                    found.setdefault(header.get("SeriesInstanceUID", ""), series).files.append(file)
                elif "MR Image" in header.file_meta.MediaStorageSOPClassUID.name:
                    unreadable.append(file)  # cut short before its size
        except Exception:  # pydicom meets damage with every kind of exception
            unreadable.append(file)
    return list(found.values()), unreadable


def read_series(files: Sequence[Path]) -> Scan:
    """Simulate k-space from the magnitude images of one series."""
    instances: dict[object, list[_Frame]] = {}
    for file in files:
        with _quietly(), about(file.name):
            dataset = pydicom.dcmread(file)
            check_size(
                (len(files), dataset.get("NumberOfFrames") or 1, dataset.Rows, dataset.Columns)
            )
            own = _frames(dataset)
            # A file that was copied twice counts once.
            instances[dataset.get("SOPInstanceUID"), own[0].when, *own[0].position] = own
    frames = [frame for own in instances.values() for frame in own if frame.magnitude]
    if not frames:
        raise InputError("it holds phase or real and imaginary images only. Give the magnitude.")
    first = frames[0]
    for frame in frames:
        if frame.pixels.shape != first.pixels.shape or not np.allclose(
            frame.steps[:2], first.steps[:2], atol=2e-3
        ):
            raise InputError("its images differ in size or orientation. Is it a localiser?")

    heights = np.array([frame.position @ first.steps[2] for frame in frames])
    heights /= np.linalg.norm(first.steps[2])
    ordered = np.sort(heights)
    slices = np.searchsorted(ordered[1:][np.diff(ordered) > 0.02], heights, "right").tolist()
    contrasts = sorted({frame.contrast for frame in frames})
    stacks: list[list[list[_Frame]]] = [[[] for _ in contrasts] for _ in range(max(slices) + 1)]
    for index, frame in sorted(zip(slices, frames, strict=True), key=lambda pair: pair[1].when):
        stacks[index][contrasts.index(frame.contrast)].append(frame)
    if len({len(times) for stack in stacks for times in stack}) > 1:
        raise InputError("its slices have different numbers of images. Is a file missing?")

    steps, corners = first.steps.copy(), np.array([stack[0][0].position for stack in stacks])
    if len(stacks) > 1:
        steps[2] = (corners[-1] - corners[0]) / (len(stacks) - 1)
        if not np.allclose(np.diff(corners, axis=0), steps[2], atol=0.1 * np.linalg.norm(steps[2])):
            raise InputError("its slices are not evenly spaced. Is a file missing?")
    volume = np.array([[[f.pixels for f in times] for times in stack] for stack in stacks])
    affine = centred_affine(steps, corners[0], (0, 0, 0))
    volume, affine = as_viewed(volume.transpose(3, 4, 0, 1, 2), affine, slice_axis=2)
    return replace(Scan.from_image(volume.transpose(2, 3, 4, 0, 1), affine), format="dicom")


def _frames(dataset: pydicom.Dataset) -> list[_Frame]:
    kinds = {str(kind).upper() for kind in dataset.get("ImageType", [])}
    if "MOSAIC" in kinds:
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
    own = dataset.get("PerFrameFunctionalGroupsSequence", [])
    if len(planes) > 1 and len(own) != len(planes):
        raise InputError("it has several frames, and no geometry for each. Export it again.")
    shared = dataset.get("SharedFunctionalGroupsSequence", [])
    return [
        _frame(plane, dataset, [*own[index : index + 1], *shared], kinds)
        for index, plane in enumerate(planes)
    ]


def _frame(pixels: NDArray[Any], dataset: Any, groups: list[Any], kinds: set[str]) -> _Frame:
    def get(name: str, default: Any = None) -> Any:
        inner = [
            item for group in groups if name in _GROUPS for item in group.get(_GROUPS[name], [])
        ]
        values = (holder.get(name) for holder in [*inner, dataset])
        return next((value for value in values if value not in (None, "")), default)

    placing = [get(n) for n in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")]
    if any(value is None for value in placing):
        raise InputError("it lacks its position, orientation or pixel size. Export it again.")
    position, cosines, spacing = (np.array(value, float) for value in placing)
    across, down = cosines[:3], cosines[3:]
    normal = np.cross(across, down) * (float(get("SliceThickness", 0)) or 1)
    component = get("ComplexImageComponent", "MAGNITUDE")
    return _Frame(
        pixels=pixels.astype(np.float32) * float(get("RescaleSlope", 1))
        + float(get("RescaleIntercept", 0)),
        position=position,
        steps=np.array([down * spacing[0], across * spacing[1], normal]),
        contrast=tuple(
            round(float(get(name, 0)), 1)
            for name in ("EffectiveEchoTime", "EchoTime", "DiffusionBValue")
        ),
        when=tuple(float(str(get(name, 0)).replace(":", "")) for name in _WHEN),
        magnitude=component == "MAGNITUDE" and not kinds & {"P", "PHASE", "R", "I"},
    )
