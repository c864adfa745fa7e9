"""From a trajectory to the gradient waveforms that play it, by k(t) = gamma integral of G(t) dt.

Pulseq's model is followed throughout: a gradient runs linearly between values at the centres of a
10 us raster, and the ADC samples at the centre of each dwell. Limits hold for the length of the
gradient vector, so that the slice may be tilted at will.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy  # which loads each of its parts on first use
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.physics.constants import GAMMA_HZ_T, RASTER_S
from scantrial.protocol.safety import SafetyLimits, stimulation_percent

DWELL_RASTER_S = 100e-9
GRID = 2  # Every ramp, flat top and block lasts a multiple of 20 us, which suits every vendor.
# The fractions of the scanner's limits that may be used. Numbers are rounded in a file.
MAX_LOBE_LOAD, _MAX_READOUT_LOAD = 0.98, 0.999
READOUT_PNS_SHARE = 0.96  # of the limit, which leaves room for the lobes around a readout

Floats = NDArray[np.floating[Any]]
Coordinates = Floats  # (samples, shots, 2) in cycles/FOV, down and across the image


class GradientLimits(NamedTuple):
    """The largest gradient and slew rate that a scanner gives."""

    gradient_mt_m: float
    slew_t_m_s: float

    @property
    def hz_m(self) -> float:
        """The largest gradient, in Hz/m."""
        return self.gradient_mt_m * 1e-3 * GAMMA_HZ_T

    @property
    def step_hz_m(self) -> float:
        """The largest change from one raster point to the next."""
        return self.slew_t_m_s * GAMMA_HZ_T * RASTER_S


class Waveforms(NamedTuple):
    """Each shot's gradients, which start and end at zero and have no net area.

    Attributes:
        hz_m: (raster points, shots, 2).
        adc_start: the raster point at which the ADC opens.
    """

    hz_m: Floats
    adc_start: int


def round_up(points: float) -> int:
    """Return the next duration on the grid, in raster points."""
    return GRID * math.ceil(points / GRID - 1e-9)


def gradient_and_slew(hz_m: Floats) -> tuple[Floats, Floats]:
    """Return magnitudes (points, shots) in mT/m and T/m/s of waveforms (points, shots, axes)."""
    tesla_m = hz_m / GAMMA_HZ_T
    slew = np.linalg.norm(np.diff(tesla_m, axis=0), axis=-1) / RASTER_S
    return 1e3 * np.linalg.norm(tesla_m, axis=-1), slew


def shortest_trapezoid(area: float, limits: GradientLimits) -> tuple[int, int]:
    """Return the raster points of each ramp and of the flat top, for an area in cycles/m."""
    max_hz_m, max_step = MAX_LOBE_LOAD * limits.hz_m, MAX_LOBE_LOAD * limits.step_hz_m
    sum_hz_m = abs(area) / RASTER_S
    ramp = max(round_up(min(math.sqrt(sum_hz_m / max_step), max_hz_m / max_step)), GRID)
    return ramp, max(round_up(sum_hz_m / min(max_hz_m, ramp * max_step)) - ramp, 0)


def unit_lobe(max_area: float, limits: GradientLimits) -> Floats:
    """Return a trapezoid (points,) in Hz/m of area 1, which may be scaled up to `max_area`."""
    ramp, top = shortest_trapezoid(max_area, limits)
    points = np.arange(2 * ramp + top)
    shape = np.minimum(np.minimum(points, len(points) - points), ramp)
    return shape / (shape.sum() * RASTER_S)


@dataclass(frozen=True)
class Readout:
    """The geometry, duration and hardware that turn coordinates into gradients and times.

    Attributes:
        lobe_slew: the fraction of the slew limit that ramps and lobes may use. It is lowered to
            spare the patient's nerves.
    """

    matrix: tuple[int, int]
    fov_mm: tuple[float, float]
    duration_ms: float
    limits: GradientLimits
    safety: SafetyLimits = field(default_factory=SafetyLimits)
    dwell_step_s: float = DWELL_RASTER_S
    lobe_slew: float = 1

    @property
    def lobe_limits(self) -> GradientLimits:
        return self.limits._replace(slew_t_m_s=self.lobe_slew * self.limits.slew_t_m_s)

    @property
    def edge(self) -> Floats:
        """(2,) where the matrix's k-space ends, in cycles/FOV."""
        return np.divide(self.matrix, 2)

    def dwell_s(self, samples: int) -> float:
        """Return the longest dwell on the ADC's raster that keeps the readout within its time."""
        steps = math.floor(self.duration_ms * 1e-3 / samples / self.dwell_step_s + 1e-6)
        if steps < 1:
            raise InputError(f"{samples} samples do not fit in the readout. Raise its readout_ms.")
        return steps * self.dwell_step_s

    def rasterise(self, coordinates: Coordinates) -> Coordinates:
        """Return where the samples truly fall, as the raster rounds off sudden changes of slew."""
        hz_m, start_k = self._adc_gradient(coordinates)
        raster_times_s = (np.arange(len(hz_m)) - 0.5) * RASTER_S
        area = scipy.interpolate.make_interp_spline(raster_times_s, hz_m, k=1).antiderivative()
        k = start_k + hz_m[0] * RASTER_S / 2 + area(self._sample_times_s(len(coordinates)))
        return k * self.fov_mm / 1e3

    def load(self, coordinates: Coordinates) -> Floats:
        """Return (shots,) the peak gradient, slew or nerve stimulation, over its limit.

        Above 1, a shot is infeasible.
        """
        hz_m = self._adc_gradient(coordinates)[0]
        # Only changes of the gradient stimulate, and the ramp up to the first point is not its own.
        changes = np.pad(hz_m - hz_m[0], ((0, 0), (0, 0), (0, 1)))
        percent = stimulation_percent(changes, self.safety).max(axis=0)
        pns_load = percent / (READOUT_PNS_SHARE * self.safety.max_pns_percent)
        return np.maximum(self._load(hz_m), pns_load)

    def waveforms(self, coordinates: Coordinates, cartesian: bool) -> Waveforms:
        """Return the whole of each shot: prephaser, ramp, readout, ramp and rewinder.

        These get the time that any line, or any feasible trajectory, would need. Learning a
        sampling thus changes no timing.
        """
        hz_m, start_k = self._adc_gradient(coordinates)
        if (self._load(hz_m) > 1).any():
            gradient, slew = (magnitudes.max() for magnitudes in gradient_and_slew(hz_m))
            raise InputError(
                f"its readout needs {gradient:.3g} mT/m and {slew:.3g} T/m/s, and the scanner "
                f"gives {self.limits.gradient_mt_m:g} and {self.limits.slew_t_m_s:g}. Lengthen "
                "sequence.readout_ms, or choose a slower trajectory."
            )
        peak_hz_m = np.linalg.norm(hz_m, axis=2).max() * 1.001
        if not cartesian:  # No shot is faster than one that accelerates across all of k-space.
            crossing_hz_m = math.sqrt(4 * self._corner_k * self.limits.step_hz_m / RASTER_S)
            peak_hz_m = max(peak_hz_m, min(self.limits.hz_m, crossing_hz_m) / 0.99)
        prephaser = self._prephaser(hz_m[0], start_k, peak_hz_m)
        # The way back to the centre is a prephaser for the readout's end, played backwards.
        end_k = start_k + hz_m.sum(axis=0) * RASTER_S
        rewinder = self._prephaser(hz_m[-1], -end_k, peak_hz_m)[::-1]
        shots = np.concatenate([prephaser, hz_m, rewinder])
        to_grid = round_up(len(shots)) - len(shots)
        return Waveforms(np.pad(shots, ((0, to_grid), (0, 0), (0, 0))), len(prephaser) + 1)

    @property
    def _corner_k(self) -> float:
        """The distance in cycles/m to just beyond the corner of k-space."""
        return float(np.linalg.norm((self.edge + 1) / self.fov_mm * 1e3))

    def _sample_times_s(self, samples: int) -> Floats:
        return (np.arange(samples) + 0.5) * self.dwell_s(samples)

    def _adc_gradient(self, coordinates: Coordinates) -> tuple[Floats, Floats]:
        """Return the gradient while the ADC is open, and the area that must come before it.

        Returns:
            (points, shots, 2) in Hz/m, with one more point at each end, and (shots, 2) in cycles/m.
        """
        samples = len(coordinates)
        spline = scipy.interpolate.CubicSpline(
            self._sample_times_s(samples), coordinates / self.fov_mm * 1e3
        )
        points = max(math.floor(samples * self.dwell_s(samples) / RASTER_S + 1e-6), 2)
        k = spline(np.arange(points + 1) * RASTER_S)
        for _ in range(2):  # Beyond the samples, the curvature stays as it is.
            k = np.concatenate([[3 * k[0] - 3 * k[1] + k[2]], k, [3 * k[-1] - 3 * k[-2] + k[-3]]])
        k = np.concatenate([k, [3 * k[-1] - 3 * k[-2] + k[-3]]])
        # A linearly interpolated gradient gains an eighth of each of its steps in area.
        areas = k[1:-1] - np.diff(k, n=2, axis=0) / 8
        return np.diff(areas, axis=0) / RASTER_S, areas[0]

    def _load(self, hz_m: Floats) -> Floats:
        gradient, slew = gradient_and_slew(hz_m)
        gradient_load = gradient.max(axis=0) / self.limits.gradient_mt_m
        slew_load = slew.max(axis=0) / self.limits.slew_t_m_s
        return np.maximum(gradient_load, slew_load) / _MAX_READOUT_LOAD

    def _prephaser(self, end_hz_m: Floats, area: Floats, peak_hz_m: float) -> Floats:
        """Return (points, shots, 2): a lobe and then a ramp, timed for a ramp up to `peak_hz_m`.

        Args:
            end_hz_m: (shots, 2) the gradient that the ramp leads up to.
            area: (shots, 2) that of the lobe and the ramp together, in cycles/m.
        """
        limits = self.lobe_limits
        steps = math.ceil(peak_hz_m / (MAX_LOBE_LOAD * limits.step_hz_m))
        ramp = np.arange(steps)[:, None, None] / steps * end_hz_m
        lobe_area = area - ramp.sum(axis=0) * RASTER_S
        worst_area = self._corner_k + peak_hz_m * (steps / 2 + 4) * RASTER_S
        lobe = unit_lobe(max(worst_area, np.linalg.norm(lobe_area, axis=1).max()), limits)
        return np.concatenate([lobe[:, None, None] * lobe_area, ramp])
