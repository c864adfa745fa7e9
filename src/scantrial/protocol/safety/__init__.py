"""Nerve stimulation, acoustic resonances and RF power: estimates to design a protocol within.

They do not replace the scanner's own checks. Importing this loads neither torch nor pypulseq.
"""

from scantrial.protocol.safety.acoustics import forbidden_band
from scantrial.protocol.safety.limits import SafeAxis, SafetyLimits
from scantrial.protocol.safety.sar import head_sar_w_kg
from scantrial.protocol.safety.site import read_site_limits
from scantrial.protocol.safety.stimulation import stimulation_percent

__all__ = [
    "SafeAxis",
    "SafetyLimits",
    "forbidden_band",
    "head_sar_w_kg",
    "read_site_limits",
    "stimulation_percent",
]
