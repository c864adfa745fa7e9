"""Spatial augmentation: new patients from old ones, before any sampling is simulated."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from scantrial.data.source import Source
from scantrial.device import full_precision, to_device
from scantrial.physics.fourier import to_kspace
from scantrial.physics.simulation import smooth_phase

_MAX_ROTATION_RAD = 0.35
_LOG_ZOOM_SD, _LOG_GAMMA_SD = 0.13, 0.2
_SHIFT_SD = 0.06  # as a fraction of half the field of view
_MEAN_LOG_MAGNIFICATION = 0.15
_MAX_SHIFT_DIVISOR = 16  # A shift in k-space is at most this part of the field of view.


@dataclass(frozen=True)
class Augmentation:
    """How each example of a batch is moved. Its neighbouring slices and label map move with it.

    Attributes:
        flip: whether half of the examples are mirrored from left to right.
        warp: whether they are also rotated, and given another contrast and B0 phase. That needs
            every line. Without it, they are only mirrored and shifted, which needs no other lines
            than are measured, and label maps are not supported.
        zoom: whether a warp changes their size, which is wrong if a target rests on size.
    """

    flip: bool = False
    warp: bool = False
    zoom: bool = True

    def __call__(self, source: Source, rng: np.random.Generator) -> Source:
        if not self.warp and source.labels and source.labels.label_maps is not None:
            raise ValueError("Only a warp moves label maps with their images.")
        with full_precision(source.kspace.device):
            return self._warp(source, rng) if self.warp else self._shift_in_kspace(source, rng)

    def _shift_in_kspace(self, source: Source, rng: np.random.Generator) -> Source:
        """Mirror, shift and change the phase, none of which moves signal between lines.

        The conjugate of a mirrored image has the k-space conj K(-readout, line), and a shift by d
        pixels multiplies K by exp(-2 pi i k . d / N).
        """
        by_line, device = source.kspace.mT, source.kspace.device
        rows, columns = source.matrix

        def per_slice(values: NDArray[np.generic]) -> Tensor:
            repeated = to_device(values.repeat(source.slices_per_example, axis=0), device)
            return repeated.view(len(repeated), 1, 1, 1, *repeated.shape[1:])

        is_mirrored = np.zeros((source.examples, 1, 1), bool)
        if self.flip:
            mirrored = by_line.flip(-1).roll(1 - rows % 2, -1).conj()
            is_mirrored = rng.random((source.examples, 1, 1)) < 0.5
            by_line = torch.where(per_slice(is_mirrored), mirrored, by_line)
        reach = np.array(source.matrix) // _MAX_SHIFT_DIVISOR
        down, across = rng.integers(-reach, reach + 1, (source.examples, 2)).T
        offset = rng.random((source.examples, 1))
        cycles_down = np.outer(down, np.arange(rows) - rows // 2) / rows
        cycles_across = np.outer(across, source.lines) / columns + offset
        for cycles in (cycles_down[:, None, :], cycles_across[:, :, None]):
            by_line = by_line * per_slice(np.exp(-2j * math.pi * cycles).astype(np.complex64))
        tissues = source.tissues
        if tissues is not None:
            by_example = tissues.unflatten(0, (source.examples, -1))
            moves = zip(by_example, is_mirrored.flat, down.tolist(), across.tolist(), strict=True)
            tissues = torch.cat([_mirror_and_shift(*move) for move in moves])
        return replace(source, kspace=by_line.mT, tissues=tissues)

    def _warp(self, source: Source, rng: np.random.Generator) -> Source:
        images = source.coil_images().unflatten(0, (source.examples, -1)).flatten(1, 3)
        grids = self._sampling_grids(source, rng)
        warped, gains = torch.zeros_like(images), []
        for example, info in enumerate(source.slices[:: source.slices_per_example]):
            coil_images = images[example, :, : info.coils]
            keeps_phase = info.coils > 1 or not info.is_magnitude
            moved, gain = _warp_images(coil_images, grids[example], keeps_phase, rng)
            warped[example, :, : info.coils] = moved
            gains.append(gain)
        labels = source.labels
        if labels and labels.label_maps is not None:
            # What comes in from outside is a reflection of the image, so its class is unknown.
            moved = functional.grid_sample(
                labels.label_maps + 1.0, grids, "nearest", "zeros", False
            )
            labels = labels._replace(label_maps=moved.long() - 1)
        tissues = source.tissues
        if tissues is not None:
            planes = tissues.view(source.examples, -1, *source.matrix)
            moved = functional.grid_sample(planes, grids, "bilinear", "reflection", False)
            tissues = moved.view_as(tissues) * torch.cat(gains)
        kspace = to_kspace(warped).reshape(source.kspace.shape)
        return replace(source, kspace=kspace, labels=labels, tissues=tissues)

    def _sampling_grids(self, source: Source, rng: np.random.Generator) -> Tensor:
        """Return (examples, rows, columns, 2), as `grid_sample` takes it."""
        count, (rows, columns) = source.examples, source.matrix
        rotation = rng.uniform(-_MAX_ROTATION_RAD, _MAX_ROTATION_RAD, count)
        log_size = rng.normal(0, _LOG_ZOOM_SD, count) if self.zoom else np.zeros(count)
        if self.zoom and source.labels and source.labels.label_maps is not None:
            # A few scans have far finer pixels than most, and segmentation would fail on those.
            log_size += _MEAN_LOG_MAGNIFICATION / 3 - rng.exponential(
                _MEAN_LOG_MAGNIFICATION, count
            )
        side = rng.choice([1, -1 if self.flip else 1], count)
        cos, sin = np.exp(log_size) * np.cos(rotation), np.exp(log_size) * np.sin(rotation)
        shift = rng.normal(0, _SHIFT_SD, (2, count))
        affine = [
            [cos * side, -sin * rows / columns, shift[0]],
            [sin * side * columns / rows, cos, shift[1]],
        ]
        matrices = to_device(np.array(affine, np.float32), source.kspace.device).permute(2, 0, 1)
        return functional.affine_grid(matrices, [count, 1, rows, columns], False)


def _mirror_and_shift(images: Tensor, is_mirrored: bool, down: int, across: int) -> Tensor:
    """Move images (..., rows, columns) as `_shift_in_kspace` moves their k-space."""
    if is_mirrored:
        images, across = images.flip(-1), across + 1 - images.shape[-1] % 2
    return images.roll((down, across), (-2, -1))


def _warp_images(
    images: Tensor, grid: Tensor, keeps_phase: bool, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Warp complex (images, coils, rows, columns), and give them a new gamma and B0 phase.

    Returns:
        The new images, and (images, 1, rows, columns) the factor by which the gamma scaled them.
    """

    def resample(planes: Tensor) -> Tensor:
        flat = planes.flatten(0, 1)[None]
        moved = functional.grid_sample(flat, grid[None], "bilinear", "reflection", False)
        return moved.view_as(planes)

    peak = (
        torch.view_as_real(images).abs().amax(dim=(1, 2, 3, 4)).clamp_min(1e-30).view(-1, 1, 1, 1)
    )
    images = images / peak
    if keeps_phase:
        images = torch.complex(resample(images.real), resample(images.imag))
        magnitudes = images.norm(dim=1, keepdim=True)
    else:
        images = magnitudes = resample(images.abs())
    gain = (magnitudes + 1e-3) ** (np.exp(rng.normal(0, _LOG_GAMMA_SD)) - 1)
    gain = gain * (magnitudes.norm() / (magnitudes * gain).norm().clamp_min(1e-30))  # the same SNR
    phase = to_device(smooth_phase(images.shape[2], images.shape[3], rng), images.device)
    return images * (gain * peak) * torch.complex(phase.cos(), phase.sin()), gain
