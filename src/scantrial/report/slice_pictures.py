"""One slice as a small picture for a page: upright, with square pixels, and with no header."""

import io
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from scantrial.data.geometry import Affine, to_radiological_view

_WHITE_PERCENTILE = 99.5
_JPEG_QUALITY = 92  # high enough to keep noise and fine stripes, which a reader looks for


def encode_slice(
    image: NDArray[np.float32],
    affine: Affine | None,
    *,
    oriented: bool = True,
    max_side: int = 384,
    white: float | None = None,
    file_format: Literal["jpeg", "png"] = "jpeg",
) -> bytes:
    """Return a picture's file of (rows, columns) magnitudes, turned as radiologists view them.

    Args:
        affine, oriented: as in `Scan`. A slice that is not oriented is shown as it is stored.
        max_side: the most pixels along either side. A smaller slice keeps its resolution.
        white: the magnitude that is shown as white. By default a few pixels are brighter.
    """
    pixel_mm = np.ones(2)
    if affine is not None and np.isfinite(affine).all() and np.linalg.det(affine[:3, :3]):
        if oriented:
            volume, affine = to_radiological_view(image[..., None], affine, slice_axis=2)
            image = volume[..., 0]
        pixel_mm = np.linalg.norm(affine[:3, :2], axis=0)
    white = white or float(np.percentile(image, _WHITE_PERCENTILE) or image.max() or 1)
    picture = Image.fromarray(np.rint(255 * (image / white).clip(0, 1)).astype(np.uint8))

    extent_mm = pixel_mm * image.shape
    shown_pixel_mm = max(pixel_mm.min(), extent_mm.max() / max_side)
    height, width = np.rint(extent_mm / shown_pixel_mm).clip(1).astype(int).tolist()
    content = io.BytesIO()
    picture.resize((width, height)).save(content, file_format, quality=_JPEG_QUALITY)
    return content.getvalue()
