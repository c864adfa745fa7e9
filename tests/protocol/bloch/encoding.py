"""From a playback and one patient's maps to the raw samples."""

import math
from collections import defaultdict

import numpy as np
from scipy import fft, sparse, special
from scipy.interpolate import BarycentricInterpolator

from tests.protocol.bloch.playback import Playback

_KERNEL_WIDTH, _KERNEL_BETA = 5, 11.44  # Kaiser-Bessel, for a grid that is twice as fine


def receive(
    playback: Playback,
    tissue_maps: np.ndarray,
    *,
    coil_maps: np.ndarray | None = None,
    b0_hz: np.ndarray | None = None,
    noise_sd: float = 0,
    rng: np.random.Generator | None = None,
) -> list[np.ndarray]:
    """Return the samples (coils, samples) of each readout.

    The maps span the field of view. Their axes are the file's x and y, with the centre at index
    n // 2, and their slices ascend in z. The scale is that of the maps' orthonormal FFT.

    Args:
        playback: what `play` returned.
        tissue_maps: (tissues, slices, x, y) the fraction of each tissue, which may be complex.
        coil_maps: (coils, x, y) or (slices, coils, x, y) sensitivities. By default one coil of 1.
        b0_hz: (x, y) or (slices, x, y) off-resonance.
        noise_sd: the SD of the complex noise in the last readout. Others follow their dwell time.
        rng: draws the noise.
    """
    tissues, slices, *shape = tissue_maps.shape
    if (tissues, slices) != (expected := playback.readouts[0].signal.shape):
        raise ValueError(f"The maps have {(tissues, slices)} tissues and slices, not {expected}.")
    coil_maps = np.ones((1, *shape)) if coil_maps is None else np.asarray(coil_maps)
    coils = coil_maps.shape[-3]
    coil_maps = np.broadcast_to(coil_maps, (slices, coils, *shape))
    b0_hz = np.broadcast_to(0.0 if b0_hz is None else b0_hz, (slices, *shape))

    groups = defaultdict(list)  # the readouts of each trajectory
    for index, readout in enumerate(playback.readouts):
        if readout.signal.any():
            groups[readout.trajectory].append(index)
    signals = np.array([readout.signal for readout in playback.readouts])
    sums = [np.zeros((len(group), len(t.k) * coils), np.complex64) for t, group in groups.items()]
    transform = _Transform(np.concatenate([trajectory.k for trajectory in groups]), shape)
    from_echo_s = np.concatenate([trajectory.from_echo_s for trajectory in groups])
    evolution = np.concatenate([trajectory.evolution for trajectory in groups], axis=1)
    ends = np.cumsum([len(trajectory.k) for trajectory in groups])
    for index in range(slices):
        spectra = _encode(
            tissue_maps[:, index], coil_maps[index], b0_hz[index], transform, from_echo_s
        )
        by_trajectory = np.split(spectra * evolution[..., None], ends[:-1], axis=1)
        for group, total, spectrum in zip(groups.values(), sums, by_trajectory, strict=True):
            weights = signals[group, :, index]
            rows = np.flatnonzero(weights.any(axis=1))
            total[rows] += weights[rows] @ spectrum.reshape(tissues, -1)

    samples = [np.zeros((coils, len(r.trajectory.k)), np.complex64) for r in playback.readouts]
    for group, total in zip(groups.values(), sums, strict=True):
        for index, row in zip(group, total, strict=True):
            samples[index] += row.reshape(-1, coils).T
    if noise_sd:
        last_dwell_s = playback.readouts[-1].trajectory.dwell_s
        for readout, values in zip(playback.readouts, samples, strict=True):
            part_sd = noise_sd * math.sqrt(last_dwell_s / readout.trajectory.dwell_s / 2)
            values += rng.normal(0, part_sd, (*values.shape, 2)) @ [1, 1j]
    return samples


