"""Telling when two spellings of an ID may be one patient's."""

import re
import unicodedata
from collections.abc import Iterable

_PLACEHOLDER = re.compile(r"(anon(ym[a-z]*)?|unknown|none|removed|x+|0+|\W*)", re.IGNORECASE)


def is_placeholder(patient: str) -> bool:
    """Return whether a header's ID or name is what an anonymiser leaves, or empty."""
    return bool(_PLACEHOLDER.fullmatch(patient))


class PatientIds:
    """A set of IDs, in which one is found whatever its letter case, separators and leading zeros.

    `P-007`, `p 7` and `p7` are alike, as are `7` and `7.0`, and `12-345` and `12345`. `1-12` and
    `11-2` are not, since both say where their numbers end.
    """

    def __init__(self, ids: Iterable[str] = ()) -> None:
        self._by_key: dict[tuple[str, ...], str] = {}
        for patient in ids:
            self.add(patient)

    def find(self, patient: str) -> str | None:
        """Return the first spelling that was added of this ID, or None."""
        search_keys, _ = _keys(patient)
        return next((self._by_key[key] for key in search_keys if key in self._by_key), None)

    def add(self, patient: str) -> str:
        """Add an ID, and return the first spelling that was added of it."""
        first = self.find(patient) or patient
        _, storage_keys = _keys(patient)
        for key in storage_keys:
            self._by_key.setdefault(key, first)
        return first


def _keys(patient: str) -> tuple[list[tuple[str, ...]], list[tuple[str, ...]]]:
    """Return the keys under which an ID is searched for, and those under which it is filed."""
    text = unicodedata.normalize("NFKC", patient).strip().casefold()
    text = re.sub(r"^(\d+)[.,]0+$", r"\1", text)  # a spreadsheet took the ID for a number
    parts = re.findall(r"\d+|[^\W\d_]+", text) or [text]
    joined = _strip_leading_zeros("".join(parts))
    grouped = "".join(
        f"<{_strip_leading_zeros(part)}>" if part.isdigit() else part for part in parts
    )
    exact_key = ("exact", grouped)
    grouped_key, plain_key = ("grouped digits", joined), ("plain digits", joined)
    # An ID with separators between its digits matches one without, but not one split elsewhere.
    if "><" in grouped:
        return [exact_key, plain_key], [exact_key, grouped_key]
    return [exact_key, grouped_key], [exact_key, plain_key]


def _strip_leading_zeros(text: str) -> str:
    return re.sub(r"(?<!\d)0+(?=\d)", "", text)
