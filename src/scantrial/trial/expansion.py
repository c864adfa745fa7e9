"""Lists in an arm's table, each of which stands for one arm with each of its entries."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scantrial.base.settings import normalise_keys

MAX_ARMS = 200
# The keys of an arm that may hold a list, and within each, the keys of its own table that may.
_LISTS: dict[str, tuple[str, ...]] = {
    "protocol": (),
    "sampling": ("kind", "rate", "acceleration", "readouts", "shots", "retrain"),
    "scanner": ("snr",),
    "lesion_contrast": (),
    "coils": ("kind", "count"),
    "sequence": ("averages",),
    "reconstruction": (),
    "reader": ("kind", "backbone", "context"),
    "pooling": (),
}


def expanded(name: str, arm: Any) -> Iterator[tuple[str, Any]]:
    """The arms that this one stands for, named NAME+LABEL."""
    table = normalise_keys(arm) if isinstance(arm, dict) else {}
    for key, inner_keys in _LISTS.items():
        setting = table.get(key)
        inner = normalise_keys(setting) if isinstance(setting, dict) else {}
        listed = next((field for field in inner_keys if isinstance(inner.get(field), list)), None)
        entries = inner[listed] if listed else setting
        if isinstance(entries, list) and entries:
            labels = [label(listed or key, entry) for entry in entries]
            if len(set(labels)) < len(labels):
                labels = [f"{suffix}-{number}" for number, suffix in enumerate(labels, start=1)]
            for suffix, entry in zip(labels, entries, strict=True):
                value = inner | {listed: entry} if listed else entry
                yield from expanded(f"{name}+{suffix}", table | {key: value})
            return
    yield name, arm


def label(key: str, entry: Any) -> str:
    """A word for one value of a key, fit for an arm's name."""
    if isinstance(entry, dict):
        table = normalise_keys(entry)
        entry = table.get("kind") or table.get("name") or table.get("preset") or key
    if isinstance(entry, bool):
        return key if entry else f"no-{key}"
    if isinstance(entry, int | float):
        return f"{100 * entry:g}" if key in ("rate", "lesion_contrast") else f"{entry:g}"
    return re.sub(r"[^\w.+-]", "", Path(str(entry)).name, flags=re.ASCII).removesuffix(".toml")
