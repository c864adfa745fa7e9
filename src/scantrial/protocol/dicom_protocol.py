"""The protocol that a DICOM series was acquired with, as far as its headers tell."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import pydicom

from scantrial.base.errors import InputError
from scantrial.base.settings import validate_settings
from scantrial.data.formats import dicom, naming_file_in_errors, read_geometry
from scantrial.data.formats.options import ReadOptions
from scantrial.data.orientation import axis_codes
from scantrial.data.phase_direction import AXIS_OF_CODE
from scantrial.data.scan import Scan
from scantrial.protocol.file import ProtocolFile
from scantrial.protocol.sampling import MAX_GRAPPA

_PRESET_FIELDS_T = {"64mT": 0.064, "0.3T": 0.3, "0.55T": 0.55, "1.5T": 1.5, "3T": 3}
_SIEMENS_PARALLEL_TEXT, _GE_PARALLEL_FACTORS = (0x0051, 0x1011), (0x0043, 0x1083)
_USUAL_PARTIAL_FOURIER = 0.75  # Headers say only whether it was used.


class _Header:
    """A classic or an enhanced header's values, by keyword, however deeply they are nested."""

    def __init__(self, dataset: pydicom.Dataset) -> None:
        self.dataset = dataset
        self._values: dict[str, list[Any]] = {}
        for element in dataset.iterall():
            if element.VM and element.VR != "SQ":
                values = list(element.value) if element.VM > 1 else [element.value]
                self._values.setdefault(element.keyword, values)

    def values(self, keyword: str) -> list[Any]:
        return self._values.get(keyword, [])

    def number(self, *keywords: str) -> float | None:
        """Return the first positive number under any of these keywords."""
        numbers = (float(value or 0) for keyword in keywords for value in self.values(keyword))
        return next((number for number in numbers if 0 < number < math.inf), None)

    def says(self, keyword: str, *words: str) -> bool:
        return any(str(value).upper() in words for value in self.values(keyword))


def read_dicom_protocol(path: Path, series: str | int | None = None) -> ProtocolFile:
    """Return the protocol of a DICOM series, with the gradients of the nearest preset scanner.

    Args:
        series: which one, if the folder holds several.
    """
    options: ReadOptions = {} if series is None else {"part": str(series)}
    scan = read_geometry(path, **options)
    if scan.format != "dicom":
        raise InputError(
            f"{path} holds no protocol. Give a protocol file (.toml), a DICOM series, a model "
            "or a run."
        )
    with naming_file_in_errors(path):
        header = _Header(dicom.read_header(path, options))
        field_t = header.number("MagneticFieldStrength")
        if not (field_t and header.number("RepetitionTime") and scan.voxel_mm):
            raise InputError(
                "its headers lack the field strength, the repetition time or the pixel spacing. "
                "Export it again with its MR parameters, or write a protocol file."
            )
    geometry, phase_resolution = _read_geometry(header, scan)
    table = {
        "name": "DICOM series",
        "scanner": _describe_scanner(header, field_t / 10_000 if field_t > 100 else field_t),
        "sequence": _read_sequence(header),
        "geometry": geometry,
        "sampling": _read_sampling(header) | {"phase_resolution": phase_resolution},
    }
    return validate_settings(ProtocolFile, table, path)


def _describe_scanner(header: _Header, field_t: float) -> dict[str, object]:
    preset = min(_PRESET_FIELDS_T, key=lambda name: abs(math.log(_PRESET_FIELDS_T[name] / field_t)))
    maker = "".join(header.values("Manufacturer")).lower()
    vendors = [{"vendor": vendor} for vendor in ("siemens", "ge") if maker.startswith(vendor)]
    return {"preset": preset, "field_t": field_t} | next(iter(vendors), {})


