"""What a scanner measured: all that a reader ever gets."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from scantrial.physics.fourier import lines_to_image


@dataclass(frozen=True)
class Measurement:
    """A batch of slices under one sampling. Unmeasured k-space is not in it, not even as zeros.

    Attributes:
        samples: complex (batch, coils, readout, lines). A slice with fewer coils is zero-padded.
        lines: (lines,) their offsets from DC.
        width: the columns of the image that the lines encode.
    """

    samples: Tensor
    lines: Tensor
    width: int

    def to(self, device: torch.device) -> Self:
        return replace(self, samples=self.samples.to(device), lines=self.lines.to(device))

    def keep(self, lines: Tensor) -> Self:
        """The measurement that a scan of only these lines, a subset of its own, would give."""
        samples = self.samples.mT.index_select(-2, torch.searchsorted(self.lines, lines)).mT
        return replace(self, samples=samples, lines=lines)

    def has_signal(self) -> Tensor:
        """(batch,) whether anything at all was measured."""
        return self.samples.flatten(1).any(dim=1)

    def zero_filled(self, block: int = 1) -> Tensor:
        """Complex coil images (batch, coils, rows, columns), each slice scaled to unit power.

        The scale comes from the measured samples alone, so that units (1e-6 or 1e6) do not matter.
        With `block`, squares of that many pixels a side are averaged.
        """
        parts = torch.view_as_real(self.samples.mT.contiguous()).flatten(1)
        # In two steps, because the squares of raw values may not fit in float32.
        peak = parts.abs().amax(dim=1, keepdim=True)
        parts = parts / peak.where(peak > 0, 1)
        pixels = self.samples.shape[-2] * self.width
        parts = parts * (pixels**0.5 / parts.norm(dim=1, keepdim=True).clamp_min(1))
        samples = torch.view_as_complex(parts.view(*self.samples.mT.shape, 2)).mT
        return lines_to_image(samples, self.lines, self.width, block)
