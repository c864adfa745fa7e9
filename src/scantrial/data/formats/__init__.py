"""Opening a file of any known format."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike
from scantrial.data.formats import nifti
from scantrial.data.scan import Scan
from scantrial.data.targets import Segmentation


def read_scan(path: PathLike) -> Scan:
    """Read a scan from a NIfTI file."""
    with _reading(Path(path)):
        return nifti.read(Path(path))


def read_segmentation(path: PathLike, scan: Scan) -> Segmentation:
    """Read outlines from a NIfTI file onto the grid of the scan's image."""
    with _reading(Path(path)):
        return nifti.read_segmentation(Path(path), scan)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Name the file in whatever goes wrong."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_file() and not path.stat().st_size:
        raise InputError(f"{path} is empty. Copy or export it again.")
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:  # parsers meet damage with every kind of exception
        cause = " ".join(str(error).split())[:160] or type(error).__name__
        raise InputError(
            f"{path} cannot be read: it is cut short, damaged or not what its name says "
            f"({cause}). Copy or export it again."
        ) from error
