"""Thermal noise: how much a simulated scanner must add to a scan, and adding it to the samples."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from scantrial.data.loader import PreparedScan, load_source
from scantrial.data.measurement import Measurement
from scantrial.data.source import ScanNoise, Source
from scantrial.device import to_device
from scantrial.physics.noise import noise_sd, tissue_level
from scantrial.physics.simulation import content_seed
from scantrial.protocol.gradients import Floats
from scantrial.protocol.protocol import Protocol


def needs_noise_levels(protocol: Protocol) -> bool:
    """The imperfections use the levels' seed, and the signal model their tissue level."""
    return any((protocol.snr, protocol.relative_snr, protocol.imperfections, protocol.signal_model))


def measure_noise_levels(
    prepared: PreparedScan, original: PreparedScan, protocol: Protocol, keeps_noise: bool
) -> ScanNoise:
    """Estimate a scan's tissue level and noise, from some of its slices.

    Args:
        original: the scan that `prepared` was made from.
        keeps_noise: whether its samples come from its images, and not from tissue maps.
    """
    indices = np.unique(np.linspace(0, prepared.scan.slices - 1, 9)[1:-1].round()).astype(int)
    magnitudes = load_source(prepared.slices(indices.tolist()), protocol.matrix).magnitudes()
    is_low_field = protocol.scanner.simulates_low_field
    originals = original.scan.image(indices.tolist()) if is_low_field else None
    level, present_sd, source_sd = np.zeros((3, *magnitudes.shape[1:3]))
    for image in np.ndindex(level.shape):
        stack = magnitudes[:, *image].numpy()
        if stack.any():
            level[image] = 1 if is_low_field else tissue_level(stack)
        present_sd[image] = source_sd[image] = noise_sd(stack)
        if originals is not None:
            before = originals[:, original.contrasts[image[0]], original.frames[image[1]]]
            source_sd[image] = noise_sd(before) / (tissue_level(before) or 1)
            # Ringing from the cut-off looks like noise, but there is no more than the source had.
            fraction = math.prod(protocol.matrix) / math.prod(original.scan.image_shape)
            present_sd[image] = min(present_sd[image], source_sd[image] * math.sqrt(fraction))
    seed = content_seed(magnitudes[len(magnitudes) // 2, 0, 0])
    return ScanNoise(level, present_sd if keeps_noise else 0 * present_sd, source_sd, seed)


def noise_sds(noise: ScanNoise, protocol: Protocol) -> tuple[Floats, Floats]:
    """Return (contrasts, frames) the SD of a protocol's noise, and the part that the scan brings.

    The SD is the tissue level over the SNR, or the source's noise over the relative SNR, whichever
    is larger. The scan's noise is that of slow lines, and cannot stand in for a trajectory's.
    Simulated coils all see it alike, as they do anatomy, so unfolding does not amplify it. It then
    counts only by the fraction of lines that are measured, or not at all without a signal model,
    whose reconstruction is not known to unfold.
    """
    total_sd = noise.level / (protocol.snr or math.inf)
    total_sd = np.maximum(total_sd, noise.source_sd / (protocol.relative_snr or math.inf))
    if protocol.trajectory or (protocol.simulates_coils and not protocol.signal_model):
        return total_sd, 0 * total_sd
    lines = protocol.masks[0]
    density = len(lines) / (lines[-1] - lines[0] + 1) if protocol.simulates_coils else 1
    return total_sd, noise.present_sd * math.sqrt(density)


def add_noise(
    measurement: Measurement,
    source: Source,
    protocol: Protocol,
    rng: np.random.Generator | None,
    source_gain: Tensor | None = None,
) -> Measurement:
    """Add complex Gaussian noise: new noise from `rng`, or else each scan's fixed test noise.

    The scan's own noise counts towards the protocol's, so the SD to add is sqrt(total^2 -
    present^2), or zero if the scan is noisier already.

    Args:
        source_gain: (lines,) the factor by which the signal model has scaled the scan's own noise.
    """
    samples = measurement.samples
    sds = np.zeros((2, *samples.shape[:4]), np.float32)
    for row, info in enumerate(source.slices):
        if info.noise:
            coils = None if protocol.simulates_coils else info.coils
            sds[:, row, :, :, :coils] = np.array(noise_sds(info.noise, protocol))[..., None]
    if not sds[0].any():
        return measurement
    total_sd, present_sd = to_device(sds, samples.device)[..., None, None]
    # The squares of raw values may not fit in float32, so this works with their ratio.
    present = present_sd / total_sd.clamp_min(1e-37) * (1 if source_gain is None else source_gain)
    added_sd = total_sd * (1 - present.square()).clamp_min(0).sqrt()
    # Readouts last equally long, so more samples mean a shorter dwell and more noise in each.
    added_sd *= math.sqrt(samples.shape[4] / protocol.matrix[0])
    noise = _training_noise(measurement, rng) if rng else _test_noise(measurement, source, protocol)
    noise = torch.view_as_complex(noise.mul_(added_sd[..., None]))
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
