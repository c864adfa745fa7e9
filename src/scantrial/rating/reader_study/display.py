"""Draws every arm's slices alike: with one field of view, one pixel size and one windowing rule."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from scantrial.physics.noise import tissue_level
from scantrial.rating.questionnaire import STACK_WHITE
from scantrial.rating.reader_study.slices import ArmVolume

# White is this many times the typical tissue. A percentile would follow a bright lesion, and so
# darken just the arms in which the lesion shows.
WHITE_LEVEL = 2.25
_MAX_PIXELS = 1024
_ASSUMED_FOV_MM = 240.0


@dataclass(frozen=True, eq=False)
class Framing:
    """How one patient's slices in one arm are drawn.

    Attributes:
        pixel_mm, corner_mm, extent_mm: each (2,), down the rows and then across the columns. The
            last two give the rectangle to show.
        white: the intensity that is white until the rater changes the window.
        sides, to_scan: as in `UprightImages`.
    """

    pixel_mm: NDArray[np.float64]
    corner_mm: NDArray[np.float64]
    extent_mm: NDArray[np.float64]
    white: float
    sides: str | None
    to_scan: NDArray[np.float64]


def frame_alike(volumes: Sequence[ArmVolume], slice_indices: NDArray[np.intp]) -> list[Framing]:
    """Align a patient's arms on the anatomy, and crop them to the part that all of them cover.

    Otherwise the head's position, or the edge of a smaller field of view, would reveal an arm. So
    would side markers that only some arms have.

    Args:
        slice_indices: (volumes, slices) the slices to align on.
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
    are_sides_known = all(volume.sides for volume in volumes)
    return [
        Framing(
            pixel_mm=pixels_mm[index],
            corner_mm=centres_mm[index] - before_mm,
            extent_mm=before_mm + after_mm,
            white=WHITE_LEVEL * tissue_level(volume.image[volume.has_anatomy]) or 1,
            sides=volume.sides if are_sides_known else None,
            to_scan=volume.to_scan,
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


def choose_picture_size(framings: Sequence[Framing], min_pixels: int) -> tuple[float, int]:
    """Return the side, in mm and in pixels, of a square that holds every crop in full detail."""
    fov_mm = float(max(framing.extent_mm.max() for framing in framings))
    finest_mm = min(framing.pixel_mm.min() for framing in framings)
    return fov_mm, int(np.clip(round(fov_mm / finest_mm), min_pixels, _MAX_PIXELS))


def draw_stack(
    images: NDArray[np.float32], framing: Framing, fov_mm: float, pixels: int
) -> tuple[NDArray[np.uint16], NDArray[np.float64]]:
    """Draw upright images (slices, rows, columns) in a square.

    Returns:
        The stack (slices, pixels, pixels), and the (2, 3) matrix that takes a point (row, column,
        1) of it, measured from its corner, to the indices of the scan's own row and column.
    """
    shape = np.maximum(np.rint(framing.extent_mm / fov_mm * pixels), 1).astype(int)
    near = framing.corner_mm / framing.pixel_mm
    far = np.minimum(near + framing.extent_mm / framing.pixel_mm, images.shape[1:])
    size, box = (shape[1], shape[0]), (near[1], near[0], far[1], far[0])
    resized = np.array(
        [Image.fromarray(image).resize(size, Image.Resampling.BICUBIC, box) for image in images]
    )
    values = np.clip(np.rint(resized / framing.white * STACK_WHITE), 0, np.iinfo(np.uint16).max)
    before = (pixels - shape) // 2
    margins = np.transpose([before, pixels - shape - before]).tolist()

    scale = (far - near) / shape
    to_upright = np.diag([*scale, 1])
    to_upright[:2, 2] = near - scale * before - 0.5  # An index counts from a pixel's centre.
    return np.pad(values.astype(np.uint16), [(0, 0), *margins]), (framing.to_scan @ to_upright)[:2]


def to_picture(pixels: NDArray[np.uint16]) -> NDArray[np.uint8]:
    """Return a slice of a stack as it first appears."""
    return np.rint(255 * np.minimum(pixels / STACK_WHITE, 1)).astype(np.uint8)
