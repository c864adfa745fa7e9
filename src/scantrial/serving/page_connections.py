"""Keeps idle connections from using up the operator's page."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 128


def make_bounded_http(idle_s: float) -> type[asyncio.Protocol]:
    """Return an HTTP protocol for uvicorn that always has room for a new connection.

    uvicorn's own limit refuses the newcomer, and its timeout starts only after a first answer, so
    silent clients could shut out the operator. Here the connection that has been silent longest
    makes way.

    Args:
        idle_s: any connection that is silent for this long is closed.
    """
    timeouts: dict[asyncio.Transport, asyncio.TimerHandle] = {}  # the longest silent comes first

    def forget(transport: asyncio.Transport) -> None:
        if timeout := timeouts.pop(transport, None):
            timeout.cancel()

    def restart_timeout(transport: asyncio.Transport) -> None:
        forget(transport)
        timeouts[transport] = asyncio.get_running_loop().call_later(idle_s, transport.abort)

    class BoundedProtocol(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            if len(timeouts) >= MAX_CONNECTIONS:
                longest_silent = next(iter(timeouts))
                forget(longest_silent)
                longest_silent.abort()
            restart_timeout(transport)

        def data_received(self, data: bytes) -> None:
            restart_timeout(self.transport)
            super().data_received(data)

        def connection_lost(self, exc: Exception | None) -> None:
            forget(self.transport)
            super().connection_lost(exc)

    return BoundedProtocol
