"""A cohort's scans after an acquisition's first stage, which works on whole volumes."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from scantrial.acquisition import conversion
from scantrial.acquisition.lesions import Outlined
from scantrial.acquisition.protocol import Acquisition
from scantrial.acquisition.remaking import NOMINAL_VOXEL_MM
from scantrial.base.files import digest
from scantrial.base.version import code_fingerprint
from scantrial.data.cohort import Cohort
from scantrial.data.scan import AddedNoise, Scan
from scantrial.data.store import StoredScan, open_scan, store_scan
from scantrial.physics.fourier import to_image, to_kspace


class Fading(NamedTuple):
    """The share of their contrast that lesions keep, and whether clear slices get sham edits."""

    contrast: float
    sham: bool


def outlined(cohort: Cohort, index: int, grid: Acquisition) -> Outlined | None:
    """A member's magnitude images with their outlines, if it has been outlined."""
    segmentation, scan = cohort.segmentation(index), cohort.scan(index)
    if segmentation is None:
        return None
    contrast, frame = grid.volume(scan)
    outlines = segmentation[:, min(frame, segmentation.shape[1] - 1)]
    return Outlined(scan.image()[:, contrast, frame], outlines, scan.voxel_mm or NOMINAL_VOXEL_MM)


class PreparedScans:
    """A scan that changes is stored in `folder` on first use, and memory-mapped from then on."""

    def __init__(
        self, cohort: Cohort, acquisition: Acquisition, folder: Path, fading: Fading | None = None
    ) -> None:
        self._cohort, self._acquisition, self._folder = cohort, acquisition, folder
        self._fading = fading
        self._stored: dict[int, tuple[Path, StoredScan]] = {}
        self._noise: dict[int, AddedNoise | None] = {}
        self._changes: list[object] = []
        if acquisition.scanner.remakes_images:
            self._changes.append(acquisition.signature())
        elif acquisition.coils and acquisition.coils.mixes:
            self._changes.append(acquisition.coils.model_dump())
        if fading:
            self._changes.append([fading, acquisition.contrast, acquisition.frame])

    def scan(self, index: int) -> Scan:
        scan = self._converted(index) if self._changes else self._cohort.scan(index)
        if index not in self._noise:
            self._noise[index] = conversion.added_noise(
                self._acquisition, scan, self._cohort.scan(index)
            )
        return replace(scan, added_noise=self._noise[index]) if self._noise[index] else scan

    def folder_of(self, index: int) -> Path | None:
        """Where a member's changed scan is or will be stored, if it changes."""
        if not self._changes:
            return None
        own = self._cohort.members[index].scan
        outlines = [self._cohort.outline_fingerprint(index)] if self._fading else []
        return self._folder / digest(
            code_fingerprint(), own.model_dump(), *self._changes, *outlines
        )

    def _converted(self, index: int) -> Scan:
        if index not in self._stored and (folder := self.folder_of(index)):
            if not (folder / StoredScan.FILE).exists():
                store_scan(
                    folder, conversion.converted(self._acquisition, self._faded(index)), None
                )
            self._stored[index] = folder, StoredScan.read(folder)
        return open_scan(*self._stored[index])

    def _faded(self, index: int) -> Scan:
        """Coil images are scaled pixel by pixel, so that their phase stays."""
        scan = self._cohort.scan(index)
        if not self._fading or not (own := outlined(self._cohort, index, self._acquisition)):
            return scan
        change = own.faded(*self._fading)
        gains = torch.from_numpy(
            np.divide(change, own.images, np.ones_like(change), where=own.images > 0)
        )
        kspace = scan.kspace.copy()
        for planes, gain in zip(torch.from_numpy(kspace), gains, strict=True):
            images = to_image(planes)
            scan.cropped(images).mul_(gain)
            planes.copy_(to_kspace(images))
        return replace(scan, kspace=kspace)
