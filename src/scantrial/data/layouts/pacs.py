"""A hospital's DICOM export: series of many patients, with their segmentations in any format."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from scantrial.base.patient_ids import PatientIds, is_placeholder
from scantrial.data.entries import Entry, Listing, load_contrasts
from scantrial.data.formats import dicom, naming_file_in_errors, stem_of
from scantrial.data.formats.dicom_series import DicomIndex, Series, index_files
from scantrial.data.geometry import plane_of_normal
from scantrial.data.layouts.examinations import Candidate, Examination, list_examinations
from scantrial.data.layouts.pacs_masks import ExportMap, assign_masks
from scantrial.data.layouts.patients import UnassignedScan
from scantrial.data.layouts.walk import FolderFiles
from scantrial.data.pseudonyms import Redactor, make_pseudonym
from scantrial.data.volume import Volume
from scantrial.data.weighting import LOCALISER

_SAME_SLICE_MM = 1


def list_export(files: FolderFiles, listing: Listing) -> list[UnassignedScan]:
    """List a scan for each examination, and return those whose headers name no patient."""
    index = _take_dicom_files(files)
    pseudonyms = make_pseudonyms(index.series)
    identifiers = {text for text in index.identifiers if not is_placeholder(text)}
    files.redactor = Redactor(pseudonyms, identifiers)
    export = ExportMap(files.root)
    study_uids = {}
    for series_of_visit in _group_visits(_list_usable(index, files, listing)):
        first = series_of_visit[0]
        folder = _common_folder([file for series in series_of_visit for file in series.files])
        patient = pseudonyms.get(first.patient, "")
        source = ", ".join(dict.fromkeys(filter(None, (patient, files.name(folder)))))
        examination = Examination(patient, source)
        study_uids[examination] = first.study or first.uid
        for parts in _join_single_slices(series_of_visit):
            candidate = _describe(parts, files, patient)
            examination.series.append(candidate)
            export.add(examination, candidate, parts)
    assign_masks(index.masks, export, files)

    unassigned = []
    for examination, entry in list_examinations(export.examinations, files, listing).items():
        entry.header_ids = export.patient_ids[examination]
        entry.aliases = export.name_folders(examination)
        series_files = [file for series in examination.series for file in series.files]
        folder = _common_folder(series_files)
        is_alone = export.examinations_in[folder] == {examination}
        entry.name = folder.resolve().name if is_alone else stem_of(series_files[0])
        if examination.patient:
            listing.entries.append(entry)
        else:
            path = (folder / series_files[0].name).relative_to(files.root)
            if files.name(folder) != path.parent.as_posix():  # it is named after the patient
                entry.name = make_pseudonym(path.parent.as_posix(), study_uids[examination])
                path = Path(entry.name)
            unassigned.append(UnassignedScan(entry, path, None))
    return unassigned


def list_each_series(files: FolderFiles, listing: Listing) -> None:
    """List every series as a scan of its own, under its real path."""
    index = _take_dicom_files(files)
    for mask in index.masks:
        files.pass_over(mask.file, "it is a mask.")
    for series in _list_usable(index, files, listing):
        load = partial(load_contrasts, {"": _reader_of(series.files)})
        listing.entries.append(Entry("", _name_series(series, files), None, load))


def make_pseudonyms(all_series: Sequence[Series]) -> dict[str, str]:
    """Return the pseudonym of each patient ID. Two spellings of one ID get the same."""
    spellings = PatientIds()
    by_spelling: dict[str, str] = {}
    pseudonyms = {}
    for series in sorted(all_series, key=lambda series: (series.date, series.study, series.uid)):
        if not is_placeholder(series.patient):
            pseudonym = make_pseudonym(series.patient, series.study or series.uid)
            first_spelling = spellings.add(series.patient)
            pseudonyms[series.patient] = by_spelling.setdefault(first_spelling, pseudonym)
    return pseudonyms


def _take_dicom_files(files: FolderFiles) -> DicomIndex:
    dicom_files = [file for file, name in files.formats.items() if name == "dicom"]
    index = index_files(dicom_files)
    files.take(*dicom_files)
    for file in index.damaged:
        files.pass_over(file, "it is not a whole DICOM file. Copy it again.")
    for file, kind in index.others.items():
        files.pass_over(file, f"it is {kind}, and no MR image.")
    return index


def _list_usable(index: DicomIndex, files: FolderFiles, listing: Listing) -> Iterator[Series]:
    """Yield the series that can be scans, and list the others."""
    for series in index.series:
        source = _name_series(series, files)
        if damaged := index.find_damaged_file(series):
            listing.skip(source, f"{files.name(damaged)} is damaged. Copy or remove that file.")
        elif series.weighting == LOCALISER:
            listing.skip(source, "it is a localiser.")
        elif not series.heights_mm:
            listing.skip(source, "it holds only phase, real or imaginary images, or a field map.")
        else:
            if series.other_images:
                reason = "are phase, real or imaginary images, or a field map, and are not read."
                listing.skip(source, f"{series.other_images} of its images {reason}")
            yield series


def _group_visits(all_series: Iterator[Series]) -> list[list[Series]]:
    """Return the series of each study, with the earliest first."""
    visits: dict[tuple[object, ...], list[Series]] = {}
    repeats: Counter[tuple[object, ...]] = Counter()
    for series in sorted(all_series, key=lambda series: (series.date, _to_number(series.number))):
        patient = "" if is_placeholder(series.patient) else series.patient
        key: tuple[object, ...] = (patient, series.study)
        if not series.study:  # without its UID, a study ends where a series is repeated
            key = (patient or series.files[0].parent, series.date[:8])
            repeats[*key, series.weighting or series.description] += 1
            key += (repeats[*key, series.weighting or series.description],)
        visits.setdefault(key, []).append(series)
    first_files: dict[object, Path] = {}
    for key, visit in visits.items():
        first_files.setdefault(key[0] or key, visit[0].files[0])
    return [visits[key] for key in sorted(visits, key=lambda key: first_files[key[0] or key])]


def _join_single_slices(visit: Sequence[Series]) -> list[list[Series]]:
    """Group the series that are one stack, as scanners store a cine for each breath-hold."""
    stacks: list[list[Series]] = []
    for series in reversed(visit):  # a slice that was repeated takes the place of its first try
        stack = next((stack for stack in stacks if _extends(stack, series)), None)
        if stack is None:
            stacks.insert(0, [series])
        else:
            stack.insert(0, series)
    return sorted(stacks, key=len)  # of equals, the last is imported


def _extends(stack: Sequence[Series], series: Series) -> bool:
    first = stack[0]
    return (
        first.slices == series.slices == 1
        and len(first.heights_mm) == len(series.heights_mm) > 1
        and (first.description, first.matrix) == (series.description, series.matrix)
        and first.is_parallel_to(series.normal)
        and all(abs(part.heights_mm[0] - series.heights_mm[0]) > _SAME_SLICE_MM for part in stack)
    )


def _describe(parts: Sequence[Series], files: FolderFiles, patient: str) -> Candidate:
    first = parts[0]
    series_files = [file for series in parts for file in series.files]
    source = _name_series(first, files)
    return Candidate(
        source=source if patient in source else f"{patient}, {source}",
        weighting=first.weighting,
        texts=(first.description, *first.texts),
        files=series_files,
        read=_reader_of(series_files),
        number=first.number,
        plane="" if first.normal is None else plane_of_normal(first.normal),
        frame_of_reference=first.frame_of_reference,
        is_derived=first.is_derived,
        is_single_image=first.slices == len(first.heights_mm),
    )


def _reader_of(series_files: Sequence[Path]) -> Callable[[], Volume]:
    def read() -> Volume:
        with naming_file_in_errors(series_files[0].parent):
            return dicom.read_files(series_files)

    return read


def _name_series(series: Series, files: FolderFiles) -> str:
    return f"{files.name(series.files[0].parent)}, series {series.number}"


def _common_folder(paths: Sequence[Path]) -> Path:
    return Path(os.path.commonpath({path.parent for path in paths}))


def _to_number(text: str) -> int:
    return int(text) if text.isdigit() else 0
