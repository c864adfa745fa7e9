"""Importing a manifest or a folder of scans, with its label tables, as a cohort."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from scantrial.base.errors import InputError, suggest
from scantrial.base.files import PathLike
from scantrial.base.tables import column_name
from scantrial.data.cohort import Cohort
from scantrial.data.cohort_builder import build_cohort
from scantrial.data.entries import Listing
from scantrial.data.formats import SUFFIXES, format_of
from scantrial.data.formats.options import ReadOptions
from scantrial.data.labels import DEFAULT_TABLES, add_labels
from scantrial.data.layouts.folder import list_folder
from scantrial.data.layouts.manifest import find_manifest, read_manifest


def import_cohort(
    source: PathLike,
    out: PathLike,
    *,
    labels: PathLike | Sequence[PathLike] = (),
    keep_columns: str | Sequence[str] = (),
    force: bool = False,
    progress: bool = False,
    **options: Unpack[ReadOptions],
) -> Cohort:
    """Build a cohort in `out` from a manifest, or from a folder of scans as it was downloaded.

    Scans already in `out` are not read again. A scan that cannot be read is listed in the cohort's
    `skipped`.

    Args:
        source: the manifest or the folder.
        out: the cohort's folder.
        labels: tables of targets: your own, fastMRI+ or fastMRI prostate's.
        keep_columns: columns of the tables to store although they are not plainly targets. The
            cohort's `notes` list those that were left out.
        force: allow scans and labels to be dropped or changed, or a folder that holds other files.
        progress: show a progress bar.
        options: `axes`, `domain`, `part`, `trajectory_units` and `seq`, as for `read_scan`.

    Example:
        >>> cohort = scantrial.import_cohort("manifest.csv", "cohorts/mine")  # doctest: +SKIP
    """
    if isinstance(labels, str | os.PathLike):
        labels = [labels]
    tables = [Path(table) for table in labels]
    names = [keep_columns] if isinstance(keep_columns, str) else keep_columns
    listing, default_tables = _list_source(
        Path(source), options, [column_name(name) for name in names]
    )
    listing.inputs += tables or default_tables
    for table in tables:
        if not add_labels(table, listing):
            raise InputError(f"{table} names none of the scans. Use the same IDs or file names.")
    if not tables:
        for table in default_tables:
            if not add_labels(table, listing):
                listing.skip(table.name, "it names none of the scans, so its labels are unused.")
    for name in listing.keep_columns:
        if name not in listing.table_columns:
            hint = (
                suggest(name, listing.table_columns) if listing.table_columns else "Leave it out."
            )
            raise InputError(f"--keep-column: no table has a column of targets '{name}'. {hint}")
    listing.notes = list(dict.fromkeys(listing.notes))
    return build_cohort(listing, Path(out), force=force, progress=progress)


def _list_source(
    path: Path, options: ReadOptions, keep_columns: Sequence[str]
) -> tuple[Listing, list[Path]]:
    """Return the scans of a manifest or a folder, and the label tables that came with them."""
    if path.is_file() and format_of(path):
        raise InputError(f"{path} is one scan. Give its folder, or a manifest that lists it.")
    manifest = find_manifest(path) if path.is_dir() else path
    if manifest:
        return read_manifest(manifest, options, keep_columns), []
    listing, tables = list_folder(path, options)
    listing.keep_columns = keep_columns
    if not listing.entries and not listing.skipped:
        raise InputError(f"{path} holds no manifest, and no file ending in {', '.join(SUFFIXES)}.")
    return listing, [table for table in tables if table.name in DEFAULT_TABLES]
