"""What a case reports, and how it is timed."""

import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Result:
    """One comparison of scantrial with a peer that does the same work.

    Attributes:
        target: the least `ratio` that the project aims for.
        note: the size of the problem, and how the two compare in accuracy.
    """

    case: str
    peer: str
    seconds: float
    peer_seconds: float
    target: float
    note: str

    @property
    def ratio(self) -> float:
        """How many times as fast as its peer scantrial is."""
        return self.peer_seconds / self.seconds

    def __str__(self) -> str:
        return (
            f"{self.case}: {self.ratio:.1f}x {self.peer} (target {self.target}x); "
            f"{self.seconds:.3g} s against {self.peer_seconds:.3g} s; {self.note}"
        )


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the seconds that one call takes, and what it returns."""
    start = time.perf_counter()
    result = function()
    if torch.cuda.is_initialized():  # A GPU's work goes on after the call returns.
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def median_seconds(*functions: Callable[[], Any], repeats: int = 5) -> list[float]:
    """Return each function's median time after a warm-up. They take turns, to share any drift."""
    rounds = [[time_call(function)[0] for function in functions] for _ in range(repeats + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def products_share(function: Callable[[], Any]) -> float:
    """Return the share of a call's time in convolutions, matrix products and attention.

    A peer with the same network does the same ones, so they limit how much can be gained.
    """
    with torch.profiler.profile() as profile:
        seconds, _ = time_call(function)
    names = re.compile("convolution|mm$|attention")
    events = [event for event in profile.key_averages() if names.search(event.key)]
    return sum(event.self_cpu_time_total for event in events) / 1e6 / seconds


def take_step(optimiser: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    """Update the weights once, as a plain training loop does."""
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
