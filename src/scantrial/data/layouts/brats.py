"""BraTS: a folder for each examination, with four registered contrasts and a segmentation."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from scantrial.data.entries import MASK_WORDS, Entry, SliceLabels, file_identity
from scantrial.data.formats import format_of, naming_file_in_errors, nifti, read_segmentation
from scantrial.data.geometry import align_to_grid
from scantrial.data.scan import Scan
from scantrial.data.targets import LESION, Segmentation

CONTRASTS = ("t1", "t1ce", "t2", "flair")
_NAMES_SINCE_2023 = {"t1n": "t1", "t1c": "t1ce", "t2w": "t2", "t2f": "flair"}
# Its groups are the examination's name, and the contrast unless the file is the mask.
_ENDING = re.compile(
    rf"(.+)[_-](?:({'|'.join([*CONTRASTS, *_NAMES_SINCE_2023])})|{MASK_WORDS})\.nii(\.gz)?",
    re.IGNORECASE,
)


def find_entry(folder: Path, files: list[Path]) -> Entry | None:
    """Return the examination in this folder, if it is laid out as BraTS's are."""
    matches = {file: match for file in files if (match := _ENDING.fullmatch(file.name))}
    endings = {(match[2] or "seg").lower(): file for file, match in matches.items()}
    by_role = {_NAMES_SINCE_2023.get(ending, ending): file for ending, file in endings.items()}
    contrasts = {name: by_role[name] for name in CONTRASTS if name in by_role}
    if len(contrasts) < 2 or len({match[1] for match in matches.values()}) > 1:
        return None
    if any(format_of(file) for file in files if file not in by_role.values()):
        return None  # there are other scans, which would be lost
    name = next(iter(matches.values()))[1]
    return Entry(
        patient=re.sub(r"(?<=-\d{5})-\d{3}$", "", name),  # the last part counts visits
        source=name,
        identity=file_identity(*contrasts.values(), by_role.get("seg")),
        load=partial(_load, contrasts, by_role.get("seg")),
        values={"grade": folder.parent.name} if folder.parent.name in ("HGG", "LGG") else {},
        slice_labels={LESION: SliceLabels()},
        name=name,
        files=list(by_role.values()),
    )


def _load(contrasts: dict[str, Path], mask: Path | None) -> tuple[Scan, Segmentation | None]:
    first, *others = contrasts.values()
    with naming_file_in_errors(first):
        volume, grid, resliced = nifti.read_volume(first)
    volumes = [volume]
    for path in others:
        with naming_file_in_errors(path):
            volumes.append(align_to_grid(*nifti.load(path), grid, volume.shape[:3]))
    with naming_file_in_errors(first.parent):
        scan = Scan.from_image(np.stack(volumes).transpose(3, 0, 4, 1, 2), grid)
    origins = tuple(origin for path in contrasts.values() for origin in nifti.read_origins(path))
    scan = replace(
        scan, format="nifti", resliced=resliced, contrasts=tuple(contrasts), origins=origins
    )
    return scan, read_segmentation(mask, scan) if mask else None
