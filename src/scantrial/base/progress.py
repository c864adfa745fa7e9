"""Progress with time left, on standard error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console


class Progress:
    """A bar on a terminal, and elsewhere a line as each part begins. Silent unless `shown`."""

    def __init__(self, total: float = 1, shown: bool = False) -> None:
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TextColumn("{task.fields[left]}"),
            console=self._console,
            disable=not (shown and self._console.is_terminal),
            transient=True,
        )
        self._task = self._bar.add_task("", total=total, left="")
        self._total = total
        self._done = 0.0
        self._started = time.monotonic()

    @contextmanager
    def showing(self) -> Iterator["Progress"]:
        """Draw the bar for as long as the block runs."""
        with self._bar:
            yield self

    def begin(self, description: str) -> None:
        """Name the part that is starting."""
        self._bar.update(self._task, description=description)
        if self._bar.disable:
            self._console.print(f"{description}  {self._describe_time_left()}".rstrip())

    def advance(self, work: float = 1) -> None:
        """Count some of the total as done."""
        self._done += work
        self._bar.update(self._task, completed=self._done, left=self._describe_time_left())

    def _describe_time_left(self) -> str:
        if not self._done:
            return ""
        rate = self._done / (time.monotonic() - self._started)
        remaining_s = max(self._total - self._done, 0) / rate
        return f"about {format_duration(remaining_s)} left"


def format_duration(seconds: float) -> str:
    """Format a length of time in seconds, minutes or hours, whichever reads best."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
