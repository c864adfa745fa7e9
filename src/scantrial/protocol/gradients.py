"""From a trajectory to the gradients that play it.

Pulseq's model is followed throughout: a gradient runs linearly between values at the centres of a
10 us raster, and the ADC samples at the centre of each dwell. Limits hold for the length of the
gradient vector, so that the slice may be tilted at will.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy  # which loads each of its parts on first use
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.physics.off_resonance import GAMMA_HZ_T

RASTER_S, DWELL_RASTER_S = 10e-6, 100e-9
HEADROOM = 0.999  # for the rounding of numbers in a file

Coordinates = NDArray[
    np.floating[Any]
]  # (samples, shots, 2) in cycles/FOV, down and across the image
Floats = NDArray[np.floating[Any]]


class Limits(NamedTuple):
    """The most that a gradient system gives, or that a waveform asks of it."""

    gradient_mt_m: float
    slew_t_m_s: float

    @property
    def hz_m(self) -> float:
        return self.gradient_mt_m * 1e-3 * GAMMA_HZ_T

    @property
    def step_hz_m(self) -> float:
        """The largest change from one raster point to the next."""
        return self.slew_t_m_s * GAMMA_HZ_T * RASTER_S


class Waveforms(NamedTuple):
    """Each shot from rest to rest, with no net area. The ADC opens `adc_start` points in."""

    hz_m: Floats  # (points, shots, 2)
    adc_start: int


def gradient_and_slew(hz_m: Floats) -> tuple[Floats, Floats]:
    """The sizes in mT/m and T/m/s, over time and shots, of waveforms (points, shots, axes)."""
    tesla = hz_m / GAMMA_HZ_T
    slew = np.linalg.norm(np.diff(tesla, axis=0), axis=-1) / RASTER_S
    return 1e3 * np.linalg.norm(tesla, axis=-1), slew


def trapezoid(area: float, limits: Limits) -> tuple[int, int]:
    """Raster points in each ramp and on the top of the shortest lobe of `area` cycles/m."""
    top, step = 0.98 * limits.hz_m, 0.98 * limits.step_hz_m
    size = abs(area) / RASTER_S
    ramp = max(math.ceil(min(math.sqrt(size / step), top / step)), 1)
    return ramp, max(math.ceil(size / min(top, ramp * step)) - ramp, 0)


def unit_lobe(most: float, limits: Limits) -> Floats:
    """A trapezoid's points from zero on, with an area of 1, which may be scaled up to `most`."""
    rise, top = trapezoid(most, limits)
    points = np.arange(2 * rise + top)
    shape = np.minimum(np.minimum(points, 2 * rise + top - points), rise)
    return shape / (shape.sum() * RASTER_S)


@dataclass(frozen=True)
class Readout:
    """What ties cycles/FOV and samples to gradients and time."""

    matrix: tuple[int, int]
    fov_mm: tuple[float, float]
    duration_ms: float
    limits: Limits

    @property
    def edge(self) -> Floats:
        """(2,) where the matrix's k-space ends, in cycles/FOV."""
        return np.divide(self.matrix, 2)

    def dwell_s(self, samples: int) -> float:
        """The longest dwell on the ADC's raster that keeps the readout within its time."""
        steps = math.floor(self.duration_ms * 1e-3 / samples / DWELL_RASTER_S + 1e-6)
        if steps < 1:
            raise InputError(f"{samples} samples do not fit in the readout. Raise its readout_ms.")
        return steps * DWELL_RASTER_S

    def gradient(self, coordinates: Coordinates) -> tuple[Floats, Floats]:
        """(points, shots, 2) in Hz/m over the ADC and one point more at each end, and the area in
        cycles/m that must come before it."""
        dwell = self.dwell_s(len(coordinates))
        path = scipy.interpolate.CubicSpline(
            (np.arange(len(coordinates)) + 0.5) * dwell, coordinates / self.fov_mm * 1e3
        )
        covered = max(math.floor(len(coordinates) * dwell / RASTER_S + 1e-6), 2)
        k = path(np.arange(covered + 1) * RASTER_S)
        for _ in range(2):  # beyond the samples, keep the curvature
            k = np.concatenate([[3 * k[0] - 3 * k[1] + k[2]], k, [3 * k[-1] - 3 * k[-2] + k[-3]]])
        k = np.concatenate([k, [3 * k[-1] - 3 * k[-2] + k[-3]]])
        # A linearly interpolated gradient gains an eighth of each of its steps in area.
        areas = k[1:-1] - np.diff(k, n=2, axis=0) / 8
        return np.diff(areas, axis=0) / RASTER_S, areas[0]

    def played(self, coordinates: Coordinates) -> Coordinates:
        """Where the samples truly fall, as the raster rounds off any sudden change of slew."""
        during, start = self.gradient(coordinates)
        centres = (np.arange(len(during)) - 0.5) * RASTER_S
        area = scipy.interpolate.make_interp_spline(centres, during, k=1).antiderivative()
        times = (np.arange(len(coordinates)) + 0.5) * self.dwell_s(len(coordinates))
        return (start + during[0] * RASTER_S / 2 + area(times)) * self.fov_mm / 1e3

    def load(self, coordinates: Coordinates) -> Floats:
        """(shots,) the larger of the peak gradient and slew, as a share of what is allowed."""
        sizes = gradient_and_slew(self.gradient(coordinates)[0])
        shares = [size.max(axis=0) / most for size, most in zip(sizes, self.limits, strict=True)]
        return np.max(shares, axis=0) / HEADROOM

    def waveforms(self, coordinates: Coordinates, cartesian: bool) -> Waveforms:
        """The whole of each shot: prephaser, ramp, readout, ramp and rewinder.

        These get the time that any line, or any playable path, would need. Learning a sampling
        thus changes no timing.
        """
        during, start = self.gradient(coordinates)
        if (self.load(coordinates) > 1).any():
            gradient, slew = (size.max() for size in gradient_and_slew(during))
            raise InputError(
                f"its readout needs {gradient:.3g} mT/m and {slew:.3g} T/m/s, and the scanner "
                f"gives {self.limits.gradient_mt_m:g} and {self.limits.slew_t_m_s:g}. Lengthen "
                "sequence.readout_ms, or take a gentler path."
            )
        corner = float(np.linalg.norm((self.edge + 1) / self.fov_mm * 1e3))
        fastest = min(self.limits.hz_m, math.sqrt(4 * corner * self.limits.step_hz_m / RASTER_S))
        peak = max(np.linalg.norm(during, axis=2).max() * 1.001, 0 if cartesian else fastest / 0.99)
        before = self._from_rest(during[0], start, peak, corner)
        # Played backwards, the way from rest to the end of the path is the way back to the centre.
        after = self._from_rest(during[-1], -start - during.sum(axis=0) * RASTER_S, peak, corner)
        return Waveforms(np.concatenate([before, during, after[::-1]]), len(before) + 1)

    def _from_rest(self, gradient: Floats, area: Floats, peak: float, corner: float) -> Floats:
        """A lobe and a ramp of this area (shots, 2), which lead up to this gradient."""
        steps = math.ceil(peak / (0.98 * self.limits.step_hz_m))
        ramp = np.arange(steps)[:, None, None] / steps * gradient
        rest = area - ramp.sum(axis=0) * RASTER_S
        most = max(corner + peak * (steps / 2 + 4) * RASTER_S, np.linalg.norm(rest, axis=1).max())
        return np.concatenate([unit_lobe(most, self.limits)[:, None, None] * rest, ramp])
