"""What echo-planar readouts need: regridding of ramp samples, and removal of the Nyquist ghost.

The ghost comes from a phase a + b x between forward and reversed lines, along the readout x.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize

from scantrial.physics.fourier import to_image, to_kspace

Floats = NDArray[np.float64]
Lines = NDArray[np.complex64]  # (lines, coils, rows), with DC at rows // 2
GRID_TOLERANCE = 0.02  # cycles/FOV within which a sample lies on the grid
_MAX_ECHO_SHIFT = 8  # samples between the forward and the reversed echo
_MIN_GHOST_GAIN = 0.002  # the fraction of the image's sum that a blind correction must remove


def regridding_matrix(kx: Floats, rows: int) -> NDArray[np.complex64]:
    """Return (samples, rows), which takes a readout to the grid and removes its oversampling.

    The readout is fitted by the image that its widest step can encode, which is then cropped to
    the field of view. Grid points that the readout does not reach stay zero.

    Args:
        kx: (samples,) in cycles/FOV, rising or falling by at most 1 a sample.
    """
    steps = np.abs(np.diff(kx))
    size = max(rows, 2 * math.ceil(np.abs(kx).max() - GRID_TOLERANCE))
    margin = steps.max() / 2 + GRID_TOLERANCE

    def centred(count: int) -> Floats:
        return np.arange(count, dtype=float) - count // 2

    def encode(k: Floats, pixels: int) -> NDArray[np.complex128]:
        return np.exp(-2j * np.pi / size * np.outer(k, centred(pixels)))

    def is_reached(k: Floats) -> NDArray[np.bool_]:
        return (k >= kx.min() - margin) & (k <= kx.max() + margin)

    if np.ptp(steps) < 1e-3 * steps.max():
        to_pixels = encode(kx, size).conj().T * steps.mean() / size
    else:
        pixels = max(int(size / steps.max()), size)
        fine_k = centred(pixels) * size / pixels
        basis = encode(fine_k[is_reached(fine_k)], pixels).conj().T / pixels
        weights = np.sqrt(np.abs(np.gradient(kx)))
        fit = np.linalg.pinv(weights[:, None] * (encode(kx, pixels) @ basis), rcond=0.1) * weights
        to_pixels = (basis @ fit)[pixels // 2 - size // 2 :][:size]
    matrix = encode(centred(rows), size) @ to_pixels
    matrix[~is_reached(centred(rows))] = 0
    return matrix.T.astype(np.complex64)


def navigator_phase(forward: Lines, backward: Lines) -> Floats:
    """Return (rows,) the phase of reversed lines against forward ones, from pairs of navigators.

    With three echoes, the middle one is in two pairs, whose phases of off-resonance cancel.
    """
    forward_rows, backward_rows = _to_rows(forward), _to_rows(backward)
    product = (backward_rows.astype(complex) * forward_rows.conj()).sum(axis=(0, 1))
    slope = np.angle(np.vdot(product[:-1], product[1:]))
    ramp = slope * (np.arange(len(product)) - len(product) // 2)
    return ramp + np.angle(np.vdot(np.exp(1j * ramp), product))


def ghost_phase(
    lines: Lines, line_index: NDArray[np.int64], is_reversed: NDArray[np.bool_]
) -> Floats:
    """Return (rows,) the phase of reversed lines against forward ones, from an image's own lines.

    The phase does not change the image's energy, and a ghost spreads it. So the right phase is the
    one that gives the least sum of magnitudes.

    Args:
        line_index: (lines,) where each lies in k-space, from 0.
    """
    _, coils, rows = lines.shape
    halves = np.zeros((2, int(line_index.max()) + 1, coils, rows), np.complex64)
    halves[is_reversed.astype(int), line_index] = lines / (np.abs(lines).max() or 1)
    forward, backward = to_image(torch.from_numpy(halves), (1, 3)).numpy()
    power = (np.abs(forward) ** 2 + np.abs(backward) ** 2).sum(axis=1)
    cross = 2 * (backward * forward.conj()).sum(axis=1)
    if not power.any():
        return np.zeros(rows)
    positions = np.arange(rows) - np.average(np.arange(rows), weights=power.sum(axis=0))

    def phase_of(parameters: Floats) -> Floats:
        offset, shift = parameters
        return offset + 2 * np.pi * shift / rows * positions

    def sum_magnitudes(parameters: Floats) -> float:
        turn = np.exp(-1j * phase_of(parameters)).astype(np.complex64)
        return float(np.sqrt(np.maximum(power + (cross * turn).real, 0)).sum(dtype=float))

    shifts = np.arange(-_MAX_ECHO_SHIFT, _MAX_ECHO_SHIFT + 0.1, 0.5)
    starts = [np.array([offset, shift]) for offset in (-1, 0, 1) for shift in shifts]
    start = min(starts, key=sum_magnitudes)
    simplex = start + np.array([[0, 0], [0.3, 0], [0, 0.2]])
    options = {"initial_simplex": simplex, "xatol": 1e-3, "fatol": np.inf}
    best = minimize(sum_magnitudes, start, method="Nelder-Mead", options=options)
    if best.fun > (1 - _MIN_GHOST_GAIN) * sum_magnitudes(np.zeros(2)):
        return np.zeros(rows)
    # Half a turn more would give as small a sum, with the object in its ghost's place.
    offset = (best.x[0] + np.pi / 2) % np.pi - np.pi / 2
    return phase_of(np.array([offset, best.x[1]]))


def remove_phase(lines: Lines, is_reversed: NDArray[np.bool_], phase: Floats) -> Lines:
    """Return lines whose two directions agree. Each is moved half way, as a delay moves both."""
    halves = np.where(is_reversed, -0.5, 0.5)[:, None, None]
    turned = _to_rows(lines) * np.exp(1j * halves * phase).astype(np.complex64)
    return to_kspace(torch.from_numpy(turned), (-1,)).numpy()


def _to_rows(lines: Lines) -> Lines:
    return to_image(torch.from_numpy(lines), (-1,)).numpy()
