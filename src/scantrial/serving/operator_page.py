"""The operator's page, with its JSON, its plots and the health endpoint."""

import io
import secrets
import threading
from collections.abc import Callable
from importlib import resources
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Path, Response
from fastapi.responses import HTMLResponse, JSONResponse
from matplotlib.figure import Figure

from scantrial.rating.server import refuse_other_sites
from scantrial.report.page import plot_style
from scantrial.report.quality import Assessment
from scantrial.report.quality_page import plot_slices, plot_verdicts
from scantrial.serving.result import Result
from scantrial.serving.store import ResultStore

ScanId = Annotated[int, Path(ge=0, lt=2**63)]  # the range of SQLite's integers
PlotName = Literal["slices", "verdicts"]

_MAX_LISTED_SCANS = 50
_PER_SLICE_FIELDS: Any = {"rows": True, "quality": {"slices", "left_out"}}
# Each plot, with its size in inches, is a file of its own, so that a narrow page can stack them.
_PLOTS = {"slices": (plot_slices, (4.8, 2.8)), "verdicts": (plot_verdicts, (2.8, 1.7))}
_plot_lock = threading.Lock()  # Matplotlib's style is global.


def build_operator_app(
    store: ResultStore,
    check_health: Callable[[], dict[str, object]],
    host: str,
    required_token: str | None,
) -> FastAPI:
    """Return the web application.

    Args:
        host: the name that requests must be addressed to.
        required_token: if there is one, all but the health endpoint needs it as `?token=`.
    """
    template = resources.files("scantrial.serving") / "templates" / "operator.html"
    html = template.read_text("utf-8")
    app = FastAPI(openapi_url=None)
    refuse_other_sites(app, host)

    def check_token(token: str = "") -> None:
        if required_token and not secrets.compare_digest(token.encode(), required_token.encode()):
            raise HTTPException(401, "Open the address that the server printed, with its token.")

    def find_result(scan_id: int) -> Result:
        result = store.get(scan_id)
        if result is None:
            raise HTTPException(404, "There is no such scan.")
        return result

    @app.get("/health")
    def get_health() -> Response:
        health = check_health()
        return JSONResponse(health, 200 if health["status"] == "ok" else 503)

    protected = APIRouter(dependencies=[Depends(check_token)])

    @protected.get("/")
    def get_page() -> Response:
        return HTMLResponse(html)

    @protected.get("/scans")
    def list_scans() -> Response:
        scans = [
            result.model_dump(mode="json", exclude=_PER_SLICE_FIELDS)
            for result in store.list_recent(_MAX_LISTED_SCANS)
        ]
        return JSONResponse({"health": check_health(), "scans": scans})

    @protected.get("/scans/{scan_id}")
    def get_scan(scan_id: ScanId) -> Response:
        return JSONResponse(find_result(scan_id).model_dump(mode="json"))

    @protected.get("/scans/{scan_id}/{name}.svg")
    def get_plot(scan_id: ScanId, name: PlotName) -> Response:
        quality = find_result(scan_id).quality
        if quality is None:
            raise HTTPException(404, "That scan's quality was not judged.")
        return Response(_draw_svg(name, quality), media_type="image/svg+xml")

    app.include_router(protected)
    return app


def _draw_svg(name: PlotName, quality: Assessment) -> bytes:
    plot, size_inches = _PLOTS[name]
    svg = io.BytesIO()
    with _plot_lock, plot_style():
        figure = Figure(figsize=size_inches)
        plot(figure.subplots(), quality)
        figure.savefig(
            svg, format="svg", bbox_inches="tight", metadata={"Date": None, "Creator": None}
        )
    return svg.getvalue()
