"""Reading a Siemens scanner's limits from the .asc file of its gradient system."""

import re
import tempfile
from pathlib import Path
from typing import Any

from scantrial.base.errors import InputError
from scantrial.base.settings import validate_settings
from scantrial.protocol.safety.limits import SafetyLimits

_MAX_FILE_BYTES = 10_000_000
_COMPANION = "_GSWD_SAFETY"  # Newer software keeps the SAFE parameters in a second file.
_NEEDED_LINE = re.compile(
    r"^[ \t]*([\w.\[\]]*(?:flGSWD|GScaleFactor|AcousticResonance)[\w\[\]]*)[ \t]*=[ \t]*([^\s#/]*)",
    re.MULTILINE | re.ASCII,
)


def read_site_limits(path: Path) -> SafetyLimits:
    """Return the default limits with the SAFE parameters and forbidden bands of one scanner.

    Args:
        path: the gradient system's file, such as MP_GPA_K2309_2250V_951A_AS82.asc. A file beside
            it whose name ends in _GSWD_SAFETY.asc is read too.
    """
    from pypulseq.utils.siemens.asc_to_hw import asc_to_acoustic_resonances, asc_to_hw

    companion = path.with_name(f"{path.stem}{_COMPANION}{path.suffix}")
    lines = _read_needed_lines(path) + (_read_needed_lines(companion) if companion.exists() else [])
    try:
        asc = _parse(lines)
        bands = asc_to_acoustic_resonances(asc)
        if "asGPAParameters" not in asc:  # pypulseq would guess the older layout's scale factors.
            scales = {f"flGScaleFactor{axis}": asc[f"flGCGScaleFactor{axis}"] for axis in "XYZ"}
            asc["asGPAParameters"] = [{"sGCParameters": scales}]
        hardware = asc_to_hw(asc)
    except (KeyError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{path} lacks some of the acoustic resonances, gradient scale factors or nerve "
            "stimulation parameters (flGSWD...). Name the gradient system's MP_GPA_*.asc file, "
            f"and keep any {_COMPANION}.asc file of the same name beside it."
        ) from error
    table = {
        "safe_axes": [
            {
                "tau_ms": (axis.tau1, axis.tau2, axis.tau3),
                "weights": (axis.a1, axis.a2, axis.a3),
                "limit_t_m_s": axis.stim_limit,
                "scale": axis.g_scale,
            }
            for axis in (hardware.x, hardware.y, hardware.z)
        ],
        "forbidden_bands_hz": [(band["frequency"], band["bandwidth"]) for band in bands],
    }
    # pypulseq pairs the two lists in order, and drops a resonance whose width is missing.
    frequencies, widths = (
        {key.replace(word, "") for key, value in lines if f"Resonance{word}" in key and value}
        for word in ("Frequency", "Bandwidth")
    )
    if frequencies - widths:
        raise InputError(f"{path}: an acoustic resonance has no bandwidth. Copy the file again.")
    return validate_settings(SafetyLimits, table, path)


def _read_needed_lines(path: Path) -> list[tuple[str, float]]:
    """Return the keys and values that matter, as pypulseq stops at other lines, such as hex."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Name the gradient system's MP_GPA_*.asc file.")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(f"{path} is too large to be a gradient system's .asc file.")
    # Comments may be in any Windows code page, and Latin-1 reads every byte.
    text = path.read_text(encoding="latin-1").removeprefix("\xef\xbb\xbf")
    lines = []
    for key, value in _NEEDED_LINE.findall(text):
        try:
            lines.append((key, float(value)))
        except ValueError:
            raise InputError(f"{path}: {key} should be a number, not '{value:.40}'.") from None
    return lines


def _parse(lines: list[tuple[str, float]]) -> dict[str, Any]:
    """Return keys and values as pypulseq's nested dictionaries, with each list in order."""
    from pypulseq.utils.siemens.readasc import readasc

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder) / "limits.asc"
        scratch.write_text("".join(f"{key} = {value:.12f}\n" for key, value in sorted(lines)))
        return readasc(str(scratch))[0]
