"""Chooses a patient's slices so that they pair across the arms."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from scantrial.base.errors import InputError
from scantrial.data.scan import Scan

_MIN_ANATOMY_FRACTION = 0.3  # of the area on the fullest slice
_MAX_DEPTH_RATIO = 1.2


@dataclass(frozen=True, eq=False)
class ArmVolume:
    """One patient's images in one arm.

    Attributes:
        name: what errors call it.
        image: (slices, rows, columns) magnitudes, in the source's order.
        slice_order: the slices' indices by position in the patient, however the file was saved.
        fingerprint: is the same for volumes that come from the same scan.
        notes: cautions for the study's report.
    """

    name: str
    image: NDArray[np.float32]
    slice_order: NDArray[np.intp]
    voxel_mm: tuple[float, ...] | None
    plane: str | None
    fingerprint: str
    notes: Sequence[str]

    @classmethod
    def on_grid_of(
        cls, name: str, image: NDArray[np.float32], scan: Scan, notes: Sequence[str]
    ) -> Self:
        """Return the volume of an image that has a scan's geometry."""
        slice_order = np.argsort(scan.slice_positions)
        return cls(name, image, slice_order, scan.voxel_mm, scan.plane, scan.fingerprint(), notes)

    @cached_property
    def body_mask(self) -> NDArray[np.bool_]:
        """(slices, rows, columns) whether each voxel lies within the body."""
        _, rows, columns = self.image.shape
        smooth = ndimage.gaussian_filter(self.image, sigma=(0, rows / 100, columns / 100))
        background = np.percentile(smooth, 2)
        # Typical tissue sets the threshold, because a bright lesion would set the peak.
        tissue = np.median(smooth[smooth >= smooth.mean(dtype=float)])
        is_bright = smooth > background + 0.3 * (tissue - background)
        return np.stack([ndimage.binary_fill_holes(plane) for plane in is_bright])


def choose_paired_slices(
    volumes: Sequence[ArmVolume], count: int, rng: np.random.Generator
) -> NDArray[np.intp]:
    """Return (volumes, up to `count`) slice indices at the same relative positions in every stack.

    Headers cannot say whether two scanners shared their coordinates, so their origins are unused.
    The positions are those of the coarsest stack, spread over the part with anatomy in every one.
    """
    _check_same_plane(volumes)
    position_count = min(len(volume.image) for volume in volumes)
    # The centres of the coarsest stack's slices, as exact fractions of the depth.
    numerators, denominator = 2 * np.arange(position_count) + 1, 2 * position_count
    candidates = np.stack(
        [volume.slice_order[numerators * len(volume.image) // denominator] for volume in volumes]
    )
    has_anatomy = np.ones(position_count, bool)
    for volume, indices in zip(volumes, candidates, strict=True):
        areas = volume.body_mask.sum(axis=(1, 2))
        has_anatomy &= areas[indices] > _MIN_ANATOMY_FRACTION * areas.max()
        if not has_anatomy.any():
            raise InputError(
                f"{volume.name} is blank, or has anatomy only where the patient's other scans "
                "have none. Check that it is the right scan."
            )
    strata = np.array_split(np.flatnonzero(has_anatomy), min(count, has_anatomy.sum()))
    return candidates[:, [rng.choice(stratum) for stratum in strata]]


def have_same_depth(volumes: Sequence[ArmVolume]) -> bool:
    """Whether equal relative positions can be the same anatomy, as far as the headers say."""
    depths_mm = [len(volume.image) * volume.voxel_mm[2] for volume in volumes if volume.voxel_mm]
    return not depths_mm or max(depths_mm) <= _MAX_DEPTH_RATIO * min(depths_mm)


def _check_same_plane(volumes: Sequence[ArmVolume]) -> None:
    oriented = [volume for volume in volumes if volume.plane]
    for volume in oriented:
        if volume.plane != oriented[0].plane:
            raise InputError(
                f"{volume.name} has {volume.plane} slices and {oriented[0].name} has "
                f"{oriented[0].plane} ones, so they cannot be paired. Reslice one of them."
            )
