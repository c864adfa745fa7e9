"""The one way to draw a page: a template and figures, in one file that works offline."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal

import jinja2
import matplotlib
from matplotlib.figure import Figure

_IMAGE_DPI = 150  # of the images within a figure
_STYLE = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "figure.constrained_layout.use": True,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # TrueType, since many journals refuse Type 3 fonts
    "svg.hashsalt": "scantrial",  # the same results give the same file
    "text.parse_math": False,  # a name with dollar signs stays text
}


@contextmanager
def plot_style() -> Iterator[None]:
    """Give the figures that are drawn and saved within this block the pages' style."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        yield


def encode_figure(figure: Figure, file_format: Literal["svg", "pdf"]) -> bytes:
    """Return a figure's file. It has no date, so the same results give the same bytes."""
    content = io.BytesIO()
    metadata = {"Date" if file_format == "svg" else "CreationDate": None, "Creator": None}
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    # Saving a figure that still has its layout engine would draw it twice.
    with matplotlib.rc_context({"figure.constrained_layout.use": False}):
        figure.set_layout_engine(None)
        figure.savefig(content, format=file_format, dpi=_IMAGE_DPI, metadata=metadata)
    return content.getvalue()


def embed_figure(figure: Figure) -> str:
    """Return a figure as the data URL of an SVG."""
    return data_url(encode_figure(figure, "svg"), "svg+xml")


def data_url(image: bytes, subtype: str) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(image).decode()}"


def render(template: str, **context: object) -> str:
    """Fill a template. Everything put into it is escaped."""
    return _load_templates().get_template(template).render(**context)


@cache
def _load_templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("scantrial.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
