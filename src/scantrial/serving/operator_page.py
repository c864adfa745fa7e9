"""The operator's page, with its JSON, its pictures and the health endpoint."""

import io
import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import jinja2
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Path, Query, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from matplotlib.figure import Figure
from pydantic import AwareDatetime

from scantrial.rating.server import refuse_other_sites
from scantrial.report.page import plot_style
from scantrial.report.quality import Assessment
from scantrial.report.quality_page import plot_slices, plot_verdicts
from scantrial.serving.store import Record, ResultStore

_MAX_ID = 2**63 - 1  # the range of SQLite's integers
ScanId = Annotated[int, Path(ge=0, le=_MAX_ID)]
Before = Annotated[int | None, Query(ge=0, le=_MAX_ID)]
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
    templates = jinja2.Environment(loader=jinja2.PackageLoader("scantrial.serving"))
    html = templates.get_template("operator.html").render()  # This only joins its three files.
    app = FastAPI(openapi_url=None)
    refuse_other_sites(app, host)

    def check_token(token: str = "") -> None:
        if required_token and not secrets.compare_digest(token.encode(), required_token.encode()):
            raise HTTPException(401, "Open the address that the server printed, with its token.")

    def find_record(scan_id: int) -> Record:
        record = store.get(scan_id)
        if record is None:
            raise HTTPException(404, "There is no such scan.")
        return record

    @app.get("/health")
    def get_health() -> Response:
        health = check_health()
        return JSONResponse(health, 200 if health["status"] == "ok" else 503)

    protected = APIRouter(dependencies=[Depends(check_token)])

    @protected.get("/")
    def get_page() -> Response:
        return HTMLResponse(html)

    @protected.get("/scans")
    def list_scans(before: Before = None, until: AwareDatetime | None = None) -> Response:
        listed = recent = store.list_records(_MAX_LISTED_SCANS + 1)
        if before is not None or until is not None:
            listed = store.list_records(_MAX_LISTED_SCANS + 1, before, until)
        calls = store.list_open_calls()
        return JSONResponse(
            {
                "health": check_health(),
                "scans": _summarise(listed[:_MAX_LISTED_SCANS]),
                "has_older": len(listed) > _MAX_LISTED_SCANS,
                "latest": _summarise(_select_latest(recent)),
                "calls": _summarise(calls[-_MAX_LISTED_SCANS:]),
                "call_count": len(calls),
            }
        )

    @protected.get("/scans/{scan_id}")
    def get_scan(scan_id: ScanId) -> Response:
        return JSONResponse(_describe(find_record(scan_id)))

    @protected.api_route("/scans/{scan_id}/dismissal", methods=["PUT", "DELETE"])
    def set_dismissal(scan_id: ScanId, request: Request) -> Response:
        if not find_record(scan_id).has_call:
            raise HTTPException(409, "That scan raised no call.")
        store.set_dismissed(scan_id, request.method == "PUT")
        return Response(status_code=204)

    @protected.get("/scans/{scan_id}/thumbnail.png")
    def get_thumbnail(scan_id: ScanId) -> Response:
        if (thumbnail := find_record(scan_id).thumbnail) is None:
            raise HTTPException(404, "That scan has no thumbnail.")
        return Response(thumbnail, media_type="image/png")

    @protected.get("/scans/{scan_id}/{name}.svg")
    def get_plot(scan_id: ScanId, name: PlotName) -> Response:
        quality = find_record(scan_id).result.quality
        if quality is None:
            raise HTTPException(404, "That scan's quality was not judged.")
        return Response(_draw_svg(name, quality), media_type="image/svg+xml")

    app.include_router(protected)
    return app


def _select_latest(recent: Sequence[Record]) -> list[Record]:
    """Return the newest scan, and any that had no answer yet when it began to arrive.

    An earlier answer is left out, since it could be mistaken for that of the newest scan.
    """

    def overlaps_newest(record: Record) -> bool:
        answered, began = record.result.answered, recent[0].result.received
        return record.result.status == "receiving" or bool(answered and answered >= began)

    return [*recent[:1], *filter(overlaps_newest, recent[1:])]


def _describe(record: Record, exclude: Any = None) -> dict[str, object]:
    return record.result.model_dump(mode="json", exclude=exclude) | {
        "has_thumbnail": record.thumbnail is not None,
        "is_open_call": record.is_open_call,
        "dismissed": record.dismissed.isoformat() if record.dismissed else None,
    }


def _summarise(records: Sequence[Record]) -> list[dict[str, object]]:
    return [_describe(record, exclude=_PER_SLICE_FIELDS) for record in records]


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
