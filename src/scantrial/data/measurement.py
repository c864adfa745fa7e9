"""What a scanner measured: all that a reader or a reconstruction ever gets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from scantrial.device import to_device
from scantrial.physics.encoding import Encoding, TrajectoryEncoding
from scantrial.physics.fourier import lines_to_image, to_kspace
from scantrial.physics.gridding import sample_areas

Masks = Sequence[Sequence[Sequence[int] | NDArray[np.int64]]]  # the lines, by contrast and frame


@dataclass(frozen=True)
class Measurement:
    """The samples of a batch of slices. Unmeasured k-space is not in it, not even as zeros.

    `select` and `split` drop the contrast and frame axes from every attribute. The methods that
    make images take such a measurement of a single image.

    Attributes:
        samples: complex (batch, contrasts, frames, coils, readout, lines or shots). A slice with
            fewer coils than the others is padded with zeros.
        shape: the rows and columns of the images that the samples encode.
        lines: (contrasts, frames, lines) offsets from the centre of k-space, if it is Cartesian.
        line_counts: (contrasts, frames) how many of those lines each image has. The rest are zeros.
        trajectory: (readout, shots, 2) in cycles/FOV, if it is not Cartesian.
        weights: (batch, contrasts, frames, lines) how much of each line each slice has, while a
            mask is being learned. The samples are already multiplied by them.
    """

    samples: Tensor
    shape: tuple[int, int]
    lines: Tensor | None = None
    line_counts: NDArray[np.int64] | None = None
    trajectory: Tensor | None = None
    weights: Tensor | None = None

    @classmethod
    def of_lines(
        cls, kspace: Tensor, lines: NDArray[np.int64], masks: Masks, shape: tuple[int, int]
    ) -> Self:
        """Pick each image's mask out of k-space.

        Args:
            kspace: (batch, contrasts, frames, coils, readout, lines).
            lines: (lines,) the sorted offsets of its last axis, which include those of every mask.
        """
        counts = np.array([[len(mask) for mask in frames] for frames in masks])
        padded = np.zeros((*counts.shape, counts.max()), np.int64)
        for contrast, frame in np.ndindex(counts.shape):
            padded[contrast, frame, : counts[contrast, frame]] = masks[contrast][frame]
        if not np.isin(np.concatenate(list(chain(*masks))), lines).all():
            raise ValueError("A mask has lines that the k-space does not hold.")
        samples = _pick_lines(kspace, lines, masks) if counts.min() < len(lines) else kspace
        return cls(samples, shape, to_device(padded, kspace.device), counts)

    @classmethod
    def of_images(cls, images: Tensor) -> Self:
        """Return the full one-coil scan of images (batch, contrasts, frames, rows, columns)."""
        _, contrasts, frames, rows, columns = images.shape
        lines = torch.arange(columns, device=images.device) - columns // 2
        counts = np.full((contrasts, frames), columns)
        samples = to_kspace(images.float()[:, :, :, None])
        return cls(samples, (rows, columns), lines.expand(contrasts, frames, -1), counts)

    @property
    def contrasts(self) -> int:
        return self.samples.shape[1] if self.samples.ndim == 6 else 1

    @property
    def frames(self) -> int:
        return self.samples.shape[2] if self.samples.ndim == 6 else 1

    def select(self, contrast: int, frame: int) -> Self:
        """Return one image's measurement, whose samples are (batch, coils, readout, lines)."""
        if self.samples.ndim == 4:
            return self
        samples = self.samples[:, contrast, frame]
        if self.lines is None or self.line_counts is None:
            return replace(self, samples=samples)
        count = self.line_counts[contrast, frame]
        return replace(
            self,
            samples=samples[..., :count],
            lines=self.lines[contrast, frame, :count],
            line_counts=None,
            weights=None if self.weights is None else self.weights[:, contrast, frame, :count],
        )

    def split(self, contrast: int | None = None) -> list[Self]:
        """Return each image's measurement: the frames of one contrast, or of each in turn."""
        contrasts = range(self.contrasts) if contrast is None else [contrast]
        return [self.select(index, frame) for index in contrasts for frame in range(self.frames)]

    def restricted_to(self, lines: NDArray[np.int64], masks: Masks) -> Self:
        """Return what a scan of only these masks would give, if every image here has `lines`."""
        restricted = self.of_lines(self.samples, lines, masks, self.shape)
        if self.weights is None:
            return restricted
        weights = _pick_lines(self.weights[:, :, :, None, None], lines, masks)
        return replace(restricted, weights=weights[:, :, :, 0, 0])

    def of_slices(self, indices: slice | Tensor) -> Self:
        """Return these slices of the batch. An index may repeat."""
        weights = None if self.weights is None else self.weights[indices]
        return replace(self, samples=self.samples[indices], weights=weights)

    def encoding(self, maps: Tensor) -> Encoding:
        """Return the operator from an image to these samples, under (batch, coils, *shape) maps."""
        if self.lines is None:
            return Encoding.of(maps, trajectory=self.trajectory)
        return Encoding.of(maps, lines=self.lines, weights=self.weights)

    def coil_images(self, downsample: int = 1) -> Tensor:
        """Return complex (batch, coils, rows, columns), with unmeasured k-space taken as zero.

        Args:
            downsample: the pixels are this many times as wide and high.
        """
        if self.trajectory is None:
            assert self.lines is not None
            return lines_to_image(self.samples, self.lines, self.shape[1], downsample)
        rows, columns = (-(-length // downsample) for length in self.shape)
        areas = sample_areas(self.trajectory, self.shape)
        if downsample > 1:  # Samples beyond the coarse grid would fold back onto it.
            edge = to_device(torch.tensor([rows, columns]) / 2, areas.device)
            areas = areas * (self.trajectory.abs() <= edge).all(dim=2) / downsample
        channels = self.samples.flatten(0, 1)[:, None]
        flat_maps = channels.new_ones(len(channels), 1, rows, columns)
        images = TrajectoryEncoding(flat_maps, self.trajectory).adjoint(channels * areas)
        return images.unflatten(0, self.samples.shape[:2])

    def zero_filled(self, downsample: int = 1) -> Tensor:
        """Return `coil_images` with each slice scaled by its samples, so units do not matter."""
        parts = torch.view_as_real(self.samples.mT.contiguous()).flatten(1)
        # This takes two steps, because the squares of raw values may not fit in float32.
        peak = parts.abs().amax(dim=1, keepdim=True)
        parts = parts / peak.where(peak > 0, 1)
        pixels = self.shape[0] * self.shape[1]
        parts = parts * (pixels**0.5 / parts.norm(dim=1, keepdim=True).clamp_min(1))
        samples = torch.view_as_complex(parts.view(*self.samples.mT.shape, 2)).mT
        return replace(self, samples=samples).coil_images(downsample)


def has_signal(kspace: Tensor) -> Tensor:
    """Return (batch,) whether every image of (batch, contrasts, frames, ...) holds anything."""
    return kspace.mT.flatten(3).any(dim=3).flatten(1).all(dim=1)


def _pick_lines(kspace: Tensor, lines: NDArray[np.int64], masks: Masks) -> Tensor:
    """Return each image's lines of (batch, contrasts, frames, ..., lines), padded with zeros."""
    max_count, picked = max(len(mask) for frames in masks for mask in frames), []
    # Lines are the outer axis in memory, so they are picked as whole rows.
    for by_line, mask in zip(kspace.mT.flatten(1, 2).unbind(1), chain(*masks), strict=True):
        rows = by_line.index_select(-2, to_device(np.searchsorted(lines, mask), kspace.device))
        picked.append(functional.pad(rows, (0, 0, 0, max_count - len(mask))))
    return torch.stack(picked, dim=1).unflatten(1, kspace.shape[1:3]).mT
