"""An acquisition's second stage: a batch of slices, sampled as its scanner would."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from scantrial.acquisition.conversion import stack_of
from scantrial.acquisition.imperfections import Flaws
from scantrial.acquisition.masks import Mask
from scantrial.acquisition.signal import ideal_samples, real_samples
from scantrial.data.measurement import Measurement
from scantrial.data.scan import Scan
from scantrial.data.store import fetch_lines
from scantrial.physics.fourier import to_image
from scantrial.physics.motion import moved
from scantrial.physics.transfer import sent

if TYPE_CHECKING:
    from scantrial.acquisition.protocol import Acquisition

Slices = Sequence[tuple[Scan, int]]
CPU = torch.device("cpu")
_MARGIN = 8  # cycles/FOV of k-space that training keeps beyond a trajectory's reach


def with_neighbours(slices: Slices, context: int) -> Slices:
    """Each slice in the middle of `context` on either side. A stack's last slice is repeated."""
    return [
        (scan, min(max(index + step, 0), scan.slices - 1))
        for scan, index in slices
        for step in range(-context, context + 1)
    ]


def measure(
    acquisition: "Acquisition",
    slices: Slices,
    rng: np.random.Generator | None,
    device: torch.device,
    positions: Tensor | None,
    group: int,
) -> Measurement:
    flaws = None
    if (stated := acquisition.imperfections) and not slices[0][0].as_acquired:
        seeds = [scan.added_noise.seed if scan.added_noise else 0 for scan, _ in slices]
        flaws = stated.in_training(len(slices), group, rng) if rng else stated.in_testing(seeds)
    parts = []
    for number, part in enumerate(acquisition.parts):
        if part.trajectory is None:
            sampling = torch.tensor(part.lines)
        else:
            sampling = torch.from_numpy(part.coordinates) if positions is None else positions
        reach = None  # far k-space leaks next to nothing into the samples, so training skips it
        if rng is not None and part.trajectory:
            reach = (sampling.detach().abs().amax(dim=(0, 1)) + _MARGIN).tolist()
        sampling = sent(sampling, device)
        samples = _samples(part, slices, sampling, flaws, rng is not None, reach)
        parts.append(
            Measurement(_with_noise(part, number, samples, slices, rng), sampling, part.matrix)
        )
    return replace(parts[0], others=tuple(parts[1:]))


