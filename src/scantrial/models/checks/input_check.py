"""The one check of a scan's samples, geometry and header, for a trial, `predict` and `serve`.

What only the images can tell is checked after they are read: see `abstention`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scantrial.data.formats.sequence_settings import HeaderSettings
from scantrial.data.orientation import Reorientation, plane_of
from scantrial.data.phase_direction import needs_transposing
from scantrial.data.scan import Scan
from scantrial.models.checks.low_field_detection import is_low_field
from scantrial.models.checks.training_scans import Geometry, Range, TrainingScans
from scantrial.protocol.compatibility import check_samples, is_full_scan, locate_images
from scantrial.protocol.protocol import Protocol

# The most by which a scan's value and the model's may differ, as a ratio.
_CLOSE, _IN_PLANE, _THROUGH_PLANE = 1.15, 1.25, 1.75
_NAMES = {
    "tr_ms": ("TR", "ms"),
    "te_ms": ("TE", "ms"),
    "ti_ms": ("TI", "ms"),
    "flip_deg": ("flip angle", "degrees"),
    "field_t": ("field", "T"),
}


class CheckedScan(NamedTuple):
    """A scan that holds a model's samples.

    Attributes:
        scan: in the model's orientation.
        reorientation: how it got there.
        as_acquired: whether it is to be read as it is, with no scanner simulated.
        mismatch: why the model cannot assess it, if its geometry or header tells.
        notes: lesser differences, and what could not be compared.
    """

    scan: Scan
    reorientation: Reorientation
    as_acquired: bool
    mismatch: str | None
    notes: list[str]


def check_input(
    scan: Scan,
    protocol: Protocol,
    training: TrainingScans | None,
    *,
    header: HeaderSettings | None = None,
    as_acquired: bool = False,
) -> CheckedScan:
    """Turn a scan to a model's orientation, and compare it with what the model was trained for.

    Args:
        scan: a full or undersampled scan.
        protocol: the model's.
        training: the model's record of its training scans. Formats before version 4 have none.
        header: the timing and field that the scan's file or stream states.
        as_acquired: read even a full scan as it is, and require every one of the model's samples.

    Raises:
        InputError: if the scan lacks the model's lines, trajectory, coils, contrasts or frames.
    """
    header, geometry = header or {}, training.geometry if training else None
    scan = scan.with_reference_lines()
    reorientation = Reorientation.to_match(scan, geometry.orientations if geometry else [])
    if direction := None if geometry else protocol.sequence.phase_direction:
        reorientation = Reorientation(transpose=needs_transposing(scan, direction))
    is_full = is_full_scan(protocol, scan)
    # A scan that played the model's own sequence has its contrast and noise already.
    as_acquired = as_acquired or bool(protocol.signal_model and scan.played_settings is not None)
    scan = reorientation.apply(scan, keep_lines=not is_full)
    check_samples(protocol, scan, as_acquired)
    mismatches = []
    if (as_acquired or not is_full) and scan.matrix[0] * _CLOSE < protocol.matrix[0]:
        readout = f"{scan.matrix[0]} along the readout"
        mismatches.append(_differs("matrix", readout, str(protocol.matrix[0])))
    as_acquired = as_acquired or not is_full or is_low_field(scan, protocol, training, header)
    mismatches += geometry_mismatches(scan, protocol, geometry, as_acquired=as_acquired)
    unchecked = [] if scan.voxel_mm and protocol.sequence.fov_mm else ["field of view"]
    # Where a new scan is simulated from this one, the header describes the source and not that.
    changes = (protocol.trajectory, protocol.imperfections, protocol.signal_model)
    simulates_sequence = protocol.scanner.simulates_low_field or any(changes)
    if as_acquired or not simulates_sequence:
        timing_mismatches, unstated = _compare_header(scan, protocol, header)
        mismatches += timing_mismatches
        unchecked += unstated
    notes = list(_geometry_notes(scan, protocol))
    if unchecked:
        notes.append(f"Not checked, as the scan or the model does not say: {', '.join(unchecked)}.")
    return CheckedScan(scan, reorientation, as_acquired, next(iter(mismatches), None), notes)


def settings_of(protocol: Protocol) -> dict[str, float]:
    """Return the timing and field that a model's study stated, or that its physics needed."""
    stated = protocol.sequence.model_dump() | {"field_t": protocol.scanner.field_t}
    return {name: value for name in _NAMES if (value := stated[name])}


