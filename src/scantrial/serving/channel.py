"""One client's socket, under the limits on time."""

import io
import selectors
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from scantrial.base.errors import InputError
from scantrial.serving.limits import Limits

_QUIET_S, _DRAIN_S = 2, 30


class Channel(io.RawIOBase):
    """Replies are written by a thread of their own, as a client may send all before it reads."""

    def __init__(self, connection: socket.socket, limits: Limits) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(limits.idle_s)
        self._socket, self._limits = connection, limits
        self._deadline = time.monotonic() + limits.session_s
        self._writer = ThreadPoolExecutor(1)
        self._listening, self._lost = True, False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        idle_s, left_s = self._limits.idle_s, self._deadline - time.monotonic()
        try:
            if left_s > 0:
                self._socket.settimeout(min(idle_s, left_s))
                return self._socket.recv_into(buffer)
        except TimeoutError:
            if idle_s < left_s:
                raise InputError(f"it is incomplete: nothing came for {idle_s:g} s.") from None
        except OSError:
            return 0
        raise InputError(f"it took longer than the limit of {self._limits.session_s:g} s.")

    def send(self, content: bytes) -> None:
        self._writer.submit(self._write, memoryview(content))

    def _write(self, content: memoryview) -> None:
        while content and not self._lost:
            patient = self._listening
            try:
                content = content[self._socket.send(content) :]
            except OSError as error:
                self._lost = not (isinstance(error, TimeoutError) and patient)
            self._lost |= time.monotonic() > self._deadline + _DRAIN_S

    def finish(self, heard_all: bool) -> None:
        """Deliver what is left. Closing on unread input would reset the connection and lose it."""
        self._socket.settimeout(self._limits.idle_s)
        self._listening = False
        self._writer.submit(self._socket.shutdown, socket.SHUT_WR)
        if not heard_all:
            until = time.monotonic() + _DRAIN_S
            with suppress(OSError), selectors.DefaultSelector() as selector:
                selector.register(self._socket, selectors.EVENT_READ)
                while time.monotonic() < until and selector.select(_QUIET_S):
                    if not self._socket.recv(2**20):
                        break
        self._writer.shutdown()
