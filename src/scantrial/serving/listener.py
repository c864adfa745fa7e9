"""Decides where the server listens and which clients it accepts, and gives each a thread."""

import logging
import socket
import socketserver
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from ipaddress import IPv4Network, ip_address
from typing import Any

from scantrial.base.errors import InputError
from scantrial.data.formats import mrd
from scantrial.serving.privacy import log_unexpected_error

_MIN_PREFIX_LENGTH = 8  # that of the largest private network, 10.0.0.0/8
_BUSY = mrd.Text(mrd.TEXT, b"ERROR The server is at its limit of connections. Try again.")
_log = logging.getLogger(__name__)


class MrdListener(socketserver.ThreadingMixIn, socketserver.BaseServer):
    """Accepts MRD connections on a socket that is already listening.

    Args:
        allowed_networks: where clients may connect from. If it is empty, any client may.
        max_connections: how many one address may have. All together may have twice as many.
        run_session: is called with each client's socket, in a new thread.

    Attributes:
        clients: the address of each connected client, by its socket.
    """

    def __init__(
        self,
        listening_socket: socket.socket,
        allowed_networks: Sequence[IPv4Network],
        max_connections: int,
        run_session: Callable[[socket.socket], None],
    ) -> None:
        super().__init__(listening_socket.getsockname(), socketserver.BaseRequestHandler)
        self.socket = listening_socket
        self.clients: dict[socket.socket, str] = {}
        self._allowed_networks = allowed_networks
        self._max_connections = max_connections
        self._run_session = run_session

    def close(self) -> None:
        """Stop accepting, and wait for the sessions. Scans still arriving end as incomplete."""
        self.shutdown()
        for client in list(self.clients):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
        self.server_close()

    # The remaining methods are the hooks of `socketserver`.

    def fileno(self) -> int:
        return self.socket.fileno()

    def get_request(self) -> tuple[Any, Any]:
        return self.socket.accept()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        address = client_address[0]
        is_listed = any(ip_address(address) in network for network in self._allowed_networks)
        if self._allowed_networks and not is_listed:
            _log.warning("Refused %s, which --allow does not list.", address)
            return False
        counts = Counter(list(self.clients.values()))  # a copy, as other threads remove clients
        if counts[address] >= self._max_connections or counts.total() >= 2 * self._max_connections:
            _log.warning("Refused %s: too many connections.", address)
            with suppress(OSError):
                request.sendall(bytes(_BUSY) + mrd.CLOSING)
            return False
        self.clients[request] = address
        return True

    def finish_request(self, request: Any, client_address: Any) -> None:
        self._run_session(request)

    def close_request(self, request: Any) -> None:
        self.clients.pop(request, None)
        request.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if error := sys.exception():
            log_unexpected_error(error)


def parse_networks(allow: str | Sequence[str]) -> list[IPv4Network]:
    """Return the networks of `--allow`. One entry may list several, with commas or spaces."""
    text = allow if isinstance(allow, str) else " ".join(allow)
    try:
        networks = [IPv4Network(entry, strict=False) for entry in text.replace(",", " ").split()]
    except ValueError as error:
        raise InputError(
            "--allow takes IPv4 addresses or networks, such as 192.168.2.1 or 10.0.0.0/24 "
            f"({error})."
        ) from None
    if any(network.prefixlen < _MIN_PREFIX_LENGTH for network in networks):
        raise InputError("--allow would let in much of the internet. List the scanners' addresses.")
    return networks


def resolve_host(host: str, has_allow_list: bool) -> str:
    """Return the IPv4 address to listen on. Raise if that would let unlisted computers connect."""
    try:
        address = ip_address(socket.gethostbyname(host))
    except (OSError, UnicodeError):
        raise InputError(
            f"--host '{host}' is unknown. Give this computer's name or IPv4 address."
        ) from None
    if address.is_unspecified:
        raise InputError(
            f"--host '{host}' would listen on every network. Give this computer's address on the "
            "scanner's network."
        )
    if not (address.is_loopback or has_allow_list):
        raise InputError(
            f"MRD has no authentication, so --host {host} needs --allow with the address of each "
            "scanner that may connect."
        )
    return str(address)
