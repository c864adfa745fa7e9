"""Whether a waveform drives one of the gradient coil's acoustic resonances.

The vendors forbid the EPI echo spacings whose fundamental frequency lies in a band. Pulseq's tools
plot each axis's spectrum in 50 ms Hann windows beside the bands, and set no threshold. The test
here uses that spectrum, with thresholds that give the vendors' rule for EPI with a small margin.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from scantrial.physics.constants import GAMMA_HZ_T, RASTER_S
from scantrial.protocol.safety.limits import Band, SafetyLimits

# An EPI readout whose fundamental is on a band's edge has about 0.45 of its power in the band.
MAX_BAND_FRACTION = 0.25
# Weaker gradients, such as EPI's blips, pass whatever their frequency, as the vendors let them.
MIN_BAND_RMS_MT_M = 2.0
_WINDOW_S = 0.05
_POINTS_PER_SAMPLE = 5  # Resonances lie below 3 kHz, so the spectrum need only reach 10 kHz.


def forbidden_band(hz_m: NDArray[np.floating[Any]], limits: SafetyLimits) -> Band | None:
    """Return the centre and width of the band that a waveform drives hardest, or None.

    A band is driven if, within any 50 ms of any shot, it holds over a quarter of one axis's power
    and over 2 mT/m RMS.

    Args:
        hz_m: (points, shots, axes) gradients on the 10 us raster.
        limits: holds the forbidden bands.
    """
    if not limits.forbidden_bands_hz:
        return None
    centres_hz, widths_hz = np.transpose(limits.forbidden_bands_hz)
    driven_power = np.zeros(len(centres_hz))
    for shot_hz_m in hz_m.swapaxes(0, 1):
        frequency_hz, power = _power_spectra(shot_hz_m / GAMMA_HZ_T * 1000)
        band_power = power @ (np.abs(frequency_hz[:, None] - centres_hz) <= widths_hz / 2)
        threshold = np.maximum(MAX_BAND_FRACTION * power.sum(axis=1), MIN_BAND_RMS_MT_M**2)
        over_threshold = np.where(band_power > threshold[:, None], band_power, 0)
        driven_power = np.maximum(driven_power, over_threshold.max(axis=0))
    return limits.forbidden_bands_hz[driven_power.argmax()] if driven_power.any() else None


def _power_spectra(mt_m: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return frequencies in Hz, and (windows x axes, frequencies) parts of the mean square.

    Args:
        mt_m: (points, axes) one shot's gradients.
    """
    sample_s = _POINTS_PER_SAMPLE * RASTER_S
    width = round(_WINDOW_S / sample_s)
    samples = np.add.reduceat(mt_m, np.arange(0, len(mt_m), _POINTS_PER_SAMPLE))
    # With this padding, the centres of the windows run from the first point to the last.
    padded = np.pad(samples / _POINTS_PER_SAMPLE, ((width // 2, width // 2), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, width, axis=0)[:: width // 8]
    taper, length = np.hanning(width), 4 * width
    power = np.abs(np.fft.rfft(windows.reshape(-1, width) * taper, length)) ** 2
    power[:, 1:] *= 2  # the negative frequencies
    return np.fft.rfftfreq(length, sample_s), power / (length * np.sum(taper**2))
