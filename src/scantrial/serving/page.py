"""The operator's page, and the health endpoint."""

import secrets
from collections.abc import Callable
from importlib import resources
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Path, Response
from fastapi.responses import HTMLResponse, JSONResponse

from scantrial.rating.server import _refuse_other_sites
from scantrial.serving.plots import Plot, svg
from scantrial.serving.result import Result
from scantrial.serving.store import Store

_RECENT = 50
_BULK: Any = {"rows": True, "quality": {"slices", "left_out"}}
Number = Annotated[int, Path(ge=0, lt=2**63)]


def operator_app(
    store: Store, health: Callable[[], dict[str, object]], host: str, secret: str | None
) -> FastAPI:
    """With a `secret`, all but the health endpoint needs it as `?token=`."""
    page = (resources.files("scantrial.serving") / "templates" / "operator.html").read_text("utf-8")
    app = FastAPI(openapi_url=None)
    _refuse_other_sites(app, host)

    def admitted(token: str = "") -> None:
        if secret and not secrets.compare_digest(token.encode(), secret.encode()):
            raise HTTPException(401, "Open the address that the server printed, with its token.")

    def stored(number: int) -> Result:
        if (result := store.get(number)) is None:
            raise HTTPException(404, "There is no such scan.")
        return result

    @app.get("/health")
    def is_healthy() -> Response:
        state = health()
        return JSONResponse(state, 200 if state["status"] == "ok" else 503)

    guarded = APIRouter(dependencies=[Depends(admitted)])

    @guarded.get("/")
    def index() -> Response:
        return HTMLResponse(page)

    @guarded.get("/scans")
    def scans() -> Response:
        recent = [own.model_dump(mode="json", exclude=_BULK) for own in store.recent(_RECENT)]
        return JSONResponse({"health": health(), "scans": recent})

    @guarded.get("/scans/{number}")
    def scan(number: Number) -> Response:
        return JSONResponse(stored(number).model_dump(mode="json"))

    @guarded.get("/scans/{number}/{kind}.svg")
    def plot(number: Number, kind: Plot) -> Response:
        if (quality := stored(number).quality) is None:
            raise HTTPException(404, "That scan's quality was not judged.")
        return Response(svg(kind, quality), media_type="image/svg+xml")

    app.include_router(guarded)
    return app
