"""Worker processes that never outlive the process that started them."""

import os
import signal
import threading
import time
from collections.abc import Mapping

import loky


def start_worker(variables: Mapping[str, str]) -> loky.ProcessPoolExecutor:
    """Return a pool of one process, with these additions to its environment.

    Unlike `multiprocessing`, loky does not run the user's script again in that process. Each worker
    has a pool to itself, so that one that is killed takes no other's work with it.
    """
    # loky takes a worker's growth for a leak, and would replace it at the cost of a new start.
    variables = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15", **variables}
    return loky.ProcessPoolExecutor(
        1, initializer=_follow_parent, initargs=(os.getpid(),), env=variables
    )


def _follow_parent(parent: int) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    # Ctrl-C reaches every process of a terminal, and is the parent's to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
