"""The single images of a DICOM file, each with its place, its kind and its time."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from scantrial.base.errors import InputError
from scantrial.data.formats import dicom_makers
from scantrial.data.formats.dicom_files import FrameHeader, PrivateTag, as_list, decode_pixels

# A slice's images are sorted by these in turn, and then by the clock.
_TIME_COUNTERS: tuple[str | PrivateTag, ...] = (
    "TemporalPositionIndex",
    "TemporalPositionIdentifier",
    "NominalCardiacTriggerDelayTime",
    "TriggerTime",
    "AcquisitionNumber",
    dicom_makers.PHILIPS_GRADIENT_NUMBER,
)
_SETTINGS = {
    "tr_ms": ("RepetitionTime",),
    "te_ms": ("EffectiveEchoTime", "EchoTime"),
    "ti_ms": ("InversionTimes", "InversionTime"),
    "flip_deg": ("FlipAngle",),
    "field_t": ("MagneticFieldStrength",),
}


class ImageKind(NamedTuple):
    """All that tells a slice's images apart, but for time. Contrasts are sorted by it."""

    te_ms: float
    b_value: float
    ti_ms: float
    flip_deg: float
    echo: float
    image_type: tuple[str, ...]
    other: tuple[str, ...]


@dataclass(frozen=True)
class Frame:
    """One magnitude image.

    Attributes:
        position: (3,) LPS mm of its first pixel.
        steps: (3, 3) LPS mm from one row and column to the next, and across its thickness.
        counters: those of `_TIME_COUNTERS`.
        clock_s: the time of day at which it was acquired.
        number: its file's instance number, and its place in that file.
    """

    pixels: NDArray[np.float32]
    position: NDArray[np.float64]
    steps: NDArray[np.float64]
    kind: ImageKind
    counters: tuple[float, ...]
    clock_s: float
    number: tuple[float, int]
    header: FrameHeader


def read_frames(dataset: Dataset) -> tuple[list[Frame], int]:
    """Return a file's magnitude images, and how many images of any kind it holds."""
    if dataset.get("Modality", "MR") != "MR" or dataset.get("SamplesPerPixel", 1) != 1:
        raise InputError("it is not a grey MR image. Give the MR series.")
    planes = decode_pixels(dataset)
    del dataset.PixelData  # the header is kept for as long as its frames are
    if len(planes) > 1 and len(dataset.get("PerFrameFunctionalGroupsSequence", [])) != len(planes):
        raise InputError("it has several frames, and no geometry for each. Export it again.")
    frames: list[Frame] = []
    for index, plane in enumerate(planes):
        header = FrameHeader(dataset, index)
        if not dicom_makers.is_magnitude(header):
            continue
        slope, intercept = header.number("RescaleSlope") or 1, header.number("RescaleIntercept")
        pixels = plane.astype(np.float32) * slope + intercept
        steps = read_steps(header)
        if dicom_makers.is_tiled(header):
            tiles = dicom_makers.split_tiles(pixels, header, steps)
        else:
            tiles = [(pixels, read_position(header))]
        counters = tuple(map(header.number, _TIME_COUNTERS))
        kind, clock_s = _read_kind(header), _read_clock_s(header)
        for tile, position in tiles:
            number = (header.number("InstanceNumber"), len(frames))
            frames.append(Frame(tile, position, steps, kind, counters, clock_s, number, header))
    return frames, len(planes)


def read_position(header: FrameHeader) -> NDArray[np.float64]:
    """Return (3,) the LPS position in mm of an image's first pixel."""
    return _read_geometry(header, "ImagePositionPatient", 3)


def read_steps(header: FrameHeader) -> NDArray[np.float64]:
    """Return (3, 3) LPS mm from one row and column of an image to the next, and through it."""
    across, down = _read_geometry(header, "ImageOrientationPatient", 6).reshape(2, 3)
    spacing_mm = _read_geometry(header, "PixelSpacing", 2)
    thickness_mm = header.number("SliceThickness") or 1
    return np.array([down, across, np.cross(across, down)]) * np.c_[[*spacing_mm, thickness_mm]]


def read_settings(header: FrameHeader) -> dict[str, float]:
    """Return the timing and field that an image's header states."""
    settings = {name: header.number(*keywords) for name, keywords in _SETTINGS.items()}
    if settings.get("field_t", 0) > 100:  # old GE scanners give gauss
        settings["field_t"] /= 10_000
    return {name: value for name, value in settings.items() if 0 < value < np.inf}


def read_phase_encoding(frame: Frame) -> tuple[int | None, int | None]:
    """Return an image's axis of phase encoding, and how many lines its resolution there needs.

    Either is None if the header does not say. The lines are counted over the image's own field of
    view, to which Philips and GE pad a rectangular one.
    """
    header = frame.header
    matrix = [int(count) for count in as_list(header.get("AcquisitionMatrix"))]
    direction = str(header.get("InPlanePhaseEncodingDirection"))[:3]
    axis = {"COL": 0, "ROW": 1}.get(direction)
    lines = header.number("MRAcquisitionPhaseEncodingStepsInPlane")
    if len(matrix) == 4:  # frequency rows, frequency columns, phase rows, phase columns
        lines = max(matrix[2:])
        if axis is None and lines:
            axis = 1 if matrix[2] else 0
    if axis is None or not lines:
        return axis, None
    sides_mm = np.linalg.norm(frame.steps[:2], axis=1) * frame.pixels.shape
    acquired_fraction = header.number("PercentPhaseFieldOfView") / 100
    counts_over_full_fov = str(header.get("Manufacturer")).upper().startswith("GE")
    if acquired_fraction and not counts_over_full_fov:
        padding = sides_mm[axis] / sides_mm[1 - axis] / acquired_fraction
        lines *= padding if padding > 1.02 else 1  # within that, the percentage was rounded
    return axis, round(lines)


def _read_geometry(header: FrameHeader, keyword: str, count: int) -> NDArray[np.float64]:
    values = as_list(header.get(keyword))
    if len(values) != count:
        raise InputError("it lacks its position, orientation or pixel size. Export it again.")
    return np.array(values, float)


def _read_kind(header: FrameHeader) -> ImageKind:
    settings = read_settings(header)
    return ImageKind(
        te_ms=round(settings.get("te_ms", 0), 1),
        b_value=round(dicom_makers.read_b_value(header), 3),
        ti_ms=round(settings.get("ti_ms", 0)),
        flip_deg=round(settings.get("flip_deg", 0)),
        echo=header.number("EchoNumbers"),
        image_type=dicom_makers.read_image_type(header),
        other=dicom_makers.read_other_differences(header),
    )


def _read_clock_s(header: FrameHeader) -> float:
    date_and_time = str(header.get("FrameAcquisitionDateTime", "AcquisitionDateTime") or "")
    time = date_and_time[8:] or str(header.get("AcquisitionTime") or "").replace(":", "")
    match = re.match(r"(\d\d)(\d\d)?(\d\d(?:\.\d+)?)?", time)
    hours, minutes, seconds = map(float, match.groups("0")) if match else (0, 0, 0)
    return 3600 * hours + 60 * minutes + seconds
