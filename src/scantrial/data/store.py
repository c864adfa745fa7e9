"""One scan on disk: a folder of `.npy` arrays that are memory-mapped, never loaded.

K-space is stored line by line, as (slices, contrasts, frames, lines, coils, readout), so that a
scan of 8% of the lines reads 8% of the bytes.
"""

import mmap
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from scantrial.base.errors import InputError
from scantrial.base.files import SCRATCH, Document, unique_scratch_path
from scantrial.data.scan import Scan
from scantrial.data.signature import PATTERN
from scantrial.data.targets import Segmentation, Value, lesion_areas_mm2, lesion_labels
from scantrial.data.volume import Provenance

_MAX_GAP_BYTES = 2**15  # a smaller gap between lines is quicker to read than to skip
_MAX_REQUEST_BYTES = 2**18  # the system ignores the rest of a longer request to read ahead
_ARRAYS = ("kspace.npy", "trajectory.npy", "tissues.npy", "segmentation.npy")
_FOLDER_PATTERN = "[0-9a-f]{24}"


class StoredScan(Document):
    """The metadata of a stored scan. Most fields are those of `Scan`."""

    KIND: ClassVar[str] = "scan"
    FILE: ClassVar[str] = "scan.json"

    fingerprint: str
    shape: tuple[int, ...]
    acquired: str  # a "1" or "0" for each line
    affine: list[list[float]] | None
    oriented: bool
    cartesian: bool
    simulated: bool
    resliced: bool
    source_format: str
    image_matrix: tuple[int, int] | None
    contrasts: tuple[str, ...]
    tissues: tuple[str, ...]
    file_affine: list[list[float]] | None = None
    lesion: list[Value] | None = None  # these two come from the segmentation, if there is one
    lesion_areas_mm2: list[list[float]] | None = None
    origins: tuple[str, ...] = ()
    # Only a cohort's scans have these two, and none of version 1. A featureless scan's is empty.
    signature: str | None = Field(None, pattern=f"^({PATTERN})?$")
    mask_fingerprint: str | None = None
    # For each contrast, those of tr_ms, te_ms, ti_ms, flip_deg and field_t that its header states.
    header_settings: tuple[dict[str, float], ...] = ()
    numbering_doubt: str = ""  # why a table's slice numbers cannot be trusted

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.image_matrix or self.shape[-2:]

    @property
    def pixel_mm2(self) -> float | None:
        if self.affine is None:
            return None
        return float(np.linalg.norm(np.array(self.affine)[:3, :2], axis=0).prod())


def store_scan(
    folder: Path,
    scan: Scan,
    segmentation: Segmentation | None,
    *,
    anatomy: str | None = None,
    mask_fingerprint: str | None = None,
    provenance: Provenance | None = None,
) -> StoredScan:
    """Write a scan to its folder atomically. If another process stores it first, that copy stays.

    Args:
        anatomy: the text of its `Signature`, by which copies of the scan are recognised.
        mask_fingerprint: the hash by which copies of its segmentation are recognised.
        provenance: what the files that it was imported from say of it.
    """
    scratch = unique_scratch_path(folder)
    try:
        stored = _write_arrays(scratch, scan, segmentation)
        stored.signature, stored.mask_fingerprint = anatomy, mask_fingerprint
        if provenance:
            stored.header_settings = tuple(map(dict, provenance.header_settings))
            stored.numbering_doubt = provenance.numbering_doubt
        stored.write(scratch)
        if folder.exists() and not (folder / StoredScan.FILE).exists():
            shutil.rmtree(folder, ignore_errors=True)
        try:
            scratch.rename(folder)
        except OSError:
            if not (folder / StoredScan.FILE).exists():
                raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return stored


def _write_arrays(folder: Path, scan: Scan, segmentation: Segmentation | None) -> StoredScan:
    stored = StoredScan(
        fingerprint=scan.fingerprint(),
        shape=scan.kspace.shape,
        acquired="".join("01"[int(line)] for line in scan.acquired),
        affine=None if scan.affine is None else scan.affine.tolist(),
        file_affine=None if scan.file_affine is None else scan.file_affine.tolist(),
        oriented=scan.oriented,
        cartesian=scan.trajectory is None,
        simulated=scan.simulated,
        resliced=scan.resliced,
        source_format=scan.format,
        image_matrix=scan.image_matrix,
        contrasts=scan.contrasts,
        tissues=tuple(scan.tissues),
        origins=scan.origins,
    )
    folder.mkdir(parents=True)
    _save_array(folder / "kspace.npy", np.moveaxis(scan.kspace, -1, 3), "<c8")
    if scan.trajectory is not None:
        _save_array(folder / "trajectory.npy", scan.trajectory, "<f4")
    if scan.tissues:
        _save_array(
            folder / "tissues.npy", np.array(list(scan.tissues.values()), np.float16), "<f2"
        )
    if segmentation is not None:
        _save_array(folder / "segmentation.npy", segmentation, "<i2")
        stored.lesion = lesion_labels(segmentation)
        if stored.pixel_mm2:
            stored.lesion_areas_mm2 = lesion_areas_mm2(segmentation, stored.pixel_mm2)
    return stored