def geometry_mismatches(
    scan: Scan, protocol: Protocol, geometry: Geometry | None, *, as_acquired: bool = False
) -> Iterator[str]:
    """Say how a scan's plane, field of view and slice spacing lie outside the model's range.

    That range spans the model's protocol and its training scans, with a margin on either side.
    """
    planes = dict.fromkeys(map(plane_of, geometry.orientations if geometry else []))
    if planes and scan.plane and scan.plane not in planes:
        yield _differs("plane", scan.plane, " or ".join(planes) + " slices")
    sequence = protocol.sequence
    if not (scan.voxel_mm and sequence.fov_mm and sequence.spacing_mm):
        return
    if geometry and not (geometry.fov_mm and geometry.spacing_mm):
        return  # the training scans had no voxel size, so the protocol's is only nominal
    fov_mm, spacing_mm = _fov_mm(scan), scan.voxel_mm[2]
    ranges = geometry.fov_mm if geometry and geometry.fov_mm else (None, None)
    if not all(
        _within(side, nominal, trained, _IN_PLANE)
        for side, nominal, trained in zip(fov_mm, sequence.fov_mm, ranges, strict=True)
    ):
        yield _differs("field of view", _in_mm(fov_mm), _in_mm(sequence.fov_mm))
    spacings = geometry.spacing_mm if geometry else None
    if protocol.scanner.voxel_mm:
        # A simulated scanner merges thin slices, and cannot split thick ones. An older model does
        # not record how thick its source's were.
        thinnest, thickest = spacings or (0, math.inf)
        spacings = (thinnest if as_acquired else 0, thickest)
    if not _within(spacing_mm, sequence.spacing_mm, spacings, _THROUGH_PLANE):
        yield _differs("slice spacing", _in_mm([spacing_mm]), _in_mm([sequence.spacing_mm]))


def _geometry_notes(scan: Scan, protocol: Protocol) -> Iterator[str]:
    sequence = protocol.sequence
    if not (scan.voxel_mm and sequence.fov_mm and sequence.spacing_mm):
        return
    for name, sizes, nominal in [
        ("field of view", _fov_mm(scan), sequence.fov_mm),
        ("slice spacing", scan.voxel_mm[2:], [sequence.spacing_mm]),
    ]:
        if not all(_within(*pair, None, _CLOSE) for pair in zip(sizes, nominal, strict=True)):
            yield f"Its {name} is {_in_mm(sizes)}, and the model's protocol has {_in_mm(nominal)}."


def _compare_header(
    scan: Scan, protocol: Protocol, header: HeaderSettings
) -> tuple[list[str], list[str]]:
    """Return the mismatches of timing and field, and the names of what could not be compared."""
    mismatches, unchecked = [], []
    contrast, contrasts = locate_images(protocol, scan)[0][0], scan.kspace.shape[1]
    stated = settings_of(protocol)
    for key, expected in stated.items():
        name, unit = _NAMES[key]
        if values := header.get(key):
            value = values[contrast if len(values) == contrasts else 0]
            if not _within(value, expected, None, _CLOSE):
                mismatches.append(_differs(name, f"{value:g} {unit}", f"{expected:g} {unit}"))
        elif key == "ti_ms" and header.get("te_ms"):
            mismatches.append(
                _differs("sequence", "no inversion recovery", f"a TI of {expected:g} ms")
            )
        else:
            unchecked.append(name)
    if not stated.keys() & {"tr_ms", "te_ms"}:
        unchecked.append("sequence timing")
    return mismatches, unchecked


def _fov_mm(scan: Scan) -> list[float]:
    assert scan.voxel_mm is not None
    return np.multiply(scan.voxel_mm[:2], scan.matrix).tolist()


def _within(value: float, nominal: float, trained: Range | None, ratio: float) -> bool:
    ends = [nominal, *(trained or ())]
    return min(ends) / ratio <= value <= max(ends) * ratio


def _in_mm(sizes: Sequence[float]) -> str:
    return " x ".join(f"{size:.3g}" for size in sizes) + " mm"


def _differs(name: str, value: str, expected: str) -> str:
    return (
        f"The scan's {name} is {value}, and the model was trained for {expected}. "
        "Use the model's protocol."
    )
