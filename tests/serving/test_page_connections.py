"""Clients that connect to the operator's page and say nothing."""

import socket
from contextlib import ExitStack
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

from scantrial.serving.page_connections import MAX_CONNECTIONS


def connect(server):
    return socket.create_connection(("127.0.0.1", urlsplit(server.page).port), timeout=30)


def test_the_page_answers_however_many_connections_are_idle(serving):
    with serving() as server, ExitStack() as stack:
        idle = [stack.enter_context(connect(server)) for _ in range(MAX_CONNECTIONS + 20)]
        with build_opener(ProxyHandler({})).open(f"{server.page}health", timeout=30) as reply:
            assert reply.status == 200
        assert idle[0].recv(1) == b""


def test_an_unfinished_request_is_closed_after_the_idle_limit(serving):
    with serving(idle_s=0.2) as server, connect(server) as link:
        link.sendall(b"GET /hea")
        assert link.recv(1) == b""
