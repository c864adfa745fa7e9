"""Peripheral nerve stimulation by gradient waveforms, in the SAFE model.

For a slew rate s on one coil, and first-order low-pass filters L1, L2 and L3, the stimulation is
(a1 |L1 s| + a2 L2 |s| + a3 |L3 s|) scale / limit. The three coils add in quadrature.
"""

from collections.abc import Callable
from itertools import permutations
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import scipy  # which loads each of its parts on first use
from numpy.typing import NDArray

from scantrial.physics.constants import GAMMA_HZ_T, RASTER_S
from scantrial.protocol.safety.limits import SafetyLimits

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", NDArray[Any], "Tensor")


def stimulation_percent(
    hz_m: NDArray[np.floating[Any]], limits: SafetyLimits, *, any_orientation: bool = True
) -> NDArray[np.float64]:
    """Return (points, shots) the nerve stimulation, in percent of the threshold.

    Each shot starts from rest, with no gradient before its first point. Stimulation builds up over
    some milliseconds, so pass events that follow each other closely as one waveform.

    Args:
        hz_m: (points, shots, 3) gradients on the logical axes, on the 10 us raster.
        limits: holds the scanner's SAFE parameters.
        any_orientation: whether to take the worst of the six ways to put the logical axes on the
            physical ones, at each point. Otherwise the axes are the physical x, y and z.
    """
    steps_hz_m = np.ascontiguousarray(np.diff(hz_m, axis=0, prepend=0).T, dtype=np.float64)
    squares = squared_stimulation(steps_hz_m, limits, _low_pass, any_orientation)
    return np.sqrt(np.max(squares, axis=0)).T


def squared_stimulation(
    steps_hz_m: Array,
    limits: SafetyLimits,
    low_pass: Callable[[Array, float], Array],
    any_orientation: bool,
) -> list[Array]:
    """Return the square of the stimulation in percent, (shots, points), for each orientation.

    Args:
        steps_hz_m: (3, shots, points) the change of the gradient at each point, in NumPy or torch.
        limits: holds the scanner's SAFE parameters.
        low_pass: takes x and alpha to y[n] = alpha x[n] + (1 - alpha) y[n - 1], on the last axis.
        any_orientation: as in `stimulation_percent`.
    """
    rectified = abs(steps_hz_m)
    by_coil = []  # the response of each physical coil to each of the logical axes
    for coil in limits.safe_axes:
        alphas = [RASTER_S / (tau_ms / 1000 + RASTER_S) for tau_ms in coil.tau_ms]
        response = (
            coil.weights[0] * abs(low_pass(steps_hz_m, alphas[0]))
            + coil.weights[1] * low_pass(rectified, alphas[1])
            + coil.weights[2] * abs(low_pass(steps_hz_m, alphas[2]))
        )
        percent_per_hz_m = 100 * coil.scale / (coil.limit_t_m_s * GAMMA_HZ_T * RASTER_S)
        by_coil.append((response * percent_per_hz_m) ** 2)
    orientations = list(permutations(range(3))) if any_orientation else [(0, 1, 2)]
    return [by_coil[0][x] + by_coil[1][y] + by_coil[2][z] for x, y, z in orientations]


def _low_pass(values: NDArray[Any], alpha: float) -> NDArray[Any]:
    # A constant far below any slew keeps the filter's decay in a long pause out of the subnormal
    # numbers, on which processors are many times slower.
    return scipy.signal.lfilter([alpha], [1, alpha - 1], values + 1e-30)
