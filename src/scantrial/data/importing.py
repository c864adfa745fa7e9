"""From what a user has to a cohort."""

from pathlib import Path

from scantrial.base.errors import InputError, listing
from scantrial.base.files import PathLike
from scantrial.data import manifest
from scantrial.data.building import build_cohort
from scantrial.data.cohort import Cohort


def import_cohort(
    source: PathLike,
    out: PathLike,
    *,
    slice_labels: PathLike | None = None,
    force: bool = False,
    progress: bool = False,
) -> Cohort:
    """Build a cohort in `out` from a manifest, or a folder that holds one.

    Scans already in `out` are not read again. A scan that cannot be read is listed in the cohort's
    `skipped`. `slice_labels` is a table with `patient`, `slice` and a column for each target.
    """
    path = Path(source)
    if path.is_dir():
        found = [path / name for name in manifest.NAMES if (path / name).is_file()]
        if not found:
            raise InputError(f"{path} has no {listing(manifest.NAMES)}. Give the manifest's path.")
        path = found[0]
    entries = manifest.read_manifest(path)
    skipped = manifest.add_slice_labels(Path(slice_labels), entries) if slice_labels else []
    return build_cohort(entries, Path(out), skipped=skipped, force=force, progress=progress)
