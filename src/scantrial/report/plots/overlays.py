"""Segmentations drawn as contours over their images: a still, and for a cine an animation."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor
from scipy import ndimage

from scantrial.report.page import data_url
from scantrial.report.results import SegmentationCase, SegmentationPanel

STRUCTURE_COLOURS = ("#56B4E9", "#ffd23f", "#ff6f61", "#3ddc97", "#d9a0ff", "#ffffff")
_WIDTH_PX, _HEARTBEAT_MS = 320, 1200


class Overlay(NamedTuple):
    """One panel of a test slice.

    Attributes:
        dice: by target.
        still, animation: data URLs. Only a cine has an animation.
    """

    title: str
    dice: dict[str, float]
    still: str
    animation: str | None


def draw_overlays(case: SegmentationCase) -> list[Overlay]:
    """Return the full scan with its labels, and then each arm's image with its segmentation."""
    panels = [("Full scan, true labels", case.true), *case.arms.items()]
    return [_draw_panel(title, panel, case) for title, panel in panels]


def _draw_panel(title: str, panel: SegmentationPanel, case: SegmentationCase) -> Overlay:
    rows, columns = panel.classes.shape[1:]
    size_px = _WIDTH_PX, max(round(_WIDTH_PX * rows * case.aspect / columns), 1)
    frames = [
        _draw_frame(image, label_map, size_px)
        for image, label_map in zip(panel.images, panel.classes, strict=True)
    ]
    animation = _encode_webp(frames) if len(frames) > 1 else None
    return Overlay(title, panel.dice, _encode_webp([frames[case.still]]), animation)


def _draw_frame(image: np.ndarray, label_map: np.ndarray, size_px: tuple[int, int]) -> Image.Image:
    """Enlarge (rows, columns) before the contours are drawn, so that they are thin and smooth."""
    grey = Image.fromarray((255 * image.clip(0, 1)).astype(np.uint8))
    pixels = np.array(grey.resize(size_px, Image.Resampling.BICUBIC).convert("RGB"))
    for label in np.unique(label_map[label_map > 0]):
        mask = Image.fromarray((label_map == label).astype(np.float32))
        is_inside = np.array(mask.resize(size_px, Image.Resampling.BILINEAR)) > 0.5
        is_edge = is_inside & ~ndimage.binary_erosion(is_inside, np.ones((3, 3)))
        pixels[is_edge] = ImageColor.getrgb(STRUCTURE_COLOURS[(label - 1) % len(STRUCTURE_COLOURS)])
    return Image.fromarray(pixels)


def _encode_webp(frames: list[Image.Image]) -> str:
    content = io.BytesIO()
    timing = {"duration": _HEARTBEAT_MS // len(frames), "loop": 0}
    frames[0].save(content, "webp", save_all=True, append_images=frames[1:], quality=90, **timing)
    return data_url(content.getvalue(), "webp")
