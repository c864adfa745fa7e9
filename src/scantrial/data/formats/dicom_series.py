"""Sorting DICOM files into series, segmentations and the rest, from their headers alone."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from scantrial.base.errors import InputError, format_list
from scantrial.data.formats import dicom_makers, format_of
from scantrial.data.formats.dicom_files import (
    FrameHeader,
    as_list,
    open_dataset,
    sop_class_of,
    suppress_warnings,
)
from scantrial.data.formats.dicom_frames import read_position, read_settings, read_steps
from scantrial.data.weighting import LOCALISER, matches_choice, name_weighting

MASK_MODALITIES = ("SEG", "RTSTRUCT")
_IDENTIFYING_KEYWORDS = ("PatientName", "PatientBirthDate", "AccessionNumber")
_TEXT_KEYWORDS = ("SeriesDescription", "ProtocolName", "SequenceName", "PulseSequenceName")
_MIN_PARALLEL_COSINE = 0.9999


@dataclass
class Series:
    """The files of one series of MR images. Its header's texts and IDs are never stored.

    Attributes:
        patient: the patient ID.
        identifiers: the patient's name and birth date, and the accession number.
        study: the study's UID.
        date: the study's date and time, for sorting.
        texts: the description, and the names of the protocol and the sequence.
        weighting: one of `WEIGHTINGS`, or nothing.
        normal: (3,) the slices' direction in LPS, if the header says.
        heights_mm: the position along that normal of each magnitude image.
        other_images: how many phase, real, imaginary and field-map images it holds besides.
    """

    uid: str
    number: str
    patient: str
    identifiers: tuple[str, ...]
    study: str
    date: str
    frame_of_reference: str
    texts: tuple[str, ...]
    weighting: str
    is_derived: bool
    matrix: tuple[int, int]
    normal: NDArray[np.float64] | None = None
    heights_mm: list[float] = field(default_factory=list)
    other_images: int = 0
    files: list[Path] = field(default_factory=list)

    @property
    def description(self) -> str:
        return next(filter(None, self.texts), "")

    @property
    def slices(self) -> int:
        return len(set(self.heights_mm))

    def is_parallel_to(self, normal: NDArray[np.float64] | None) -> bool:
        if self.normal is None or normal is None:
            return False
        return bool(self.normal @ normal > _MIN_PARALLEL_COSINE)


@dataclass
class DicomMask:
    """A DICOM segmentation or structure set, with the UIDs by which its images are found."""

    file: Path
    patient: str
    study: str
    series_uids: set[str]
    frames_of_reference: set[str]


@dataclass
class DicomIndex:
    """What some DICOM files hold.

    Attributes:
        others: for each file that is sound but no MR image or mask, what it is.
        damaged: for each file that cannot be read, its series' UID, if that much can be.
        identifiers: the IDs, names and such in all these files.
    """

    series: list[Series] = field(default_factory=list)
    masks: list[DicomMask] = field(default_factory=list)
    others: dict[Path, str] = field(default_factory=dict)
    damaged: dict[Path, str] = field(default_factory=dict)
    identifiers: set[str] = field(default_factory=set)

    def find_damaged_file(self, series: Series) -> Path | None:
        """Return a damaged file of a series. One that names none may be its neighbour's."""
        for file, uid in self.damaged.items():
            if uid == series.uid or (not uid and self._is_neighbour(file, series)):
                return file
        return None

    def _is_neighbour(self, file: Path, series: Series) -> bool:
        if all(path.parent != file.parent for path in series.files):
            return False
        files = [
            path for other in self.series for path in other.files if path.parent == file.parent
        ]
        before = max((path for path in files if path < file), default=None)
        after = min((path for path in files if path > file), default=None)
        return before in series.files or after in series.files


def index_files(files: Sequence[Path]) -> DicomIndex:
    """Read the headers of some DICOM files, and sort the files by what they hold."""
    index = DicomIndex()
    by_key: dict[tuple[str, ...], Series] = {}
    for file in files:
        uid = ""
        try:
            with suppress_warnings():
                dataset = open_dataset(file)
                uid = _read_text(dataset, "SeriesInstanceUID")
                keywords = ("PatientID", *_IDENTIFYING_KEYWORDS)
                index.identifiers.update(_read_text(dataset, keyword) for keyword in keywords)
                if dataset.get("Modality") in MASK_MODALITIES:
                    index.masks.append(describe_mask(file, dataset))
                elif kind := _describe_other_object(dataset):
                    index.others[file] = kind
                else:
                    # Some anonymisers give every series the same UID, or none.
                    place = uid or f"{file.parent} {_read_text(dataset, 'SeriesNumber')}"
                    key = (place, _read_text(dataset, "PatientID"))
                    series = by_key.get(key) or _describe_series(dataset)
                    _add_file(series, file, dataset)
                    by_key[key] = series
        except Exception:  # pydicom meets damage with every kind of exception
            index.damaged[file] = uid
    index.series = list(by_key.values())
    return index


def find_series(files: Sequence[Path]) -> tuple[list[Series], list[Path]]:
    """Return the image series among these files, and the files that cannot be read."""
    index = index_files(files)
    return index.series, list(index.damaged)


def list_dicom_files(folder: Path) -> list[Path]:
    """Return the DICOM files in and below a folder."""
    files = sorted(file for file in folder.rglob("*") if file.is_file() and file.name[0] != ".")
    return [file for file in files if format_of(file) == "dicom"]


