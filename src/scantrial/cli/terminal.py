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


def print_contents(contents: BaseModel, json: bool) -> None:
    """Print what `scantrial.inspect` says of a scan or a cohort."""
    if json:
        print_json(contents)
        return
    fields = contents.model_dump()
    targets = fields.pop("targets", {})
    skipped = fields.pop("skipped", [])
    conflicts = fields.pop("conflicts", [])
    notes = fields.pop("notes", [])
    print_table(
        [
            (name.replace("_", " "), format_value(value))
            for name, value in fields.items()
            if value is not None
        ]
    )
    if targets:
        rows = [[name, *map(format_value, target.values())] for name, target in targets.items()]
        print()
        print_table([["target", "kind", "level", "known", "positive"], *rows])
    if skipped:
        print(f"\nSkipped {len(skipped)}:")
        for entry in skipped:
            print(f"  {entry['source']}: {entry['reason']}")
    if conflicts:
        print("\nDifferent patients share files. No study will run until that is corrected:")
        for conflict in conflicts:
            print(f"  {conflict}")
    print_notes(notes)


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
