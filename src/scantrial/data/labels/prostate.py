"""fastMRI prostate's slice labels (Tibrewala et al. 2024)."""

from pathlib import Path

import numpy as np

from scantrial.base.tables import read_table
from scantrial.data.entries import Listing, SliceLabels
from scantrial.data.formats import stem_of

COLUMNS = {name: [name] for name in ("fastmri_rawfile", "slice", "pirads")}
SIGNIFICANT = 3  # the PI-RADS score from which a lesion counts as clinically significant


def add_labels(path: Path, listing: Listing) -> int:
    """The slice targets `pirads` and `significant_cancer`, and the official `split`."""
    table = read_table(path, COLUMNS)
    slices, scores = table.indices("slice") - 1, table.numbers("pirads")
    table.refuse("slice", slices < 0, "In this table, slices count from 1.")
    splits = table.values("data_split") if "data_split" in table else None
    entries = {entry.name.casefold(): entry for entry in listing.entries}
    labelled = set()
    for index, (row, file) in enumerate(table.cells["fastmri_rawfile"].items()):
        entry, score = entries.get(stem_of(Path(file)).casefold()), float(scores[index])
        if entry is None or np.isnan(score):
            continue
        labelled.add(entry.name)
        for name, value in (("pirads", score), ("significant_cancer", float(score >= SIGNIFICANT))):
            labels = entry.slice_labels.setdefault(name, SliceLabels())
            labels.values[int(slices[index])] = value
            labels.origin[int(slices[index])] = f"{path.name}, row {row},"
        if splits:
            entry.values["split"] = splits[index]
    return len(labelled)
