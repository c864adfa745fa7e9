"""Bringing what an earlier release stored up to today's formats, as it is loaded.

No other module knows the old formats. A version that only lacks keys with defaults needs no entry.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

Json = dict[str, Any]
TensorT = TypeVar("TensorT")


def migrate(kind: str, content: Json) -> Json:
    """Return a stored document of this kind in today's format."""
    if kind == "model" and content["version"] < 4:
        return content | {
            "acquisition": _protocol(content["acquisition"]),
            "targets": _targets(content),
            **{part: _network(content.get(part)) for part in ("reader", "reconstruction")},
        }
    return content


def migrate_weights(weights: Mapping[str, TensorT]) -> dict[str, TensorT]:
    """Before version 4, a reader's weights had no prefix, and the detector's had another."""

    def rename(name: str) -> str:
        part, _, rest = name.partition(".")
        if part == "familiarity":
            return f"detector.{rest}"
        return name if part in ("reader", "reconstruction", "detector") else f"reader.{name}"

    return {rename(name): tensor for name, tensor in weights.items()}


def _protocol(acquisition: Json) -> Json:
    """Before version 4, further contrasts or a cine's later frames were a list beside the first."""
    if coils := acquisition.get("coils"):  # Simulated coils were a ring, and not a helmet.
        acquisition = acquisition | {"coils": coils | {"layout": "ring"}}
    images = [acquisition, *acquisition.get("others", [])]
    if acquisition.get("phases"):
        lines, contrasts = [[image["lines"] for image in images]], [acquisition.get("contrast")]
        return acquisition | {"lines": lines, "contrasts": contrasts, "frame": None}
    lines = [[image["lines"]] for image in images]
    return acquisition | {"lines": lines, "contrasts": [image.get("contrast") for image in images]}


def _network(settings: Json | None) -> Json | None:
    """Before version 4, `kmae` was the paper's plain form at a smaller size, which is stored."""
    if settings and settings.get("kind") == "kmae":
        return settings | {"kind": "kmae-paper"}
    return settings


def _targets(card: Json) -> list[Json]:
    """Before version 4, each kind of target had a list of its own."""
    targets: list[Json] = []
    first_logit = 0
    for output in [*card["outputs"], *card.get("measures", [])]:
        head = output.get("head", {"kind": "binary", "width": 1})
        place = {"settings": output["finding"], "column": len(targets), "first_logit": first_logit}
        targets.append(output | head | place)
        first_logit += head["width"]
        # That was the threshold of a model that had no healthy patient to choose one from.
        if output.get("patient_threshold") == 0.5:
            targets[-1]["patient_threshold"] = None
    if regions := card.get("outlines"):
        place = {"settings": regions[0], "column": len(targets), "level": "slice"}
        targets.append({"kind": "mask", "regions": regions} | place)
    return targets