def is_stored_scan(folder: Path) -> bool:
    """Return whether a cohort stored a scan in this folder, so that it is not one of the user's."""
    return bool(re.fullmatch(_FOLDER_PATTERN, folder.name)) and all(
        (folder / name).is_file() for name in (StoredScan.FILE, "kspace.npy")
    )


def remove_scan(folder: Path) -> None:
    """Delete a stored scan's files, and its folder unless the user has put something there."""
    for name in (StoredScan.FILE, *_ARRAYS):
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def remove_unfinished_scans(scans: Path) -> None:
    """Delete what killed imports left half written in a cohort's folder of scans."""
    for folder in scans.glob(f"{SCRATCH}*"):
        if re.fullmatch(f"[0-9a-f]+-{_FOLDER_PATTERN}", folder.name.removeprefix(SCRATCH)):
            shutil.rmtree(folder, ignore_errors=True)


def _save_array(path: Path, array: NDArray[Any], dtype: str) -> None:
    """Write a `.npy` file slice by slice, to spare a copy. `np.save` would hide a full disk."""
    with path.open("wb") as file:
        header = {"descr": dtype, "fortran_order": False, "shape": array.shape}
        np.lib.format.write_array_header_1_0(file, header)
        for planes in array:
            file.write(np.ascontiguousarray(planes, dtype).data)


def open_scan(folder: Path, stored: StoredScan) -> Scan:
    """Open a stored scan. Its arrays stay memory-mapped for as long as it is referred to."""
    *plane_shape, coils, readout, lines = stored.shape
    by_line = _map_array(folder, "kspace.npy", np.complex64, (*plane_shape, lines, coils, readout))
    trajectory_shape = (*plane_shape, readout, lines, 2)
    tissue_shape = (len(stored.tissues), plane_shape[0], *stored.image_shape)
    trajectory = None
    if not stored.cartesian:
        trajectory = _map_array(folder, "trajectory.npy", np.float32, trajectory_shape)
    tissues = {}
    if stored.tissues:
        fractions = _map_array(folder, "tissues.npy", np.float16, tissue_shape)
        tissues = dict(zip(stored.tissues, fractions, strict=True))
    return Scan(
        kspace=by_line.transpose(0, 1, 2, 4, 5, 3),
        acquired=np.frombuffer(stored.acquired.encode(), np.uint8) == ord("1"),
        affine=None if stored.affine is None else np.array(stored.affine),
        file_affine=None if stored.file_affine is None else np.array(stored.file_affine),
        oriented=stored.oriented,
        trajectory=trajectory,
        simulated=stored.simulated,
        resliced=stored.resliced,
        format=stored.source_format,
        image_matrix=stored.image_matrix,
        contrasts=stored.contrasts,
        tissues=tissues,
        origins=stored.origins,
    )


def open_segmentation(folder: Path, stored: StoredScan) -> Segmentation | None:
    """Open a stored scan's label map (slices, frames, rows, columns), if it has one."""
    if stored.lesion is None:
        return None
    return _map_array(
        folder, "segmentation.npy", np.int16, (stored.shape[0], -1, *stored.image_shape)
    )


def fetch_lines(by_line: NDArray[np.complex64], lines: NDArray[np.int64]) -> None:
    """Ask the operating system to read some lines of a stored scan ahead, without waiting for them.

    Left to itself, it reads one page at a time, and much that lies around each.

    Args:
        by_line: (lines, coils, readout) a view of k-space. Nothing happens unless it is mapped.
        lines: sorted indices into its first axis.
    """
    array = by_line
    while isinstance(array.base, np.ndarray):
        array = array.base
    mapped = getattr(array.base, "obj", None)
    if not (isinstance(mapped, mmap.mmap) and hasattr(mapped, "madvise") and len(lines)):
        return
    line_bytes = by_line.strides[0]
    header_bytes = len(mapped) - array.nbytes
    offset = header_bytes + by_line.ctypes.data - array.ctypes.data
    gap_bytes = (np.diff(lines) - 1) * line_bytes
    for run in np.split(lines, np.flatnonzero(gap_bytes > _MAX_GAP_BYTES) + 1):
        first = offset + int(run[0]) * line_bytes
        stop = offset + (int(run[-1]) + 1) * line_bytes
        for start in range(first - first % mmap.PAGESIZE, stop, _MAX_REQUEST_BYTES):
            mapped.madvise(mmap.MADV_WILLNEED, start, min(_MAX_REQUEST_BYTES, stop - start))


def _map_array(folder: Path, name: str, dtype: type, shape: tuple[int, ...]) -> NDArray[Any]:
    # Training opens a scan for each slice that it reads, so this skips parsing the array's header.
    try:
        with (folder / name).open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        start = 10 + int.from_bytes(mapped[8:10], "little")  # these bytes give the header's length
        return np.frombuffer(mapped, dtype, offset=start).reshape(shape)
    except (FileNotFoundError, ValueError):
        raise InputError(
            f"{folder / name} is missing or damaged. Delete its folder and run the import again."
        ) from None
