"""Draws every arm's slices alike: with one field of view, one pixel size and one windowing rule."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from scantrial.rating.reader_study.slices import ArmVolume

WHITE_PERCENTILE = 99.8
_MIN_PIXELS, _MAX_PIXELS = 512, 1024
_ASSUMED_FOV_MM = 240.0


@dataclass(frozen=True, eq=False)
class SliceCrop:
    """One arm's slices (slices, rows, columns), and the rectangle of them to show.

    The other attributes are each (2,), down the rows and then across the columns.
    """

    slices: NDArray[np.float32]
    pixel_mm: NDArray[np.float64]
    corner_mm: NDArray[np.float64]
    extent_mm: NDArray[np.float64]


def crop_to_shared_region(
    volumes: Sequence[ArmVolume], slice_indices: NDArray[np.intp]
) -> list[SliceCrop]:
    """Align a patient's arms on the anatomy, and crop them to the part that all of them cover.

    Otherwise the head's position, or the edge of a smaller field of view, would reveal an arm.

    Args:
        slice_indices: (volumes, slices) the slices to show.
    """
    pixels_mm = _pixel_sizes_mm(volumes)
    fovs_mm = np.array([volume.image.shape[1:] for volume in volumes]) * pixels_mm
    centroids = [
        ndimage.center_of_mass(volume.body_mask[indices])[1:]
        for volume, indices in zip(volumes, slice_indices, strict=True)
    ]
    centres_mm = (np.array(centroids) + 0.5) * pixels_mm
    # Ghosts and blur move the centre. Arms of one scan, or that nearly agree, are aligned already.
    fingerprints = np.array([volume.fingerprint for volume in volumes])
    for index in range(len(volumes)):
        has_same_fov = np.isclose(fovs_mm, fovs_mm[index], rtol=0.01).all(axis=1)
        has_same_centre = (abs(centres_mm - centres_mm[index]) < 0.02 * fovs_mm).all(axis=1)
        is_aligned = (has_same_fov & has_same_centre) | (fingerprints == fingerprints[index])
        centres_mm[index] = centres_mm[is_aligned.argmax()]
    before_mm, after_mm = centres_mm.min(axis=0), (fovs_mm - centres_mm).min(axis=0)
    return [
        SliceCrop(
            slices=volume.image[slice_indices[index]],
            pixel_mm=pixels_mm[index],
            corner_mm=centres_mm[index] - before_mm,
            extent_mm=before_mm + after_mm,
        )
        for index, volume in enumerate(volumes)
    ]


def _pixel_sizes_mm(volumes: Sequence[ArmVolume]) -> NDArray[np.float64]:
    """Return (volumes, 2). One with no voxel size is given the others' largest field of view."""
    stated_fovs_mm = [
        np.multiply(volume.image.shape[1:], volume.voxel_mm[:2]).max()
        for volume in volumes
        if volume.voxel_mm
    ]
    assumed_fov_mm = max(stated_fovs_mm, default=_ASSUMED_FOV_MM)
    sizes_mm = np.empty((len(volumes), 2))
    for index, volume in enumerate(volumes):
        assumed_mm = assumed_fov_mm / max(volume.image.shape[1:])
        sizes_mm[index] = volume.voxel_mm[:2] if volume.voxel_mm else assumed_mm
    return sizes_mm


def choose_picture_size(crops: Sequence[SliceCrop]) -> tuple[float, int]:
    """Return the side, in mm and in pixels, of a square that holds every crop in full detail."""
    fov_mm = float(max(crop.extent_mm.max() for crop in crops))
    finest_mm = min(crop.pixel_mm.min() for crop in crops)
    return fov_mm, int(np.clip(round(fov_mm / finest_mm), _MIN_PIXELS, _MAX_PIXELS))


def draw_pictures(crop: SliceCrop, fov_mm: float, pixels: int) -> NDArray[np.uint8]:
    """Return (slices, pixels, pixels), from black at zero to white at `WHITE_PERCENTILE`."""
    rows, columns = np.maximum(np.rint(crop.extent_mm / fov_mm * pixels), 1).astype(int).tolist()
    top, left = crop.corner_mm / crop.pixel_mm
    far_corner = (crop.corner_mm + crop.extent_mm) / crop.pixel_mm
    bottom, right = np.minimum(far_corner, crop.slices.shape[1:])
    box = (left, top, right, bottom)
    resized = np.array(
        [
            Image.fromarray(image).resize((columns, rows), Image.Resampling.BICUBIC, box)
            for image in crop.slices
        ]
    )
    white = np.percentile(resized, WHITE_PERCENTILE) or 1
    grey = np.rint(255 * np.clip(resized / white, 0, 1)).astype(np.uint8)
    margins = [(spare // 2, spare - spare // 2) for spare in (pixels - rows, pixels - columns)]
    return np.pad(grey, [(0, 0), *margins])