def coil_images(
    acquisition: "Acquisition",
    slices: Slices,
    shape: tuple[int, int] | None = None,
    device: torch.device = CPU,
) -> Tensor:
    """(batch, coils, rows, columns) of the full scan, on its grid or on a coarser one."""
    rows, width = shape or acquisition.matrix
    return to_image(_read(acquisition, slices, np.arange(width) - width // 2, rows, device))


def _samples(
    acquisition: "Acquisition",
    slices: Slices,
    sampling: Tensor,
    flaws: Flaws | None,
    training: bool,
    reach: list[float] | None,
) -> Tensor:
    first, device, shape = slices[0][0], sampling.device, acquisition.matrix
    if first.trajectory is not None:
        stored = [scan.kspace[index, *acquisition.volume(scan)] for scan, index in slices]
        return sent(np.stack(stored), device)
    real = flaws is not None or (acquisition.scanner.magnet is not None and not first.as_acquired)
    if not (acquisition.trajectory or real or acquisition.simulates_coils(first)):
        return _read(acquisition, slices, np.array(acquisition.lines), shape[0], device)
    if reach:
        down, across = reach
        shape = min(16 * math.ceil(down / 8), shape[0]), min(16 * math.ceil(across / 8), shape[1])
    images = coil_images(acquisition, slices, shape, device)
    if flaws and (flaws.shift_mm.any() or flaws.turn_rad.any()):
        images = moved(images, flaws.shift_mm, flaws.turn_rad, acquisition.readout.fov_mm)
    if acquisition.coils and acquisition.simulates_coils(first):
        images = images * sent(acquisition.coils.maps(shape), device)
    if not real:
        return ideal_samples(images, sampling)
    heights = np.array([stack_of(acquisition, scan).heights_mm[index] for scan, index in slices])
    return real_samples(acquisition, images, sampling, heights, flaws, training)


def _with_noise(
    acquisition: "Acquisition",
    contrast: int,
    samples: Tensor,
    slices: Slices,
    rng: np.random.Generator | None,
) -> Tensor:
    if not any(scan.added_noise and scan.added_noise.whole[contrast] for scan, _ in slices):
        return samples
    # Readouts last equally long, so more samples mean a shorter dwell and more noise in each.
    per_sample = math.sqrt(samples.shape[2] / acquisition.matrix[0])
    sds = np.zeros((*samples.shape[:2], 1, 1, 1))
    for into, (scan, _) in zip(sds, slices, strict=True):
        if added := scan.added_noise:
            # The scan's own noise is that of slow lines. It cannot stand in for a quick path's.
            sd = (added.whole if acquisition.trajectory else added.sd)[contrast]
            into[: None if acquisition.simulates_coils(scan) else scan.coils] = sd * per_sample
    if rng and not samples.is_cpu:  # a test's noise is the same everywhere; training's need not be
        return samples + _device_noise(samples, sent(sds.astype(np.float32), samples.device), rng)
    noise = np.zeros((*samples.shape, 2), np.float32)
    for into, signal, sds_of, (scan, index) in zip(
        noise, samples.detach(), sds, slices, strict=True
    ):
        if scan.added_noise:
            # Source slices that lie in one thick slice are one measurement, with one noise.
            own = int(stack_of(acquisition, scan).covering[index])
            draws = rng or np.random.default_rng([scan.added_noise.seed, own, contrast])
            live = into[: None if acquisition.simulates_coils(scan) else scan.coils]
            draws.standard_normal(dtype=np.float32, out=live)
            live *= sds_of.item(0)
            if scan.coils > 1 and not rng:  # dealt by strength, so that the coils' order is nothing
                strength = signal[: scan.coils].abs().flatten(1).sum(dim=1)
                live[strength.argsort().cpu().numpy()] = live.copy()
    return samples + torch.view_as_complex(sent(noise, samples.device))


def _device_noise(samples: Tensor, sds: Tensor, rng: np.random.Generator) -> Tensor:
    generator = torch.Generator(samples.device) if samples.is_cuda else torch.Generator()
    generator.manual_seed(int(rng.integers(2**63)))
    draws = torch.randn(*samples.shape, 2, generator=generator, device=samples.device)
    return torch.view_as_complex(draws * sds)


def _read(
    acquisition: "Acquisition", slices: Slices, lines: Mask, readout: int, device: torch.device
) -> Tensor:
    """(batch, coils, readout, lines) from disk, touching no other line."""
    coils = max(scan.coils for scan, _ in slices)
    shape = len(slices), coils, len(lines), readout
    if device.type == "cuda":  # straight into memory that the GPU fetches by itself
        samples = torch.zeros(shape, dtype=torch.complex64, pin_memory=True)
    else:
        samples = torch.from_numpy(np.zeros(shape, np.complex64))
    wanted = []
    for scan, index in slices:  # all are asked for first, so that the disk can fetch them together
        by_line = scan.kspace[index, *acquisition.volume(scan)].transpose(2, 0, 1)
        columns = lines + len(by_line) // 2
        first, stop = np.searchsorted(columns, (0, len(by_line)))
        fetch_lines(by_line, columns[first:stop])
        wanted.append((by_line, columns, first, stop))
    for into, (by_line, columns, first, stop) in zip(samples.numpy(), wanted, strict=True):
        own_coils, own_readout = by_line.shape[1:]
        shared = min(readout, own_readout)
        start, own_start = readout // 2 - shared // 2, own_readout // 2 - shared // 2
        read = by_line[columns[first:stop], :, own_start : own_start + shared]
        into[:own_coils, first:stop, start : start + shared] = read.swapaxes(0, 1)
    return sent(samples, device).mT
