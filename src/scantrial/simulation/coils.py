"""Giving a scan the receive array that a protocol names."""

from torch import Tensor

from scantrial.data.coil_arrays import compress, emulate_single_coil
from scantrial.data.scan import Scan
from scantrial.physics.coils import (
    emulated_sensitivity,
    ring_sensitivities,
    simulated_sensitivities,
)
from scantrial.protocol.coils import CoilArray


def coil_sensitivities(coils: CoilArray, shape: tuple[int, int]) -> Tensor:
    """Return the complex sensitivities (channels, rows, columns) of a simulated array."""
    array = ring_sensitivities if coils.layout == "ring" else simulated_sensitivities
    if coils.channels == 1:
        return emulated_sensitivity(coils.count, *shape, array)
    return array(coils.count, *shape)


def with_mixed_coils(scan: Scan, coils: CoilArray) -> Scan:
    """Return the scan with its own coils combined into one, or compressed."""
    return emulate_single_coil(scan) if coils.kind == "single" else compress(scan, coils.count)
