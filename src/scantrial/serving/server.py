"""The server beside the scanner: MRD on one port, the operator's page on another."""

import ipaddress
import logging
import secrets
import socket
import socketserver
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import uvicorn

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike, owning
from scantrial.base.settings import validated
from scantrial.base.version import VERSION
from scantrial.data.formats import mrd
from scantrial.models.model import Model
from scantrial.quality.model import QualityModel
from scantrial.serving.assessment import Assessor
from scantrial.serving.limits import LOOPBACK, PORT, Limits
from scantrial.serving.logs import log_fault
from scantrial.serving.page import operator_app
from scantrial.serving.page_connections import bounded_http
from scantrial.serving.result import Result
from scantrial.serving.session import converse
from scantrial.serving.store import Store
from scantrial.serving.watching import Watcher

Network = ipaddress.IPv4Network
_log = logging.getLogger(__name__)


class Server:
    """Serves for as long as its `with` block lasts. `port` and `page` then say where.

    Args:
        model: without one, it is a quality gate alone.
        out: the folder that keeps the results.
        host: this computer's name or IPv4 address. Any but loopback needs `allow`.
        port, page_port: 0 takes any free one. The page's default is the port after MRD's.
        allow: the addresses or networks that may send scans. The page then needs a token.
        watch: a folder whose new DICOM series and raw files are assessed too.
        quality_model, ruler: their folders, in place of the shipped ones.
        trajectory_units: of trajectories whose header names none.
        limits: any of `scan_mb`, `connections`, `idle_s`, `session_s` and `settle_s`.
    """

    def __init__(
        self,
        model: Model | PathLike | None = None,
        *,
        out: PathLike = "runs/server",
        host: str = LOOPBACK,
        port: int = PORT,
        page_port: int | None = None,
        allow: Sequence[str] = (),
        watch: PathLike | None = None,
        quality_model: PathLike | None = None,
        ruler: PathLike | None = None,
        trajectory_units: str | None = None,
        **limits: float,
    ) -> None:
        self.host, self.port, self.page = host.strip().lower(), port, ""
        self._page_port = (port and port + 1) if page_port is None else page_port
        self._allowed = _networks([allow] if isinstance(allow, str) else allow)
        self._address = _own_address(self.host, bool(self._allowed))
        self._out, self._watch = Path(out), None if watch is None else Path(watch)
        if self._watch and not self._watch.is_dir():
            raise InputError(f"{watch} is not a folder. Give --watch the one that scans go to.")
        checked = validated(Limits, dict(limits), "The server's limits")
        loaded = model if model is None or isinstance(model, Model) else Model.load(model)
        if loaded and loaded.card.quality and (quality_model or ruler):
            raise InputError(
                "This model's scans are judged against its own record, by the shipped quality "
                "model. Leave out --quality-model and --ruler."
            )
        gate = QualityModel.load(quality_model, ruler)
        self._assessor = Assessor(loaded, gate, checked, trajectory_units)
        self._stop = threading.Event()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            scans = stack.enter_context(self._listening(self.port, "--port"))
            pages = stack.enter_context(self._listening(self._page_port, "--page-port"))
            stack.enter_context(owning(self._out, "server", force=True))
            self._store = store = Store(self._out)
            stack.callback(store.close)
            token = _token(self._out) if self._allowed else None
            self.port = scans.getsockname()[1]
            self.page = f"http://{self.host}:{pages.getsockname()[1]}/"
            self.page += f"?token={token}" if token else ""

            def start(run: Callable[[], object], stop: Callable[[], object]) -> None:
                (thread := threading.Thread(target=run, daemon=True)).start()
                stack.callback(thread.join)
                stack.callback(stop)

            self._stop.clear()
            self._watcher = watcher = self._watch and Watcher(self._watch, self._assessor, store)
            if watcher:
                start(lambda: watcher.run(self._stop), self._stop.set)
            self._door = door = _Door(scans, self._allowed, self._assessor, store)
            start(lambda: door.serve_forever(0.1), door.close)
            app = operator_app(store, self.health, self.host, token)
            quiet: dict[str, Any] = {"log_config": None, "log_level": "error", "access_log": False}
            http = bounded_http(self._assessor.limits.idle_s)
            web = uvicorn.Server(
                uvicorn.Config(app, http=http, ws="none", timeout_graceful_shutdown=2, **quiet)
            )
            start(lambda: web.run([pages]), lambda: setattr(web, "should_exit", True))
            self._running = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._running.close()

    def wait(self) -> None:
        """Until interrupted, or until another thread leaves the `with` block."""
        while not self._stop.wait(1):  # a wait with no end is deaf to Ctrl-C on Windows
            pass

    def results(self, count: int = 100) -> list[Result]:
        """The newest first."""
        return self._store.recent(count)

    def health(self) -> dict[str, object]:
        faults = {
            "Results cannot be stored.": self._store.failing,
            "The watched folder cannot be read.": self._watcher and self._watcher.failing,
        }
        problems = [words for words, present in faults.items() if present]
        return {
            "status": "failing" if problems else "ok",
            "problems": problems,
            "scantrial": VERSION,
            "model": self._assessor.name,
            "model_version": self._assessor.version,
            "connections": len(self._door.clients),
        }

    def _listening(self, port: int, option: str) -> socket.socket:
        try:
            return socket.create_server((self._address, port))
        except (OSError, OverflowError) as error:
            raise InputError(
                f"Cannot listen on {self.host}, port {port} ({error}). Choose another {option}, "
                "and check that --host is this computer."
            ) from None


