"""Opening a file of any known format.

To add one, write a module with `read(path, options) -> Scan` and give it a line in `SUFFIXES`. A
format of images has `read_image(path, options) -> Volume` instead, and is one of `IMAGE_FORMATS`.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Unpack

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike, strip_folders
from scantrial.data.formats.options import ReadOptions
from scantrial.data.mask_placement import grid_of, place_mask
from scantrial.data.scan import Scan
from scantrial.data.targets import Segmentation
from scantrial.data.volume import Volume, provenance_of

SUFFIXES = {
    ".nii": "nifti",
    ".nii.gz": "nifti",
    ".img": "nifti",
    ".img.gz": "nifti",
    ".nrrd": "nrrd",
    ".nhdr": "nrrd",
    ".mha": "metaimage",
    ".mhd": "metaimage",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".mrd": "hdf5",
    ".dat": "twix",
    ".cfl": "cfl",
    ".npy": "npy",
    ".mat": "matlab",
    ".dcm": "dicom",
    ".ima": "dicom",
}
IMAGE_FORMATS = ("nifti", "nrrd", "metaimage", "dicom")
# How a DICOM file with no preamble begins: with a first tag in group 0002 or 0008.
_BARE_DICOM = re.compile(rb"[\x02\x08]\0[\0-\x20]\0([A-Z]{2}|.\0\0\0)", re.DOTALL)


def stem_of(path: Path) -> str:
    """Return a file's name without the suffix that gives its format."""
    suffix = next((ending for ending in SUFFIXES if path.name.lower().endswith(ending)), "")
    return path.name[: len(path.name) - len(suffix)]


def format_of(path: Path) -> str | None:
    """Return the name of the module that reads this file, if there is one.

    DICOM is recognised by its content, as it often has no suffix.
    """
    suffix = path.name[len(stem_of(path)) :].lower()
    if suffix in SUFFIXES and suffix != ".img":  # some archives end DICOM files in .img too
        return SUFFIXES[suffix]
    if suffix and companions_of(path):
        return "nifti"
    with path.open("rb") as file:
        start = file.read(132)
    return "dicom" if start[128:] == b"DICM" or _BARE_DICOM.match(start) else SUFFIXES.get(suffix)


def companions_of(path: Path) -> list[Path]:
    """Return the other files that a scan's file is read with: its header, data or sidecars."""
    suffix = path.name[len(stem_of(path)) :].lower()
    if suffix in (".nhdr", ".mhd"):
        with suppress(InputError), naming_file_in_errors(path):  # reading it will say what is wrong
            files = import_module(f"{__name__}.{SUFFIXES[suffix]}").list_data_files(path)
            return [file for file in files if file.is_file()]
    endings: tuple[str, ...] = ()
    if suffix.startswith(".nii"):
        endings = (".json", ".bval", ".bvec")
    elif suffix.startswith(".img"):
        endings = (".hdr", ".HDR", ".hdr.gz", ".mat")
    elif suffix == ".cfl":
        endings = (".hdr",)
    files = [path.with_name(stem_of(path) + ending) for ending in endings]
    return [file for file in files if file.is_file()]


def detached_file(header: Path, name: str) -> Path:
    """Return the data file that a header names. It must lie beside the header."""
    if Path(name).name != name.removeprefix("./") or name.startswith("LIST") or "%" in name:
        raise InputError("its voxels lie in several files, or in another folder. Save it as one.")
    return header.with_name(Path(name).name)


def read_scan(path: PathLike, **options: Unpack[ReadOptions]) -> Scan:
    """Read a scan in any of the formats of docs/formats.md.

    The options are needed only where a file is ambiguous, and the error then names the one to give.

    Args:
        path: a file, or a folder with one DICOM series.
        axes: a bare array's axes in order, such as "slice,coil,readout,phase".
        domain: whether a bare array holds "kspace" or an "image".
        part: the variable of a `.mat` file, or a DICOM series' number, contrast or description.
        trajectory_units: the units of a stored trajectory, such as "cycles/fov".
        seq: the Pulseq file that twix or MRD raw data were acquired with, which gives them their
            trajectory, counters and field of view.

    Example:
        >>> image = scantrial.read_scan("scan.dat").image()  # doctest: +SKIP
    """
    return _read(path, options, simulates_kspace=True)


