"""Saying what is in a file or a cohort."""

from collections import Counter
from pathlib import Path
from typing import Unpack

from pydantic import BaseModel

from scantrial.base.files import PathLike, check_output
from scantrial.data.cohort import Cohort, Skipped
from scantrial.data.formats import read_scan
from scantrial.data.formats.options import ReadOptions
from scantrial.data.scan import Scan
from scantrial.data.targets import Target


class Contents(BaseModel):
    """A scan's description. A cohort's has its total slices and its commonest kind of scan."""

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


class CohortContents(Contents):
    patients: int
    scans: int
    matrices: list[tuple[int, int]]
    coil_counts: list[int]
    targets: dict[str, Target]
    skipped: list[Skipped]
    notes: list[str]
    conflicts: list[str]


def inspect(
    path: PathLike,
    *,
    picture: PathLike | None = None,
    force: bool = False,
    **options: Unpack[ReadOptions],
) -> Contents:
    """Describe a scan's file or a cohort, and draw image and k-space to a PNG `picture`."""
    check_output(picture, force, (".png",), inputs=[path] if Path(path).is_file() else [])
    cohort = Cohort(path) if Cohort.is_at(Path(path)) else None
    shapes = [member.scan.shape[1:] for member in cohort.members] if cohort else []
    if cohort:
        scan = cohort.scan(shapes.index(Counter(shapes).most_common(1)[0][0]))
    else:
        scan = read_scan(path, **options)
    if picture is not None:
        from scantrial.report.pictures import write_image_and_kspace

        write_image_and_kspace(Path(picture), scan)
    typical = _describe(scan)
    if cohort is None:
        return typical
    whole = {
        "format": "cohort",
        "slices": cohort.slices,
        "simulated": any(member.scan.simulated for member in cohort.members),
    }
    return CohortContents(
        **typical.model_copy(update=whole).model_dump(),
        patients=len(cohort.patients),
        scans=len(cohort),
        matrices=sorted({(shape[-2], shape[-1]) for shape in shapes}),
        coil_counts=sorted({shape[-3] for shape in shapes}),
        targets=cohort.targets,
        skipped=cohort.skipped,
        notes=cohort.notes,
        conflicts=cohort.conflicts,
    )


def _describe(scan: Scan) -> Contents:
    return Contents(
        format=scan.format,
        slices=scan.slices,
        contrasts=scan.kspace.shape[1],
        frames=scan.kspace.shape[2],
        coils=scan.coils,
        matrix=scan.matrix,
        image_matrix=scan.image_shape,
        sampling=_sampling(scan),
        noise_scan=scan.noise is not None,
        lines_acquired=len(scan.lines),
        voxel_mm=scan.voxel_mm and tuple(round(size, 4) for size in scan.voxel_mm),
        simulated=scan.simulated,
    )


def _sampling(scan: Scan) -> str:
    if scan.trajectory is not None:
        return f"trajectory of {scan.kspace.shape[-1]} shots, {scan.kspace.shape[-2]} samples each"
    lines = scan.lines
    if len(lines) and lines[-1] - lines[0] + 1 == len(lines):
        return "cartesian"
    share = scan.kspace[scan.slices // 2, 0, 0].any(axis=0).mean()
    return f"cartesian, undersampled to {share:.1%}"
