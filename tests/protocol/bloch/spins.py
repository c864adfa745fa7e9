"""The magnetisation of a column of spins of each tissue, through the whole stack of slices.

In Pulseq's frame, a spin of higher frequency gains phase, as a pulse with that offset does.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tests.protocol.bloch.blocks import IN_PLANE, TIME, Z
from tests.protocol.bloch.pulses import PulseResponse

HZ_PER_PPM_AT_1T = 42.576
# Within a slice, the spins also run along a diagonal of about the object's size, so that x and y
# gradients crush too. The odd fractions of the field of view keep two axes from cancelling.
_DIAGONAL_FOV = np.array([1.03, 0.71])


class Tissue(NamedTuple):
    """A tissue's constants. `t2_star_ms` is `t2_ms` unless it is given."""

    density: float
    t1_ms: float
    t2_ms: float
    shift_ppm: float = 0
    t2_star_ms: float | None = None


TISSUES_3T = {
    "white": Tissue(0.68, 832, 80),
    "grey": Tissue(0.82, 1331, 110),
    "csf": Tissue(1, 4300, 2000),
    "fat": Tissue(1, 382, 140, -3.45),
    "lesion": Tissue(0.9, 1400, 170),
}


class Spins:
    """Magnetisation (tissues, layers, spins). A layer is a slice with half of each gap beside it.

    Further layers continue the first and last slice outwards. A layer is brought up to date only
    when a pulse or a readout concerns it, since free precession has a closed form.
    """

    def __init__(
        self,
        tissues: Sequence[Tissue],
        field_t: float,
        positions_m: np.ndarray,
        thickness_m: float,
        fov_m: np.ndarray,
        spins_per_slice: int,
    ) -> None:
        self._slices = len(positions_m)
        pitch_m = np.ptp(positions_m) / (self._slices - 1) if self._slices > 1 else thickness_m
        if not np.allclose(np.diff(positions_m), pitch_m, rtol=1e-2):
            raise NotImplementedError("Only evenly spaced slices are simulated.")
        margin = 3 + self._slices // 4
        layers = np.arange(-margin, self._slices + margin)
        self._slice_of_layer = np.clip(layers, 0, self._slices - 1)
        count = math.ceil(spins_per_slice * pitch_m / thickness_m)
        fractions = (np.arange(count) + 0.5) / count - 0.5
        self._depth_m = fractions * pitch_m
        self._z_m = (positions_m[0] + layers * pitch_m)[:, None] + self._depth_m
        self._xy_m = np.outer(_DIAGONAL_FOV * fov_m, fractions)
        constants = np.array([tissue[:4] for tissue in tissues], float).T[:, :, None, None]
        density, t1_ms, t2_ms, shift_ppm = constants
        self._t1_s, self._t2_s = t1_ms / 1000, t2_ms / 1000
        self._shift_hz = shift_ppm * HZ_PER_PPM_AT_1T * field_t
        self._spin_weight = density[:, 0] * pitch_m / thickness_m / count
        self._transverse = np.zeros((len(tissues), *self._z_m.shape), np.complex64)
        self._longitudinal = np.ones(self._transverse.shape, np.float32)
        self._updated_at = np.zeros((len(layers), 4))
        self._rotation = lru_cache(maxsize=256)(self._look_up_rotation)

    def rotate(
        self, moment: np.ndarray, pulse: PulseResponse, hz_m: float, hz: float, phase_rad: float
    ) -> slice:
        """Apply a pulse, and return the layers that it reached.

        Args:
            moment: (4,) the time and the gradient areas at the pulse's centre.
            hz_m: the z gradient.
            hz, phase_rad: the pulse's frequency, and its phase at its centre.
        """
        layers, alpha, beta = self._rotation(pulse, hz_m, hz)
        self._precess(layers, moment)
        beta = beta * np.complex64(np.exp(1j * phase_rad))
        transverse, longitudinal = self._transverse[:, layers], self._longitudinal[:, layers]
        alpha_conj = alpha.conj()
        tipped = alpha_conj * (alpha_conj * transverse + 2 * beta * longitudinal)
        tipped -= beta**2 * transverse.conj()
        longitudinal *= 1 - 2 * np.abs(beta) ** 2
        longitudinal -= 2 * (alpha_conj * beta.conj() * transverse).real
        transverse[...] = tipped
        return layers

    def measure(
        self, layers: slice, moment: np.ndarray, k_xy: np.ndarray, k_z: float
    ) -> np.ndarray:
        """Return (tissues, slices) the transverse magnetisation, where 1 is a whole slice's.

        Args:
            k_xy, k_z: the encoding in cycles/m to take out within each layer, as it belongs to
                the image and is no dephasing.
        """
        self._precess(layers, moment)
        decoding = _phasor(-k_xy @ self._xy_m - k_z * self._depth_m)
        by_layer = self._transverse[:, layers] @ decoding * self._spin_weight
        return by_layer @ (self._slice_of_layer[layers, None] == np.arange(self._slices))

    def _look_up_rotation(self, pulse: PulseResponse, hz_m: float, hz: float):
        offset_hz = hz_m * self._z_m + self._shift_hz - hz
        reached = np.flatnonzero((np.abs(offset_hz) <= pulse.reach_hz).any(axis=(0, 2)))
        layers = slice(reached[0], reached[-1] + 1) if len(reached) else slice(0, 0)
        return layers, *pulse.rotation(offset_hz[:, layers])

    def _precess(self, layers: slice, moment: np.ndarray) -> None:
        elapsed = moment - self._updated_at[layers]
        self._updated_at[layers] = moment
        time_s = elapsed[:, TIME, None]
        transverse, longitudinal = self._transverse[:, layers], self._longitudinal[:, layers]
        transverse *= np.exp(-time_s / self._t2_s, dtype=np.float32) * _phasor(
            self._shift_hz * time_s
        )
        transverse *= _phasor(
            elapsed[:, IN_PLANE] @ self._xy_m + elapsed[:, Z, None] * self._z_m[layers]
        )
        transverse += 1e-12  # This keeps decayed spins out of the slow subnormal numbers.
        longitudinal -= (longitudinal - 1) * -np.expm1(-time_s / self._t1_s, dtype=np.float32)


def _phasor(turns: np.ndarray) -> np.ndarray:
    """Return exp(2 pi i turns) in single precision, however many the turns."""
    angle_rad = (2 * np.pi * (turns - np.rint(turns))).astype(np.float32)
    return np.cos(angle_rad) + 1j * np.sin(angle_rad)
