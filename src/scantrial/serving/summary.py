"""The picture that tells an operator the result, since MRD's text reaches only a log."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from scantrial.serving.result import Result

SIDE, WHITE = 512, 4095  # consoles show 12-bit grey
_MARGIN, _DIM, _FOOT = 20, 170, 28


@cache
def _font(size: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    path = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / name
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


def summary(result: Result) -> NDArray[np.uint16]:
    """(y, x). A call to rescan is black on a white band, to be seen from across the room."""
    picture = Image.new("L", (SIDE, SIDE))
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 0, SIDE, 64), fill=255 if result.rescan else 50)
    title = "RESCAN" if result.rescan else "Scan assessed"
    draw.text((_MARGIN, 32), title, 0 if result.rescan else 255, _font(34, True), anchor="lm")
    top, bottom = 76, SIDE - _FOOT
    for text, size, strong in _paragraphs(result):
        for line in _wrapped(text, font := _font(size, strong)):
            if top + size > bottom:
                break
            draw.text((_MARGIN, top), line, 255 if size > 14 else _DIM, font)
            top += round(1.25 * size)
        top += 5
    footer = "scantrial is a research tool, not a medical device."
    draw.text((_MARGIN, SIDE - 20), footer, _DIM, _font(12))
    return (np.asarray(picture) * (WHITE / 255)).round().astype(np.uint16)


def _paragraphs(result: Result) -> Iterator[tuple[str, int, bool]]:
    """Each with its size and whether it is bold, the weightiest first."""
    findings = [*result.findings, result.quality_finding]
    size = 22 if len(findings) <= 6 else 16
    if result.reason:
        yield result.reason, 19, False
    for finding in findings:
        yield str(finding), size, True
    for finding in findings:
        if finding.detail:
            yield f"{finding.target}: {finding.detail}", 15, False
    model = f"model {result.model} ({result.model_version})" if result.model else ""
    yield ", ".join(filter(None, [f"Scan {result.id}", result.protocol, model])), 13, False
    for note in result.notes:
        yield note, 13, False


def _wrapped(text: str, font: ImageFont.FreeTypeFont) -> Iterator[str]:
    line = ""
    for word in text.split():
        if line and font.getlength(f"{line} {word}") > SIDE - 2 * _MARGIN:
            yield line
            line = ""
        line = f"{line} {word}".lstrip()
    yield line
