"""What an RF waveform does to a spin, by the spin's distance in Hz from the pulse's frequency.

A rotation is held as its Cayley-Klein parameters alpha and beta (Pauly et al., 1991).
"""

from types import SimpleNamespace

import numpy as np

_STEP_S = 10e-6
_MIN_SPECTRUM = 0.003  # The table ends where the spectrum stays below this fraction of its peak.
_MAX_REACH_HZ = 20e3


class PulseResponse:
    """A pulse as one instant rotation at its centre, with free precession before and after.

    Attributes:
        reach_hz: the offset beyond which the pulse does nothing.
        flip_deg: the flip angle on resonance.
    """

    def __init__(self, rf: SimpleNamespace, b1_scale: float) -> None:
        steps = max(round(rf.shape_dur / _STEP_S), 1)
        step_s = rf.shape_dur / steps
        fine_times_s = (np.arange(10 * steps) + 0.5) * step_s / 10
        b1_hz = b1_scale * np.interp(fine_times_s, rf.t, rf.signal).reshape(steps, 10).mean(axis=1)
        self.reach_hz = _find_reach_hz(b1_hz, step_s)
        half_count = int(16 * self.reach_hz * rf.shape_dur) + 1
        self._offsets_hz = np.linspace(-self.reach_hz, self.reach_hz, 2 * half_count + 1)
        alpha, beta = _integrate(b1_hz, step_s, self._offsets_hz)
        # Take out the precession before and after the centre, which the spins get separately.
        before, after = (
            np.exp(1j * np.pi * self._offsets_hz * duration_s)
            for duration_s in (rf.center, rf.shape_dur - rf.center)
        )
        self._alpha, self._beta = alpha * before * after, beta * before / after
        self.flip_deg = np.degrees(2 * np.arcsin(min(abs(beta[half_count]), 1)))

    def rotation(self, offset_hz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return alpha and beta at these offsets, for a pulse whose phase is 0 at its centre."""
        alpha = np.interp(offset_hz, self._offsets_hz, self._alpha, left=1, right=1)
        beta = np.interp(offset_hz, self._offsets_hz, self._beta, left=0, right=0)
        length = np.hypot(np.abs(alpha), np.abs(beta))
        return (alpha / length).astype(np.complex64), (beta / length).astype(np.complex64)


def _find_reach_hz(b1_hz: np.ndarray, step_s: float) -> float:
    length = 8 * len(b1_hz)
    spectrum = np.abs(np.fft.fft(b1_hz, length))
    band_hz = np.abs(np.fft.fftfreq(length, step_s)[spectrum > _MIN_SPECTRUM * spectrum.max()])
    return min(band_hz.max(initial=100) + 2 * np.abs(b1_hz).max(), _MAX_REACH_HZ)


def _integrate(b1_hz: np.ndarray, step_s: float, offsets_hz: np.ndarray):
    """Return alpha and beta of the product of each step's rotation about its effective field."""
    alpha, beta = np.ones(len(offsets_hz), complex), np.zeros(len(offsets_hz), complex)
    for field_hz in b1_hz:
        turns = np.sqrt(abs(field_hz) ** 2 + offsets_hz**2) * step_s
        sine_per_hz = np.pi * step_s * np.sinc(turns)
        step_alpha = np.cos(np.pi * turns) - 1j * offsets_hz * sine_per_hz
        step_beta = -1j * field_hz * sine_per_hz
        alpha, beta = (
            step_alpha * alpha - step_beta.conj() * beta,
            step_beta * alpha + step_alpha.conj() * beta,
        )
    return alpha, beta
