"""One client's socket, under the server's time limits."""

import io
import selectors
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from scantrial.base.errors import InputError
from scantrial.serving.limits import ServerLimits

_MAX_DRAIN_S = 30  # how long a client's unread input is discarded for
_DRAIN_PAUSE_S = 2  # a pause in that input which ends the wait early


class ClientConnection(io.RawIOBase):
    """A readable stream from a client, which also sends to it.

    A separate thread does the sending, because a client may send a whole scan before it reads.
    """

    def __init__(self, client: socket.socket, limits: ServerLimits) -> None:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.settimeout(limits.idle_s)
        self._socket = client
        self._limits = limits
        self._deadline = time.monotonic() + limits.session_s
        self._writer = ThreadPoolExecutor(1)
        self._is_receiving = True
        self._is_lost = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        idle_s, session_s = self._limits.idle_s, self._limits.session_s
        remaining_s = self._deadline - time.monotonic()
        try:
            if remaining_s > 0:
                self._socket.settimeout(min(idle_s, remaining_s))
                return self._socket.recv_into(buffer)
        except TimeoutError:
            if idle_s < remaining_s:
                raise InputError(
                    f"The scan is incomplete: nothing came for {idle_s:g} s."
                ) from None
        except OSError:
            return 0
        raise InputError(f"The scan took longer than the limit of {session_s:g} s.")

    def send(self, content: bytes) -> None:
        """Queue bytes for the client, and return at once."""
        self._writer.submit(self._write, memoryview(content))

    def finish(self, has_unread_input: bool) -> None:
        """Deliver all that is queued, and end the stream to the client."""
        self._socket.settimeout(self._limits.idle_s)
        self._is_receiving = False
        self._writer.submit(self._socket.shutdown, socket.SHUT_WR)
        if has_unread_input:
            self._drain()
        self._writer.shutdown()

    def _write(self, content: memoryview) -> None:
        while content and not self._is_lost:
            may_retry = self._is_receiving  # A client that is still sending need not read yet.
            try:
                sent_bytes = self._socket.send(content)
                content = content[sent_bytes:]
            except TimeoutError:
                self._is_lost = not may_retry
            except OSError:
                self._is_lost = True
            if time.monotonic() > self._deadline + _MAX_DRAIN_S:
                self._is_lost = True

    def _drain(self) -> None:
        """Discard unread input. Closing on it would reset the connection and lose the replies."""
        deadline = time.monotonic() + _MAX_DRAIN_S
        with suppress(OSError), selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            while time.monotonic() < deadline and selector.select(_DRAIN_PAUSE_S):
                if not self._socket.recv(2**20):
                    break
