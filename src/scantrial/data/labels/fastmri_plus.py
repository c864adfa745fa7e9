"""The fastMRI+ annotations (Zhao et al. 2022): a row for each box on the knee and brain scans."""

import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from scantrial.base.files import read_text
from scantrial.base.tables import folded, read_table
from scantrial.data.entries import Listing, SliceLabels
from scantrial.data.targets import Box

COLUMNS = {name: [name] for name in ("file", "slice", "study_level", "label")}
# The triage paper's other two groups, meniscus_tear and enlarged_ventricles, are single labels.
GROUPS = {
    "ligament_acl_high_grade_sprain": "acl_sprain",
    "ligament_acl_low_grade_sprain": "acl_sprain",
    "mass": "any_mass",
    "extra_axial_mass": "any_mass",
}


@dataclass
class _Findings:
    """One scan's rows, by target. Boxes are (slice, y, x, height, width), y from the bottom."""

    slices: dict[str, dict[int, int]] = field(default_factory=dict)  # slice to the table's row
    boxes: dict[str, set[tuple[int, ...]]] = field(default_factory=dict)
    whole_study: set[str] = field(default_factory=set)


def add_labels(path: Path, listing: Listing) -> int:
    """A reviewed scan is negative wherever it has no row. Any other scan is unknown."""
    scans = _read(path)
    slice_targets = sorted({name for scan in scans.values() for name in scan.slices})
    study_targets = {name for scan in scans.values() for name in scan.whole_study}
    file_list = path.with_name(f"{path.stem}_file_list.csv")
    if file_list.exists():
        for name in re.findall(r"[\w.-]+", read_text(file_list, limit_mb=10)):
            scans.setdefault(_key(name), _Findings())
    reviewed = [(e, scans[_key(e.name)]) for e in listing.entries if _key(e.name) in scans]
    for entry, found in reviewed:
        for name in slice_targets:
            rows = found.slices.get(name, {})
            entry.slice_labels[name] = SliceLabels(
                values=dict.fromkeys(rows, 1.0),
                otherwise=None if name in found.whole_study else 0.0,
                origin={index: f"{path.name}, row {row}," for index, row in rows.items()},
            )
        for name in sorted(study_targets - set(slice_targets)):
            entry.values[name] = float(name in found.whole_study)
        entry.boxes = partial(_upright, found.boxes)
    if reviewed and not file_list.exists():
        listing.notes.append(
            f"{file_list.name} was not beside {path.name}, so scans that were reviewed and found "
            "clear could not be told from unreviewed ones, and count as unknown."
        )
    return len(reviewed)


def _key(name: str) -> str:
    return name.casefold().removesuffix(".h5")


def _read(path: Path) -> dict[str, _Findings]:
    table = read_table(path, COLUMNS | {name: [name] for name in ("x", "y", "width", "height")})
    table.refuse("label", table.unknown("label"), "Name the finding, or remove the row.")
    whole_study, slices = table.numbers("study_level") == 1, table.indices("slice").tolist()
    boxes = np.column_stack([table.numbers(name) for name in ("y", "x", "height", "width")])
    scans: dict[str, _Findings] = {}
    for index, (row, file, label) in enumerate(table.cells[["file", "label"]].itertuples()):
        found = scans.setdefault(_key(file), _Findings())
        name = "_".join(re.findall(r"\w+", folded(label)))
        for target in filter(None, (name, GROUPS.get(name))):
            if whole_study[index]:  # its slice is a dummy
                found.whole_study.add(target)
                continue
            found.slices.setdefault(target, {})[slices[index]] = row
            if np.isfinite(boxes[index]).all() and (boxes[index, 2:] > 0).all():
                box = (slices[index], *np.rint(boxes[index]).astype(int).tolist())
                found.boxes.setdefault(target, set()).add(box)
    return scans


def _upright(boxes: dict[str, set[tuple[int, ...]]], rows: int) -> dict[str, list[Box]]:
    """The boxes were drawn on images shown upside down."""
    return {
        name: [Box(index, rows - y - h, x, h, w) for index, y, x, h, w in sorted(own)]
        for name, own in boxes.items()
    }
