"""Telling masks from scans among loose files, and finding the image of each."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from scantrial.base.errors import InputError
from scantrial.data.entries import MASK_WORDS
from scantrial.data.formats import IMAGE_FORMATS, read_image, stem_of
from scantrial.data.layouts.walk import FolderFiles
from scantrial.data.masks import looks_like_mask

# Its first group is the name of the mask's image. 3D Slicer ends names in "-label" or ".seg".
_MASK = re.compile(rf"(.*?)(?:[ _.-](?:{MASK_WORDS}))*[ _.-]?(?:{MASK_WORDS})s?", re.IGNORECASE)
_MASK_WORD = re.compile(rf"(?<![a-z])({MASK_WORDS})s?(?![a-z])", re.IGNORECASE)
_MASK_FOLDER = re.compile(rf"({MASK_WORDS})s?(Tr|Ts)?", re.IGNORECASE)


def holds_mask(file: Path, files: FolderFiles) -> bool:
    """Return whether a file's values are a mask's. A name alone does not tell: `Vogt` ends in "gt".

    A file that cannot be read is judged by its name.
    """
    if files.formats.get(file) not in IMAGE_FORMATS:
        return False
    try:
        return looks_like_mask(read_image(file).voxels)
    except InputError:
        return is_plainly_named_mask(file)


def is_plainly_named_mask(file: Path) -> bool:
    """Return whether a word such as "mask" stands alone in a file's name, or names its folder."""
    return bool(_MASK_WORD.search(stem_of(file)) or _MASK_FOLDER.fullmatch(file.parent.name))


def find_masks(files: FolderFiles) -> list[Path]:
    """Return the files that are both named and filled as masks."""
    return [file for file in _name_images(files) if holds_mask(file, files)]


def pair_masks(files: FolderFiles) -> dict[Path, Path | None]:
    """Return each scan's mask, which lies beside it or in a neighbouring folder of masks."""
    prefixes = _name_images(files)
    images_of = _find_images(prefixes, [file for file in files.formats if file not in prefixes])
    # Reading every mask here would be slow. One that has its image is checked when it is imported.
    prefixes = {
        file: prefix
        for file, prefix in prefixes.items()
        if (is_plainly_named_mask(file) and len(images_of[file]) == 1) or holds_mask(file, files)
    }
    mask_of: dict[Path, Path | None] = {
        file: None for file in files.formats if file not in prefixes
    }
    for mask, images in _find_images(prefixes, list(mask_of)).items():
        if len(images) == 1 and mask_of[images[0]] is None:
            mask_of[images[0]] = mask
        else:
            reason = "it is a mask, but not the only one of one image. Use a manifest."
            files.pass_over(mask, reason)
    return mask_of


def _name_images(files: FolderFiles) -> dict[Path, str]:
    """Return, for each file whose name could be a mask's, how its image's name begins."""
    prefixes = {}
    for file, file_format in files.formats.items():
        if file_format not in IMAGE_FORMATS:
            continue
        if match := _MASK.fullmatch(stem_of(file)):
            prefixes[file] = match[1]
        elif file.parent != files.root and _MASK_FOLDER.fullmatch(file.parent.name):
            prefixes[file] = stem_of(file)
    return prefixes


def _find_images(prefixes: Mapping[Path, str], scans: Sequence[Path]) -> dict[Path, list[Path]]:
    """Return the scans that each mask can belong to."""
    # Images are filed under each prefix that ends at a separator, since p1_mask belongs to p1 or
    # p1_flair and not to p10. The folder "*" stands for any neighbouring folder.
    images_by_prefix: dict[tuple[Path, str], list[Path]] = {}
    for image in scans:
        stem = stem_of(image)
        separators = (match.start() for match in re.finditer("[ _.-]", stem))
        for end in {0, len(stem), *separators}:
            for folder in (image.parent, image.parent.parent / "*"):
                images_by_prefix.setdefault((folder, stem[:end]), []).append(image)
    images_of = {}
    for mask, prefix in prefixes.items():
        is_in_mask_folder = _MASK_FOLDER.fullmatch(mask.parent.name)
        folder = mask.parent.parent / "*" if is_in_mask_folder else mask.parent
        images_of[mask] = images_by_prefix.get((folder, prefix), [])
    return images_of
