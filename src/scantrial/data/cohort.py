"""Scans and their targets, stored once on disk."""

from functools import cached_property
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel, Field

from scantrial.base.files import Document, PathLike
from scantrial.data.scan import Scan
from scantrial.data.store import StoredScan, open_scan, open_segmentation
from scantrial.data.targets import Labels, Segmentation, Target, describe_targets


class Member(BaseModel):
    """One scan of a cohort. `visit` counts a patient's scans from 0, in the source's order."""

    patient: str
    visit: int
    folder: str = Field(pattern=r"^[0-9a-f]+$")
    labels: Labels
    scan: StoredScan


class Skipped(BaseModel):
    """Something in the source that is not in the cohort, and why."""

    source: str
    reason: str


class CohortIndex(Document):
    KIND: ClassVar[str] = "cohort"
    FILE: ClassVar[str] = "cohort.json"

    members: list[Member]
    skipped: list[Skipped]


class Cohort:
    """A cohort folder, as made by `import_cohort` or `virtual_cohort`."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        index = CohortIndex.read(self.folder)
        self.members = index.members
        self.skipped = index.skipped

    def __len__(self) -> int:
        return len(self.members)

    def __repr__(self) -> str:
        return f"Cohort({str(self.folder)!r}: {len(self.patients)} patients, {self.slices} slices)"

    @staticmethod
    def is_at(path: Path) -> bool:
        """Whether this path is a cohort's folder."""
        return (path / CohortIndex.FILE).is_file()

    @cached_property
    def patients(self) -> list[str]:
        return sorted({member.patient for member in self.members})

    @property
    def slices(self) -> int:
        return sum(member.scan.shape[0] for member in self.members)

    @cached_property
    def targets(self) -> dict[str, Target]:
        return describe_targets(member.labels for member in self.members)

    def scan(self, index: int) -> Scan:
        """A member's scan, memory-mapped: indexing its k-space reads only that part."""
        member = self.members[index]
        return open_scan(self.folder.joinpath("scans", member.folder), member.scan)

    def segmentation(self, index: int) -> Segmentation | None:
        """A member's outlines (slices, frames, rows, columns), on the grid of its image."""
        member = self.members[index]
        return open_segmentation(self.folder.joinpath("scans", member.folder), member.scan)
