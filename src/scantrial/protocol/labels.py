"""The counters and flags that each readout of an exported sequence carries."""

import numpy as np

from scantrial.protocol.blocks import Adc
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.schedule import Slot


class ReadoutLabels:
    """Gives a protocol's readouts their Pulseq labels.

    Attributes:
        centre_line: the `LIN` of the centre of k-space.
    """

    def __init__(self, protocol: Protocol) -> None:
        self._sequence = protocol.sequence
        self.centre_line = 0 if protocol.trajectory else protocol.matrix[1] // 2
        shots = protocol.trajectory.shots if protocol.trajectory else 0
        self._lines = np.arange(shots) if shots else protocol.masks[0]
        steps = np.diff(self._lines)
        self._acceleration = int(steps.max(initial=1))
        has_neighbour = np.r_[False, steps == 1] | np.r_[steps == 1, False]
        is_regular = not (self._lines[~has_neighbour] % self._acceleration).any()
        self._is_reference = has_neighbour if self._acceleration > 1 and is_regular else None

    def __call__(self, slot: Slot, adc: Adc) -> dict[str, int]:
        line = 0 if adc.shot is None else int(self._lines[adc.shot])
        labels = {"LIN": line + self.centre_line, "SLC": slot.slice, "AVG": slot.average or 0}
        if self._sequence.slab:
            labels["PAR"] = adc.partition
        if self._sequence.family == "echo-planar":
            labels |= {"NAV": int(adc.shot is None), "REV": int(adc.is_reversed)}
        if self._is_reference is not None:
            is_reference = adc.shot is not None and bool(self._is_reference[adc.shot])
            is_also_imaging = is_reference and line % self._acceleration == 0
            labels |= {"REF": int(is_reference), "IMA": int(is_also_imaging)}
        return labels
