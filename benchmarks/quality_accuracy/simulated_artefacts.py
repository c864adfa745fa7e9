"""Gross artefacts, simulated with no help from the quality gate.

Each function takes magnitudes (slices, rows, columns) and a generator, and corrupts them along the
last axis. Half of the time the object is first given a smooth phase, as a real one has. Those whose
names begin with `raw` return a `Scan` of k-space, and the rest magnitudes.
"""

import numpy as np
from scipy import ndimage

from benchmarks.quality_accuracy.scans import signal_of
from scantrial import Scan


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


def random_lines(volume, rng):
    """The central 4% to 8% of the lines are measured, and a fifth to a half of the rest."""
    return _weight_lines(_with_phase(volume, rng), _draw_lines(volume.shape[2], rng))


def few_lines(volume, rng):
    """Only the central eighth to quarter of the lines are measured."""
    is_measured = np.abs(np.fft.fftfreq(volume.shape[2])) < rng.uniform(1 / 16, 1 / 8)
    return _weight_lines(_with_phase(volume, rng), is_measured)


def blur(volume, rng):
    """A Gaussian with an SD of 2 to 4 pixels, and half of the time noise after it."""
    blurred = ndimage.gaussian_filter1d(volume, rng.uniform(2, 4), axis=2)
    return _with_fresh_noise(blurred, rng) if rng.random() < 0.5 else blurred


def raw_clean(volume, rng):
    return _as_scan(np.fft.fft2(_with_phase(volume, rng)))


def raw_central_spike(volume, rng):
    """A sample of one slice, 3 to 8 cycles from the centre, with 0.5 to 2 of the tissue's level."""
    kspace = np.fft.fft2(_with_phase(volume, rng))
    position = rng.uniform(3, 8) * np.exp(2j * np.pi * rng.random())
    amplitude = rng.uniform(0.5, 2) * signal_of(volume) * volume[0].size
    kspace[len(volume) // 2, round(position.real), round(position.imag)] += amplitude
    return _as_scan(kspace)


def raw_random_lines(volume, rng):
    return _as_scan(np.fft.fft2(_with_phase(volume, rng)) * _draw_lines(volume.shape[2], rng))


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


def _draw_lines(count, rng):
    is_central = np.abs(np.fft.fftfreq(count)) < rng.uniform(0.02, 0.04)
    return is_central | (rng.random(count) < rng.uniform(0.2, 0.5))


def _as_scan(kspace):
    """Centre the k-space, and its image within the field of view."""
    down, across = (np.fft.fftfreq(size) * (size // 2) for size in kspace.shape[1:])
    centred = np.fft.fftshift(kspace * np.exp(2j * np.pi * (down[:, None] + across)), axes=(1, 2))
    return Scan.from_kspace(centred[:, None, None, None])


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