def _encode(tissue_maps, coil_maps, b0_hz, transform, from_echo_s) -> np.ndarray:
    """Return (tissues, points, coils) the spectra of one slice's tissues in its B0 field."""
    spectra = np.zeros((len(tissue_maps), len(from_echo_s), len(coil_maps)), np.complex64)
    coil_maps = np.moveaxis(coil_maps, 0, -1).astype(np.complex64)
    for phases, weights in _expand_off_resonance(b0_hz, from_echo_s):
        for spectrum, tissue_map in zip(spectra, tissue_maps, strict=True):
            if tissue_map.any():
                image = (tissue_map * phases).astype(np.complex64)
                spectrum += weights[:, None] * transform(image[..., None] * coil_maps)
    return spectra


def _expand_off_resonance(b0_hz: np.ndarray, times_s: np.ndarray):
    """Yield maps (x, y) and weights (points,) whose products add up to exp(-2 pi i b0 t).

    This is polynomial interpolation between Chebyshev nodes in time, good to about 0.001.
    """
    middle_hz, middle_s = (b0_hz.min() + b0_hz.max()) / 2, (times_s.min() + times_s.max()) / 2
    common = np.exp(-2j * np.pi * middle_hz * times_s)
    max_phase_rad = np.pi * np.ptp(b0_hz) * np.ptp(times_s) / 2
    if max_phase_rad == 0:
        nodes_s, weights = [middle_s], [1]
    else:
        count = math.ceil(max_phase_rad + 3.5 * max_phase_rad ** (1 / 3) + 1)
        nodes_s = middle_s + np.polynomial.chebyshev.chebpts1(count) * np.ptp(times_s) / 2
        weights = BarycentricInterpolator(nodes_s, np.eye(count))(times_s).T
    for node_s, weight in zip(nodes_s, weights, strict=True):
        phases = np.exp(-2j * np.pi * (b0_hz - middle_hz) * node_s)
        yield phases, (weight * common).astype(np.complex64)


class _Transform:
    """The Fourier sum of images (x, y, coils) at points k in cycles/FOV, good to about 0.0001."""

    def __init__(self, k: np.ndarray, shape: list[int]) -> None:
        self._grid_shape = tuple(2 * size for size in shape)
        taps, weights, tapers = [], [], []
        for position, size in zip(2 * k.T, shape, strict=True):
            near = np.ceil(position - _KERNEL_WIDTH / 2)[:, None] + np.arange(_KERNEL_WIDTH)
            radius = 2 * (near - position[:, None]) / _KERNEL_WIDTH
            weights.append(special.i0(_KERNEL_BETA * np.sqrt(np.maximum(1 - radius**2, 0))))
            taps.append(near.astype(int) % (2 * size))
            pixels = (np.arange(size) - size // 2) / (2 * size)
            root = np.sqrt(_KERNEL_BETA**2 - (np.pi * _KERNEL_WIDTH * pixels) ** 2)
            tapers.append(_KERNEL_WIDTH * np.sinh(root) / root * math.sqrt(size))
        columns = taps[0][:, :, None] * self._grid_shape[1] + taps[1][:, None]
        values = (weights[0][:, :, None] * weights[1][:, None]).astype(np.float32)
        self._interpolation = sparse.csr_array(
            (values.ravel(), columns.ravel(), np.arange(len(k) + 1) * _KERNEL_WIDTH**2),
            shape=(len(k), math.prod(self._grid_shape)),
        )
        self._correction = (1 / np.outer(*tapers)).astype(np.float32)[..., None]
        self._pixels = np.ix_(*(np.arange(size) - size // 2 for size in shape))

    def __call__(self, images: np.ndarray) -> np.ndarray:
        grid = np.zeros((*self._grid_shape, images.shape[-1]), np.complex64)
        grid[self._pixels] = images * self._correction
        spectra = fft.fft2(grid, axes=(0, 1), overwrite_x=True).reshape(-1, images.shape[-1])
        return (self._interpolation @ spectra.view(np.float32)).view(np.complex64)
