"""Whether a scan is what a model was trained for: its samples, geometry and contrast."""

import math

import numpy as np

from scantrial.acquisition.protocol import Acquisition
from scantrial.base.errors import InputError
from scantrial.data.scan import Scan
from scantrial.serving.facts import Facts
from scantrial.serving.intake import Arrival

# The most by which a scan's value and the model's may differ, as a ratio.
_FIELD_OF_VIEW = _RESOLUTION = _SETTING = 1.15
_SPACING = _COVERAGE = 1.35
_NAMES = {
    "tr_ms": ("TR", "ms"),
    "te_ms": ("TE", "ms"),
    "ti_ms": ("TI", "ms"),
    "flip_deg": ("flip angle", "degrees"),
    "field_t": ("field", "T"),
}


def settings_of(acquisition: Acquisition) -> dict[str, float]:
    """The timing and field that a model's study stated, or that its physics needed."""
    stated = acquisition.sequence.model_dump() | {"field_t": acquisition.scanner.field_t}
    return {name: value for name in _NAMES if (value := stated[name])}


def reach_of(acquisition: Acquisition) -> float:
    """How far the sampling goes, as a share of the way to k-space's edge."""
    return float((np.abs(acquisition.coordinates) / np.divide(acquisition.matrix, 2)).max())


def check(acquisition: Acquisition, scan: Scan, arrival: Arrival) -> list[str]:
    """Raise at a mismatch. Return the names of what could not be compared, for want of a value."""
    acquisition.check(scan, as_acquired=True)
    if arrival.scattered:
        raise InputError("its slices are not an even, parallel stack. Plan them as one.")
    return _check_geometry(acquisition, scan) + _check_contrast(acquisition, scan, arrival.facts)


def _check_geometry(acquisition: Acquisition, scan: Scan) -> list[str]:
    sequence = acquisition.sequence
    if scan.matrix[0] * _RESOLUTION < acquisition.matrix[0]:
        raise _differs("matrix", f"{scan.matrix[0]} along the readout", f"{acquisition.matrix[0]}")
    spacing, wanted_spacing = 1.0, 1.0
    if measurable := scan.voxel_mm and sequence.fov_mm and sequence.slice_mm:
        assert scan.voxel_mm and sequence.fov_mm and sequence.slice_mm
        fov = np.multiply(scan.voxel_mm[:2], scan.matrix)
        if not all(map(_near, fov, sequence.fov_mm, [_FIELD_OF_VIEW] * 2)):
            sizes = ("{:.0f} x {:.0f} mm".format(*own) for own in (fov, sequence.fov_mm))
            raise _differs("field of view", *sizes)
        spacing, wanted_spacing = scan.voxel_mm[2], sequence.slice_mm
        if not _near(spacing, wanted_spacing, _SPACING):
            raise _differs("slice spacing", f"{spacing:.3g} mm", f"{wanted_spacing:.3g} mm")
    if scan.slices * spacing * _COVERAGE < (sequence.slices or 0) * wanted_spacing:
        raise InputError(
            f"it covers too little: it has {scan.slices} slices, and the model was trained on "
            f"{sequence.slices}. Scan the whole stack."
        )
    return [] if measurable else ["field of view"]


def _check_contrast(acquisition: Acquisition, scan: Scan, facts: Facts) -> list[str]:
    stated, unchecked = facts.settings, []
    contrast, contrasts = acquisition.volume(scan)[0], scan.kspace.shape[1]
    wanted = settings_of(acquisition)
    for name, value in wanted.items():
        (words, unit), values = _NAMES[name], stated.get(name)
        if values:
            own = values[contrast if len(values) == contrasts else 0]
            if not _near(own, value, _SETTING):
                raise _differs(words, f"{own:g} {unit}", f"{value:g} {unit}")
        elif name == "ti_ms" and stated.get("te_ms"):
            raise _differs("sequence", "no inversion recovery", f"a TI of {value:g} ms")
        else:
            unchecked.append(words)
    return unchecked if wanted.keys() & {"tr_ms", "te_ms"} else [*unchecked, "sequence timing"]


def _near(value: float, wanted: float, ratio: float) -> bool:
    return value > 0 and abs(math.log(value / wanted)) <= math.log(ratio)


def _differs(what: str, value: str, wanted: str) -> InputError:
    return InputError(
        f"its {what} is {value}, and the model was trained for {wanted}. Use the model's protocol."
    )