def _read_sequence(header: _Header) -> dict[str, object]:
    ti_ms = header.number("InversionTime", "InversionTimes")
    is_spin_echo = header.says("ScanningSequence", "SE") or header.says(
        "EchoPulseSequence", "SPIN", "BOTH"
    )
    is_gradient_echo = header.says("ScanningSequence", "GR") or header.says(
        "EchoPulseSequence", "GRADIENT"
    )
    is_planar = header.says("ScanningSequence", "EP") or header.says(
        "EchoPlanarPulseSequence", "YES"
    )
    if is_gradient_echo and not is_spin_echo and (ti_ms or is_planar):
        raise InputError(
            "the series is a gradient-echo EPI or a prepared gradient echo, such as MPRAGE, which "
            "scantrial does not simulate. Choose another series."
        )
    kind = "gradient-echo" if is_gradient_echo and not is_spin_echo else "spin-echo"
    kind = "echo-planar" if is_planar else "inversion-recovery" if ti_ms else kind
    flip_deg = header.number("FlipAngle")
    # In a spin echo, most scanners give the refocusing pulses' angle as the flip angle.
    is_refocusing = kind != "gradient-echo" and flip_deg and flip_deg > 90
    is_train = kind in ("spin-echo", "inversion-recovery")
    keys = {
        "kind": kind,
        "tr_ms": header.number("RepetitionTime"),
        "te_ms": header.number("EchoTime", "EffectiveEchoTime"),
        "ti_ms": ti_ms,
        "refocusing_deg" if is_refocusing else "flip_deg": flip_deg and min(flip_deg, 180),
        "echo_train": round(header.number("EchoTrainLength") or 1) if is_train else 1,
        "averages": max(round(header.number("NumberOfAverages") or 1), 1),
        "bandwidth_hz": header.number("PixelBandwidth"),
        "fat_saturation": header.says("ScanOptions", "FS", "SFS")
        or header.says("SpectrallySelectedSuppression", "FAT"),
        "slab": header.says("MRAcquisitionType", "3D"),
        "dummy_shots": 1,
    }
    return {key: value for key, value in keys.items() if value is not None}


def _read_geometry(header: _Header, scan: Scan) -> tuple[dict[str, object], float]:
    """Return the table of the geometry, and the phase resolution."""
    assert scan.voxel_mm is not None
    # The DICOM reader has turned the scan so that its columns are the phase-encoded axis.
    read_mm, phase_mm = np.multiply(scan.image_shape, scan.voxel_mm[:2]).tolist()
    codes = axis_codes(scan) if header.values("InPlanePhaseEncodingDirection") else None
    matrix = [*header.values("AcquisitionMatrix"), 0, 0, 0, 0]
    samples = max(matrix[:2]) or header.number("MRAcquisitionFrequencyEncodingSteps")
    samples = samples or scan.image_shape[0]
    lines = max(matrix[2:4]) or samples * phase_mm / read_mm
    sampled_percent = header.number("PercentSampling") or 100 * lines / phase_mm * read_mm / samples
    spacing_mm = scan.voxel_mm[2]
    slice_mm = min(header.number("SliceThickness") or spacing_mm, spacing_mm)
    slice_mm = spacing_mm if header.says("MRAcquisitionType", "3D") else slice_mm
    geometry = {
        "fov_mm": (round(read_mm, 1), round(phase_mm, 1)),
        "base_resolution": int(samples),
        "slices": scan.slices,
        "slice_mm": round(slice_mm, 2),
        "gap_mm": round(spacing_mm - slice_mm, 2),
        "phase_direction": AXIS_OF_CODE[codes[1]] if codes else None,
    }
    return geometry, round(min(sampled_percent / 100, 1), 3)


def _read_sampling(header: _Header) -> dict[str, object]:
    acceleration = header.number("ParallelReductionFactorInPlane") or _private_acceleration(header)
    is_partial = header.says("ScanOptions", "PFP") or (
        header.says("PartialFourier", "YES")
        and not header.says("PartialFourierDirection", "FREQUENCY")
    )
    return {
        "acceleration": min(max(round(acceleration), 1), MAX_GRAPPA),
        "partial_fourier": _USUAL_PARTIAL_FOURIER if is_partial else 1,
    }


def _private_acceleration(header: _Header) -> float:
    """Classic Siemens headers say "p2" for an acceleration of 2, and GE's give its inverse."""
    maker = "".join(header.values("Manufacturer")).lower()
    for prefix, tag in (("siemens", _SIEMENS_PARALLEL_TEXT), ("ge", _GE_PARALLEL_FACTORS)):
        if maker.startswith(prefix) and tag in header.dataset:
            pattern = r"p(\d+)" if prefix == "siemens" else r"(\d*\.?\d+)"
            if match := re.search(pattern, str(header.dataset[tag].value)):
                number = float(match[1]) or 1
                return number if prefix == "siemens" else 1 / number
    return 1
