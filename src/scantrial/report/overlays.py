"""Outlines drawn over their images: a still, and for a cine a loop that plays."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor
from scipy import ndimage

from scantrial.report.page import data_url
from scantrial.report.results import OutlineCase, OutlinePanel

COLOURS = ("#56B4E9", "#ffd23f", "#ff6f61", "#3ddc97", "#d9a0ff", "#ffffff")
_WIDTH, _BEAT_MS = 320, 1200


class Overlay(NamedTuple):
    """Data URLs."""

    still: str
    loop: str | None


def overlay(panel: OutlinePanel, case: OutlineCase) -> Overlay:
    rows, columns = panel.classes.shape[1:]
    size = _WIDTH, max(round(_WIDTH * rows * case.aspect / columns), 1)
    frames = [_drawn(*own, size) for own in zip(panel.images, panel.classes, strict=True)]
    return Overlay(_encoded([frames[case.still]]), _encoded(frames) if len(frames) > 1 else None)


def _drawn(image: np.ndarray, classes: np.ndarray, size: tuple[int, int]) -> Image.Image:
    grey = Image.fromarray((255 * image.clip(0, 1)).astype(np.uint8))
    pixels = np.array(grey.resize(size, Image.Resampling.BICUBIC).convert("RGB"))
    for number in np.unique(classes[classes > 0]):
        share = Image.fromarray((classes == number).astype(np.float32))
        inside = np.array(share.resize(size, Image.Resampling.BILINEAR)) > 0.5
        edge = inside & ~ndimage.binary_erosion(inside, np.ones((3, 3)))
        pixels[edge] = ImageColor.getrgb(COLOURS[(number - 1) % len(COLOURS)])
    return Image.fromarray(pixels)


def _encoded(frames: list[Image.Image]) -> str:
    content = io.BytesIO()
    timing = {"duration": _BEAT_MS // len(frames), "loop": 0}
    frames[0].save(content, "webp", save_all=True, append_images=frames[1:], quality=90, **timing)
    return data_url(content.getvalue(), "webp")