def choose_files(path: Path, choice: str | None) -> list[Path]:
    """Return a single file, or else the files of a folder's only or chosen series.

    Args:
        choice: the series' number, UID or contrast, or words of its description.
    """
    if path.is_file():
        return [path]
    index = index_files(list_dicom_files(path))
    chosen = [series for series in index.series if choice is None or _is_chosen(series, choice)]
    if len(chosen) > 1 and choice is not None:  # a whole description outranks a part of one
        exact = [series for series in chosen if series.description.lower() == str(choice).lower()]
        chosen = exact or chosen
    damaged = index.find_damaged_file(chosen[0]) if chosen else next(iter(index.damaged), None)
    if damaged and len(chosen) < 2:
        raise InputError(f"{damaged.name} is not a whole DICOM file. Copy it again.")
    if not index.series:
        raise InputError("it is a folder with no DICOM images. Give one scan's file, or import it.")
    if len(chosen) != 1:
        numbers = [series.number for series in index.series]
        names = [
            series.number if numbers.count(series.number) == 1 and series.number else series.uid
            for series in index.series
        ]
        raise InputError(
            f"it holds the series {format_list(names)}. Choose one with --part, or import it. "
            "`scantrial series` describes them."
        )
    return chosen[0].files


def describe_mask(file: Path, dataset: Dataset) -> DicomMask:
    """Return what a segmentation or structure set says of the images that it was drawn on."""
    frames = dataset.get("ReferencedFrameOfReferenceSequence", [])
    references = [*dataset.get("ReferencedSeriesSequence", [])]
    for frame in frames:
        for study in frame.get("RTReferencedStudySequence", []):
            references += study.get("RTReferencedSeriesSequence", [])
    frame_uids = {_read_text(item, "FrameOfReferenceUID") for item in (dataset, *frames)}
    return DicomMask(
        file,
        patient=_read_text(dataset, "PatientID"),
        study=_read_text(dataset, "StudyInstanceUID"),
        series_uids={_read_text(item, "SeriesInstanceUID") for item in references} - {""},
        frames_of_reference=frame_uids - {""},
    )


def _is_chosen(series: Series, choice: str) -> bool:
    text = str(choice)
    return text == series.uid or matches_choice(text, series.weighting, series.number, series.texts)


def _read_text(dataset: Dataset, keyword: str) -> str:
    value = dataset.get(keyword)
    return "" if value is None else str(value).strip()


def _describe_other_object(dataset: Dataset) -> str:
    """Return what a sound file holds, or nothing if that is an MR image. A damaged one raises."""
    sop_class = sop_class_of(dataset)
    is_mr_class = "MR Image" in sop_class.name
    if "Rows" not in dataset and (is_mr_class or not sop_class):
        raise InputError("it is cut short before its size.")
    if sop_class.is_private:  # as in Philips' XX_ files, which may have a size and no image
        return "a maker's private object"
    is_placed = "ImagePositionPatient" in dataset and dataset.get("Modality", "MR") == "MR"
    if not is_mr_class and not (is_placed and "Rows" in dataset):
        return f"a DICOM object of the class '{sop_class.name}'"
    return "" if dataset.get("SamplesPerPixel", 1) == 1 else "a colour picture"


def _describe_series(dataset: Dataset) -> Series:
    header = FrameHeader(dataset)
    texts = tuple(_read_text(dataset, keyword) for keyword in _TEXT_KEYWORDS)
    image_type = dicom_makers.read_image_type(header)
    is_cine = header.number("CardiacNumberOfImages") > 1
    settings = read_settings(header) if _timing_tells_contrast(header) and not is_cine else {}
    agent = _read_text(dataset, "ContrastBolusAgent").lower()
    weighting = name_weighting(texts[0] or texts[1], settings, agent not in ("", "no", "none"))
    if "LOCALIZER" in image_type:
        weighting = LOCALISER
    elif "ADC" in image_type:
        weighting = "adc"
    elif not weighting and "DIFFUSION" in image_type:
        weighting = "dwi"
    return Series(
        uid=_read_text(dataset, "SeriesInstanceUID"),
        number=_read_text(dataset, "SeriesNumber"),
        patient=_read_text(dataset, "PatientID"),
        identifiers=tuple(_read_text(dataset, keyword) for keyword in _IDENTIFYING_KEYWORDS),
        study=_read_text(dataset, "StudyInstanceUID"),
        date=_read_text(dataset, "StudyDate") + _read_text(dataset, "StudyTime"),
        frame_of_reference=_read_text(dataset, "FrameOfReferenceUID"),
        texts=texts,
        weighting=weighting or ("cine" if is_cine else ""),
        is_derived="DERIVED" in image_type,
        matrix=(dataset.Rows, dataset.Columns),
    )


def _timing_tells_contrast(header: FrameHeader) -> bool:
    """Return whether TR, TE and TI set an image's contrast, as they do not for gradient echoes."""
    if dicom_makers.is_echo_planar(header):
        return False
    is_gradient_echo = "GR" in as_list(header.get("ScanningSequence"))
    is_gradient_echo |= header.get("EchoPulseSequence") == "GRADIENT"
    return not is_gradient_echo or "ti_ms" in read_settings(header)


def _add_file(series: Series, file: Path, dataset: Dataset) -> None:
    for frame in range(len(dataset.get("PerFrameFunctionalGroupsSequence", [])) or 1):
        header = FrameHeader(dataset, frame)
        if not dicom_makers.is_magnitude(header):
            series.other_images += 1
            continue
        height_mm = 0.0
        with suppress(InputError):  # reading the series will say that its geometry is missing
            normal = read_steps(header)[2]
            normal /= np.linalg.norm(normal) or 1
            if series.normal is None:
                series.normal = normal
            height_mm = round(float(read_position(header) @ series.normal), 1)
        series.heights_mm.append(height_mm)
    series.files.append(file)
