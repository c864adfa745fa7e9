"""BraTS and its like: a folder for each examination, with a file for each contrast and a mask."""

import re
from functools import partial
from pathlib import Path

from scantrial.data.entries import Entry, Listing, SliceLabels, contrasts_entry
from scantrial.data.formats import IMAGE_FORMATS, read_image, stem_of
from scantrial.data.layouts.mask_files import holds_mask, is_plainly_named_mask
from scantrial.data.layouts.walk import FolderFiles
from scantrial.data.targets import LESION

CONTRASTS = ("t1", "t1ce", "t2", "flair")
_OTHER_NAMES = {
    **{"t1n": "t1", "t1w": "t1", "t2w": "t2", "t2f": "flair"},
    **dict.fromkeys(("t1c", "t1gd"), "t1ce"),
}
# Its groups are the examination's name, if the file has one, and the contrast.
_NAME = re.compile(rf"(?:(.+?)[_-])??({'|'.join([*CONTRASTS, *_OTHER_NAMES])})", re.IGNORECASE)


def find_entry(
    folder: Path, files: FolderFiles, paths: list[Path], listing: Listing
) -> Entry | None:
    """Return the examination in this folder, if it is laid out as BraTS's are."""
    scans = [file for file in paths if file in files.formats]
    matches = {
        file: match
        for file in scans
        if files.formats[file] in IMAGE_FORMATS and (match := _NAME.fullmatch(stem_of(file)))
    }
    by_contrast = {
        _OTHER_NAMES.get(match[2].lower(), match[2].lower()): file
        for file, match in matches.items()
    }
    prefixes = {match[1] for match in matches.values()}
    if len(by_contrast) < 2 or len(prefixes) > 1:
        return None
    (prefix,) = prefixes
    others = [file for file in scans if file not in by_contrast.values()]
    named_masks = [file for file in others if stem_of(file) in (f"{prefix}_seg", f"{prefix}-seg")]
    masks = [file for file in others if file in named_masks or holds_mask(file, files)]
    is_case_folder = folder != files.root and prefix in (None, folder.name)
    if len(masks) < len(others) and not is_case_folder:
        return None  # the other scans may be other patients'
    # A stray name, as that of BraTS 2020's case 355, serves if no mask is named for the case.
    masks = named_masks or [file for file in masks if is_plainly_named_mask(file)] or masks
    for file in set(others) - set(masks):
        files.pass_over(file, "its folder is read as one examination, with other contrasts.")

    name = prefix or (folder.name if folder == files.root else files.name(folder))
    readers = {
        contrast: ([by_contrast[contrast]], partial(read_image, by_contrast[contrast]))
        for contrast in CONTRASTS
        if contrast in by_contrast
    }
    patient = re.sub(r"(?<=-\d{5})-\d{3}$", "", name)  # the last part counts visits
    entry = contrasts_entry(patient, name, readers, masks, listing.segments)
    entry.name = name
    entry.values = {"grade": folder.parent.name} if folder.parent.name in ("HGG", "LGG") else {}
    entry.slice_labels = {LESION: SliceLabels()} if masks or prefix else {}
    return entry
