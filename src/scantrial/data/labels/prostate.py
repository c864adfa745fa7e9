"""fastMRI prostate's slice labels (Tibrewala et al. 2024)."""

from pathlib import Path

import numpy as np

from scantrial.base.tables import read_table
from scantrial.data.entries import Listing, SliceLabels
from scantrial.data.formats import stem_of

COLUMNS = {name: [name] for name in ("fastmri_rawfile", "slice", "pirads")}
MIN_SIGNIFICANT_PIRADS = 3  # from this score, a lesion counts as clinically significant


def add_labels(path: Path, listing: Listing) -> int:
    """Add `pirads`, `significant_cancer` and the official `split`, and return to how many scans."""
    table = read_table(path, COLUMNS)
    slices, scores = table.indices("slice") - 1, table.numbers("pirads")
    table.refuse("slice", slices < 0, "In this table, slices count from 1.")
    splits = table.values("data_split") if "data_split" in table else None
    entries = {entry.name.casefold(): entry for entry in listing.entries}
    labelled = set()
    for index, (row, file) in enumerate(table.cells["fastmri_rawfile"].items()):
        entry = entries.get(stem_of(Path(file)).casefold())
        score = float(scores[index])
        if entry is None or np.isnan(score):
            continue
        labelled.add(entry.name)
        values = {"pirads": score, "significant_cancer": float(score >= MIN_SIGNIFICANT_PIRADS)}
        for name, value in values.items():
            labels = entry.slice_labels.setdefault(name, SliceLabels())
            labels.values[int(slices[index])] = value
            labels.origin[int(slices[index])] = f"{path.name}, row {row},"
        if splits:
            entry.values["split"] = splits[index]
    return len(labelled)
