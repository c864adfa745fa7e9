"""The sequence timing and field strength that a scan's header states."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import h5py
import pydicom

from scantrial.data.formats import dicom, ismrmrd, naming_file_in_errors
from scantrial.data.formats.encoding import parse_xml, texts_at
from scantrial.data.formats.options import ReadOptions
from scantrial.data.scan import Scan

# By the name that a sequence or scanner gives each: its path in an MRD header, and in DICOM.
SETTINGS = {
    "tr_ms": ("sequenceParameters/TR", ["RepetitionTime"]),
    "te_ms": ("sequenceParameters/TE", ["EchoTime", "EffectiveEchoTime"]),
    "ti_ms": ("sequenceParameters/TI", ["InversionTime", "InversionTimes"]),
    "flip_deg": ("sequenceParameters/flipAngle_deg", ["FlipAngle"]),
    "field_t": ("acquisitionSystemInformation/systemFieldStrength_T", ["MagneticFieldStrength"]),
}
# The values stated for each of `SETTINGS`, such as an echo time for each contrast.
HeaderSettings = Mapping[str, Sequence[float]]


def settings_in_xml(root: ElementTree.Element) -> HeaderSettings:
    """Return the settings in a parsed MRD header."""
    return {name: _keep_positive(texts_at(root, path)) for name, (path, _) in SETTINGS.items()}


def settings_in_dicom(dataset: pydicom.Dataset) -> HeaderSettings:
    """Return the settings in a classic or enhanced DICOM header."""
    names = {keyword: name for name, (_, keywords) in SETTINGS.items() for keyword in keywords}
    values: dict[str, list[object]] = {name: [] for name in SETTINGS}
    for element in dataset.iterall():
        if element.keyword in names and element.VM:
            values[names[element.keyword]] += element.value if element.VM > 1 else [element.value]
    return {name: tuple(sorted(set(_keep_positive(stated)))) for name, stated in values.items()}


def read_settings(path: Path, scan_format: str, options: ReadOptions) -> HeaderSettings:
    """Return the settings of a DICOM, ISMRMRD or fastMRI scan. Other formats give none.

    Args:
        path: the file or folder that `read_scan` opened.
        scan_format: the `format` of the scan that it gave.
        options: those that it was given, which choose among a folder's series.
    """
    if scan_format not in ("dicom", "ismrmrd", "fastmri"):
        return {}
    with naming_file_in_errors(path):
        if scan_format == "dicom":
            return settings_in_dicom(dicom.read_header(path, options))
        if scan_format == "ismrmrd":
            xml = ismrmrd.read_xml(path, options.get("part"))
            return settings_in_xml(parse_xml(xml)) if xml else {}
        with h5py.File(path, "r") as file:
            if "ismrmrd_header" in file:
                return settings_in_xml(parse_xml(file["ismrmrd_header"][()]))
    return {}


def _keep_positive(values: Iterable[Any]) -> tuple[float, ...]:
    numbers = (float(value or 0) for value in values)
    return tuple(number for number in numbers if 0 < number < math.inf)


def with_played_settings(header: HeaderSettings, scan: Scan) -> HeaderSettings:
    """Return a header's settings, with the timing of the Pulseq sequence if one was played.

    The header's own timing is then that of whatever protocol the interpreter was started from.
    """
    if scan.played_settings is None:
        return header
    return {"field_t": header.get("field_t", ()), **scan.played_settings}
