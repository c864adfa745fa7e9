"""BIDS: `sub-X/[ses-Y/]anat/sub-X[_ses-Y]_FLAIR.nii.gz`, with masks beside it or in derivatives."""

import re
from functools import partial
from pathlib import Path

from scantrial.data.entries import MASK_WORDS, Listing
from scantrial.data.formats import companions_of, read_image, stem_of
from scantrial.data.layouts.examinations import Candidate, Examination, list_examinations
from scantrial.data.layouts.walk import FolderFiles
from scantrial.data.weighting import name_weighting

_NAME = re.compile(r"(sub-[A-Za-z0-9]+)(_ses-[A-Za-z0-9]+)?_.+")
_MASK_SUFFIX = re.compile(rf"[a-z]*({MASK_WORDS})s?", re.IGNORECASE)
_NOT_MAGNITUDE = re.compile(r"_part-(phase|real|imag)_|_(phase\w*|fieldmap)$")
# Masks of the brain and its tissues, and those in a template's space, mark no lesion on a scan.
_NOT_A_LESION = re.compile(
    r"_(desc|label)-(brain|head|skull|aseg|aparc\w*|ribbon|[gw]m|csf)_|_(brain|deface)_?mask$"
    r"|_space-(mni|fsaverage|talairach)",
    re.IGNORECASE,
)
_ANATOMICAL_PIPELINE = re.compile(r"[fs]mriprep|freesurfer|fastsurfer|mriqc", re.IGNORECASE)


def list_dataset(files: FolderFiles, listing: Listing) -> None:
    """List a scan for each session of the subjects whose files are named as BIDS names them."""
    members = {
        file: match
        for file, file_format in files.formats.items()
        if file_format == "nifti"
        and (match := _NAME.fullmatch(stem_of(file)))
        and match[1] in file.parent.parts
    }
    masks = {file for file in members if _MASK_SUFFIX.fullmatch(stem_of(file).rpartition("_")[2])}
    images = [file for file in members if file not in masks]
    has_raw_images = not all(_is_derivative(file, files) for file in images)
    sessions: dict[tuple[str, str], Examination] = {}
    for file in images:
        subject, session = members[file].groups("")
        if has_raw_images and _is_derivative(file, files):
            files.pass_over(file, "it is derived from a scan, and is no mask.")
        elif file.parent.name == "fmap" or _NOT_MAGNITUDE.search(stem_of(file)):
            files.pass_over(file, "it is a phase image or a field map.")
        else:
            examination = Examination(subject, subject + session)
            sessions.setdefault((subject, session), examination).series.append(
                _describe(file, files)
            )
    for file in sorted(masks):
        subject, session = members[file].groups("")
        _assign_mask(file, sessions.get((subject, session)), files)
    files.take(*members)
    for examination, entry in list_examinations(list(sessions.values()), files, listing).items():
        entry.name = examination.source
        entry.aliases = {
            name
            for series in examination.series
            for name in (series.files[0].name, stem_of(series.files[0]))
        }
        listing.entries.append(entry)
    if sessions:  # the data set's own description is no passed-over scan
        files.take(
            *(files.root / name for name in ("dataset_description.json", "participants.json"))
        )


def _is_derivative(file: Path, files: FolderFiles) -> bool:
    return not {"derivatives", "sourcedata"}.isdisjoint(file.relative_to(files.root).parts)


def _describe(file: Path, files: FolderFiles) -> Candidate:
    stem = stem_of(file)
    suffix = stem.rpartition("_")[2]
    entities = re.sub(r"^sub-[^_]+_(ses-[^_]+_)?", "", stem)
    return Candidate(
        source=files.name(file),
        weighting=name_weighting(suffix, {}, has_contrast_agent="_ce-" in stem),
        texts=(suffix, entities),
        files=[file, *companions_of(file)],
        read=partial(read_image, file),
    )


def _assign_mask(file: Path, examination: Examination | None, files: FolderFiles) -> None:
    stem = stem_of(file)
    if _NOT_A_LESION.search(stem) or _ANATOMICAL_PIPELINE.search(files.name(file)):
        files.pass_over(
            file, "it outlines the brain or its tissues, or lies in a template's space."
        )
    elif examination is None:
        files.pass_over(file, "it is a mask, and its session has no scan.")
    else:  # as in sub-01_FLAIR_mask, or sub-01_space-FLAIR_label-lesion_mask
        words = set(re.split("[_-]", stem))
        named = [series for series in examination.series if series.texts[0] in words]
        exact = [series for series in named if stem.startswith(stem_of(series.files[0]))]
        named = exact or named
        (named[0] if len(named) == 1 else examination).masks.append(file)
