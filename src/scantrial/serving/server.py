"""The server beside the scanner: MRD on one port, and the operator's page on another."""

import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

import uvicorn

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike, lock_output_folder
from scantrial.base.settings import validate_settings
from scantrial.base.version import VERSION
from scantrial.data.formats.played import PlayedReadouts
from scantrial.models.model import Model
from scantrial.quality.model import QualityModel
from scantrial.serving.assessment import Assessor
from scantrial.serving.limits import LOOPBACK, MRD_PORT, ServerLimits
from scantrial.serving.listener import MrdListener, parse_networks, resolve_host
from scantrial.serving.operator_page import build_operator_app
from scantrial.serving.page_connections import make_bounded_http
from scantrial.serving.result import Result
from scantrial.serving.session import run_session
from scantrial.serving.store import ResultStore
from scantrial.serving.watched_folder import FolderWatcher

_RETRY_S = 1  # between tries to store results that could not be written


class Server:
    """Assesses the scans that are sent to it, for as long as its `with` block lasts.

    Args:
        model: a model or its folder. Without one, the server is a quality gate alone.
        out: the folder that keeps the results.
        host: this computer's name or IPv4 address. Any but loopback needs `allow`.
        port: the port for MRD. 0 takes any free one.
        page_port: the port of the operator's page. By default it is the one after `port`.
        allow: the addresses or networks that may send scans. The page then needs a token.
        watch: a folder whose new DICOM series and raw files are assessed too.
        quality_model, ruler: folders to use in place of the shipped quality model and its ruler.
        trajectory_units: the units of a trajectory whose header names none.
        seq: the Pulseq file that all raw data were acquired with. Without it, raw data that lack
            their counters or their trajectory are read by the model's own sequence.
        thumbnails: whether to keep a small picture of each scan, for the operator's page.
        limits: any of `scan_mb`, `connections`, `idle_s`, `session_s` and `settle_s`.

    Attributes:
        port: within the block, the port that MRD is served on.
        page: within the block, the URL of the operator's page.

    Example:
        >>> with Server("runs/mine/models/short") as server:  # doctest: +SKIP
        ...     print(server.page)
        ...     server.wait()
    """

    def __init__(
        self,
        model: Model | PathLike | None = None,
        *,
        out: PathLike = "runs/server",
        host: str = LOOPBACK,
        port: int = MRD_PORT,
        page_port: int | None = None,
        allow: Sequence[str] = (),
        watch: PathLike | None = None,
        quality_model: PathLike | None = None,
        ruler: PathLike | None = None,
        trajectory_units: str | None = None,
        seq: PathLike | PlayedReadouts | None = None,
        thumbnails: bool = True,
        **limits: float,
    ) -> None:
        self.host = host.strip().lower()
        self.port = port
        self.page = ""
        if page_port is None:
            page_port = port + 1 if port else 0
        self._page_port = page_port
        self._allowed_networks = parse_networks(allow)
        self._address = resolve_host(self.host, has_allow_list=bool(self._allowed_networks))
        self._out = Path(out)
        self._keeps_thumbnails = thumbnails
        self._watched_folder = None if watch is None else Path(watch)
        if self._watched_folder and not self._watched_folder.is_dir():
            raise InputError(f"{watch} is not a folder. Give --watch the one that scans go to.")
        self._limits = validate_settings(ServerLimits, dict(limits), "The server's limits")

        if model is not None and not isinstance(model, Model):
            model = Model.load(model)
        if model and model.card.quality and (quality_model or ruler):
            raise InputError(
                "This model's scans are judged against its own record, by the shipped quality "
                "model. Leave out --quality-model and --ruler."
            )
        gate = QualityModel.load(quality_model, ruler)
        self._assessor = Assessor(model, gate, self._limits, trajectory_units, seq)
        self._watcher: FolderWatcher | None = None
        self._stop = threading.Event()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            mrd_socket = stack.enter_context(self._listen(self.port, "--port"))
            page_socket = stack.enter_context(self._listen(self._page_port, "--page-port"))
            stack.enter_context(lock_output_folder(self._out, "server", force=True))
            self._store = ResultStore(self._out, self._keeps_thumbnails)
            stack.callback(self._store.close)
            self._stop.clear()
            _start_thread(stack, self._retry_writes, self._stop.set)
            if self._watched_folder:
                self._watcher = FolderWatcher(self._watched_folder, self._assessor, self._store)
                _start_thread(stack, partial(self._watcher.run, self._stop), self._stop.set)
            self._start_mrd(stack, mrd_socket)
            self._start_page(stack, page_socket)
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._resources.close()

    def wait(self) -> None:
        """Block until Ctrl-C, or until another thread leaves the `with` block."""
        while not self._stop.wait(1):  # On Windows, Ctrl-C cannot interrupt an endless wait.
            pass

    def results(self, count: int = 100) -> list[Result]:
        """Return the last `count` results, the newest first."""
        return self._store.list_recent(count)

    def health(self) -> dict[str, object]:
        """Return what the page's `/health` gives: a `status` of "ok" or "failing", and details."""
        problems = []
        if count := self._store.unwritten_count:
            problems.append(
                f"Results cannot be stored. Until they can, {count} would be lost if the server "
                "stopped. Check the free space."
            )
        if self._store.is_unreadable:
            problems.append("Stored results cannot be read.")
        if self._watcher and self._watcher.is_failing:
            problems.append("The watched folder cannot be read.")
        return {
            "status": "failing" if problems else "ok",
            "problems": problems,
            "scantrial": VERSION,
            "model": self._assessor.model_name,
            "model_version": self._assessor.model_version,
            "connections": len(self._listener.clients),
        }

    def _retry_writes(self) -> None:
        while not self._stop.wait(_RETRY_S):
            self._store.flush()

    def _listen(self, port: int, option_name: str) -> socket.socket:
        try:
            return socket.create_server((self._address, port))
        except (OSError, OverflowError) as error:
            raise InputError(
                f"Cannot listen on {self.host}, port {port} ({error}). Choose another "
                f"{option_name}, and check that --host is this computer."
            ) from None

    def _start_mrd(self, stack: ExitStack, mrd_socket: socket.socket) -> None:
        self.port = mrd_socket.getsockname()[1]
        self._listener = MrdListener(
            mrd_socket,
            self._allowed_networks,
            self._limits.connections,
            partial(run_session, assessor=self._assessor, store=self._store),
        )
        serve = partial(self._listener.serve_forever, poll_interval=0.1)
        _start_thread(stack, serve, self._listener.close)

    def _start_page(self, stack: ExitStack, page_socket: socket.socket) -> None:
        token = _load_or_create_token(self._out) if self._allowed_networks else None
        query = f"?token={token}" if token else ""
        self.page = f"http://{self.host}:{page_socket.getsockname()[1]}/{query}"
        config = uvicorn.Config(
            build_operator_app(self._store, self.health, self.host, token),
            http=make_bounded_http(self._limits.idle_s),
            ws="none",
            timeout_graceful_shutdown=2,
            log_config=None,
            log_level="error",
            access_log=False,
        )
        web_server = uvicorn.Server(config)

        def stop() -> None:
            web_server.should_exit = True

        _start_thread(stack, partial(web_server.run, [page_socket]), stop)


def _start_thread(stack: ExitStack, run: Callable[[], object], stop: Callable[[], object]) -> None:
    """Call `run` in a new thread. Closing the stack calls `stop`, and waits for the thread."""
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    stack.callback(thread.join)
    stack.callback(stop)


def _load_or_create_token(folder: Path) -> str:
    """Return the page's token. It is kept in a file, so that a bookmark outlives a restart."""
    path = folder / "token"
    path.touch(mode=0o600)
    if not path.read_text().strip():
        path.write_text(secrets.token_urlsafe(24))
    return path.read_text().strip()