def read_geometry(path: PathLike, **options: Unpack[ReadOptions]) -> Scan:
    """Read a scan only to describe it. If its file holds images, its k-space is left as zeros."""
    return _read(path, options, simulates_kspace=False)


def _read(path: PathLike, options: ReadOptions, simulates_kspace: bool) -> Scan:
    if unknown := set(options) - set(ReadOptions.__annotations__):
        raise TypeError(f"read_scan has no option {unknown.pop()!r}")
    file = main_file_of(Path(path))
    with naming_file_in_errors(file):
        module = "dicom" if file.is_dir() else format_of(file)
        if file.suffix.lower() == ".seq":
            raise InputError(
                "it is a Pulseq sequence, with no data. Give the raw file, and this with --seq."
            )
        if module is None:
            raise InputError(f"its format is not known. scantrial opens {', '.join(SUFFIXES)}.")
        if module in IMAGE_FORMATS:
            volume = import_module(f"{__name__}.{module}").read_image(file, options)
            return volume.to_scan(simulates_kspace)
        return import_module(f"{__name__}.{module}").read(file, options)


def main_file_of(path: Path) -> Path:
    """Return the data file of a BART or Analyze pair that is named by its header or its stem."""
    if path.suffix.lower() == ".hdr" or not path.exists():
        stem = re.sub(r"\.hdr$", "", str(path), flags=re.IGNORECASE)
        files = (Path(stem + ending) for ending in (".cfl", ".img", ".IMG", ".img.gz"))
        return next((file for file in files if file.is_file()), path)
    return path


def read_image(path: Path) -> Volume:
    """Read a file in one of `IMAGE_FORMATS`, as it is stored."""
    with naming_file_in_errors(path):
        return import_module(f"{__name__}.{format_of(path)}").read_image(path, {})


def read_segmentation(path: PathLike, scan: Scan, segments: Sequence[str] = ()) -> Segmentation:
    """Read a mask as a label map (slices, frames, rows, columns) on the scan's grid.

    Args:
        path: a file in one of `IMAGE_FORMATS`. DICOM is a segmentation or an RT structure set.
        scan: the scan that it was drawn on.
        segments: the structures to read, where the file names them.
    """
    file = main_file_of(Path(path))
    with naming_file_in_errors(file):
        name = "dicom" if file.is_dir() else format_of(file)
        if name not in IMAGE_FORMATS:
            raise InputError(
                "no mask has its format. Save it as NIfTI, NRRD, MHA, DICOM SEG or RTSTRUCT."
            )
        if name == "dicom":
            reader = import_module(f"{__name__}.dicom_segmentation")
            mask = reader.read_mask(file, segments, grid_of(scan), provenance_of(scan).dicom_uids)
        elif name == "nrrd":
            mask = import_module(f"{__name__}.nrrd").read_mask(file, segments)
        else:
            mask = import_module(f"{__name__}.{name}").read_image(file, {})
        return place_mask(mask, scan)


@contextmanager
def naming_file_in_errors(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong in reading a file into an `InputError` that names it."""
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} is a link to a file that does not exist. Restore that file.")
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_file() and not path.stat().st_size:
        raise InputError(f"{path} is empty. Copy or export it again.")
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except PermissionError:
        raise InputError(f"{path} may not be read. Check its permissions.") from None
    except Exception as error:  # parsers meet damage with every kind of exception
        cause = " ".join(strip_folders(str(error), [path]).split())[:160] or type(error).__name__
        raise InputError(
            f"{path} cannot be read: it is cut short, damaged or not what its name says "
            f"({cause}). Copy or export it again."
        ) from error
