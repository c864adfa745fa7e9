"""Scans and their targets, stored once on disk."""

import hashlib
import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, Field

from scantrial.base.files import Document, PathLike
from scantrial.data.scan import Scan
from scantrial.data.signature import Signature
from scantrial.data.store import StoredScan, open_scan, open_segmentation
from scantrial.data.targets import (
    LESION,
    Box,
    ScanLabels,
    Segmentation,
    TargetSummary,
    describe_targets,
)


def printable(name: str) -> str:
    """Return a file's name as valid text. Bytes that are not UTF-8 are taken for Latin-1."""
    return re.sub("[\udc80-\udcff]", lambda escape: chr(ord(escape[0]) - 0xDC00), name)


_Name = Annotated[str, BeforeValidator(printable)]


class Member(BaseModel):
    """One scan of a cohort, with its labels.

    Attributes:
        visit: its number among the patient's scans, from 0, in the order of the import.
        source: how messages name its origin, such as "row 4".
        folder: the name of its folder under the cohort's `scans/`.
        boxes: the bounding boxes of each target.
    """

    patient: _Name
    visit: int
    source: _Name
    folder: str = Field(pattern=r"^[0-9a-f]+$")
    labels: ScanLabels
    boxes: dict[str, list[Box]]
    scan: StoredScan
    _array_folder: Path | None = None  # set only if the scan was stored with no signature

    def signature(self) -> Signature | None:
        """Return the signature of its anatomy. A version 1 cohort's is computed when first used."""
        if self.scan.signature is None and self._array_folder is not None:
            anatomy = Signature.of(open_scan(self._array_folder, self.scan))
            self.scan.signature = anatomy.to_text() if anatomy else ""
        return Signature.from_text(self.scan.signature) if self.scan.signature else None

    def largest_lesions_mm2(self, target: str) -> dict[int, float]:
        """Return the area of this target's largest lesion or box, for each slice that has one."""
        if target in self.boxes and (pixel_mm2 := self.scan.pixel_mm2):
            smallest_first = sorted(self.boxes[target], key=lambda box: box.height * box.width)
            return {box.slice: box.height * box.width * pixel_mm2 for box in smallest_first}
        if target != LESION or self.scan.lesion_areas_mm2 is None:
            return {}
        return {index: areas[0] for index, areas in enumerate(self.scan.lesion_areas_mm2) if areas}


class Skipped(BaseModel):
    """Something in the source that is not in the cohort, and why."""

    source: _Name
    reason: _Name


class CohortIndex(Document):
    KIND: ClassVar[str] = "cohort"
    FILE: ClassVar[str] = "cohort.json"
    VERSION: ClassVar[int] = 2  # version 1 has no signatures or origins

    members: list[Member]
    skipped: list[Skipped]
    notes: list[str]
    conflicts: list[str]


class Cohort:
    """Scans and their targets, in a folder written by `import_cohort` or `virtual_cohort`.

    Args:
        folder: the cohort's folder. Only its index is read until a scan is asked for.

    Attributes:
        members: each scan's patient and labels. Methods take an index into this list.
        skipped: what the import left out, with the reasons.
        notes: what the import assumed, which reports repeat.
        conflicts: the scans and masks that two patients share. No study runs while there are any.

    Example:
        >>> cohort = scantrial.Cohort("cohorts/mine")  # doctest: +SKIP
        >>> image = cohort.scan(0).image()  # doctest: +SKIP
    """

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        index = CohortIndex.read(self.folder)
        self.members = index.members
        for member in self.members:
            if member.scan.signature is None:
                member._array_folder = self.folder.joinpath("scans", member.folder)
        self.skipped = index.skipped
        self.notes = index.notes
        self.conflicts = index.conflicts
        self._segmentation_fingerprints: dict[int, str] = {}
        self._voxels_mm: dict[int, tuple[float, ...] | None] = {}

    def __len__(self) -> int:
        return len(self.members)

    def __repr__(self) -> str:
        return f"Cohort({str(self.folder)!r}: {len(self.patients)} patients, {self.slices} slices)"

    @staticmethod
    def is_at(path: Path) -> bool:
        """Return whether this path is a cohort's folder."""
        return (path / CohortIndex.FILE).is_file()

    @cached_property
    def patients(self) -> list[str]:
        return sorted({member.patient for member in self.members})

    @property
    def slices(self) -> int:
        return sum(member.scan.shape[0] for member in self.members)

    @cached_property
    def targets(self) -> dict[str, TargetSummary]:
        return describe_targets(member.labels for member in self.members)

    def scan(self, index: int) -> Scan:
        """Open a member's scan. Its k-space is memory-mapped, so indexing reads only that part."""
        member = self.members[index]
        return open_scan(self.folder.joinpath("scans", member.folder), member.scan)

    def voxel_mm(self, index: int) -> tuple[float, ...] | None:
        """Return the spacing of a member's rows, columns and slices, if it is known."""
        if index not in self._voxels_mm:
            self._voxels_mm[index] = self.scan(index).voxel_mm
        return self._voxels_mm[index]

    def segmentation(self, index: int) -> Segmentation | None:
        """Open a member's label map (slices, frames, rows, columns), on the grid of its image."""
        member = self.members[index]
        return open_segmentation(self.folder.joinpath("scans", member.folder), member.scan)

    @cached_property
    def segmentation_labels(self) -> tuple[int, ...]:
        """The labels above 0 that occur in any segmentation."""
        labels: set[int] = set()
        for index in range(len(self)):
            segmentation = self.segmentation(index)
            if segmentation is not None:
                labels.update(np.unique(segmentation[segmentation > 0]).tolist())
        return tuple(sorted(labels))

    def segmentation_fingerprint(self, index: int) -> str:
        """Return a hash of a member's segmentation."""
        if index not in self._segmentation_fingerprints:
            segmentation = self.segmentation(index)
            content = b"" if segmentation is None else segmentation.data
            self._segmentation_fingerprints[index] = hashlib.sha256(content).hexdigest()[:24]
        return self._segmentation_fingerprints[index]

    def is_transposed(self, index: int) -> bool:
        """Whether `scan` has rows and columns swapped, as only a `PhaseEncodedCohort`'s may."""
        return False

    def transpose_images(self, index: int, images: NDArray[Any]) -> NDArray[Any]:
        """Take images (..., rows, columns) from a member's stored grid to its scan's, or back."""
        return np.ascontiguousarray(images.mT) if self.is_transposed(index) else images

    def outline(self, index: int, target: str, slice_index: int) -> NDArray[np.bool_]:
        """Return the binary mask (rows, columns) of a target's segmentation or boxes on a slice."""
        member, segmentation = self.members[index], self.segmentation(index)
        if target == LESION and segmentation is not None:
            return np.asarray((segmentation[slice_index] > 0).any(axis=0))
        mask = np.zeros(member.scan.image_shape, bool)
        for box_slice, top, left, height, width in member.boxes.get(target, []):
            if box_slice == slice_index:
                mask[max(top, 0) : top + height, max(left, 0) : left + width] = True
        return mask
