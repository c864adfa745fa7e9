"""The rating page's server. It never reads the key that unblinds the pictures."""

import logging
import socket
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

import jinja2
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import BaseModel, StrictInt, StringConstraints

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike, lock_output_folder
from scantrial.rating.answers import MAX_MARKS, AnswerStore, LesionMark
from scantrial.rating.names import are_alike, rater_id
from scantrial.rating.questionnaire import (
    STACK_WHITE,
    Question,
    Questionnaire,
    Stack,
    open_stack,
    picture_path,
)

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8765
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; img-src 'self' data:; connect-src 'self'; style-src 'unsafe-inline'; "
        "script-src 'unsafe-inline'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",  # Another site's <img> sends no Origin.
    "X-Content-Type-Options": "nosniff",
}


class RaterRequest(BaseModel):
    """A request from the page. The name holds no control characters."""

    rater: Annotated[
        str, StringConstraints(strip_whitespace=True, max_length=80, pattern=r"^\P{Cc}+$")
    ]


class AnswerRequest(RaterRequest):
    item: str
    question: str
    value: StrictInt


class MarksRequest(RaterRequest):
    item: str
    marks: list[LesionMark]


class Namesake(BaseModel):
    """An earlier rater whose name is like a newcomer's.

    Attributes:
        answered: how many items they have answered.
        shares_sheet: whether the two names are too alike to be two people's.
    """

    name: str
    answered: int
    shares_sheet: bool


class ShownItem(BaseModel):
    """An item without its group, and the rater's answers to it so far."""

    id: str
    pictures: list[str]
    stack: Stack | None
    sides: str | None
    session: int
    answers: dict[str, int]
    marks: list[LesionMark]


class Sitting(BaseModel):
    """All that the page is told when a rater starts or resumes."""

    title: str
    rater: str
    status: str
    questions: list[Question]
    items: list[ShownItem]
    captions: list[str]
    marking: bool


def create_rating_app(
    store: AnswerStore, host: str = LOOPBACK, saved: Callable[[int], object] | None = None
) -> FastAPI:
    """Return the application for a store's questionnaire. It answers only to the name `host`."""
    # Damage should stop the organiser now, and not a rater halfway through.
    store.read_sheets()
    app = FastAPI(openapi_url=None)
    refuse_other_sites(app, host)
    _add_page(app, store)
    _add_answers(app, store, saved)

    @app.exception_handler(InputError)
    @app.exception_handler(OSError)
    def report_storage_error(request: Request, error: Exception) -> Response:
        logging.getLogger(__name__).error("Error: %s", error)
        # The cause names files, so it goes to the organiser's terminal only.
        return JSONResponse(
            {"detail": "The study's files cannot be used. Tell its organiser."}, 500
        )

    return app


def _add_page(app: FastAPI, store: AnswerStore) -> None:
    """Add the routes of the page and of what it shows."""
    folder, items = store.folder, store.questionnaire.items
    pictures = {token: picture_path(folder, token) for item in items for token in item.pictures}
    stacks = {item.stack.token: item.stack for item in items if item.stack}
    for path in pictures.values():
        if not path.is_file():
            raise InputError(f"{path} is missing. Copy the whole folder again.")
    for stack in stacks.values():
        open_stack(folder, stack)
    templates = jinja2.Environment(loader=jinja2.PackageLoader("scantrial.rating"), autoescape=True)
    page = templates.get_template("rate.html").render(is_shared=store.is_shared, white=STACK_WHITE)

    @app.get("/")
    def get_page() -> Response:
        return HTMLResponse(page)

    @app.get("/pictures/{token}")
    def get_picture(token: str) -> Response:
        if token not in pictures:
            raise HTTPException(404, "There is no such picture. Reload the page.")
        # A FileResponse's date and ETag would reveal when the file was written.
        return Response(pictures[token].read_bytes(), media_type="image/png")

    @app.get("/stacks/{token}")
    def get_stack(token: str) -> Response:
        if token not in stacks:
            raise HTTPException(404, "There is no such picture. Reload the page.")
        pixels = open_stack(folder, stacks[token])
        return Response(pixels.tobytes(), media_type="application/octet-stream")


