"""Finding the examination, and if possible the series, that each mask of an export was drawn on."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import combinations
from pathlib import Path

from scantrial.base.patient_ids import PatientIds, is_placeholder
from scantrial.data.formats import stem_of
from scantrial.data.formats.dicom_series import DicomMask, Series
from scantrial.data.layouts.examinations import Candidate, Examination
from scantrial.data.layouts.mask_files import holds_mask
from scantrial.data.layouts.walk import FolderFiles
from scantrial.data.weighting import name_weighting

_UNPLACED = (
    "it is a mask, but neither its header nor its path points to one examination. Put it in its "
    "series' folder, or use a manifest."
)
_STRAY = "it lies among a patient's DICOM files, and is no mask. To import it, use a manifest."


class ExportMap:
    """An export's examinations, by the folders, UIDs and patient IDs that point to them.

    Attributes:
        examinations_in: by folder, those with a file in or below it.
        patient_ids: by examination, the ID that its headers state, unless that is a placeholder.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.examinations_in: dict[Path, set[Examination]] = defaultdict(set)
        self.patient_ids: dict[Examination, set[str]] = {}
        self._series_in: dict[Path, set[Candidate]] = defaultdict(set)
        self._folders: dict[Examination, set[Path]] = defaultdict(set)
        self._by_uid: dict[str, set[Examination]] = defaultdict(set)
        self._uids: dict[Candidate, set[str]] = {}

    @property
    def examinations(self) -> list[Examination]:
        return list(self.patient_ids)

    def add(self, examination: Examination, candidate: Candidate, parts: Sequence[Series]) -> None:
        """File one of an examination's candidates, which consists of these series."""
        first = parts[0]
        self.patient_ids[examination] = set() if is_placeholder(first.patient) else {first.patient}
        self._uids[candidate] = {series.uid for series in parts}
        for uid in filter(None, (*self._uids[candidate], first.study, first.frame_of_reference)):
            self._by_uid[uid].add(examination)
        for parent in {file.parent for file in candidate.files}:
            for folder in self._folders_above(parent):
                self.examinations_in[folder].add(examination)
                self._series_in[folder].add(candidate)
                self._folders[examination].add(folder)

    def name_folders(self, examination: Examination) -> set[str]:
        """Return the names of the folders that hold this examination, and no other patient's."""
        return {
            folder.name for folder in self._folders[examination] if self.is_one_patients(folder)
        }

    def is_one_patients(self, folder: Path) -> bool:
        """Return whether a folder below the root holds one patient's series."""
        return folder != self.root and _are_one_patients(self.examinations_in.get(folder, ()))

    def find_by_header(self, mask: DicomMask) -> tuple[Collection[Examination], Candidate | None]:
        """Return the examinations that a DICOM mask can belong to, and the series that it names."""
        for uids in (mask.series_uids, mask.frames_of_reference, {mask.study}):
            examinations = {
                examination
                for uid in uids
                for examination in self._by_uid.get(uid, ())
                if is_placeholder(mask.patient) or self.patient_ids[examination] <= {mask.patient}
            }
            if len(examinations) == 1:
                all_series = next(iter(examinations)).series
                named = (series for series in all_series if self._uids[series] & mask.series_uids)
                return examinations, next(named, None)
        return (), None

    def find_by_folder(self, file: Path) -> tuple[Collection[Examination], Candidate | None]:
        """Return the examinations of the nearest folder that has any, and its only series."""
        folder = next(path for path in self._folders_above(file.parent) if path in self._series_in)
        series, *others = self._series_in[folder]
        return self.examinations_in[folder], None if others else series

    def _folders_above(self, folder: Path) -> list[Path]:
        return [folder, *folder.parents][: len(folder.relative_to(self.root).parts) + 1]


def assign_masks(dicom_masks: Sequence[DicomMask], export: ExportMap, files: FolderFiles) -> None:
    """Give each mask to its examination or series. Other files in a patient's name are listed."""
    for mask in dicom_masks:
        _assign(mask.file, *export.find_by_header(mask), files)
    if not export.examinations:
        return
    spellings = PatientIds()
    by_name: dict[str, set[Examination]] = defaultdict(set)
    for examination in export.examinations:
        for name in export.patient_ids[examination] | export.name_folders(examination):
            by_name[spellings.add(name)].add(examination)
    for file in list(files.formats):
        examinations, series = export.find_by_folder(file)
        is_in_patients_folder = any(map(export.is_one_patients, file.parents))
        is_named = False
        if len(examinations) > 1:
            names = map(spellings.find, _list_phrases(file.relative_to(files.root)))
            matches = [by_name[name].intersection(examinations) for name in names if name]
            # A folder name that many patients have, such as FLAIR, points to none of them.
            matches = [named for named in matches if _are_one_patients(named)]
            if matches and (named := set.intersection(*matches)):
                examinations, is_named = named, True
        if not (is_in_patients_folder or is_named or len(examinations) == 1):
            continue  # it may be a scan of its own, or such a scan's mask
        if holds_mask(file, files):
            _assign(file, examinations, series, files)
        elif is_in_patients_folder or files.name(file) != file.relative_to(files.root).as_posix():
            files.pass_over(file, _STRAY)


def _assign(
    file: Path, examinations: Collection[Examination], series: Candidate | None, files: FolderFiles
) -> None:
    if len(examinations) != 1:
        files.pass_over(file, _UNPLACED)
        return
    (examination,) = examinations
    if series is None and (weighting := name_weighting(stem_of(file), {})):
        alike = [candidate for candidate in examination.series if candidate.weighting == weighting]
        series = alike[0] if len(alike) == 1 else None
    (series or examination).masks.append(file)
    files.take(file)


def _are_one_patients(examinations: Collection[Examination]) -> bool:
    owners = (examination.patient or examination for examination in examinations)
    first = next(owners, None)
    return first is not None and all(owner == first for owner in owners)


def _list_phrases(path: Path) -> list[str]:
    """Return the names of a path's folders, and each run of words in its file's name."""
    words = re.split(r"[ _.-]+", stem_of(path))
    spans = combinations(range(len(words) + 1), 2)
    return [*path.parent.parts, *("-".join(words[start:stop]) for start, stop in spans)]
