"""Slices as small pictures that a page lays out itself. They cost far less than a figure."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from scantrial.report.page import data_url

_WIDTH_PX = 288


def encode_slice(image: NDArray[np.float32], aspect: float) -> str:
    """Return (rows, columns) magnitudes as a data URL. `aspect` is a pixel's height over width."""
    white = np.percentile(image, 99.8) or image.max() or 1
    grey = Image.fromarray((255 * (image / white).clip(0, 1)).astype(np.uint8))
    content = io.BytesIO()
    size_px = _WIDTH_PX, max(round(_WIDTH_PX * aspect * len(image) / image.shape[1]), 1)
    grey.resize(size_px, Image.Resampling.BICUBIC).save(content, "jpeg", quality=90)
    return data_url(content.getvalue(), "jpeg")
