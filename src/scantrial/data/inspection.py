"""Saying what is in a file or a cohort."""

from collections import Counter
from pathlib import Path

from pydantic import BaseModel

from scantrial.base.files import PathLike
from scantrial.data.cohort import Cohort, Skipped
from scantrial.data.formats import read_scan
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
    lines_acquired: int
    voxel_mm: tuple[float, ...] | None
    simulated: bool


class CohortContents(Contents):
    patients: int
    scans: int
    matrices: list[tuple[int, int]]
    coil_counts: list[int]
    targets: dict[str, Target]
    skipped: list[Skipped]


def inspect(path: PathLike) -> Contents:
    """Describe a scan's file, or a cohort's folder."""
    if not Cohort.is_at(Path(path)):
        return _describe(read_scan(path))
    cohort = Cohort(path)
    shapes = [member.scan.shape[1:] for member in cohort.members]
    typical = _describe(cohort.scan(shapes.index(Counter(shapes).most_common(1)[0][0])))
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
    )


def _describe(scan: Scan) -> Contents:
    return Contents(
        format=scan.format,
        slices=scan.slices,
        contrasts=scan.kspace.shape[1],
        frames=scan.kspace.shape[2],
        coils=scan.coils,
        matrix=scan.matrix,
        lines_acquired=len(scan.lines),
        voxel_mm=scan.voxel_mm and tuple(round(size, 4) for size in scan.voxel_mm),
        simulated=scan.simulated,
    )
