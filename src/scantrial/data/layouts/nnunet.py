"""nnU-Net and the Medical Segmentation Decathlon: `imagesTr`, `labelsTr` and `dataset.json`.

nnU-Net has a file for each of a case's channels, `CASE_0000`, `CASE_0001` and so on. The Decathlon
has one file, whose fourth axis is the channels.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from scantrial.base.errors import InputError
from scantrial.base.files import read_text
from scantrial.base.tables import column_name
from scantrial.data.entries import Listing, SliceLabels, contrasts_entry
from scantrial.data.formats import IMAGE_FORMATS, read_image, stem_of
from scantrial.data.layouts.patients import UnassignedScan
from scantrial.data.layouts.walk import FolderFiles
from scantrial.data.scan import Scan
from scantrial.data.targets import LESION, Segmentation
from scantrial.data.volume import Volume

_SPLITS = {"Tr": "train", "Ts": "test"}
_CHANNEL = re.compile(r"(.+)_(\d{4})")


def list_datasets(files: FolderFiles, listing: Listing) -> list[UnassignedScan]:
    """List a scan for each case of each data set that has a folder `imagesTr` or `imagesTs`."""
    by_stem: dict[Path, dict[str, Path]] = {}
    for file, file_format in files.formats.items():
        if file_format in IMAGE_FORMATS:
            by_stem.setdefault(file.parent, {})[stem_of(file)] = file
    roots = {folder.parent for folder in by_stem if folder.name in ("imagesTr", "imagesTs")}
    return [scan for root in sorted(roots) for scan in _list_cases(root, by_stem, files, listing)]


def _list_cases(
    root: Path, by_stem: Mapping[Path, Mapping[str, Path]], files: FolderFiles, listing: Listing
) -> list[UnassignedScan]:
    names, ignored_label = _read_description(root / "dataset.json")
    files.take(root / "dataset.json")
    images = {end: by_stem.get(root / f"images{end}", {}) for end in _SPLITS}
    masks = {end: by_stem.get(root / f"labels{end}", {}) for end in _SPLITS}
    stems = [stem for by_name in images.values() for stem in by_name]
    channels = _count_channel_files(stems, masks["Tr"], names)
    scans = []
    for end, split in _SPLITS.items():
        for case in dict.fromkeys(stem[:-5] if channels else stem for stem in images[end]):
            stems = [f"{case}_{channel:04d}" for channel in range(channels)] or [case]
            parts = [images[end][stem] for stem in stems if stem in images[end]]
            mask = [masks[end][case]] if case in masks[end] else []
            if len(parts) < len(stems):
                for file in (*parts, *mask):
                    files.pass_over(file, f"its case lacks some of the {channels} channels.")
                continue
            files.take(*parts, *mask)
            readers = _name_readers(parts, names, has_channel_files=channels > 0)
            entry = contrasts_entry("", files.name(parts[0]), readers, mask, listing.segments)
            entry.identity = [entry.identity, names, ignored_label]
            entry.load = partial(_load, entry.load, ignored_label)
            entry.name, entry.aliases = case, {*stems, *(file.name for file in parts)}
            entry.values["split"] = split
            if any(masks.values()):
                entry.slice_labels[LESION] = SliceLabels()
            scans.append(UnassignedScan(entry, parts[0].relative_to(files.root), None))
    for by_case in masks.values():
        for file in set(by_case.values()) & set(files.formats):
            files.pass_over(file, "it is a mask, and no case has its name.")
    return scans


def _read_description(path: Path) -> tuple[list[str], int | None]:
    """Return the channels' names, and the label that marks what was not segmented."""
    if not path.is_file():
        return [], None
    try:
        description = json.loads(read_text(path, limit_mb=100))
        channels = description.get("channel_names") or description.get("modality") or {}
        names = [column_name(channels[key]) for key in sorted(channels, key=int)]
        ignored_label = description.get("labels", {}).get("ignore")
        return names, None if ignored_label is None else int(ignored_label)
    except (ValueError, TypeError, AttributeError):
        raise InputError(
            f"{path} is not valid JSON with numbered channels. Correct or remove it."
        ) from None


def _count_channel_files(
    stems: Sequence[str], masks: Mapping[str, Path], names: Sequence[str]
) -> int:
    """Return how many files each case has, or 0 if their numbers count cases and not channels."""
    numbers = {int(match[2]) for stem in stems if (match := _CHANNEL.fullmatch(stem))}
    are_all_numbered = all(map(_CHANNEL.fullmatch, stems))
    if not are_all_numbered or any(stem in masks for stem in stems) or min(numbers) > 0:
        return 0
    if names:
        return len(names) if max(numbers) < len(names) else 0
    cases = {stem[:-5] for stem in stems}
    return max(numbers) + 1 if len(cases) > 1 or cases & set(masks) else 0


def _name_readers(
    parts: Sequence[Path], names: Sequence[str], has_channel_files: bool
) -> dict[str, tuple[Sequence[Path], Callable[[], Volume]]]:
    """Return each contrast's files and reader, by its name."""
    if len(set(names)) < len(names):  # nnU-Net's names choose a normalisation, and may repeat
        names = [f"{name}_{index}" for index, name in enumerate(names)]
    if not has_channel_files:
        return {"": (parts, partial(_read_channels, parts[0], names))}
    names = names or [f"channel_{index}" if len(parts) > 1 else "" for index in range(len(parts))]
    return {
        name: ([file], partial(read_image, file)) for name, file in zip(names, parts, strict=True)
    }


def _read_channels(file: Path, names: Sequence[str]) -> Volume:
    volume = read_image(file)
    count = volume.voxels.shape[4]
    if names and count != len(names):
        raise InputError(f"{file} has {count} channels, and dataset.json names {len(names)}.")
    return volume.frames_as_contrasts(names)


def _load(
    load: Callable[[], tuple[Scan, Segmentation | None]], ignored_label: int | None
) -> tuple[Scan, Segmentation | None]:
    scan, segmentation = load()
    if segmentation is not None and ignored_label is not None:
        segmentation = np.where(segmentation == ignored_label, np.int16(-1), segmentation)
    return scan, segmentation
