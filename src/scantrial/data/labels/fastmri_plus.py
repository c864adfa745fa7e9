"""The fastMRI+ annotations (Zhao et al. 2022): a row for each box on the knee and brain scans."""

import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from scantrial.base.files import read_text
from scantrial.base.tables import fold_case, read_table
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
class _Annotations:
    """One scan's rows of the table, by target.

    Attributes:
        slices: the table's row for each positive slice.
        boxes: (slice, y, x, height, width), with y counted from the bottom of the image.
        empty_rows: the rows whose box has no area.
        whole_study: the targets that are labelled for the scan, and not for a slice.
    """

    slices: dict[str, dict[int, int]] = field(default_factory=dict)
    boxes: dict[str, set[tuple[int, ...]]] = field(default_factory=dict)
    empty_rows: list[int] = field(default_factory=list)
    whole_study: set[str] = field(default_factory=set)


def add_labels(path: Path, listing: Listing) -> int:
    """Label the entries, and return how many the table covers.

    A scan that was reviewed is negative wherever it has no row. Any other scan is unknown.
    """
    scans = _read_annotations(path)
    slice_targets = sorted({name for scan in scans.values() for name in scan.slices})
    study_targets = {name for scan in scans.values() for name in scan.whole_study}
    file_list = path.with_name(f"{path.stem}_file_list.csv")
    if file_list.exists():
        listing.inputs.append(file_list)
        for name in re.findall(r"[\w.-]+", read_text(file_list, limit_mb=10)):
            scans.setdefault(_normalise_name(name), _Annotations())
    reviewed = [entry for entry in listing.entries if _normalise_name(entry.name) in scans]
    for entry in reviewed:
        annotations = scans[_normalise_name(entry.name)]
        for name in slice_targets:
            rows = annotations.slices.get(name, {})
            entry.slice_labels[name] = SliceLabels(
                values=dict.fromkeys(rows, 1.0),
                default=None if name in annotations.whole_study else 0.0,
                origin={index: f"{path.name}, row {row}," for index, row in rows.items()},
            )
        for name in sorted(study_targets - set(slice_targets)):
            entry.values[name] = float(name in annotations.whole_study)
        entry.boxes = partial(_flip_boxes, annotations.boxes)
        for row in dict.fromkeys(annotations.empty_rows):
            listing.skip(f"{path.name}, row {row}", "its box has no area. Its slice is positive.")
    if reviewed and not file_list.exists():
        listing.notes.append(
            f"{file_list.name} was not beside {path.name}, so scans that were reviewed and found "
            "clear could not be told from unreviewed ones, and count as unknown."
        )
    return len(reviewed)


def _normalise_name(name: str) -> str:
    return name.casefold().removesuffix(".h5")


def _read_annotations(path: Path) -> dict[str, _Annotations]:
    table = read_table(path, COLUMNS | {name: [name] for name in ("x", "y", "width", "height")})
    table.refuse("label", table.unknown("label"), "Name the finding, or remove the row.")
    is_study_level = table.numbers("study_level") == 1
    slices = table.indices("slice").tolist()
    boxes = np.column_stack([table.numbers(name) for name in ("y", "x", "height", "width")])
    scans: dict[str, _Annotations] = {}
    for index, (row, file, label) in enumerate(table.cells[["file", "label"]].itertuples()):
        annotations = scans.setdefault(_normalise_name(file), _Annotations())
        name = "_".join(re.findall(r"\w+", fold_case(label)))
        for target in filter(None, (name, GROUPS.get(name))):
            if is_study_level[index]:  # its slice is a dummy
                annotations.whole_study.add(target)
                continue
            annotations.slices.setdefault(target, {})[slices[index]] = row
            if np.isfinite(boxes[index]).all() and (boxes[index, 2:] > 0).all():
                box = (slices[index], *np.rint(boxes[index]).astype(int).tolist())
                annotations.boxes.setdefault(target, set()).add(box)
            else:
                annotations.empty_rows.append(row)
    return scans


def _flip_boxes(boxes: dict[str, set[tuple[int, ...]]], rows: int) -> dict[str, list[Box]]:
    """Count the boxes' rows from the top. They were drawn on images shown upside down."""
    return {
        name: [
            Box(index, rows - y - height, x, height, width)
            for index, y, x, height, width in sorted(target_boxes)
        ]
        for name, target_boxes in boxes.items()
    }
