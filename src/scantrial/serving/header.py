"""What the server keeps of a scan's header. No header's text reaches a result by another way."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self
from xml.etree.ElementTree import Element

from pydicom import Dataset

from scantrial.data.formats.encoding import parse_xml, texts_at
from scantrial.data.formats.mrd import COUNTERS
from scantrial.data.formats.records import LINE, PARTITION
from scantrial.data.formats.sequence_settings import (
    HeaderSettings,
    settings_in_dicom,
    settings_in_xml,
)
from scantrial.serving.privacy import remove_identifiers

# The XML header's name for each of a readout's loop counters.
XML_COUNTER_NAMES = {counter: counter for counter in COUNTERS} | {
    LINE: "kspace_encoding_step_1",
    PARTITION: "kspace_encoding_step_2",
}
_MAX_COUNTER = 2**16 - 1
_MRD_IDENTIFIERS = (
    "subjectInformation/patientName",
    "subjectInformation/patientID",
    "subjectInformation/patientBirthdate",
    "studyInformation/studyID",
    "studyInformation/accessionNumber",
)
_DICOM_IDENTIFIERS = ("PatientName", "PatientID", "PatientBirthDate", "StudyID", "AccessionNumber")


@dataclass(frozen=True)
class ScanHeader:
    """What an MRD or DICOM header says of a scan's protocol.

    Attributes:
        protocol_name: without anything that may identify the patient.
        settings: the sequence's timing and the field strength.
        counter_ranges: the values that each loop counter should take, where the header says.
        acceleration: the parallel imaging factor of the counters `LINE` and `PARTITION`.
    """

    protocol_name: str = ""
    settings: HeaderSettings = field(default_factory=dict)
    counter_ranges: Mapping[str, range] = field(default_factory=dict)
    acceleration: Mapping[str, int] = field(default_factory=lambda: {LINE: 1, PARTITION: 1})

    @classmethod
    def from_xml(cls, xml: bytes) -> Self:
        root = parse_xml(xml)
        counter_ranges = {}
        for counter, xml_name in XML_COUNTER_NAMES.items():
            first = _read_integer(root, f"encoding/encodingLimits/{xml_name}/minimum") or 0
            last = _read_integer(root, f"encoding/encodingLimits/{xml_name}/maximum")
            if last is not None and 0 <= first <= last <= _MAX_COUNTER:
                counter_ranges[counter] = range(first, last + 1)
        acceleration = {}
        for counter in (LINE, PARTITION):
            path = f"encoding/parallelImaging/accelerationFactor/{XML_COUNTER_NAMES[counter]}"
            acceleration[counter] = max(_read_integer(root, path) or 1, 1)
        name = " ".join(texts_at(root, "measurementInformation/protocolName"))
        identifiers = [text for path in _MRD_IDENTIFIERS for text in texts_at(root, path)]
        return cls(
            remove_identifiers(name, identifiers),
            settings_in_xml(root),
            counter_ranges,
            acceleration,
        )

    @classmethod
    def from_dicom(cls, dataset: Dataset) -> Self:
        """Read a classic or an enhanced DICOM header."""
        name = dataset.get("ProtocolName") or dataset.get("SeriesDescription") or ""
        identifiers = [str(dataset.get(keyword) or "") for keyword in _DICOM_IDENTIFIERS]
        return cls(remove_identifiers(str(name), identifiers), settings_in_dicom(dataset))

    def counter_range(self, counter: str) -> range:
        """Return the values that a loop counter should take: 0 alone if the header does not say."""
        return self.counter_ranges.get(counter, range(1))

    def count(self, counter: str) -> int:
        return len(self.counter_range(counter))


def _read_integer(root: Element, path: str) -> int | None:
    return next((int(text) for text in texts_at(root, path) if text), None)
