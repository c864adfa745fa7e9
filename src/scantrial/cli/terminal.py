"""The printing that several commands share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import BaseModel


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print aligned columns, which are never wrapped or cut."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def print_json(result: BaseModel) -> None:
    print(result.model_dump_json(indent=1))


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"\nNote: {note}")


def print_page_address(url: str) -> None:
    print(f"Open {url} in a browser. Ctrl-C stops; no answer is lost.", flush=True)


def format_value(value: object) -> str:
    """Return a table's cell. A tuple is a size, such as "96 x 96", and a list has commas."""
    if value is None:
        return ""
    if isinstance(value, tuple):
        return " x ".join(map(format_value, value))
    if isinstance(value, list):
        return ", ".join(map(format_value, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:g}" if isinstance(value, float) else str(value)


@contextmanager
def stop_on_ctrl_c() -> Iterator[None]:
    """Treat Ctrl-C as the normal way to stop a server."""
    try:
        yield
    except KeyboardInterrupt:
        print("Stopped. The same command carries on.")
