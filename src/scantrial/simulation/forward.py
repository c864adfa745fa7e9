"""The forward model: from a batch's ground truth to what a protocol measures of it.

`simulate` is a differentiable function of tensors that are already on the device.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from scantrial.data.loader import PreparedScan, Slices, load_measurement, load_source
from scantrial.data.measurement import Measurement, has_signal
from scantrial.data.source import Source
from scantrial.device import best_device, full_precision, to_device
from scantrial.physics.motion import move_rigidly
from scantrial.protocol.masks import Mask
from scantrial.protocol.protocol import Protocol
from scantrial.simulation import tissue_signals
from scantrial.simulation.coils import coil_sensitivities
from scantrial.simulation.imperfections import ImperfectionDraw, draw_imperfections
from scantrial.simulation.noise import add_noise
from scantrial.simulation.readout import (
    distort_for_lines,
    ideal_samples,
    imperfect_samples,
    is_imperfect,
)

_IMAGES_PER_BATCH = 8
_MARGIN_CYCLES = 8  # of k-space that training keeps beyond a sampling's reach


def simulate(
    source: Source,
    protocol: Protocol,
    rng: np.random.Generator | None = None,
    trajectory: Tensor | None = None,
) -> Measurement:
    """Return the samples that a protocol would have measured, with its imperfections and noise.

    Args:
        source: it must hold the lines of `lines_needed(protocol)`.
        rng: draws new noise and imperfections, for training. Without it they are those of testing,
            which depend on the scan alone.
        trajectory: (samples, shots, 2) in cycles/FOV, to use in place of the protocol's while it
            is being learned.
    """
    if protocol.partitions:  # A ky-kz mask joins all slices, so `prepare` has done the work.
        masks = [[source.lines]]
        return Measurement.of_lines(source.kspace, source.lines, masks, protocol.matrix)
    return acquire_slices(source, protocol, rng, trajectory)


def acquire_slices(
    source: Source,
    protocol: Protocol,
    rng: np.random.Generator | None = None,
    trajectory: Tensor | None = None,
) -> Measurement:
    """Simulate as `simulate` does, with each slice on its own. A slab gets all its partitions."""
    device = source.kspace.device
    if trajectory is None and protocol.trajectory:
        trajectory = torch.from_numpy(protocol.trajectory.coordinates)
    elif trajectory is not None and not protocol.signal_model:
        # The concomitant fields follow it too. A signal model keeps the schedule of the start, as
        # a trajectory that is being learned may not be feasible.
        protocol = protocol.with_trajectory(trajectory.detach().cpu().numpy())
    with full_precision(device):
        kspace, lines = source.kspace, source.lines
        if _needs_images(protocol):
            lines = np.unique(np.concatenate(protocol.masks))
            positions = torch.from_numpy(lines) if trajectory is None else trajectory
            kspace = _sample_images(source, protocol, positions, rng)
        if trajectory is None:
            measurement = Measurement.of_lines(kspace, lines, protocol.lines, protocol.matrix)
        else:
            trajectory = to_device(trajectory, device)
            measurement = Measurement(kspace, protocol.matrix, trajectory=trajectory)
        gain = tissue_signals.white_matter_gain(protocol, device) if protocol.signal_model else None
        return add_noise(measurement, source, protocol, rng, gain)


def measure_slices(slices: Slices, protocol: Protocol) -> tuple[Measurement, Tensor]:
    """Load slices and measure them for testing: by simulation, or as a real short scan holds them.

    Returns:
        The measurement on the best device, and (slices,) whether each holds any signal. An empty
        slice has none, whatever noise a simulated scanner adds to it.
    """
    prepared, index = slices[0]
    if prepared.measured and prepared.measured[0] == protocol:
        _, measured, holds_signal = prepared.measured
        indices = torch.tensor([index for _, index in slices])
        return measured.of_slices(indices), holds_signal[indices]
    if prepared.as_acquired:
        trajectory = prepared.scan.trajectory  # It has turned with the scan to the model's frame.
        if trajectory is not None:
            trajectory = trajectory[index, prepared.contrasts[0], prepared.frames[0]].astype(float)
        measured = load_measurement(
            slices, protocol.matrix, protocol.lines, trajectory, best_device()
        )
        return measured, has_signal(measured.samples)
    source = load_source(slices, protocol.matrix, lines_needed(protocol)).to(best_device())
    return simulate(source, protocol), has_signal(source.kspace)


@torch.no_grad()
def with_measurement(prepared: PreparedScan, protocol: Protocol) -> PreparedScan:
    """Simulate a scan once, for `measure_slices` to look up, unless that is only picking lines."""
    if prepared.as_acquired or not _needs_images(protocol):
        return prepared
    slices, size = prepared.slices(), max(_IMAGES_PER_BATCH // len(protocol.masks), 1)
    batches = (slices[start : start + size] for start in range(0, len(slices), size))
    measurements, holds_signal = zip(*(measure_slices(b, protocol) for b in batches), strict=True)
    whole = replace(measurements[0], samples=torch.cat([part.samples for part in measurements]))
    return replace(prepared, measured=(protocol, whole, torch.cat(holds_signal)))


def lines_needed(protocol: Protocol) -> Mask | None:
    """Return the lines that a source must hold for this protocol, or None if it needs them all."""
    return None if _needs_images(protocol) else np.unique(np.concatenate(protocol.masks))


def _needs_images(protocol: Protocol) -> bool:
    """Otherwise the samples are simply lines of the full scan."""
    changes = (protocol.signal_model, protocol.trajectory, protocol.partitions)
    return any(changes) or is_imperfect(protocol) or protocol.simulates_coils


def _sample_images(
    source: Source, protocol: Protocol, positions: Tensor, rng: np.random.Generator | None
) -> Tensor:
    """Return (slices, contrasts, frames, coils, readout, lines or shots).

    Args:
        positions: lines (lines,), or a trajectory (samples, shots, 2).
    """
    is_training, device = rng is not None, source.kspace.device
    shape = _reached_matrix(positions, protocol) if is_training else protocol.matrix
    # The images are (images, components, coils, rows, columns).
    images, weights = tissue_signals.split_by_signal(source, protocol, shape)
    draw: ImperfectionDraw | None = None
    if protocol.imperfections:
        draw = draw_imperfections(protocol.imperfections, source, len(protocol.masks), rng)
        if draw.shift_mm.any() or draw.rotation_rad.any():
            fov_mm = protocol.readout.fov_mm
            moved = move_rigidly(images.flatten(1, 2), draw.shift_mm, draw.rotation_rad, fov_mm)
            images = moved.view_as(images)
    positions, coil_maps = to_device(positions, device), None
    if protocol.coils and protocol.simulates_coils:
        coil_maps = to_device(coil_sensitivities(protocol.coils, shape), device)
    if positions.ndim == 1:  # The maps hardly change over the few pixels that the field moves one.
        image = images[:, 0]
        if is_imperfect(protocol):
            image = distort_for_lines(image, protocol, source, draw, is_training)
        samples = ideal_samples(image if coil_maps is None else image * coil_maps, positions)
        return samples.unflatten(0, source.kspace.shape[:3])
    images = images if coil_maps is None else images * coil_maps
    # Training leaves the field's errors out of the minor components, which hold little signal.
    exact_count = 0 if not is_imperfect(protocol) else 1 if is_training else images.shape[1]
    exact, rest = (part.flatten(1, 2) for part in images.tensor_split([exact_count], dim=1))
    parts = (
        [imperfect_samples(exact, positions, protocol, source, draw, is_training)]
        if exact_count
        else []
    )
    parts += [ideal_samples(rest, positions)] if rest.numel() else []
    samples = torch.cat(parts, dim=1).unflatten(1, images.shape[1:3])
    samples = samples[:, 0] if weights is None else (samples * weights[:, :, None]).sum(dim=1)
    return samples.unflatten(0, source.kspace.shape[:3])


def _reached_matrix(positions: Tensor, protocol: Protocol) -> tuple[int, int]:
    """K-space far beyond a sampling leaks next to nothing into it, so training leaves it out."""
    if positions.ndim == 1:
        reach = [protocol.matrix[0], int(positions.abs().max())]
    else:
        reach = positions.detach().abs().amax(dim=(0, 1)).tolist()
    rows, columns = (16 * math.ceil((cycles + _MARGIN_CYCLES) / 8) for cycles in reach)
    return min(rows, protocol.matrix[0]), min(columns, protocol.matrix[1])
