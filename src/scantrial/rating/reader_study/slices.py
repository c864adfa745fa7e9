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
from scantrial.rating.upright import turn_upright

_MIN_ANATOMY_FRACTION = 0.3  # of the area on the fullest slice
_MAX_DEPTH_RATIO = 1.2


@dataclass(frozen=True, eq=False)
class ArmVolume:
    """One patient's images in one arm.

    Attributes:
        name: what errors call it.
        image: (slices, rows, columns) upright magnitudes, with the slices in the source's order.
        sides, to_scan: as in `UprightImages`.
        slice_order: the slices' indices by position in the patient, however the file was saved.
        voxel_mm: the spacing of `image`'s rows, columns and slices.
        fingerprint: is the same for volumes that come from the same scan.
        notes: cautions for the study's report.
    """

    name: str
    image: NDArray[np.float32]
    sides: str | None
    to_scan: NDArray[np.float64]
    slice_order: NDArray[np.intp]
    voxel_mm: tuple[float, ...] | None
    plane: str | None
    fingerprint: str
    notes: Sequence[str]

    @classmethod
    def on_grid_of(
        cls, name: str, image: NDArray[np.float32], scan: Scan, notes: Sequence[str] = ()
    ) -> Self:
        """Return the volume of an image that has a scan's geometry."""
        upright, voxel_mm = turn_upright(image, scan), scan.voxel_mm
        if voxel_mm and upright.to_scan[0, 1]:  # Rows and columns have changed places.
            voxel_mm = voxel_mm[1], voxel_mm[0], voxel_mm[2]
        slice_order = np.argsort(scan.slice_positions)
        return cls(name, *upright, slice_order, voxel_mm, scan.plane, scan.fingerprint(), notes)

    @cached_property
    def has_anatomy(self) -> NDArray[np.bool_]:
        """(slices,) whether a slice shows enough of the body to be worth rating."""
        areas = self.body_mask.sum(axis=(1, 2))
        return np.asarray(areas > _MIN_ANATOMY_FRACTION * areas.max())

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


def pair_slices(volumes: Sequence[ArmVolume]) -> NDArray[np.intp]:
    """Return (volumes, positions) slice indices at the same relative positions in every stack.

    Headers cannot say whether two scanners shared their coordinates, so their origins are unused.
    The positions are those of the coarsest stack, so no arm is known by its number of slices.
    """
    _check_same_plane(volumes)
    position_count = min(len(volume.image) for volume in volumes)
    # The centres of the coarsest stack's slices, as exact fractions of the depth.
    numerators, denominator = 2 * np.arange(position_count) + 1, 2 * position_count
    return np.stack(
        [volume.slice_order[numerators * len(volume.image) // denominator] for volume in volumes]
    )


def choose_positions(
    volumes: Sequence[ArmVolume], pairs: NDArray[np.intp], count: int, rng: np.random.Generator
) -> list[int]:
    """Return up to `count` positions of `pairs`, spread over those with anatomy in every volume."""
    has_anatomy = np.ones(pairs.shape[1], bool)
    for volume, indices in zip(volumes, pairs, strict=True):
        has_anatomy &= volume.has_anatomy[indices]
        if not has_anatomy.any():
            raise InputError(
                f"{volume.name} is blank, or has anatomy only where the patient's other scans "
                "have none. Check that it is the right scan."
            )
    strata = np.array_split(np.flatnonzero(has_anatomy), min(count, has_anatomy.sum()))
    return [int(rng.choice(stratum)) for stratum in strata]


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
