"""The labels that a cohort stores, and the kinds of target that they make."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
import scipy  # which loads each of its parts on first use
from numpy.typing import NDArray
from pydantic import BaseModel

Value = float | str | None  # None is unknown, which is never the same as negative
ScanLabels = dict[str, Value | list[Value]]  # by target: the patient's value, or each slice's
Level = Literal["slice", "patient"]
Segmentation = NDArray[np.int16]  # (slices, frames, rows, columns); -1 where it is unknown
LESION = "lesion"
SHAM = "sham"  # names the boxes of a scan where a lesion was inserted with no contrast


class Box(NamedTuple):
    """A finding's bounding box, in pixels of the scan's image."""

    slice: int
    top: int
    left: int
    height: int
    width: int


class TargetSummary(BaseModel):
    """A target's kind and level, with how many of its values are known."""

    kind: Literal["binary", "class", "number"]
    level: Level
    known: int
    positives: int | None = None


def describe_targets(labels: Iterable[ScanLabels]) -> dict[str, TargetSummary]:
    """Work out each target's kind from its values in all scans."""
    values: dict[str, list[Value]] = {}
    levels: dict[str, Level] = {}
    for scan_labels in labels:
        for name, value in scan_labels.items():
            levels[name] = "slice" if isinstance(value, list) else "patient"
            values.setdefault(name, []).extend(value if isinstance(value, list) else [value])
    targets = {}
    for name, target_values in values.items():
        known = [value for value in target_values if value is not None]
        target = targets[name] = TargetSummary(kind="number", level=levels[name], known=len(known))
        if any(isinstance(value, str) for value in known):
            target.kind = "class"
        elif set(known) <= {0, 1}:
            target.kind, target.positives = "binary", known.count(1)
    return targets


def lesion_labels(segmentation: Segmentation) -> list[Value]:
    """Return 1 for each slice with a lesion, 0 for a clear one, and None for one not segmented."""
    highest = segmentation.max(axis=(1, 2, 3))
    return [None if label < 0 else float(label > 0) for label in highest]


def lesion_areas_mm2(segmentation: Segmentation, pixel_mm2: float) -> list[list[float]]:
    """Return, for each slice, the area of each connected lesion in it, largest first."""
    areas: list[list[float]] = []
    for frames in segmentation:
        mask = (frames > 0).any(axis=0)
        components, _ = scipy.ndimage.label(mask, np.ones((3, 3)))
        pixels = sorted(np.bincount(components[mask])[1:].tolist(), reverse=True)
        areas.append([round(count * pixel_mm2, 3) for count in pixels])
    return areas
