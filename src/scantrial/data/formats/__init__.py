"""Opening a file of any known format.

To add one, write a module with `read(path, options) -> Scan` and give it a line in `SUFFIXES`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Unpack

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike, strip_folders
from scantrial.data.formats import nifti
from scantrial.data.formats.options import ReadOptions
from scantrial.data.scan import Scan
from scantrial.data.targets import Segmentation

SUFFIXES = {
    ".nii": "nifti",
    ".nii.gz": "nifti",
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


def stem_of(path: Path) -> str:
    """Return a file's name without the suffix that gives its format."""
    suffix = next((ending for ending in SUFFIXES if path.name.lower().endswith(ending)), "")
    return path.name[: len(path.name) - len(suffix)]


def format_of(path: Path) -> str | None:
    """Return the name of the module that reads this file, if there is one.

    DICOM is recognised by its content, as it often has no suffix.
    """
    if name := SUFFIXES.get(path.name[len(stem_of(path)) :].lower()):
        return name
    with path.open("rb") as file:
        return "dicom" if file.read(132)[128:] == b"DICM" else None


def read_scan(path: PathLike, **options: Unpack[ReadOptions]) -> Scan:
    """Read a scan in any of the formats of docs/formats.md.

    The options are needed only where a file is ambiguous, and the error then names the one to give.

    Args:
        path: a file, or a folder with one DICOM series.
        axes: a bare array's axes in order, such as "slice,coil,readout,phase".
        domain: whether a bare array holds "kspace" or an "image".
        part: the variable of a `.mat` file, or the series number in a DICOM folder.
        trajectory_units: the units of a stored trajectory, such as "cycles/fov".
        seq: the Pulseq file that twix or MRD raw data were acquired with, which gives them their
            trajectory, counters and field of view.

    Example:
        >>> image = scantrial.read_scan("scan.dat").image()  # doctest: +SKIP
    """
    if unknown := set(options) - set(ReadOptions.__annotations__):
        raise TypeError(f"read_scan has no option {unknown.pop()!r}")
    file = Path(path)
    cfl_file = Path(f"{str(file).removesuffix('.hdr')}.cfl")  # BART names both of its files as one
    if cfl_file.is_file() and (file.suffix == ".hdr" or not file.exists()):
        file = cfl_file
    with naming_file_in_errors(file):
        module = "dicom" if file.is_dir() else format_of(file)
        if file.suffix.lower() == ".seq":
            raise InputError(
                "it is a Pulseq sequence, with no data. Give the raw file, and this with --seq."
            )
        if module is None:
            raise InputError(f"its format is not known. scantrial opens {', '.join(SUFFIXES)}.")
        return import_module(f"{__name__}.{module}").read(file, options)


def read_segmentation(path: PathLike, scan: Scan) -> Segmentation:
    """Read a NIfTI mask as a label map (slices, frames, rows, columns) on the scan's grid."""
    with naming_file_in_errors(Path(path)):
        return nifti.read_segmentation(Path(path), scan)


@contextmanager
def naming_file_in_errors(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong in reading a file into an `InputError` that names it."""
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
