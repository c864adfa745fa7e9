"""The forward model: from a batch's ground truth to what a protocol measures of it.

`simulate` is a differentiable function of tensors that are already on the device.
"""

import math

import numpy as np
import torch
from torch import Tensor

from scantrial.data.loader import Slices, load_measurement, load_source
from scantrial.data.measurement import Measurement, has_signal
from scantrial.data.source import Source
from scantrial.device import best_device, full_precision, to_device
from scantrial.physics.motion import move_rigidly
from scantrial.protocol.masks import Mask
from scantrial.protocol.protocol import Protocol
from scantrial.simulation.imperfections import ImperfectionDraw, draw_imperfections
from scantrial.simulation.noise import add_noise
from scantrial.simulation.readout import ideal_samples, imperfect_samples

_MARGIN_CYCLES = 8  # of k-space that training keeps beyond a trajectory's reach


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
    device = source.kspace.device
    if trajectory is not None:  # The timing, the concomitant fields and the noise follow it too.
        protocol = protocol.with_trajectory(trajectory.detach().cpu().numpy())
    elif protocol.trajectory:
        trajectory = torch.from_numpy(protocol.trajectory.coordinates)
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
        return add_noise(measurement, source, protocol, rng)


def measure_slices(slices: Slices, protocol: Protocol) -> tuple[Measurement, Tensor]:
    """Load slices and measure them for testing: by simulation, or as a real short scan holds them.

    Returns:
        The measurement on the best device, and (slices,) whether each holds any signal. An empty
        slice has none, whatever noise a simulated scanner adds to it.
    """
    if slices[0][0].as_acquired:
        trajectory = protocol.trajectory.coordinates if protocol.trajectory else None
        measured = load_measurement(
            slices, protocol.matrix, protocol.lines, trajectory, best_device()
        )
        return measured, has_signal(measured.samples)
    source = load_source(slices, protocol.matrix, lines_needed(protocol)).to(best_device())
    return simulate(source, protocol), has_signal(source.kspace)


def lines_needed(protocol: Protocol) -> Mask | None:
    """Return the lines that a source must hold for this protocol, or None if it needs them all."""
    return None if _needs_images(protocol) else np.unique(np.concatenate(protocol.masks))


def _needs_images(protocol: Protocol) -> bool:
    """Otherwise the samples are simply lines of the full scan."""
    is_imperfect = bool(protocol.imperfections or protocol.scanner.magnet)
    return is_imperfect or protocol.trajectory is not None or protocol.simulates_coils


def _sample_images(
    source: Source, protocol: Protocol, positions: Tensor, rng: np.random.Generator | None
) -> Tensor:
    """Return (slices, contrasts, frames, coils, readout, lines or shots).

    Args:
        positions: lines (lines,), or a trajectory (samples, shots, 2).
    """
    is_training, device = rng is not None, source.kspace.device
    shape = _reached_matrix(positions, protocol) if is_training else protocol.matrix
    images = source.coil_images(shape).flatten(0, 2)
    images_per_slice = len(images) // len(source.slices)
    draw: ImperfectionDraw | None = None
    if protocol.imperfections:
        draw = draw_imperfections(protocol.imperfections, source, images_per_slice, rng)
        if draw.shift_mm.any() or draw.rotation_rad.any():
            images = move_rigidly(images, draw.shift_mm, draw.rotation_rad, protocol.readout.fov_mm)
    if protocol.coils and protocol.simulates_coils:
        images = images * to_device(protocol.coils.maps(shape), device)
    positions = to_device(positions, device)
    if draw or protocol.scanner.magnet:
        heights_mm = np.repeat([info.height_mm for info in source.slices], images_per_slice)
        samples = imperfect_samples(images, positions, protocol, heights_mm, draw, is_training)
    else:
        samples = ideal_samples(images, positions)
    return samples.unflatten(0, source.kspace.shape[:3])


def _reached_matrix(positions: Tensor, protocol: Protocol) -> tuple[int, int]:
    """K-space far beyond a trajectory leaks next to nothing into it, so training leaves it out."""
    if positions.ndim == 1:
        return protocol.matrix
    reach = (positions.detach().abs().amax(dim=(0, 1)) + _MARGIN_CYCLES).tolist()
    rows, columns = (16 * math.ceil(cycles / 8) for cycles in reach)
    return min(rows, protocol.matrix[0]), min(columns, protocol.matrix[1])
