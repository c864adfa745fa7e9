"""Phase that builds up during a readout, from B0 inhomogeneity and from concomitant fields.

By the time t, a spin at r has gained this phase in cycles:

    phi(r, t) = df(r) t + sum_j c_j(r) integral_0^t g_j(t') dt'

Here df is the static frequency offset, g_j are the products of two gradients, and c_j are their
concomitant fields. Time segmentation approximates exp(-2 pi i phi(r, t)) by sum_n b_n(t) p_n(r),
with a few phase maps p_n, so that the ordinary encoding operator can apply it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import linalg
from torch import Tensor

from scantrial.physics.magnet import Floats, Magnet

_FIT_GRID_SIZE = 21  # positions along each axis at which the approximation is fitted
_NUM_CANDIDATE_TIMES = 192
_TOLERANCE = 1e-3
_MAX_SEGMENTS = 64
_ROUGH_TOLERANCE = 0.01
_ROUGH_SEGMENTS = 7  # a rough fit uses more than these only to reach its own tolerance


class TimeSegments(NamedTuple):
    """A time segmentation: the samples of an image x are sum_n weights[n] F(images[n] x).

    Attributes:
        images: (segments, rows, columns) phase maps.
        weights: (segments, samples, shots), with one shot standing for all if they are alike.
        times_s: (segments,) a further offset f, within the spread that the fit allowed for, adds
            f times_s[n] cycles to the phase of images[n].
        cycles_per_m2: (samples, shots) a slice at the height h gains h^2 times this phase.
    """

    images: Tensor
    weights: Tensor
    times_s: Tensor
    cycles_per_m2: Floats


def fit_time_segments(
    magnet: Magnet,
    gradient_t_m: Floats,
    time_s: Floats,
    shape: tuple[int, int],
    fov_m: Floats,
    spread_hz: float = 0,
    rough: bool = False,
) -> TimeSegments:
    """Fit a time segmentation to the phase that builds up during a readout.

    Args:
        magnet: The static field.
        gradient_t_m: (samples, shots, 2) the readout gradients, down and across.
        time_s: (samples,) evenly spaced times since the phase was last zero.
        shape: The image's (rows, columns).
        fov_m: (2,) its field of view.
        spread_hz: The largest further frequency offset, of either sign, that the fit must allow.
        rough: Whether to spend at most a few segments on errors under 1%, as suits training.
    """
    temporal = _temporal_terms(gradient_t_m, time_s)

    def spatial_terms_on(axis: Callable[[int], Floats]) -> Floats:
        """Evaluate on a grid, whose `axis` of n pixels is in fractions of the field of view."""
        axes_m = (axis(n) * fov for n, fov in zip(shape, fov_m, strict=True))
        down_m, across_m = np.meshgrid(*axes_m, indexing="ij")
        return _spatial_terms(magnet, down_m, across_m, 0)

    spatial = spatial_terms_on(lambda n: np.linspace(-0.5, 0.5, _FIT_GRID_SIZE))
    # Without concomitant fields in the slice, only time matters, and all shots are alike.
    is_static = not spatial[:, 1:].any()
    all_times = (temporal[:, :, :1] if is_static else temporal).reshape(4, -1)
    if spread_hz:
        offsets_hz = (-spread_hz, 0, spread_hz)
        spatial = np.vstack([spatial + np.array([offset, 0, 0, 0]) for offset in offsets_hz])
    if is_static:
        frequencies_hz = np.linspace(spatial[:, 0].min(), spatial[:, 0].max(), 128)
        spatial = np.outer(frequencies_hz, [1, 0, 0, 0])
    indices = np.linspace(0, all_times.shape[1] - 1, _NUM_CANDIDATE_TIMES).astype(int)
    candidate_times = all_times[:, indices]
    candidates = phase_factors(spatial @ candidate_times).numpy().astype(complex)
    chosen = _choose_times(candidates, rough)

    # As many positions, also chosen by pivoting, give the weights nearly as well as all would.
    positions = linalg.qr(candidates[:, chosen].T, mode="r", pivoting=True)[1][: len(chosen)]
    inverse = torch.from_numpy(np.linalg.inv(candidates[positions][:, chosen]))
    weights = inverse @ phase_factors(spatial[positions] @ all_times).to(inverse.dtype)
    at_pixels = spatial_terms_on(lambda n: (np.arange(n) - n // 2) / n)
    phase_maps = phase_factors(at_pixels @ candidate_times[:, chosen])
    at_unit_height = _spatial_terms(magnet, np.zeros(1), np.zeros(1), 1)[0]
    return TimeSegments(
        images=phase_maps.T.unflatten(1, shape).contiguous(),
        weights=weights.to(torch.complex64).unflatten(1, (len(time_s), -1)),
        times_s=torch.from_numpy(candidate_times[0, chosen]).float(),
        cycles_per_m2=np.tensordot(at_unit_height, temporal, 1),
    )


def _temporal_terms(gradient_t_m: Floats, time_s: Floats) -> Floats:
    """Return (4, samples, shots) the time, and the integrals of the three gradient products."""
    down, across = gradient_t_m.transpose(2, 0, 1)
    dwell_s, origin = time_s[1] - time_s[0], int(np.abs(time_s).argmin())
    integrals = np.cumsum([down**2, across**2, down * across], axis=1) * dwell_s
    integrals -= integrals[:, origin, None]
    return np.concatenate([np.broadcast_to(time_s[:, None], (1, *down.shape)), integrals])


def _spatial_terms(magnet: Magnet, down_m: Floats, across_m: Floats, height_m: float) -> Floats:
    """Return (positions, 4) the factors whose product with `_temporal_terms` is the phase."""
    position = down_m, across_m, height_m
    return np.reshape([magnet.offset_hz(*position), *magnet.concomitant(*position)], (4, -1)).T


def _choose_times(candidates: NDArray[np.complex128], rough: bool) -> NDArray[np.int32]:
    """Choose, by pivoted QR, the columns of (positions, times) that best span all the others."""
    triangle, order = linalg.qr(candidates, mode="r", pivoting=True)
    pivots = np.abs(triangle.diagonal())
    count = int(np.count_nonzero(pivots > _TOLERANCE * pivots[0]))
    if rough:
        rough_count = int(np.count_nonzero(pivots > _ROUGH_TOLERANCE * pivots[0]))
        count = min(count, max(rough_count, _ROUGH_SEGMENTS))
    return order[: min(count, _MAX_SEGMENTS)]


def phase_factors(cycles: Floats) -> Tensor:
    """Return the phase factors exp(-2 pi i cycles), in complex64.

    Args:
        cycles: Phases of any shape. Whole cycles are dropped before precision is reduced.
    """
    angles = -2 * math.pi * torch.from_numpy(cycles).frac().float()
    return torch.complex(angles.cos(), angles.sin())
