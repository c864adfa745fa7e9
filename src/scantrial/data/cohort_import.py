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
from scantrial.data.layouts.folder import find_tables, list_folder
from scantrial.data.layouts.manifest import find_manifest, read_manifest
from scantrial.data.layouts.walk import FolderFiles


def import_cohort(
    source: PathLike,
    out: PathLike,
    *,
    labels: PathLike | Sequence[PathLike] = (),
    series: str | Sequence[str] = (),
    segments: str | Sequence[str] = (),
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
        series: what to import of each DICOM or BIDS examination: contrasts such as "flair", or
            words of a description. By default, those that the examinations have in common.
        segments: the structures to read from masks that name theirs.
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
    listing = Listing(
        keep_columns=[column_name(name) for name in _as_list(keep_columns)],
        series=_as_list(series),
        segments=_as_list(segments),
    )
    files = _list_source(Path(source), options, listing)
    nearby_tables = find_tables(files) if files else []
    default_tables = [table for table in nearby_tables if table.name.lower() in DEFAULT_TABLES]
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
    if files:
        used = {path.resolve() for path in listing.inputs}
        for table in nearby_tables:
            if table.resolve() in used:
                files.take(table)
            else:
                files.pass_over(table, "it is a table that was not used. Give it with --labels.")
        files.list_unused(listing)
    listing.notes = list(dict.fromkeys(listing.notes))
    return build_cohort(listing, Path(out), force=force, progress=progress)


def _as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _list_source(path: Path, options: ReadOptions, listing: Listing) -> FolderFiles | None:
    """List the scans of a manifest or a folder, and return the folder's files."""
    if path.is_file() and format_of(path):
        raise InputError(f"{path} is one scan. Give its folder, or a manifest that lists it.")
    manifest = find_manifest(path) if path.is_dir() else path
    if manifest:
        read_manifest(manifest, options, listing)
        return None
    files = list_folder(path, options, listing)
    if not (listing.entries or listing.skipped or files.passed_over):
        files.list_unused(listing)
        reasons = [f"\n  {item.source}: {item.reason}" for item in listing.skipped[:5]]
        raise InputError(
            f"{path} holds no manifest, no DICOM, and no file ending in {', '.join(SUFFIXES)}."
            + "".join(reasons)
        )
    return files
