"""Keeping a hospital's patient IDs and names out of a cohort."""

import hmac
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from scantrial.base.tables import fold_case

_MIN_LENGTH = 3  # a shorter ID or name would match the numbering of any folder
_MAX_WORDS = 8  # in one ID
_HIDDEN = "[hidden]"
_UID = re.compile(r"\d+(\.\d+){3,}")


def make_pseudonym(patient_id: str, study_uid: str) -> str:
    """Return the name under which a cohort knows a patient.

    A plain hash of a record number can be reversed by trying every number. This one is keyed by the
    UID of the patient's first study, which is in the export and not in the cohort.
    """
    keyed_hash = hmac.new(study_uid.encode(), patient_id.encode(errors="replace"), "sha256")
    return f"patient-{keyed_hash.hexdigest()[:12]}"


class Redactor:
    """Replaces the names of files and folders that hold a patient's ID, name or birth date.

    In an export it also cuts UIDs to their ends, since a study's is the key to its pseudonym.

    Args:
        pseudonyms: by patient ID.
        identifiers: other texts to hide. Each part of a name, between carets, counts alone.
    """

    def __init__(
        self, pseudonyms: Mapping[str, str] | None = None, identifiers: Iterable[str] = ()
    ) -> None:
        parts = (part for text in identifiers for part in (text, *re.split(r"[\^=\s,]", text)))
        replacements = dict.fromkeys(parts, _HIDDEN) | dict(pseudonyms or {})
        self._replacements = {
            key: replacement
            for text, replacement in replacements.items()
            for key in ("".join(_split_words(text)), "".join(_split_words(text)).lstrip("0"))
            if len(key) >= _MIN_LENGTH
        }

    def redact(self, text: str, paths: Iterable[Path]) -> str:
        """Return a message or path without those names, of these paths, that identify a patient."""
        names = {part for path in paths for part in path.parts if part in text}
        for name in sorted(names, key=len, reverse=True):
            if replacement := self._find_replacement(name):
                suffix = re.search(r"(\.(dcm|ima|nii|gz|nrrd|mha|pdf|zip|txt))*$", name.lower())
                text = text.replace(name, replacement + (suffix[0] if suffix else ""))
        return _UID.sub(lambda uid: f"uid-{uid[0][-6:]}", text) if self._replacements else text

    def _find_replacement(self, name: str) -> str | None:
        words = _split_words(name)
        runs = (
            "".join(words[start:stop])
            for start in range(len(words))
            for stop in range(start + 1, min(start + _MAX_WORDS, len(words)) + 1)
        )
        replacements = {self._replacements[run] for run in runs if run in self._replacements}
        return max(replacements, key=lambda text: (text != _HIDDEN, text), default=None)


def _split_words(text: str) -> list[str]:
    return re.findall(r"\d+|[^\W\d_]+", fold_case(text))
