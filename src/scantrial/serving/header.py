"""What the server keeps of a scan's header. No header's text reaches a result by another way."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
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
MAX_SERIES_NUMBER = 99_999  # A longer number may be an ID or a date.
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
        protocol_name, series_description: without anything that may identify the patient.
        series_number, series_time: as the scanner's console lists them. The time is "HH:MM:SS".
        measurement_number: the `measurement_uid` of an MRD scan's data, such as Siemens' MID.
        has_burned_in_text: whether the header warns of identifying text in the pixels.
        settings: the sequence's timing and the field strength.
        counter_ranges: the values that each loop counter should take, where the header says.
        acceleration: the parallel imaging factor of the counters `LINE` and `PARTITION`.
    """

    protocol_name: str = ""
    settings: HeaderSettings = field(default_factory=dict)
    counter_ranges: Mapping[str, range] = field(default_factory=dict)
    acceleration: Mapping[str, int] = field(default_factory=lambda: {LINE: 1, PARTITION: 1})
    series_number: int | None = None
    series_description: str = ""
    series_time: str | None = None
    measurement_number: int | None = None
    has_burned_in_text: bool = False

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
        name, description, number, time = (
            " ".join(texts_at(root, f"measurementInformation/{element}"))
            for element in (
                "protocolName",
                "seriesDescription",
                "initialSeriesNumber",
                "seriesTime",
            )
        )
        identifiers = [text for path in _MRD_IDENTIFIERS for text in texts_at(root, path)]
        return cls(
            remove_identifiers(name, identifiers),
            settings_in_xml(root),
            counter_ranges,
            acceleration,
            series_number=_parse_series_number(number),
            series_description=remove_identifiers(description, identifiers),
            series_time=_parse_time(time),
        )

    @classmethod
    def from_dicom(cls, datasets: Sequence[Dataset]) -> Self:
        """Read the classic or enhanced DICOM headers of a series' files."""
        dataset = datasets[0]
        description = str(dataset.get("SeriesDescription") or "")
        name = str(dataset.get("ProtocolName") or description)
        identifiers = [str(dataset.get(keyword) or "") for keyword in _DICOM_IDENTIFIERS]
        return cls(
            remove_identifiers(name, identifiers),
            settings_in_dicom(dataset),
            series_number=_parse_series_number(_read_loosely(dataset, "SeriesNumber")),
            series_description=remove_identifiers(description, identifiers),
            series_time=_parse_time(_read_loosely(dataset, "SeriesTime")),
            has_burned_in_text=any(
                _read_loosely(file, "BurnedInAnnotation").upper() == "YES" for file in datasets
            ),
        )

    def without_counters(self) -> "ScanHeader":
        """Return the header of a scan whose counters come from its sequence instead."""
        blank = ScanHeader()
        return replace(self, counter_ranges=blank.counter_ranges, acceleration=blank.acceleration)

    def counter_range(self, counter: str) -> range:
        """Return the values that a loop counter should take: 0 alone if the header does not say."""
        return self.counter_ranges.get(counter, range(1))

    def count(self, counter: str) -> int:
        return len(self.counter_range(counter))


def _read_loosely(dataset: Dataset, keyword: str) -> str:
    """Return an element as text, or "" if it is malformed. A label is no reason to lose a scan."""
    try:
        return str(dataset.get(keyword, "")).strip()
    except (ValueError, TypeError, OverflowError):
        return ""


def _parse_series_number(text: str) -> int | None:
    is_number = re.fullmatch(r"[0-9]{1,12}", text)
    return int(text) if is_number and int(text) <= MAX_SERIES_NUMBER else None


def _parse_time(text: str) -> str | None:
    """Return an XML or DICOM time of day as "HH:MM:SS", or None if it is neither."""
    match = re.fullmatch(r"([01][0-9]|2[0-3]):?([0-5][0-9]):?([0-5][0-9])(?:[.Z+-].*)?", text)
    return ":".join(match.groups()) if match else None


def _read_integer(root: Element, path: str) -> int | None:
    return next((int(text) for text in texts_at(root, path) if text), None)
