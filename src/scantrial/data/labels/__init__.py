"""Tables that label the scans of an import. A table's columns say which kind it is."""

from pathlib import Path

from scantrial.base.tables import has_columns
from scantrial.data.entries import Listing
from scantrial.data.labels import fastmri_plus, plain, prostate

# Tables that are used unasked when they lie in the folder being imported.
DEFAULT_TABLES = (
    "knee.csv",
    "brain.csv",
    "t2_slice_level_labels.csv",
    "labels.csv",
    "labels.xlsx",
    "participants.tsv",
    "participants.csv",
)


def add_labels(path: Path, listing: Listing) -> int:
    """Label the listing's entries from a table, and return how many of them it covers."""
    for module in (fastmri_plus, prostate):
        if has_columns(path, module.COLUMNS):
            return module.add_labels(path, listing)
    return plain.add_labels(path, listing)
