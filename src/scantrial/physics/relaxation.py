"""The relaxation times of tissues at any field strength, and their signal under a sequence."""

import math
from typing import NamedTuple

import numpy as np

FAT_SHIFT_PPM = -3.45


class Relaxation(NamedTuple):
    """A tissue's proton density, relative to that of CSF, and its relaxation times."""

    density: float
    t1_ms: float
    t2_ms: float


# Each tissue has a proton density, and (T1, T2) in ms by field strength in T. docs/scanners.md
# names the sources.
_LITERATURE_VALUES: dict[str, tuple[float, dict[float, tuple[float, float]]]] = {
    "white": (0.68, {0.064: (254, 81), 0.55: (493, 89), 1.5: (656, 84), 3: (832, 80)}),
    "grey": (0.82, {0.064: (377, 105), 0.55: (717, 112), 1.5: (1188, 95), 3: (1331, 110)}),
    "csf": (1.0, {0.05: (3695, 1584), 3: (4300, 2000)}),
    "scalp": (1.0, {0.05: (130, 90), 0.55: (187, 93), 3: (382, 140)}),  # taken as fat
}


def relaxation_at(field_t: float) -> dict[str, Relaxation]:
    """Return the properties of "white", "grey", "csf" and "scalp" at a field strength.

    The times follow a power law, T = a B0^b, between published values, and are constant beyond.

    Args:
        field_t: The field strength B0.
    """
    tissues = {}
    for name, (density, times_by_field) in _LITERATURE_VALUES.items():
        log_fields = np.log(list(times_by_field))
        t1_ms, t2_ms = (
            math.exp(np.interp(math.log(field_t), log_fields, log_times))
            for log_times in np.log(list(times_by_field.values())).T
        )
        tissues[name] = Relaxation(density, t1_ms, t2_ms)
    return tissues


def steady_state_signal(
    tissue: Relaxation, tr_ms: float, te_ms: float, ti_ms: float | None, flip_deg: float | None
) -> float:
    """Return the steady-state signal, density Mz sin(flip) exp(-TE / T2).

    With E1 = exp(-TR / T1), the longitudinal magnetisation is

        Mz = 1 - 2 exp(-TI / T1) + E1        for inversion recovery
        Mz = (1 - E1) / (1 - cos(flip) E1)   for a spin echo or a spoiled gradient echo

    The signal is signed, so that tissues on either side of their null cancel within a voxel.

    Args:
        tissue: The proton density and relaxation times.
        tr_ms: The repetition time.
        te_ms: The echo time.
        ti_ms: The inversion time, or None without an inversion pulse.
        flip_deg: The flip angle, or None for 90 degrees.
    """
    e1 = math.exp(-tr_ms / tissue.t1_ms)
    flip_rad = math.radians(flip_deg or 90)
    if ti_ms:
        longitudinal = 1 - 2 * math.exp(-ti_ms / tissue.t1_ms) + e1
    else:
        longitudinal = (1 - e1) / (1 - math.cos(flip_rad) * e1)
    return tissue.density * longitudinal * math.sin(flip_rad) * math.exp(-te_ms / tissue.t2_ms)
