"""Describes what is in a file or a cohort. This is `scantrial inspect`."""

from collections import Counter
from pathlib import Path
from typing import Unpack

from pydantic import BaseModel

from scantrial.base.files import PathLike, check_output
from scantrial.data.cohort import Cohort, Skipped
from scantrial.data.formats import read_geometry, read_scan
from scantrial.data.formats.options import ReadOptions
from scantrial.data.scan import Scan
from scantrial.data.targets import TargetSummary


class ScanContents(BaseModel):
    """The description of a scan.

    Attributes:
        matrix: the size of k-space, as samples along the readout and lines or shots.
        image_matrix: the image's rows and columns, without any oversampling.
        noise_scan: whether the file holds a noise scan, by which the coils can be whitened.
        voxel_mm: the spacing of rows, columns and slices, if the file states it.
        simulated: whether k-space was computed from images.
    """

    format: str
    slices: int
    contrasts: int
    frames: int
    coils: int
    matrix: tuple[int, int]
    image_matrix: tuple[int, int]
    sampling: str
    lines_acquired: int
    noise_scan: bool
    voxel_mm: tuple[float, ...] | None
    simulated: bool


class CohortContents(ScanContents):
    """The description of a cohort, and of its commonest shape of scan. `slices` is the total."""

    patients: int
    scans: int
    matrices: list[tuple[int, int]]
    coil_counts: list[int]
    targets: dict[str, TargetSummary]
    skipped: list[Skipped]
    notes: list[str]
    conflicts: list[str]


def inspect(
    path: PathLike,
    *,
    picture: PathLike | None = None,
    force: bool = False,
    **options: Unpack[ReadOptions],
) -> ScanContents:
    """Describe a scan or a cohort.

    Args:
        path: a scan's file, a DICOM folder or a cohort's folder.
        picture: a `.png` file to draw the image and its k-space to.
        force: whether to replace that file.
        options: how to read the scan, as for `read_scan`.

    Example:
        >>> inspect("knee.h5").coils  # doctest: +SKIP
        15
    """
    check_output(picture, force, (".png",), inputs=[path] if Path(path).is_file() else [])
    cohort = Cohort(path) if Cohort.is_at(Path(path)) else None
    read = read_geometry if picture is None else read_scan
    scan = read(path, **options) if cohort is None else _typical_scan(cohort)
    if picture is not None:
        from scantrial.report.pictures import write_image_and_kspace  # matplotlib is slow to load

        write_image_and_kspace(Path(picture), scan)
    return _describe_scan(scan) if cohort is None else _describe_cohort(cohort, scan)


def _typical_scan(cohort: Cohort) -> Scan:
    """Return the first scan of the commonest shape, whatever its number of slices."""
    shapes = [member.scan.shape[1:] for member in cohort.members]
    [(commonest, _)] = Counter(shapes).most_common(1)
    return cohort.scan(shapes.index(commonest))


def _describe_cohort(cohort: Cohort, typical_scan: Scan) -> CohortContents:
    scans = [member.scan for member in cohort.members]
    return CohortContents(
        **_describe_scan(typical_scan).model_dump(exclude={"format", "slices", "simulated"}),
        format="cohort",
        slices=cohort.slices,
        simulated=any(scan.simulated for scan in scans),
        patients=len(cohort.patients),
        scans=len(cohort),
        matrices=sorted({(scan.shape[-2], scan.shape[-1]) for scan in scans}),
        coil_counts=sorted({scan.shape[-3] for scan in scans}),
        targets=cohort.targets,
        skipped=cohort.skipped,
        notes=cohort.notes,
        conflicts=cohort.conflicts,
    )


def _describe_scan(scan: Scan) -> ScanContents:
    return ScanContents(
        format=scan.format,
        slices=scan.slices,
        contrasts=scan.kspace.shape[1],
        frames=scan.kspace.shape[2],
        coils=scan.coils,
        matrix=scan.matrix,
        image_matrix=scan.image_shape,
        sampling=_describe_sampling(scan),
        noise_scan=scan.noise is not None,
        lines_acquired=len(scan.lines),
        voxel_mm=scan.voxel_mm and tuple(round(size, 4) for size in scan.voxel_mm),
        simulated=scan.simulated,
    )


def _describe_sampling(scan: Scan) -> str:
    if scan.trajectory is not None:
        return f"trajectory of {scan.kspace.shape[-1]} shots, {scan.kspace.shape[-2]} samples each"
    lines = scan.lines
    is_contiguous = len(lines) > 0 and lines[-1] - lines[0] + 1 == len(lines)
    if scan.across_readout is not None:
        sampled_fraction = scan.across_readout.kspace[:, 0, 0].any(axis=(0, 1)).mean()
        return f"cartesian, undersampled to {sampled_fraction:.1%}"
    if is_contiguous:
        return "cartesian"
    sampled_fraction = scan.kspace[scan.slices // 2, 0, 0].any(axis=0).mean()
    return f"cartesian, undersampled to {sampled_fraction:.1%}"
