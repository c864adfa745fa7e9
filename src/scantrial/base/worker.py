"""Another Python process that calls functions for this one, and ends when this one does.

`multiprocessing` would run the user's script again in it, and leave it running after a kill. What
is pickled here only crosses the pipe between the two.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

import cloudpickle

# Ctrl-C reaches every process of a terminal, and is the parent's to act on.
_START = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from scantrial.base.worker import serve; serve()"
)


def python_path() -> str:
    """A PYTHONPATH under which another process imports what this one does."""
    return os.pathsep.join(map(os.path.abspath, sys.path))


class Worker:
    """`variables` are added to its environment."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": python_path(), **variables},
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, call: Callable[[], object]) -> None:
        """Have it begin a call, such as a `partial`, whose result is dropped."""
        assert self._process.stdin is not None
        with suppress(OSError):  # it has died, as `wait` will say
            pickle.dump(cloudpickle.dumps(call), self._process.stdin)
            self._process.stdin.flush()

    def wait(self) -> bool:
        """Wait for one call to end. False if the process ended with it."""
        assert self._process.stdout is not None
        if self._process.stdout.read(1):
            return True
        self._process.wait()
        return False

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        """End it, once no other thread is using it."""
        with suppress(OSError), self._process:
            self.kill()


def serve() -> None:
    """The worker's side."""
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # so that nothing printed is taken for a reply
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        try:
            with os.fdopen(os.dup(0), "rb") as requests:
                while True:
                    calls.put(pickle.load(requests))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        pickle.loads(calls.get())()
        replies.write(b".")
