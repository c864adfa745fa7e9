"""The quality gate's two plots, each a picture of its own so that a narrow page can stack them."""

import io
import threading
from typing import Literal

from matplotlib.figure import Figure

from scantrial.report.page import plot_style
from scantrial.report.quality import Assessment
from scantrial.report.quality_page import plot_slices, plot_verdicts

Plot = Literal["slices", "verdicts"]
_PLOTS = {"slices": (plot_slices, (4.8, 2.8)), "verdicts": (plot_verdicts, (2.8, 1.7))}
_drawing = threading.Lock()  # the style is global


def svg(kind: Plot, quality: Assessment) -> bytes:
    (plot, inches), content = _PLOTS[kind], io.BytesIO()
    with _drawing, plot_style():
        figure = Figure(figsize=inches)
        plot(figure.subplots(), quality)
        figure.savefig(
            content, format="svg", bbox_inches="tight", metadata={"Date": None, "Creator": None}
        )
    return content.getvalue()
