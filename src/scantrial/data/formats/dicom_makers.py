"""What scanners' makers say of an image in their own ways: its kind, b-value, count and tiling."""

import math
import re
import warnings

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from scantrial.base.errors import InputError
from scantrial.data.formats.dicom_files import FrameHeader, PrivateTag, as_list, read_private

_GE_SEQUENCE = PrivateTag(0x0019, "GEMS_ACQU_01", 0x9C, "LO")
_GE_INTERNAL_SEQUENCE = PrivateTag(0x0019, "GEMS_ACQU_01", 0x9E, "LO")
_GE_SLICES = PrivateTag(0x0021, "GEMS_RELA_01", 0x4F, "SS")
_GE_COMPONENT = PrivateTag(0x0043, "GEMS_PARM_01", 0x2F, "SS")  # 0 is the magnitude
_GE_B_VALUE = PrivateTag(0x0043, "GEMS_PARM_01", 0x39, "IS")
_GE_B_VALUE_FLAG = 1e9  # is added in scans with several b-values
_PHILIPS_B_VALUE = PrivateTag(0x2001, "Philips Imaging DD 001", 0x03, "FL")
_PHILIPS_EPI_FACTOR = PrivateTag(0x2001, "Philips Imaging DD 001", 0x13, "SL")
_PHILIPS_SLICES = PrivateTag(0x2001, "Philips Imaging DD 001", 0x18, "SL")
_PHILIPS_SPIN_LABEL = PrivateTag(0x2005, "Philips MR Imaging DD 005", 0x29, "CS")
PHILIPS_GRADIENT_NUMBER = PrivateTag(0x2005, "Philips MR Imaging DD 005", 0x13, "IS")
_SIEMENS_TILES = PrivateTag(0x0019, "SIEMENS MR HEADER", 0x0A, "US")
_SIEMENS_B_VALUE = PrivateTag(0x0019, "SIEMENS MR HEADER", 0x0C, "IS")
_SIEMENS_COILS = PrivateTag(0x0051, "SIEMENS MR HEADER", 0x0F, "LO")
_SIEMENS_PROTOCOL = PrivateTag(0x0029, "SIEMENS CSA HEADER", 0x20, "OB")
_SIEMENS_XA_IMAGE_TYPE = PrivateTag(0x0021, "SIEMENS MR SDI 02", 0x75, "CS")
_UIH_B_VALUE = PrivateTag(0x0065, "Image Private Header", 0x09, "FD")
_UIH_NOMINAL_B_VALUE = PrivateTag(0x0065, "Image Private Header", 0x0A, "FD")
_UIH_TILES = PrivateTag(0x0065, "Image Private Header", 0x51, "SQ")

_NOT_MAGNITUDE = {
    *("P", "PHASE", "PHASE MAP", "R", "REAL", "CR", "I", "IMAGINARY", "VELOCITY", "VELOCITY MAP"),
    *("B0", "B0 MAP", "B0MAP", "FIELD_MAP", "FIELDMAP", "B1", "B1 MAP", "FLIP ANGLE MAP"),
}
_DIXON_NAMES = {
    **dict.fromkeys(("W", "WATER"), "water"),
    **dict.fromkeys(("F", "FAT"), "fat"),
    **dict.fromkeys(("IP", "IN_PHASE"), "in_phase"),
    **dict.fromkeys(("OP", "OPP_PHASE", "OUT_PHASE", "OUT_OF_PHASE"), "opposed_phase"),
}


def read_image_type(header: FrameHeader) -> tuple[str, ...]:
    """Return the words that say what kind of image this is, such as "DERIVED", "M" or "WATER"."""
    words = [
        *as_list(header.get("FrameType", "ImageType")),
        *as_list(header.private(_SIEMENS_XA_IMAGE_TYPE)),
    ]
    return tuple(str(word).strip().upper() for word in words)


def name_dixon_image(image_type: tuple[str, ...]) -> str:
    """Return "water", "fat", "in_phase" or "opposed_phase", or else nothing."""
    return next((_DIXON_NAMES[word] for word in image_type if word in _DIXON_NAMES), "")


def is_magnitude(header: FrameHeader) -> bool:
    """Return whether an image is a magnitude, and no phase, real or imaginary part or field map."""
    image_type = read_image_type(header)
    if name_dixon_image(image_type):
        return True
    if header.get("ComplexImageComponent") not in (None, "MAGNITUDE", "MIXED"):
        return False
    # GE marks its field maps in no way. They come first, and then their magnitudes.
    sequences = f"{header.private(_GE_SEQUENCE)} {header.private(_GE_INTERNAL_SEQUENCE)}".lower()
    if "b0map" in sequences and header.number("InstanceNumber") <= header.number(_GE_SLICES):
        return False
    return header.number(_GE_COMPONENT) == 0 and _NOT_MAGNITUDE.isdisjoint(image_type)


