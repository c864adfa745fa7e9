"""The five tissues whose signals are simulated, and their properties on a scanner."""

from typing import NamedTuple

from scantrial.physics.relaxation import FAT_SHIFT_PPM, Relaxation, relaxation_at
from scantrial.protocol.scanner import Scanner

TISSUES = ("white", "grey", "csf", "lesion", "fat")
WHITE, GREY, CSF, LESION, FAT = range(len(TISSUES))
# A lesion's values are assumed. Its T1 is this multiple of grey matter's, at any field.
_LESION_DENSITY, _LESION_T1_RATIO, _LESION_T2_MS = 0.9, 1.05, 170


class TissueProperties(NamedTuple):
    """A tissue's proton density relative to CSF, its relaxation times and its chemical shift."""

    density: float
    t1_ms: float
    t2_ms: float
    shift_ppm: float


def tissue_properties(scanner: Scanner, field_t: float) -> tuple[TissueProperties, ...]:
    """Return each of `TISSUES` at a field strength, or as the scanner states it."""
    at_field = relaxation_at(field_t)
    lesion = Relaxation(_LESION_DENSITY, _LESION_T1_RATIO * at_field["grey"].t1_ms, _LESION_T2_MS)
    relaxation = at_field | {"lesion": lesion} | scanner.relaxation
    relaxation.setdefault("fat", relaxation["scalp"])
    return tuple(
        TissueProperties(*relaxation[name], FAT_SHIFT_PPM if name == "fat" else 0)
        for name in TISSUES
    )
