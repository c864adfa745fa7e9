"""What a scanner measured: all that a reader or a reconstruction ever gets."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from scantrial.physics.encoding import Encoding, TrajectoryEncoding
from scantrial.physics.fourier import lines_to_image
from scantrial.physics.gridding import sample_areas
from scantrial.physics.transfer import sent


@dataclass(frozen=True)
class Measurement:
    """A batch of slices under one sampling. Unmeasured k-space is not in it, not even as zeros.

    Attributes:
        samples: complex (batch, coils, readout, lines or shots). A slice with fewer coils is
            zero-padded.
        sampling: (lines,) their offsets from DC, or a trajectory (readout, shots, 2) in cycles/FOV.
        shape: the rows and columns of the image that they encode.
        weights: (batch, lines) while a mask is being learned, how much of each line each slice
            has. The samples are already multiplied by it.
        others: the same slices in further contrasts, or in the later frames of a cine.
    """

    samples: Tensor
    sampling: Tensor
    shape: tuple[int, int]
    weights: Tensor | None = None
    others: tuple[Self, ...] = ()

    @property
    def cartesian(self) -> bool:
        return self.sampling.ndim == 1

    @property
    def parts(self) -> list[Self]:
        return [replace(self, others=()), *self.others]

    def keep(self, lines: Tensor) -> Self:
        """The measurement that a scan of only these lines, a subset of its own, would give."""
        samples = self.samples.mT.index_select(-2, torch.searchsorted(self.sampling, lines)).mT
        others = tuple(other.keep(lines) for other in self.others)
        return replace(self, samples=samples, sampling=lines, others=others)

    def of_slices(self, indices: list[int] | slice | Tensor) -> Self:
        """These slices of the batch, which may repeat."""
        others = tuple(other.of_slices(indices) for other in self.others)
        weights = None if self.weights is None else self.weights[indices]
        return replace(self, samples=self.samples[indices], weights=weights, others=others)

    def has_signal(self) -> Tensor:
        """(batch,) whether anything at all was measured, in every part."""
        each = [own.samples.flatten(1).any(dim=1) for own in self.parts]
        return torch.stack(each).all(dim=0)

    def encoding(self, maps: Tensor) -> Encoding:
        """The operator that gives such samples from an image, under these coil maps."""
        if self.cartesian:
            return Encoding.of(maps, lines=self.sampling)
        return Encoding.of(maps, trajectory=self.sampling)

    def coil_images(self, block: int = 1) -> Tensor:
        """Complex (batch, coils, rows, columns), with what was not measured taken as zero.

        With `block`, pixels are that many times as wide and high.
        """
        if self.cartesian:
            return lines_to_image(self.samples, self.sampling, self.shape[1], block)
        rows, columns = (-(-length // block) for length in self.shape)
        areas = sample_areas(self.sampling, self.shape)
        if block > 1:  # samples beyond the coarse grid would fold back onto it
            within = self.sampling.abs() <= sent(torch.tensor([rows, columns]) / 2, areas.device)
            areas = areas * within.all(dim=2) / block
        channels = self.samples.flatten(0, 1)[:, None]
        flat = TrajectoryEncoding(channels.new_ones(len(channels), 1, rows, columns), self.sampling)
        return flat.adjoint(channels * areas).unflatten(0, self.samples.shape[:2])

    def zero_filled(self, block: int = 1) -> Tensor:
        """`coil_images`, each slice scaled by its samples alone, so that units do not matter."""
        parts = torch.view_as_real(self.samples.mT.contiguous()).flatten(1)
        # In two steps, because the squares of raw values may not fit in float32.
        peak = parts.abs().amax(dim=1, keepdim=True)
        parts = parts / peak.where(peak > 0, 1)
        pixels = self.shape[0] * self.shape[1]
        parts = parts * (pixels**0.5 / parts.norm(dim=1, keepdim=True).clamp_min(1))
        samples = torch.view_as_complex(parts.view(*self.samples.mT.shape, 2)).mT
        return replace(self, samples=samples).coil_images(block)
