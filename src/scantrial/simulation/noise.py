"""Thermal noise: how much a simulated scanner must add to a scan, and adding it to the samples."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from scantrial.data.loader import PreparedScan, load_source
from scantrial.data.measurement import Measurement
from scantrial.data.source import ScannerNoise, Source
from scantrial.device import to_device
from scantrial.physics.noise import noise_sd, tissue_level
from scantrial.physics.simulation import content_seed
from scantrial.protocol.protocol import Protocol
from scantrial.simulation.low_field import uses_tissues


def scanner_noise(
    prepared: PreparedScan, original: PreparedScan, protocol: Protocol
) -> ScannerNoise | None:
    """Return the noise that brings a scan down to the protocol's SNR.

    The scanner's SD is the tissue level over the SNR. The scan's own noise counts towards it, so
    the SD to add is sqrt(scanner^2 - present^2), or zero if the scan is noisier already.

    Args:
        original: the scan that `prepared` was made from.
    """
    if not (protocol.snr or protocol.imperfections):  # The imperfections use the seed too.
        return None
    indices = np.unique(np.linspace(0, prepared.scan.slices - 1, 9)[1:-1].round()).astype(int)
    magnitudes = load_source(prepared.slices(indices.tolist()), protocol.matrix).magnitudes()
    is_low_field = protocol.scanner.simulates_low_field
    # Simulated coils all see the source's noise alike, as they do anatomy. It cannot stand in for
    # their own, which parallel imaging amplifies.
    has_noise = not (protocol.simulates_coils or uses_tissues(protocol, original.scan))
    originals = original.scan.image(indices.tolist()) if has_noise and is_low_field else None
    total_sd, present_sd = np.zeros((2, *magnitudes.shape[1:3]))
    for image in np.ndindex(total_sd.shape):
        stack = magnitudes[:, *image].numpy()
        if protocol.snr and stack.any():
            total_sd[image] = (1 if is_low_field else tissue_level(stack)) / protocol.snr
        present_sd[image] = noise_sd(stack) if has_noise else 0
        if originals is not None:
            # Ringing from the cut-off looks like noise, but there is no more than the source had.
            before = originals[:, original.contrasts[image[0]], original.frames[image[1]]]
            fraction = math.prod(protocol.matrix) / math.prod(original.scan.image_shape)
            inherited_sd = noise_sd(before) / (tissue_level(before) or 1) * math.sqrt(fraction)
            present_sd[image] = min(present_sd[image], inherited_sd)
    added_sd = np.sqrt(np.maximum(total_sd**2 - present_sd**2, 0))
    return ScannerNoise(total_sd, added_sd, content_seed(magnitudes[len(magnitudes) // 2, 0, 0]))


def add_noise(
    measurement: Measurement, source: Source, protocol: Protocol, rng: np.random.Generator | None
) -> Measurement:
    """Add complex Gaussian noise: new noise from `rng`, or else each scan's fixed test noise."""
    samples = measurement.samples
    sds = np.zeros(samples.shape[:4], np.float32)
    for row, info in enumerate(source.slices):
        if info.noise:
            # A scan's own noise is that of slow lines. It cannot stand in for a quick trajectory's.
            sd = info.noise.total_sd if protocol.trajectory else info.noise.added_sd
            sds[row, :, :, : None if protocol.simulates_coils else info.coils] = sd[:, :, None]
    if not sds.any():
        return measurement
    # Readouts last equally long, so more samples mean a shorter dwell and more noise in each.
    sds *= math.sqrt(samples.shape[4] / protocol.matrix[0])
    noise = _training_noise(measurement, rng) if rng else _test_noise(measurement, source, protocol)
    noise = torch.view_as_complex(noise.mul_(to_device(sds, samples.device)[..., None, None, None]))
    return replace(measurement, samples=samples + noise)


def _training_noise(measurement: Measurement, rng: np.random.Generator) -> Tensor:
    """Return unit noise (*samples.shape, 2), drawn on the samples' device."""
    samples = measurement.samples
    generator = torch.Generator(samples.device if samples.is_cuda else "cpu")
    generator.manual_seed(int(rng.integers(2**63)))
    noise = torch.randn(*samples.shape, 2, generator=generator, device=samples.device)
    if measurement.line_counts is not None:
        for contrast, frame in np.argwhere(measurement.line_counts < samples.shape[-1]).tolist():
            noise[:, contrast, frame, :, :, measurement.line_counts[contrast, frame] :] = 0
    return noise


def _test_noise(measurement: Measurement, source: Source, protocol: Protocol) -> Tensor:
    """Return unit noise (*samples.shape, 2) that is the same on any device and in any batch."""
    noise = np.zeros((*measurement.samples.shape, 2), np.float32)
    for number, image in enumerate(measurement.split()):
        contrast, frame = divmod(number, measurement.frames)
        for row, info in enumerate(source.slices):
            if info.noise is None:
                continue
            samples = image.samples[row, : None if protocol.simulates_coils else info.coils]
            # Source slices that lie in one thick slice are one measurement, with one noise.
            rng = np.random.default_rng([info.noise.seed, info.scanner_slice, number])
            draws = rng.standard_normal((*samples.shape, 2), np.float32)
            if info.coils > 1:  # Dealing the draws by strength makes the coils' order irrelevant.
                strength = samples.detach().abs().flatten(1).sum(dim=1)
                draws[strength.argsort().cpu().numpy()] = draws.copy()
            noise[row, contrast, frame, : len(draws), :, : draws.shape[2]] = draws
    return to_device(noise, measurement.samples.device)