def is_echo_planar(header: FrameHeader) -> bool:
    """Return whether an image was read out by EPI, which Philips states only privately."""
    return (
        "EP" in as_list(header.get("ScanningSequence"))
        or header.get("EchoPlanarPulseSequence") == "YES"
        or header.number(_PHILIPS_EPI_FACTOR) > 1
    )


def read_b_value(header: FrameHeader) -> float:
    """Return the diffusion weighting in s/mm^2, or 0 if there is none."""
    private_tags = (_SIEMENS_B_VALUE, _PHILIPS_B_VALUE, _UIH_NOMINAL_B_VALUE, _UIH_B_VALUE)
    b_value = header.number("DiffusionBValue", *private_tags)
    if not b_value and "EP" in as_list(header.get("ScanningSequence") or "EP"):
        b_value = header.number(_GE_B_VALUE) % _GE_B_VALUE_FLAG  # other sequences reuse this tag
    # Siemens names it in the sequence and Toshiba in a comment, which outlive private tags.
    text = f"{header.get('SequenceName')} {header.get('ImageComments')}"
    if not b_value and (match := re.search(r"(?:ep_b|\bb=)(\d+)", text)):
        return float(match[1])
    return b_value


def read_other_differences(header: FrameHeader) -> tuple[str, ...]:
    """Return an image's spin label and receive coil, which tell some series' images apart."""
    spin_label = header.get("ASLContext") or header.private(_PHILIPS_SPIN_LABEL)
    return str(spin_label or ""), str(header.private(_SIEMENS_COILS) or "")


def read_slice_count(header: FrameHeader) -> int:
    """Return how many slices the scanner says that it made, or 0 if it does not say."""
    if count := header.number(_GE_SLICES, _PHILIPS_SLICES):
        return int(count)
    protocol = header.private(_SIEMENS_PROTOCOL)
    is_3d = header.get("MRAcquisitionType") == "3D"
    key = rb"sKSpace\.lImagesPerSlab" if is_3d else rb"sSliceArray\.lSize"
    match = re.search(rb"\n" + key + rb"\s*=\s*(\d+)", protocol or b"")
    return int(match[1]) if match else 0


def is_tiled(header: FrameHeader) -> bool:
    """Return whether one picture holds a whole stack, as a Siemens mosaic or UIH grid does."""
    return not {"MOSAIC", "VFRAME"}.isdisjoint(read_image_type(header))


def split_tiles(
    pixels: NDArray[np.float32], header: FrameHeader, steps: NDArray[np.float64]
) -> list[tuple[NDArray[np.float32], NDArray[np.float64]]]:
    """Return each slice of a tiled picture, with the LPS position of its first pixel in mm.

    Args:
        pixels: (rows, columns) the whole picture.
        steps: (3, 3) LPS mm from one row, column and slice to the next.
    """
    uih_tiles = read_private(header.dataset, _UIH_TILES)
    if uih_tiles:
        count = len(uih_tiles)
    else:
        count, normal = _read_mosaic(header)
    tiles_across = math.ceil(math.sqrt(count))
    tiles_down = math.ceil(count / tiles_across) if uih_tiles else tiles_across
    rows, columns = len(pixels) // tiles_down, pixels.shape[1] // tiles_across
    tiles = pixels.reshape(tiles_down, rows, tiles_across, columns).swapaxes(1, 2)
    if uih_tiles:
        positions = np.array([tile.ImagePositionPatient for tile in uih_tiles], float)
    else:  # the stated corner is that of the whole picture, were it centred on the first slice
        margins = (np.array(pixels.shape) - (rows, columns)) / 2
        first = np.array(header.get("ImagePositionPatient"), float) + margins @ steps[:2]
        spacing_mm = header.number("SpacingBetweenSlices", "SliceThickness")
        positions = first + np.outer(np.arange(count), spacing_mm * normal)
    return list(zip(tiles.reshape(-1, rows, columns)[:count], positions, strict=True))


def _read_mosaic(header: FrameHeader) -> tuple[int, NDArray[np.float64]]:
    """Return a mosaic's number of slices, and the direction in which they follow each other."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # nibabel calls its DICOM readers experimental
        from nibabel.nicom import csareader

    dataset: Dataset = header.dataset
    csa = csareader.get_csa_header(dataset)
    count = header.number(_SIEMENS_TILES) or (csa and csareader.get_n_mosaic(csa))
    normal = csa and csareader.get_slice_normal(csa)
    if not count or normal is None:
        raise InputError(
            "it is a mosaic whose private header was removed, so the order of its slices is not "
            "known. Export it again with private tags."
        )
    return int(count), np.array(normal, float)
