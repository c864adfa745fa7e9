"""Finding the files of a folder, and accounting for each one that is passed over."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from scantrial.base.errors import InputError
from scantrial.base.files import SCRATCH
from scantrial.data.cohort import printable
from scantrial.data.entries import Listing
from scantrial.data.formats import companions_of, format_of, stem_of
from scantrial.data.pseudonyms import Redactor
from scantrial.data.store import is_stored_scan

MAX_FILES = 2_000_000
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
_MAX_LISTED_ALIKE = 20  # files of one folder, passed over for one reason
_COHORT_FILES = ("cohort.json", "scans.csv")
_ARCHIVE = re.compile(r"\.(zip|tar|gz|tgz|7z|rar|bz2|xz)$", re.IGNORECASE)
_MAY_NOT_BE_READ = "it may not be read. Check its permissions."


@dataclass
class FolderFiles:
    """The files in and below a folder.

    Attributes:
        root: the folder, as an absolute path.
        formats: the format of each scan or mask that no layout has taken yet.
        others: the files of no known format that no layout has taken yet.
        passed_over: the reason why each file or folder is not used.
        redactor: hides the patients' identifiers in the names that a cohort stores.
    """

    root: Path
    formats: dict[Path, str] = field(default_factory=dict)
    others: set[Path] = field(default_factory=set)
    passed_over: dict[Path, str] = field(default_factory=dict)
    redactor: Redactor = field(default_factory=Redactor)

    def name(self, path: Path) -> str:
        """Return how a cohort names a file or folder: by its path from the root."""
        relative = path.relative_to(self.root)
        return printable(self.redactor.redact(relative.as_posix(), [relative]))

    def take(self, *files: Path) -> None:
        """Mark files as used, so that no other layout sees them."""
        for file in files:
            self.formats.pop(file, None)
            self.others.discard(file)

    def pass_over(self, file: Path, reason: str) -> None:
        self.take(file)
        self.passed_over[file] = reason

    def by_folder(self) -> dict[Path, list[Path]]:
        """Return the files that are left, sorted, by their folder."""
        folders: dict[Path, list[Path]] = {}
        for file in sorted([*self.formats, *self.others]):
            folders.setdefault(file.parent, []).append(file)
        return folders

    def list_unused(self, listing: Listing) -> None:
        """List, with its reason, each file that was passed over or has no known format."""
        alike: dict[tuple[Path, str], list[Path]] = {}
        reasons = {file: _explain_unknown(file) for file in self.others} | self.passed_over
        for path, reason in sorted(reasons.items()):
            alike.setdefault((path.parent, reason), []).append(path)
        for (_, reason), paths in alike.items():
            if len(paths) > _MAX_LISTED_ALIKE:
                span = f"{self.name(paths[0])} to {self.name(paths[-1])} ({len(paths):,} files)"
                listing.skip(span, reason)
            else:
                for path in paths:
                    listing.skip(self.name(path), reason)


def find_files(root: Path) -> FolderFiles:
    """Search a folder, through links. Hidden folders and scantrial's own output are left out."""
    files = FolderFiles(root.absolute())
    file_count = 0
    visited: set[Path] = set()

    def note_unreadable(error: OSError) -> None:
        files.pass_over(Path(error.filename), _MAY_NOT_BE_READ)

    for parent, children, names in os.walk(files.root, onerror=note_unreadable, followlinks=True):
        folder = Path(parent)
        # A cohort's folder is still searched, since it may also hold the user's scans.
        markers = {child for child in children if child.startswith(".scantrial-")}
        is_output = bool(markers - {".scantrial-cohort"}) or is_stored_scan(folder)
        if is_output or folder.resolve() in visited:
            if not is_output:
                files.pass_over(folder, "it is the same folder as another, through a link.")
            children.clear()
            continue
        visited.add(folder.resolve())
        children[:] = sorted(child for child in children if not child.startswith("."))
        if (file_count := file_count + len(names)) > MAX_FILES:
            raise InputError(f"{root} is over the limit of {MAX_FILES:,} files. Give a subfolder.")
        for name in sorted(names):
            if not (markers and name in _COHORT_FILES):
                _add_file(files, folder / name)
    files.take(*(companion for file in files.formats for companion in companions_of(file)))
    return files


def _add_file(files: FolderFiles, file: Path) -> None:
    if file.name.startswith("."):  # systems leave these everywhere, some named after a scan
        if stem_of(file) != file.name and not file.name.startswith(("._", SCRATCH)):
            files.pass_over(file, "it is hidden. Rename it if it is a scan.")
        return
    try:
        if not file.exists():
            files.pass_over(file, "it is a link to a file that does not exist. Restore that file.")
        elif not file.is_file():
            files.pass_over(file, "it is not a regular file.")
        elif file_format := format_of(file):
            files.formats[file] = file_format
        else:
            files.others.add(file)
    except OSError:
        files.pass_over(file, _MAY_NOT_BE_READ)


def _explain_unknown(file: Path) -> str:
    if _ARCHIVE.search(file.name):
        return "it is an archive. Unpack it if it holds scans."
    if file.suffix.lower() == ".hdr":
        return "it is a header with no .img or .cfl file beside it. Copy that file too."
    return "it is in no format that scantrial reads."
