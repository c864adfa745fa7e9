"""Gross artefacts, simulated with no help from the quality gate.

Each function takes magnitudes (slices, rows, columns) and a generator, and corrupts them along the
last axis. Half of the time the object is first given a smooth phase, as a real one has.
"""

import numpy as np

from benchmarks.quality_accuracy.scans import signal_of


def spike(volume, rng):
    """One sample of k-space, whose stripes have 0.2 to 1 of the tissue's level."""
    rows, columns = volume.shape[1:]
    radius, angle = rng.uniform(8 / min(rows, columns), 0.45), rng.uniform(0, 2 * np.pi)
    angle = 0 if rng.random() < 0.25 else angle
    down, across = round(radius * np.sin(angle) * rows), round(radius * np.cos(angle) * columns)
    y, x = np.ogrid[:rows, :columns]
    stripes = np.exp(2j * np.pi * (down * y / rows + across * x / columns + rng.random()))
    return np.abs(_with_phase(volume, rng) + rng.uniform(0.2, 1) * signal_of(volume) * stripes)


def spike_in_one_slice(volume, rng):
    corrupted, middle = volume.copy(), len(volume) // 2
    corrupted[middle] = spike(volume[middle][None], rng)[0]
    return corrupted


def zipper(volume, rng):
    """Interference in 1 to 5 columns, at 0.5 to 2 of the tissue's level: noise, or a tone."""
    images, width = _with_phase(volume, rng), rng.integers(1, 6)
    first = rng.integers(volume.shape[2] // 10, volume.shape[2] * 9 // 10 - width)
    shape = (*volume.shape[:2], width)
    interference = rng.standard_normal((*shape, 2)) @ [1, 1j] / np.sqrt(2)
    if rng.random() < 0.3:
        interference = np.exp(1j * rng.uniform(0.5, np.pi) * np.arange(shape[1]))[:, None]
    images[..., first : first + width] += rng.uniform(0.5, 2) * signal_of(volume) * interference
    return np.abs(images)


def nyquist_ghost(volume, rng):
    """Odd and even lines differ in gain or in phase, for a ghost of 0.25 to 0.6."""
    strength = rng.uniform(0.25, 0.6) * (1 if rng.random() < 0.7 else 1j)
    gains = 1 + strength * (-1) ** np.arange(volume.shape[2])
    return _with_fresh_noise(_weight_lines(_with_phase(volume, rng), gains), rng)


def periodic_ghost(volume, rng):
    """The signal pulses every 2.5 to 8 lines, for a ghost of 0.25 to 0.5 on either side."""
    lines = np.fft.fftfreq(volume.shape[2], 1 / volume.shape[2])
    gains = 1 + 2 * rng.uniform(0.25, 0.5) * np.cos(2 * np.pi * lines / rng.uniform(2.5, 8))
    return _with_fresh_noise(_weight_lines(_with_phase(volume, rng), gains), rng)


def skipped_lines(volume, rng):
    """Every second, third or fourth line is measured, and half of the time the central 8% too."""
    lines = np.fft.fftfreq(volume.shape[2], 1 / volume.shape[2]).round()
    centre = np.abs(lines) < rng.choice([0, 0.04]) * len(lines)
    return _weight_lines(_with_phase(volume, rng), (lines % rng.integers(2, 5) == 0) | centre)


def small_field_of_view(volume, rng):
    """The field of view is 55% to 75% of the anatomy's width, and the rest wraps around."""
    inside = np.flatnonzero((volume > 0.5 * signal_of(volume)).mean(axis=(0, 1)) > 0.02)
    width = round(rng.uniform(0.55, 0.75) * (inside[-1] - inside[0]))
    first = (inside[0] + inside[-1] - width) // 2
    images = _with_phase(volume, rng)
    folded = np.zeros((*volume.shape[:2], width), complex)
    for column in range(volume.shape[2]):
        folded[..., (column - first) % width] += images[..., column]
    return np.abs(folded)


def mostly_blank(volume, rng):
    """The last 60% to 85% of the slices hold nothing."""
    count = min(int(np.ceil(rng.uniform(0.6, 0.85) * len(volume))), len(volume) - 1)
    return _blank(volume, slice(len(volume) - count, None), rng)


def one_blank_slice(volume, rng):
    return _blank(volume, len(volume) // 2, rng)


def _blank(volume, slices, rng):
    """Blank slices are zero, or hold noise alone."""
    corrupted = volume.copy()
    noise = rng.rayleigh(0.04 * signal_of(volume), corrupted[slices].shape)
    corrupted[slices] = noise if rng.random() < 0.5 else 0
    return corrupted


def _with_phase(volume, rng):
    if rng.random() < 0.5:
        return volume.astype(complex)
    y, x = np.meshgrid(*(np.linspace(-1, 1, size) for size in volume.shape[1:]), indexing="ij")
    return volume * np.exp(1j * np.tensordot(rng.uniform(-1, 1, 4), [y, x, y * y, x * x], 1))


def _weight_lines(images, gains):
    return np.abs(np.fft.ifft(np.fft.fft(images) * gains))


def _with_fresh_noise(images, rng):
    """The receiver's noise has no ghost, so it must not help to find one."""
    return np.abs(images + 0.03 * signal_of(images) * rng.standard_normal(images.shape))
