"""Draws a result as an image, because an MRD text message reaches only the scanner's log."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from scantrial.serving.result import Result

SIDE_PIXELS = 512
WHITE = 4095  # Scanner consoles show 12-bit grey.
# The layout, in pixels.
_MARGIN = 20
_BANNER_HEIGHT = 64
_TEXT_TOP = 76
_TEXT_BOTTOM = SIDE_PIXELS - 28
_PARAGRAPH_GAP = 5
# The image is drawn in 8-bit grey.
_BLACK, _DARK_GREY, _LIGHT_GREY, _BRIGHT = 0, 50, 170, 255
_FOOTER = "scantrial is a research tool, not a medical device."


class _Paragraph(NamedTuple):
    text: str
    font_size: int
    is_bold: bool = False
    grey: int = _BRIGHT


def draw_summary(result: Result) -> NDArray[np.uint16]:
    """Return (y, x) pixels. A call to rescan or resend is on a white banner, to stand out."""
    image = Image.new("L", (SIDE_PIXELS, SIDE_PIXELS))
    draw = ImageDraw.Draw(image)
    if result.rescan:
        title, title_grey, banner_grey = result.outcome.upper(), _BLACK, _BRIGHT
    else:
        title, title_grey, banner_grey = "Scan assessed", _BRIGHT, _DARK_GREY
    draw.rectangle((0, 0, SIDE_PIXELS, _BANNER_HEIGHT), fill=banner_grey)
    title_font = _load_font(34, is_bold=True)
    draw.text((_MARGIN, _BANNER_HEIGHT // 2), title, title_grey, title_font, anchor="lm")

    top = _TEXT_TOP
    for paragraph in _list_paragraphs(result):
        font = _load_font(paragraph.font_size, paragraph.is_bold)
        for line in _wrap(paragraph.text, font):
            if top + paragraph.font_size > _TEXT_BOTTOM:
                break
            draw.text((_MARGIN, top), line, paragraph.grey, font)
            top += round(1.25 * paragraph.font_size)
        top += _PARAGRAPH_GAP
    draw.text((_MARGIN, SIDE_PIXELS - _MARGIN), _FOOTER, _LIGHT_GREY, _load_font(12))
    return (np.asarray(image) * (WHITE / _BRIGHT)).round().astype(np.uint16)


def _list_paragraphs(result: Result) -> Iterator[_Paragraph]:
    """Yield the most important first, since what does not fit is left out."""
    findings = [*result.findings, result.quality_finding]
    if result.reason:
        yield _Paragraph(result.reason, 19)
    for finding in findings:
        yield _Paragraph(str(finding), 22 if len(findings) <= 6 else 16, is_bold=True)
    for finding in findings:
        if finding.detail:
            yield _Paragraph(f"{finding.target}: {finding.detail}", 15)
    model = f"model {result.model} ({result.model_version})" if result.model else ""
    caption = ", ".join(part for part in (result.label, model) if part)
    for text in (caption, *result.notes):
        yield _Paragraph(text, 13, grey=_LIGHT_GREY)


def _wrap(text: str, font: ImageFont.FreeTypeFont) -> Iterator[str]:
    line = ""
    for word in text.split():
        if line and font.getlength(f"{line} {word}") > SIDE_PIXELS - 2 * _MARGIN:
            yield line
            line = ""
        line = f"{line} {word}".lstrip()
    yield line


@cache
def _load_font(size: int, is_bold: bool = False) -> ImageFont.FreeTypeFont:
    name = "DejaVuSans-Bold.ttf" if is_bold else "DejaVuSans.ttf"
    path = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / name
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)
