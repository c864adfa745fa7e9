"""The rating page's server. It reads the booklet, the pictures and the answers, and no key."""

import logging
import socket
import threading
from collections.abc import Awaitable, Callable
from importlib import resources
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import BaseModel, StrictInt, StringConstraints

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike, owning
from scantrial.rating.answers import AnswerStore, rater_id
from scantrial.rating.booklet import Booklet, Question, picture_path

LOOPBACK = "127.0.0.1"
Saved = Callable[[int], object]
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; img-src 'self' data:; connect-src 'self'; style-src 'unsafe-inline'; "
        "script-src 'unsafe-inline'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",  # another site's <img> sends no Origin
    "X-Content-Type-Options": "nosniff",
}


class Rater(BaseModel):
    rater: Annotated[
        str, StringConstraints(strip_whitespace=True, max_length=80, pattern=r"^\P{Cc}+$")
    ]


class Reply(Rater):
    item: str
    question: str
    value: StrictInt


class ShownItem(BaseModel):
    id: str
    pictures: list[str]
    answers: dict[str, int]


class Sitting(BaseModel):
    """All that the page is told."""

    title: str
    rater: str
    questions: list[Question]
    items: list[ShownItem]
    captions: list[str]


def rating_app(folder: Path, host: str = LOOPBACK, saved: Saved | None = None) -> FastAPI:
    """The web application for a folder's booklet, which answers only under the name `host`."""
    store = AnswerStore(folder)
    booklet = store.booklet
    pictures = {t: picture_path(folder, t) for item in booklet.items for t in item.pictures}
    # Damage should stop the organiser now, not a rater halfway through.
    store.sheets()
    if missing := next((path for path in pictures.values() if not path.is_file()), None):
        raise InputError(f"{missing} is missing. Copy the whole folder again.")
    page = (resources.files("scantrial.rating") / "templates" / "rate.html").read_text("utf-8")

    app, one_at_a_time = FastAPI(openapi_url=None), threading.Lock()
    _refuse_other_sites(app, host)

    @app.exception_handler(InputError)
    @app.exception_handler(OSError)
    def storage_failed(request: Request, error: Exception) -> Response:
        logging.getLogger(__name__).error("Error: %s", error)
        # The cause names files, so it goes to the organiser's terminal only.
        return JSONResponse(
            {"detail": "The study's files cannot be used. Tell its organiser."}, 500
        )

    @app.get("/")
    def index() -> Response:
        return HTMLResponse(page)

    @app.get("/pictures/{token}")
    def picture(token: str) -> Response:
        if token not in pictures:
            raise HTTPException(404, "There is no such picture. Reload the page.")
        # Not a FileResponse, whose date and ETag would say when the file was made.
        return Response(pictures[token].read_bytes(), media_type="image/png")

    @app.post("/sitting")
    def sitting(who: Rater) -> Sitting:
        sheet, items = store.sheet(who.rater), []
        for item in booklet.order(rater_id(who.rater)):
            given = {name: answer.value for name, answer in sheet.answers.get(item.id, {}).items()}
            items.append(ShownItem(id=item.id, pictures=item.pictures, answers=given))
        return Sitting(
            title=booklet.title,
            rater=sheet.rater,
            questions=booklet.questions,
            items=items,
            captions=booklet.captions,
        )

    @app.post("/answer", status_code=204)
    def answer(reply: Reply) -> None:
        if not store.offers(reply.item, reply.question, reply.value):
            raise HTTPException(409, "That answer does not belong to this study. Reload the page.")
        with one_at_a_time:
            store.record(reply.rater, reply.item, reply.question, reply.value)
            if saved:
                saved(reply.value)

    return app


def _refuse_other_sites(app: FastAPI, host: str) -> None:
    """A site that points its own name here shows in Host; one that posts here, in Origin."""
    local = [LOOPBACK, "localhost"]
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=local if host in local else [host])

    @app.middleware("http")
    async def same_origin(
        request: Request, proceed: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        if request.headers.get("origin") in (None, f"http://{request.headers.get('host')}"):
            response = await proceed(request)
        else:
            response = JSONResponse({"detail": "Other sites may not use this page."}, 403)
        response.headers.update(_HEADERS)
        return response


def serve_rating(
    folder: PathLike,
    *,
    host: str = LOOPBACK,
    port: int = 8765,
    ready: Callable[[str], object] = print,
    saved: Saved | None = None,
) -> None:
    """Serve a folder's rating page until interrupted.

    Args:
        host: the name or IPv4 address that raters will type. There is no login, so any but
            loopback shows the pictures to everyone who can reach it.
        port: 0 takes any free one.
        ready: called with the page's address, once that can be opened.
        saved: called with each answer's value, once that is stored.
    """
    path, host = Path(folder), host.strip().lower()
    app = rating_app(path, host, saved)
    with owning(path, Booklet.KIND, force=True), _listening(host, port) as listener:
        ready(f"http://{host}:{listener.getsockname()[1]}/")
        config = uvicorn.Config(app, log_level="warning", access_log=False, ws="none")
        uvicorn.Server(config).run([listener])


def _listening(host: str, port: int) -> socket.socket:
    try:
        address = socket.gethostbyname(host)
        if address == "0.0.0.0":
            raise InputError(
                f"--host '{host}' does not say which name to answer to. "
                "Give the name or address of this computer that raters will type."
            )
        return socket.create_server((address, port))
    except (OSError, OverflowError, UnicodeError) as error:
        raise InputError(
            f"Cannot serve on {host}, port {port} ({error}). "
            "Choose another --port, or a --host that is this computer's own."
        ) from None
