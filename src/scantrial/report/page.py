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
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        yield


def embedded(figure: Figure, photographic: bool = False) -> str:
    """A figure as a data URL."""
    content = io.BytesIO()
    if engine := figure.get_layout_engine():  # else saving draws it all twice, once to lay it out
        engine.execute(figure)
        with matplotlib.rc_context({"figure.constrained_layout.use": False}):
            figure.set_layout_engine(None)
    if photographic:
        figure.savefig(content, format="png", dpi=120)
    else:
        figure.savefig(content, format="svg", metadata={"Date": None, "Creator": None})
    return data_url(content.getvalue(), "png" if photographic else "svg+xml")


def data_url(image: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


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