class _Door(socketserver.ThreadingMixIn, socketserver.BaseServer):
    """Lets in the allowed clients, up to the limit, and gives each a thread."""

    def __init__(
        self, listener: socket.socket, allowed: list[Network], assessor: Assessor, store: Store
    ) -> None:
        super().__init__(listener.getsockname(), socketserver.BaseRequestHandler)
        self.clients: dict[socket.socket, str] = {}
        self.socket = listener
        self._allowed, self._assessor, self._store = allowed, assessor, store

    def fileno(self) -> int:
        return self.socket.fileno()

    def get_request(self) -> tuple[Any, Any]:
        return self.socket.accept()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        address, most = client_address[0], self._assessor.limits.connections
        if self._allowed and not any(ipaddress.ip_address(address) in n for n in self._allowed):
            _log.warning("Refused %s, which --allow does not list.", address)
            return False
        counts = Counter(list(self.clients.values()))
        if counts[address] >= most or counts.total() >= 2 * most:
            _log.warning("Refused %s: too many connections.", address)
            words = b"ERROR The server is at its limit of connections. Try again."
            with suppress(OSError):
                request.sendall(bytes(mrd.Text(mrd.TEXT, words)) + mrd.CLOSING)
            return False
        self.clients[request] = address
        return True

    def finish_request(self, request: Any, client_address: Any) -> None:
        converse(request, self._assessor, self._store)

    def close_request(self, request: Any) -> None:
        self.clients.pop(request, None)
        request.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if error := sys.exception():
            log_fault(error)

    def close(self) -> None:
        """Scans that are still arriving end as incomplete."""
        self.shutdown()
        for connection in list(self.clients):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()


def _networks(allow: Sequence[str]) -> list[Network]:
    try:
        typed = [own for text in allow for own in text.replace(",", " ").split()]
        networks = [Network(own, strict=False) for own in typed]
    except ValueError as error:
        raise InputError(
            f"--allow takes IPv4 addresses or networks, as 192.168.2.1 or 10.0.0.0/24 ({error})."
        ) from None
    if any(network.prefixlen < 8 for network in networks):
        raise InputError("--allow would let in much of the internet. List the scanners' addresses.")
    return networks


def _own_address(host: str, has_list: bool) -> str:
    try:
        address = ipaddress.ip_address(socket.gethostbyname(host))
    except (OSError, UnicodeError):
        raise InputError(
            f"--host '{host}' is unknown. Give this computer's name or IPv4 address."
        ) from None
    if address.is_unspecified:
        raise InputError(
            f"--host '{host}' would listen on every network. Give this computer's address on the "
            "scanner's."
        )
    if not (address.is_loopback or has_list):
        raise InputError(
            f"MRD has no authentication, so --host {host} needs --allow with the address of each "
            "scanner that may connect."
        )
    return str(address)


def _token(folder: Path) -> str:
    """Kept, so that the operator's bookmark outlives a restart."""
    path = folder / "token"
    path.touch(mode=0o600)
    if not path.read_text().strip():
        path.write_text(secrets.token_urlsafe(24))
    return path.read_text().strip()
