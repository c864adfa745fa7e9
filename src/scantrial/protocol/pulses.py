"""RF pulses: their shapes, their energy, and what each does to the spins.

The exported file and the signal model both take their pulses from here.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from scantrial.physics.constants import GAMMA_HZ_T, RASTER_S

PulseUse = Literal["excitation", "refocusing", "inversion", "saturation"]
Complexes = NDArray[np.complex128]

_SECH_BETA_T, _SECH_MU = 8, 4.9  # the shape of the inversion's hyperbolic secant
SECH_TIME_BANDWIDTH = _SECH_BETA_T * _SECH_MU / math.pi
_SINC_APODISATION = 0.46  # a Hamming window
_SHAPE_STEPS = 200


@dataclass(frozen=True)
class Pulse:
    """A windowed sinc, or a hyperbolic secant for inversion, or a Gaussian for saturation.

    Attributes:
        points: its duration, on the gradient raster.
        offset_hz: its frequency at the magnet's centre, from that of water.
    """

    use: PulseUse
    points: int
    time_bandwidth: float
    flip_deg: float
    offset_hz: float = 0

    @property
    def duration_s(self) -> float:
        return self.points * RASTER_S

    def waveform_hz(self, samples: int) -> Complexes:
        """Return (samples,) the complex amplitude at the middle of each equal step."""
        return _shape(self.use, self.time_bandwidth, self.flip_deg, samples) / self.duration_s

    @property
    def peak_ut(self) -> float:
        return float(np.abs(self.waveform_hz(_SHAPE_STEPS)).max()) / GAMMA_HZ_T * 1e6

    @property
    def energy_ut2_s(self) -> float:
        """The integral of B1 squared over the pulse."""
        amplitude_ut = np.abs(self.waveform_hz(_SHAPE_STEPS)) / GAMMA_HZ_T * 1e6
        return float(np.mean(amplitude_ut**2)) * self.duration_s

    def rotation(self, frequency_hz: NDArray[np.float64]) -> tuple[Complexes, Complexes]:
        """Return the Cayley-Klein parameters a and b for spins at these frequencies from water's.

        They describe the pulse as an instant at its middle, between two halves of free precession.
        """
        cycles, a, b = _rotations(self.use, self.time_bandwidth, self.flip_deg)
        at = (frequency_hz - self.offset_hz) * self.duration_s
        return np.interp(at, cycles, a, left=1, right=1), np.interp(at, cycles, b, left=0, right=0)


@lru_cache(maxsize=256)
def _shape(use: PulseUse, time_bandwidth: float, flip_deg: float, samples: int) -> Complexes:
    """Return the amplitude in cycles for the whole pulse, which is the same for any duration."""
    time = (np.arange(samples) + 0.5) / samples - 0.5
    if use == "inversion":  # Its amplitude is twice the least that inverts adiabatically.
        envelope = 1 / np.cosh(_SECH_BETA_T * time)
        return math.sqrt(_SECH_MU) * _SECH_BETA_T / math.pi * envelope ** (1 + 1j * _SECH_MU)
    if use == "saturation":
        envelope = np.exp(-math.pi * (time_bandwidth * time) ** 2)
    else:
        window = 1 - _SINC_APODISATION * (1 - np.cos(2 * math.pi * time))
        envelope = window * np.sinc(time_bandwidth * time)
    return (envelope / envelope.mean() * flip_deg / 360).astype(complex)


@lru_cache(maxsize=256)
def _rotations(
    use: PulseUse, time_bandwidth: float, flip_deg: float
) -> tuple[NDArray[np.float64], Complexes, Complexes]:
    """Return offsets in cycles over the pulse, and a and b at each, as a train of hard pulses."""
    reach = time_bandwidth + 6
    cycles = np.arange(-reach, reach, 0.05)
    half_step: Complexes = np.exp(-0.5j * math.pi * cycles / _SHAPE_STEPS)
    # This undoes the free precession that the caller counts before the pulse's middle and after it.
    rewind: Complexes = np.exp(0.5j * math.pi * cycles)
    a, b = rewind, np.zeros_like(rewind)
    for amplitude in _shape(use, time_bandwidth, flip_deg, _SHAPE_STEPS):
        half_angle = math.pi * abs(amplitude) / _SHAPE_STEPS
        cos, sin = (
            math.cos(half_angle),
            -1j * math.sin(half_angle) * np.exp(1j * np.angle(amplitude)),
        )
        a, b = a * half_step, b / half_step
        a, b = (cos * a - sin.conjugate() * b) * half_step, (sin * a + cos * b) / half_step
    return cycles, a * rewind, b / rewind
