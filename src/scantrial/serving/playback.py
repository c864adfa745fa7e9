"""Turns a scan into the MRD messages that a scanner would send."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from scantrial.data.formats import format_of, ismrmrd, mrd
from scantrial.data.formats.mrd_images import make_image, slice_geometry
from scantrial.data.formats.records import LAST_IN_SLICE, LINE
from scantrial.data.formats.sequence_settings import SETTINGS, HeaderSettings
from scantrial.data.scan import Scan
from scantrial.serving.header import XML_COUNTER_NAMES


def read_ismrmrd_messages(path: Path) -> Iterator[mrd.Message] | None:
    """Return an MRD file's header and readouts or images unchanged, or None if it is not one."""
    if path.is_dir() or format_of(path) != "hdf5" or not ismrmrd.is_mrd(path):
        return None
    xml, records, images = ismrmrd.read_content(path)
    header = [mrd.Text(mrd.HEADER, xml)] if xml else []
    return chain(header, images if records is None else mrd.as_readouts(records))


def stream_readouts(
    scan: Scan, protocol_name: str, settings: HeaderSettings
) -> Iterator[mrd.Message]:
    """Yield a header, and then slice by slice each shot, or each line that was acquired."""
    is_sent = np.asarray(scan.kspace.any(axis=(0, 3, 4)))  # (contrasts, frames, lines or shots)
    if scan.trajectory is not None:
        is_sent[:] = True
    elif scan.simulated:
        is_sent &= scan.acquired
    lines = np.flatnonzero(is_sent.any(axis=(0, 1)))
    line_limits = (int(lines.min(initial=2**15)), int(lines.max(initial=0)))
    yield _build_header(scan, protocol_name, settings, line_limits)

    counters = np.argwhere(is_sent)
    heads = _build_readout_heads(scan, counters)
    centre_pixel = [  # of k-space's full field of view, in the cropped image
        size // 2 - (size - cropped_size) // 2
        for size, cropped_size in zip(scan.matrix, scan.image_shape, strict=True)
    ]
    for index in range(scan.slices):
        heads["idx"]["slice"] = index
        for name, value in slice_geometry(scan, index, centre_pixel).items():
            heads[name] = value
        for head, (contrast, frame, line) in zip(heads, counters.tolist(), strict=True):
            coordinates = b""
            if scan.trajectory is not None:
                coordinates = scan.trajectory[index, contrast, frame, :, line].tobytes()
            samples = scan.kspace[index, contrast, frame, :, :, line]
            yield mrd.ReadoutMessage(head.tobytes(), coordinates, samples.tobytes())


def stream_images(
    scan: Scan, protocol_name: str, settings: HeaderSettings
) -> Iterator[mrd.Message]:
    """Yield a header, and then the magnitude images, as a scanner's own reconstruction would."""
    yield _build_header(scan, protocol_name, settings, line_limits=None)
    for index in range(scan.slices):
        images = scan.image([index])[0]
        for contrast, frame in np.ndindex(images.shape[:2]):
            counters = {"slice": index, "contrast": contrast, "phase": frame}
            yield make_image(images[contrast, frame], scan, index, {}, **counters)


def _build_readout_heads(scan: Scan, counters: NDArray[np.intp]) -> NDArray[np.void]:
    """Return (readouts,) MRD headers for one slice, without its number and position.

    Args:
        counters: (readouts, 3) the contrast, frame and line of each.
    """
    coil_count, sample_count = scan.kspace.shape[3:5]
    heads = np.zeros(len(counters), mrd.READOUT_HEAD)
    heads["version"] = 1
    heads["number_of_samples"] = sample_count
    heads["center_sample"] = sample_count // 2
    heads["active_channels"] = heads["available_channels"] = coil_count
    heads["trajectory_dimensions"] = 0 if scan.trajectory is None else 2
    for name, values in zip(("contrast", "phase", LINE), counters.T, strict=True):
        heads["idx"][name] = values
    heads["flags"][-1:] = LAST_IN_SLICE
    return heads


def _build_header(
    scan: Scan, protocol_name: str, settings: HeaderSettings, line_limits: tuple[int, int] | None
) -> mrd.Text:
    """Return the XML header. `line_limits` are the first and last line, if readouts follow."""
    limits = {}
    if line_limits:
        first, last = line_limits
        centre = scan.kspace.shape[-1] // 2
        limits[XML_COUNTER_NAMES[LINE]] = {"minimum": first, "maximum": last, "center": centre}
    for name, count in zip(("slice", "contrast", "phase"), scan.kspace.shape[:3], strict=True):
        limits[name] = {"minimum": 0, "maximum": count - 1, "center": 0}

    settings_by_section: dict[str, dict[str, object]] = defaultdict(dict)
    for name, values in settings.items():
        xml_path, _ = SETTINGS[name]
        section, element = xml_path.split("/")
        settings_by_section[section][element] = list(values)

    parameters = {"contrasts": ",".join(scan.contrasts), "trajectory_units": "cycles/fov"}
    content = {
        "measurementInformation": {
            "patientPosition": "HFS",
            "protocolName": mrd.make_printable(protocol_name),
        },
        "acquisitionSystemInformation": settings_by_section["acquisitionSystemInformation"],
        "experimentalConditions": {"H1resonanceFrequency_Hz": 0},
        "encoding": {
            "encodedSpace": _describe_space(scan, scan.matrix),
            "reconSpace": _describe_space(scan, scan.image_shape),
            "encodingLimits": limits,
            "trajectory": "cartesian" if scan.trajectory is None else "other",
        },
        "sequenceParameters": settings_by_section["sequenceParameters"],
        "userParameters": {
            "userParameterString": [
                {"name": name, "value": value} for name, value in parameters.items() if value
            ]
        },
    }
    root = ElementTree.Element("ismrmrdHeader", xmlns="http://www.ismrm.org/ISMRMRD")
    _fill_element(root, content)
    return mrd.Text(mrd.HEADER, ElementTree.tostring(root, encoding="utf-8"))


def _describe_space(scan: Scan, shape: tuple[int, int]) -> dict[str, object]:
    """Return the matrix and field of view of one slice. A field of view of 0 is unknown."""
    matrix = (*shape, 1)
    fov_mm = np.multiply(scan.voxel_mm or 0, matrix).tolist()
    return {
        "matrixSize": dict(zip("xyz", matrix, strict=True)),
        "fieldOfView_mm": dict(zip("xyz", fov_mm, strict=True)),
    }


def _fill_element(element: ElementTree.Element, content: Any) -> None:
    """Write nested dictionaries as XML. A list repeats its element, and anything else is text."""
    if not isinstance(content, dict):
        element.text = str(content)
        return
    for name, value in content.items():
        for child in value if isinstance(value, list) else [value]:
            _fill_element(ElementTree.SubElement(element, name), child)
