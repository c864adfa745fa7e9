"""A stage's training, shared between this process and helpers on the same machine."""

import os
import socket
import tempfile
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from scantrial.base.errors import InputError
from scantrial.base.worker import Worker
from scantrial.learning.sharing import joined
from scantrial.trial.resources import Resources, gpus
from scantrial.trial.stage import Stage

SHARED_KINDS = ("pretrain", "train", "retrain", "design", "network")


def train_together(
    stage: Stage, remake: Callable[[], Stage], resources: Resources, log: Path
) -> None:
    """Store a stage. Each helper gets it from `remake`, and leaves any error beside `log`."""
    size, visible = resources.devices, gpus()
    if 0 < len(visible) < size:
        raise InputError(f"devices is {size}, and the job has {len(visible)} GPUs. Ask for more.")
    # They talk over loopback alone, which is a machine's first interface.
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, socket.if_indextoname(1))
    with ExitStack() as stack:
        meeting = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "meeting"
        helpers = []
        for rank in range(1, size):
            turned = {"CUDA_VISIBLE_DEVICES": ",".join(visible[rank:] + visible[:rank])}
            helpers.append(stack.enter_context(closing(Worker(resources.variables() | turned))))
            helpers[-1].send(remake)  # first, so that nobody waits for one that cannot start
        if not all(helper.wait() for helper in helpers):
            raise RuntimeError("a helper process did not start")
        for rank, helper in enumerate(helpers, start=1):
            helper.send(partial(_help, remake, rank, size, meeting, log))
        with joined(0, size, meeting):
            stage.result()


def _help(remake: Callable[[], Stage], rank: int, size: int, meeting: Path, log: Path) -> None:
    try:
        stage = remake()
        with joined(rank, size, meeting):
            stage.compute(stage)
    except Exception:
        with suppress(OSError):
            log.with_suffix(f".{rank}.log").write_text(traceback.format_exc(), encoding="utf-8")
        os._exit(1)  # which the others notice
