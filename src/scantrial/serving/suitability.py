"""Whether a scan is what a model was trained for: its samples, geometry and contrast."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from scantrial.acquisition.protocol import Acquisition
from scantrial.base.errors import InputError
from scantrial.data.scan import Scan
from scantrial.serving.facts import Facts
from scantrial.serving.intake import Arrival

# The most by which a scan's value and the model's may differ, as a ratio.
# A model states one geometry, though its training scans varied, most of all across the slices.
_CLOSE, _IN_PLANE, _THROUGH_PLANE, _OF_A_PRESET = 1.15, 1.25, 1.75, 2.5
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
    """Raise at a mismatch. Return notes of lesser ones, and of what could not be compared."""
    acquisition.check(scan, as_acquired=True)
    if arrival.scattered:
        raise InputError("its slices are not an even, parallel stack. Plan them as one.")
    if scan.matrix[0] * _CLOSE < acquisition.matrix[0]:
        raise _differs("matrix", f"{scan.matrix[0]} along the readout", f"{acquisition.matrix[0]}")
    notes = []
    unchecked = [] if scan.voxel_mm and acquisition.sequence.fov_mm else ["field of view"]
    for what, unit, own, wanted, most in _geometry(acquisition, scan):
        sizes = [" x ".join(f"{n:.3g}" for n in sides) + f" {unit}" for sides in (own, wanted)]
        if not all(_near(*pair, most) for pair in zip(own, wanted, strict=True)):
            raise _differs(what, *sizes)
        if not all(_near(*pair, _CLOSE) for pair in zip(own, wanted, strict=True)):
            notes.append("Its {} is {}, and the model's protocol has {}.".format(what, *sizes))
    if names := ", ".join(unchecked + _check_contrast(acquisition, scan, arrival.facts)):
        notes.append(f"Not checked, as the scan or the model does not say: {names}.")
    return notes


def _geometry(
    acquisition: Acquisition, scan: Scan
) -> Iterator[tuple[str, str, Sequence[float], Sequence[float], float]]:
    """Each measure's name and unit, the scan's and the model's, and the ratio allowed."""
    sequence, scanner = acquisition.sequence, acquisition.scanner
    # A simulated scanner cannot make slices thinner than its source's, whatever its protocol says,
    # nor a stack longer. The model does not record what it was then trained on.
    spacing = math.inf if scanner.voxel_mm else _THROUGH_PLANE
    coverage = _OF_A_PRESET if scanner.sequence and scanner.sequence.slices else _THROUGH_PLANE
    unit, covered, wanted = "slices", float(scan.slices), float(sequence.slices or 0)
    if scan.voxel_mm and sequence.fov_mm and sequence.slice_mm:
        fov = np.multiply(scan.voxel_mm[:2], scan.matrix).tolist()
        yield "field of view", "mm", fov, sequence.fov_mm, _IN_PLANE
        yield "slice spacing", "mm", scan.voxel_mm[2:], [sequence.slice_mm], spacing
        unit, covered, wanted = "mm", covered * scan.voxel_mm[2], wanted * sequence.slice_mm
    if covered < wanted:
        yield "coverage", unit, [covered], [wanted], coverage


def _check_contrast(acquisition: Acquisition, scan: Scan, facts: Facts) -> list[str]:
    stated, unchecked = facts.settings, []
    contrast, contrasts = acquisition.volume(scan)[0], scan.kspace.shape[1]
    wanted = settings_of(acquisition)
    for name, value in wanted.items():
        (words, unit), values = _NAMES[name], stated.get(name)
        if values:
            own = values[contrast if len(values) == contrasts else 0]
            if not _near(own, value, _CLOSE):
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
