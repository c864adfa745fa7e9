"""Scans and their targets, stored once on disk."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from scantrial.base.files import Document, PathLike
from scantrial.data.scan import Scan
from scantrial.data.signature import Signature
from scantrial.data.store import StoredScan, open_scan, open_segmentation
from scantrial.data.targets import LESION, Box, Labels, Segmentation, Target, describe_targets


class Member(BaseModel):
    """One scan of a cohort. `visit` counts a patient's scans from 0, in the source's order."""

    patient: str
    visit: int
    source: str
    folder: str = Field(pattern=r"^[0-9a-f]+$")
    labels: Labels
    boxes: dict[str, list[Box]]
    scan: StoredScan
    _unsigned_in: Path | None = None  # where its arrays are, if they were stored with no signature

    def signature(self) -> Signature | None:
        """Return the signature of its anatomy. A version 1 cohort's is computed when first used."""
        if self.scan.signature is None and self._unsigned_in is not None:
            anatomy = Signature.of(open_scan(self._unsigned_in, self.scan))
            self.scan.signature = anatomy.to_text() if anatomy else ""
        return Signature.from_text(self.scan.signature) if self.scan.signature else None

    def largest_lesions_mm2(self, target: str) -> dict[int, float]:
        """By slice, the area of the largest outline or box of this target, where there is one."""
        if target in self.boxes and (pixel := self.scan.pixel_mm2):
            boxes = sorted(self.boxes[target], key=lambda box: box.height * box.width)
            return {box.slice: box.height * box.width * pixel for box in boxes}
        areas = self.scan.lesion_areas_mm2 if target == LESION else None
        return {index: own[0] for index, own in enumerate(areas or []) if own}


class Skipped(BaseModel):
    """Something in the source that is not in the cohort, and why."""

    source: str
    reason: str


class CohortIndex(Document):
    KIND: ClassVar[str] = "cohort"
    FILE: ClassVar[str] = "cohort.json"
    VERSION: ClassVar[int] = 2  # version 1 has no signatures or origins

    members: list[Member]
    skipped: list[Skipped]
    notes: list[str]
    conflicts: list[str]


class Cohort:
    """A cohort folder, as made by `import_cohort` or `virtual_cohort`."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        index = CohortIndex.read(self.folder)
        self.members = index.members
        for member in self.members:
            if member.scan.signature is None:
                member._unsigned_in = self.folder.joinpath("scans", member.folder)
        self.skipped = index.skipped
        self.notes = index.notes
        self.conflicts = index.conflicts
        self._outline_fingerprints: dict[int, str] = {}
        self._voxels_mm: dict[int, tuple[float, ...] | None] = {}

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

    def voxel_mm(self, index: int) -> tuple[float, ...] | None:
        """That of a member's scan, which is opened only once for it."""
        if index not in self._voxels_mm:
            self._voxels_mm[index] = self.scan(index).voxel_mm
        return self._voxels_mm[index]

    def segmentation(self, index: int) -> Segmentation | None:
        """A member's outlines (slices, frames, rows, columns), on the grid of its image."""
        member = self.members[index]
        return open_segmentation(self.folder.joinpath("scans", member.folder), member.scan)

    @cached_property
    def outline_labels(self) -> tuple[int, ...]:
        """The values above 0 that any outline has."""
        outlines = (self.segmentation(index) for index in range(len(self)))
        found = {int(n) for own in outlines if own is not None for n in np.unique(own[own > 0])}
        return tuple(sorted(found))

    def outline_fingerprint(self, index: int) -> str:
        """Changes if a member's outlines do."""
        if index not in self._outline_fingerprints:
            outlines = self.segmentation(index)
            content = b"" if outlines is None else outlines.data
            self._outline_fingerprints[index] = hashlib.sha256(content).hexdigest()[:24]
        return self._outline_fingerprints[index]

    def outline(self, index: int, target: str, slice_index: int) -> NDArray[np.bool_]:
        """(rows, columns) where a target was outlined or boxed on one slice."""
        member, segmentation = self.members[index], self.segmentation(index)
        if target == LESION and segmentation is not None:
            return np.asarray((segmentation[slice_index] > 0).any(axis=0))
        inside = np.zeros(member.scan.image_shape, bool)
        for number, top, left, height, width in member.boxes.get(target, []):
            inside[max(top, 0) : top + height, max(left, 0) : left + width] |= number == slice_index
        return inside
