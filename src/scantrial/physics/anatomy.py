"""Masks of the head and of the brain, from magnitude images, by morphology within each slice."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch.nn import functional

from scantrial.physics.noise import Images, tissue_level

Region = NDArray[np.bool_]  # (slices, rows, columns)
_Spacing = tuple[float, ...]  # mm between rows and between columns; further entries are ignored

# This structuring element connects a pixel to its four neighbours, and to no other slice.
_IN_PLANE = np.pad(ndimage.generate_binary_structure(2, 1)[None], ((1, 1), (0, 0), (0, 0)))


def depth_in_head(images: Images, pixel_mm: _Spacing) -> Images:
    """Return each pixel's depth below the skin in mm, within its slice, to about 2 mm.

    Args:
        images: (slices, rows, columns) magnitudes.
        pixel_mm: The spacing of rows and of columns.

    Returns:
        (slices, rows, columns) depths, which are 0 outside the head.
    """
    coarse, coarse_mm = _downsample(images, pixel_mm, target_mm=3)
    tissue = tissue_level(coarse)
    # Rows and columns of zeros that pad an image are darker than its air.
    is_imaged = coarse.max(axis=0) > 0.01 * tissue
    imaged = coarse[:, is_imaged.any(axis=1)][:, :, is_imaged.any(axis=0)]
    air = float(np.percentile(imaged, 15)) if imaged.size else 0
    # The threshold is below a fat-suppressed scalp, and above the noise in air at low field.
    threshold = min(2.3 * air + 0.03 * tissue, 0.55 * tissue)
    head = _close(coarse > threshold, 4, coarse_mm)
    return _upsample(_depth_mm(head, coarse_mm), images.shape[1:])


def brain_fraction(images: Images, pixel_mm: _Spacing) -> Images:
    """Return a soft mask that is 1 in the brain and its fluid, and 0 outside.

    Args:
        images: (slices, rows, columns) magnitudes from a high-field scanner.
        pixel_mm: The spacing of rows and of columns.

    Returns:
        (slices, rows, columns) the fraction of each pixel that is brain.
    """
    coarse, coarse_mm = _downsample(images, pixel_mm, target_mm=2)
    # Erosion breaks the thin bridges across the skull. The deep components that remain are brain.
    eroded = _depth_mm(coarse > 0.5 * tissue_level(coarse), coarse_mm) > 3
    components, num_components = ndimage.label(eroded, _IN_PLANE)
    depth_mm = depth_in_head(coarse, coarse_mm)
    # Near the crown, where slices are small, a component need not lie as deep.
    min_depth_mm = np.minimum(0.3 * depth_mm.max(axis=(1, 2), keepdims=True), 16)
    excess_mm = (depth_mm - min_depth_mm).ravel()
    is_deep = np.bincount(components.ravel(), excess_mm, num_components + 1) > 0
    brain = (components > 0) & is_deep[components]
    return _upsample(_close(brain, 8, coarse_mm, dilation_mm=3), images.shape[1:])


def _distance_mm(region: Region, pixel_mm: _Spacing) -> NDArray[np.float64]:
    """Return the distance within each slice to the nearest pixel outside the region."""
    return np.array(
        [
            np.full(plane.shape, 1e6)
            if plane.all()
            else ndimage.distance_transform_edt(plane, pixel_mm[:2])
            for plane in region
        ]
    )


def _depth_mm(region: Region, pixel_mm: _Spacing) -> NDArray[np.float64]:
    """Return `_distance_mm`, counting all beyond the image's border as outside the region."""
    return _distance_mm(np.pad(region, ((0, 0), (1, 1), (1, 1))), pixel_mm)[:, 1:-1, 1:-1]


def _close(region: Region, radius_mm: float, pixel_mm: _Spacing, dilation_mm: float = 0) -> Region:
    """Bridge gaps narrower than twice `radius_mm`, fill holes, and grow by `dilation_mm`."""
    margin = int((radius_mm + dilation_mm) / min(pixel_mm[:2])) + 2
    padded = np.pad(region, ((0, 0), (margin, margin), (margin, margin)))
    gaps, _ = ndimage.label(_distance_mm(~padded, pixel_mm) > radius_mm + dilation_mm, _IN_PLANE)
    filled = gaps != gaps[:, :1, :1]  # only the gap that holds the corner is background
    return (_distance_mm(filled, pixel_mm) > radius_mm)[:, margin:-margin, margin:-margin]


def _downsample(images: Images, pixel_mm: _Spacing, target_mm: float) -> tuple[Images, _Spacing]:
    """Average the images to pixels of about `target_mm`, and return them with their spacing."""
    fov_mm = np.multiply(images.shape[1:], pixel_mm[:2])
    rows, columns = np.clip((fov_mm / target_mm).round(), 1, images.shape[1:]).astype(int).tolist()
    coarse = functional.adaptive_avg_pool2d(torch.from_numpy(images), (rows, columns))
    return coarse.numpy(), tuple(fov_mm / (rows, columns))


def _upsample(values: NDArray[Any], shape: tuple[int, ...]) -> Images:
    batch = torch.from_numpy(values).float()[None]
    return functional.interpolate(batch, shape, mode="bilinear")[0].numpy()
