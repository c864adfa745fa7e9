"""What a case reports, and how it is timed."""

import statistics
import time
from dataclasses import dataclass

import torch


@dataclass
class Result:
    """`ratio` is the peer's time over ours. `note` says how their accuracy compares."""

    case: str
    peer: str
    seconds: float
    peer_seconds: float
    target: float
    note: str

    @property
    def ratio(self):
        return self.peer_seconds / self.seconds


def timed(function):
    """One call's seconds, and its result."""
    start = time.perf_counter()
    result = function()
    if torch.cuda.is_initialized():  # a GPU's work goes on after the call returns
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def median_seconds(*functions, repeats=5):
    """Each function's median time after a warm-up. They take turns, so drift hits all alike."""
    rounds = [[timed(function)[0] for function in functions] for _ in range(repeats + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