def _add_answers(app: FastAPI, store: AnswerStore, saved: Callable[[int], object] | None) -> None:
    """Add the routes by which a rater starts, answers and marks."""
    questionnaire, lock = store.questionnaire, threading.Lock()
    started: set[str] = set()  # Someone who has yet to answer has no sheet, and still has a name.

    def check_name(rater: str) -> None:
        if store.read_sheet(rater).rater != rater:
            raise HTTPException(409, "Another rater has nearly your name. Choose 'Change rater'.")

    @app.post("/namesakes")
    def list_namesakes(request: RaterRequest) -> list[Namesake]:
        with lock:
            answered = {sheet.rater: len(sheet.answers) for sheet in store.read_sheets()}
            with_sheets = set(map(rater_id, answered))
            answered |= {name: 0 for name in sorted(started) if rater_id(name) not in with_sheets}
        if request.rater in answered:
            return []
        return [
            Namesake(name=name, answered=n, shares_sheet=rater_id(name) == rater_id(request.rater))
            for name, n in answered.items()
            if are_alike(name, request.rater)
        ]

    @app.post("/sitting")
    def start_sitting(request: RaterRequest) -> Sitting:
        with lock:
            check_name(request.rater)
            sheet = store.read_sheet(request.rater)
            started.add(sheet.rater)
        items = [
            ShownItem(
                **item.model_dump(exclude={"group"}),
                answers=sheet.values_of(item.id),
                marks=sheet.marks.get(item.id, []),
            )
            for item in questionnaire.order(rater_id(request.rater))
        ]
        return Sitting(
            title=questionnaire.title,
            rater=sheet.rater,
            status=store.describe(),
            questions=questionnaire.questions,
            items=items,
            captions=questionnaire.captions,
            marking=questionnaire.marking,
        )

    @app.post("/answer", status_code=204)
    def record_answer(answer: AnswerRequest) -> None:
        if not store.is_valid(answer.item, answer.question, answer.value):
            raise HTTPException(409, "That answer does not belong to this study. Reload the page.")
        with lock:
            check_name(answer.rater)
            store.record(answer.rater, answer.item, answer.question, answer.value)
            if saved:
                saved(answer.value)

    @app.post("/marks", status_code=204)
    def record_marks(request: MarksRequest) -> None:
        if not store.can_mark(request.item, request.marks):
            raise HTTPException(409, f"Marks must lie in the picture, and be at most {MAX_MARKS}.")
        with lock:
            check_name(request.rater)
            store.record_marks(request.rater, request.item, request.marks)


def refuse_other_sites(app: FastAPI, host: str) -> None:
    """Stop other web sites from reading or posting through the user's browser.

    A site that points its name at this computer shows in the Host header, and one that posts here
    shows in the Origin header.
    """
    local_names = [LOOPBACK, "localhost"]
    allowed_hosts = local_names if host in local_names else [host]
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts)

    @app.middleware("http")
    async def check_origin(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        if request.headers.get("origin") in (None, f"http://{request.headers.get('host')}"):
            response = await call_next(request)
        else:
            response = JSONResponse({"detail": "Other sites may not use this page."}, 403)
        response.headers.update(_HEADERS)
        return response


def serve_rating(
    folder: PathLike,
    *,
    host: str = LOOPBACK,
    port: int = DEFAULT_PORT,
    ready: Callable[[str], object] = print,
    saved: Callable[[int], object] | None = None,
) -> None:
    """Serve a folder's rating page until interrupted.

    Args:
        folder: a folder from `prepare_rating` or `prepare_detection`.
        host: the name or IPv4 address that raters will type. There is no login, so any address
            but loopback shows the pictures to everyone who can reach it.
        port: the port to listen on. 0 takes any free one.
        ready: is called with the page's address, once that can be opened.
        saved: is called with each answer's value, once that is stored.

    Example:
        >>> serve_rating("ratings/mine")  # doctest: +SKIP
        http://127.0.0.1:8765/
    """
    serve_store(AnswerStore(Path(folder)), host, port, ready, saved)


def serve_store(
    store: AnswerStore,
    host: str,
    port: int,
    ready: Callable[[str], object],
    saved: Callable[[int], object] | None = None,
) -> None:
    """Serve the page for any store of answers. The other arguments are those of `serve_rating`."""
    host = host.strip().lower()
    app = create_rating_app(store, host, saved)
    with (
        lock_output_folder(store.folder, Questionnaire.KIND, force=True),
        _open_listener(host, port) as listener,
    ):
        ready(f"http://{host}:{listener.getsockname()[1]}/")
        config = uvicorn.Config(app, log_level="warning", access_log=False, ws="none")
        uvicorn.Server(config).run([listener])


def _open_listener(host: str, port: int) -> socket.socket:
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
            "Choose another --port, or a --host that names this computer."
        ) from None
