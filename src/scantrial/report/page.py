"""The one way to draw a page: a template and figures, in one file that works offline."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager

import jinja2
import matplotlib
from matplotlib.figure import Figure

_STYLE = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "figure.constrained_layout.use": True,
    "legend.frameon": False,
    "svg.hashsalt": "scantrial",  # the same results give the same file
    "text.parse_math": False,  # a name with dollar signs stays text
}


@contextmanager
def plot_style() -> Iterator[None]:
    """Give the figures that are drawn and saved within this block the pages' style."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        yield


def embed_figure(figure: Figure, photographic: bool = False) -> str:
    """Return a figure as a data URL: a PNG if it is `photographic`, and otherwise an SVG."""
    content = io.BytesIO()
    # Saving a figure that still has its layout engine would draw it twice.
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        with matplotlib.rc_context({"figure.constrained_layout.use": False}):
            figure.set_layout_engine(None)
    if photographic:
        figure.savefig(content, format="png", dpi=120)
    else:
        figure.savefig(content, format="svg", metadata={"Date": None, "Creator": None})
    return data_url(content.getvalue(), "png" if photographic else "svg+xml")


def data_url(image: bytes, subtype: str) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(image).decode()}"


def render(template: str, **context: object) -> str:
    """Fill a template. Everything put into it is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("scantrial.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(**context)
