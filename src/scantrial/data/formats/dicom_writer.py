"""Writing derived images as a classic DICOM MR series, for viewers and other programs."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid
from pydicom.valuerep import format_number_as_ds

from scantrial.base.files import write_atomically
from scantrial.data.geometry import RAS_TO_LPS, Affine

_MAX_STORED_VALUE = 32767  # many viewers take 16-bit pixels for signed
_MAX_DESCRIPTION_LENGTH = 64
# The standard requires these of an MR image, and allows them to be empty.
_EMPTY_KEYWORDS = (
    "PatientName PatientID PatientBirthDate PatientSex PatientPosition StudyDate StudyTime StudyID "
    "AccessionNumber ReferringPhysicianName Manufacturer PositionReferenceIndicator Laterality "
    "ScanOptions MRAcquisitionType RepetitionTime EchoTime EchoTrainLength"
)


def write_dicom_series(
    folder: Path, volume: NDArray[Any], affine: Affine, description: str
) -> list[Path]:
    """Write a magnitude image as one file for each slice and frame, and return the files.

    The series names no patient and has new UIDs. Its pixels are 16-bit, with a rescale slope that
    restores the volume's values to within 1 part in 65,000 of the brightest.

    Args:
        folder: where to write `00001.dcm` and so on, numbered in the volume's order of slices.
        volume: (rows, columns, slices) or (rows, columns, slices, frames), finite and not negative.
        affine: (4, 4) from (row, column, slice) to RAS in mm.
        description: the series' description, which is cut to DICOM's 64 characters.
    """
    if volume.ndim not in (3, 4) or np.iscomplexobj(volume):
        raise ValueError("the volume must be real, with the axes (rows, columns, slices[, frames])")
    if not (np.isfinite(volume).all() and volume.min() >= 0):
        raise ValueError("a magnitude image must be finite and not negative")
    frames = volume.reshape(*volume.shape[:3], -1).transpose(3, 2, 0, 1)
    slope = float(f"{float(volume.max()) / _MAX_STORED_VALUE or 1:.8g}")
    affine_lps = RAS_TO_LPS @ affine
    image = _describe_series(affine_lps, description)
    image.RescaleSlope, image.RescaleIntercept = format_number_as_ds(slope), 0
    image.WindowCenter, image.WindowWidth = _to_decimals(
        slope * _MAX_STORED_VALUE * np.array([0.5, 1])
    )
    image.ImagesInAcquisition, image.NumberOfTemporalPositions = frames[..., 0, 0].size, len(frames)

    files = []
    for number, (frame, index) in enumerate(np.ndindex(frames.shape[:2]), 1):
        image.InstanceNumber, image.TemporalPositionIdentifier = number, frame + 1
        image.ImagePositionPatient = _to_decimals((affine_lps @ [0, 0, index, 1])[:3])
        pixels = np.rint(frames[frame, index].astype(float) / slope).astype(np.uint16)
        image.set_pixel_data(pixels, "MONOCHROME2", 16)  # this also draws a new instance UID
        files.append(folder / f"{number:05d}.dcm")
        with write_atomically(files[-1]) as scratch:
            image.save_as(scratch, enforce_file_format=True)
    return files


def _describe_series(affine_lps: Affine, description: str) -> Dataset:
    """Return the attributes that all of a series' images share."""
    image = Dataset()
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    image.SpecificCharacterSet = "ISO_IR 192"  # UTF-8
    image.update(dict.fromkeys(_EMPTY_KEYWORDS.split()))
    image.SOPClassUID, image.Modality, image.SeriesNumber = MRImageStorage, "MR", 1
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"):
        setattr(image, keyword, generate_uid())
    image.ImageType = ["DERIVED", "SECONDARY", "OTHER"]
    image.ScanningSequence, image.SequenceVariant = "RM", "NONE"  # research mode
    # A backslash would split the text into several values.
    one_line = " ".join(description.replace("\\", "/").split())
    image.SeriesDescription = one_line.encode()[:_MAX_DESCRIPTION_LENGTH].decode(errors="ignore")

    spacing_mm = np.linalg.norm(affine_lps[:3, :2], axis=0)
    down, across = (affine_lps[:3, :2] / spacing_mm).T
    image.ImageOrientationPatient = _to_decimals(np.concatenate([across, down]))
    image.PixelSpacing = _to_decimals(spacing_mm)
    slice_spacing_mm = abs(float(np.cross(across, down) @ affine_lps[:3, 2]))
    image.SliceThickness = image.SpacingBetweenSlices = format_number_as_ds(slice_spacing_mm)
    return image


def _to_decimals(values: NDArray[np.float64]) -> list[str]:
    """Return numbers as DICOM's decimal strings, which hold 16 characters at most."""
    return [format_number_as_ds(float(value)) for value in values]
