"""What a header says of a scan's protocol. This is the only way in for a header's text."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from scantrial.data.formats.encoding import parse_xml, texts_at
from scantrial.data.formats.mrd import COUNTERS, LINE, PARTITION, printable
from scantrial.data.formats.sequence_settings import (
    HeaderSettings,
    settings_in_dicom,
    settings_in_xml,
)

LIMITS = {name: name for name in COUNTERS} | {
    LINE: "kspace_encoding_step_1",
    PARTITION: "kspace_encoding_step_2",
}
_MRD_IDENTIFIERS = ["subjectInformation/patient" + own for own in ("Name", "ID", "Birthdate")]
_MRD_IDENTIFIERS += ["studyInformation/" + own for own in ("studyID", "accessionNumber")]
_DICOM_IDENTIFIERS = ("PatientName", "PatientID", "PatientBirthDate", "StudyID", "AccessionNumber")
_LONGEST_NAME = 80


@dataclass(frozen=True)
class Facts:
    """Attributes:
    protocol: its name, less anything that may identify the patient.
    settings: its timing and field.
    counters: the values that each loop counter is to take, where the header says.
    acceleration: by how much lines and partitions are undersampled for parallel imaging.
    """

    protocol: str = ""
    settings: HeaderSettings = field(default_factory=dict)
    counters: Mapping[str, range] = field(default_factory=dict)
    acceleration: tuple[int, int] = (1, 1)

    @classmethod
    def from_xml(cls, header: bytes) -> Self:
        root = parse_xml(header)

        def number(path: str) -> int | None:
            return next((int(text) for text in texts_at(root, f"encoding/{path}") if text), None)

        counters = {}
        for name, limit in LIMITS.items():
            first, last = (
                number(f"encodingLimits/{limit}/{end}") for end in ("minimum", "maximum")
            )
            if last is not None and 0 <= (first or 0) <= last < 2**16:
                counters[name] = range(first or 0, last + 1)
        lines, partitions = (
            max(number(f"parallelImaging/accelerationFactor/{LIMITS[name]}") or 1, 1)
            for name in (LINE, PARTITION)
        )
        private = [text for path in _MRD_IDENTIFIERS for text in texts_at(root, path)]
        return cls(
            scrubbed(" ".join(texts_at(root, "measurementInformation/protocolName")), private),
            settings_in_xml(root),
            counters,
            (lines, partitions),
        )

    @classmethod
    def from_dicom(cls, dataset: Any) -> Self:
        """From a pydicom dataset, classic or enhanced."""
        name = dataset.get("ProtocolName") or dataset.get("SeriesDescription") or ""
        private = [str(dataset.get(key) or "") for key in _DICOM_IDENTIFIERS]
        return cls(scrubbed(str(name), private), settings_in_dicom(dataset))

    def count(self, counter: str) -> int:
        """How many values a counter is to take; at least one, if the header is silent."""
        return len(self.counters.get(counter, range(1)))


def scrubbed(name: str, identifiers: Iterable[str]) -> str:
    """A name that an operator typed, without the patient's details, dates or long numbers."""
    name = printable(name[: 4 * _LONGEST_NAME])
    words = set(re.findall(r"[^\W_]{2,}", " ".join(identifiers)[:4096]))
    # A short word may be part of any other, so it counts only on its own.
    patterns = [
        re.escape(word) if len(word) > 3 else rf"(?<![^\W_]){re.escape(word)}(?![^\W_])"
        for word in sorted(words, key=len, reverse=True)
    ]
    pattern = "|".join([r"\d(?:[./-]?\d){5,}", *patterns])
    return re.sub(pattern, "…", name, flags=re.IGNORECASE)[:_LONGEST_NAME].strip()
