"""The ground truth of a batch of slices. Only the simulation and the losses ever get it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scantrial.device import to_device
from scantrial.physics.coils import root_sum_of_squares
from scantrial.physics.fourier import resize_centred, to_image


class ScanNoise(NamedTuple):
    """The signal and noise levels of one prepared scan, from which a protocol's noise follows.

    Attributes:
        level: (contrasts, frames) the signal of tissue.
        present_sd: (contrasts, frames) the SD of the real part of the noise that its samples keep.
        source_sd: (contrasts, frames) that of the source scan's noise, on the scale of `level`.
        seed: a number that comes from the scan's content, so that tests always meet the same noise.
    """

    level: NDArray[np.float64]
    present_sd: NDArray[np.float64]
    source_sd: NDArray[np.float64]
    seed: int

    def of_first_frame(self) -> "ScanNoise":
        return ScanNoise(
            self.level[:, :1], self.present_sd[:, :1], self.source_sd[:, :1], self.seed
        )


class SliceInfo(NamedTuple):
    """What the simulation needs to know of a slice, beside its k-space.

    Attributes:
        coils: how many of the batch's coils this slice really has.
        is_magnitude: whether its phase was simulated, and so may be replaced.
        scanner_slice: the simulated scanner's slice that it lies in, which may be thicker.
        height_mm: that slice's distance from the magnet's centre.
        air_field_ppm: (rows, columns) on a coarse grid, the field of the head's air cavities.
    """

    coils: int
    is_magnitude: bool
    scanner_slice: int
    height_mm: float
    noise: ScanNoise | None
    air_field_ppm: NDArray[np.float32] | None = None


class Labels(NamedTuple):
    """What is known of each example of a batch.

    Attributes:
        values: (examples, targets) 0 or 1, a number or a class's index. It is NaN where unknown.
        label_maps: (examples, frames, rows, columns) each pixel's class, or -1 where unknown.
        undrawn: (examples, frames, structures) those that nobody drew, so they lie in class 0.
    """

    values: Tensor
    label_maps: Tensor | None = None
    undrawn: Tensor | None = None

    def apply(self, function: Callable[[Tensor], Tensor]) -> "Labels":
        return Labels(*(None if tensor is None else function(tensor) for tensor in self))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Source:
    """Full-scan k-space on a protocol's matrix, and its labels.

    It holds only the lines that the protocol needs, so that a short scan reads little from disk.
    An example is one slice, or a slice in the middle of its neighbours.

    Attributes:
        kspace: complex (slices, contrasts, frames, coils, readout, lines).
        lines: (lines,) the sorted offsets from the centre of k-space that it holds.
        matrix: the rows and columns of its images.
        slices_per_example: how many slices in a row are one example's.
        tissues: (slices, tissues, rows, columns) the amount of each, if the protocol simulates its
            own contrast. Pure white matter has about its signal in the scan.
    """

    kspace: Tensor
    lines: NDArray[np.int64]
    matrix: tuple[int, int]
    slices: tuple[SliceInfo, ...]
    slices_per_example: int = 1
    labels: Labels | None = None
    tissues: Tensor | None = None

    @property
    def examples(self) -> int:
        return len(self.slices) // self.slices_per_example

    def to(self, device: torch.device) -> Self:
        labels = self.labels and self.labels.apply(lambda tensor: to_device(tensor, device))
        tissues = None if self.tissues is None else to_device(self.tissues, device)
        kspace = to_device(self.kspace.mT, device).mT
        return replace(self, kspace=kspace, labels=labels, tissues=tissues)

    def slices_of(self, examples: slice) -> slice:
        """Return where a run of examples lies along the first axis of `kspace`."""
        count = self.slices_per_example
        return slice(examples.start * count, examples.stop * count)

    def of_examples(self, examples: slice) -> Self:
        slices = self.slices_of(examples)
        labels = self.labels and self.labels.apply(lambda tensor: tensor[examples])
        tissues = None if self.tissues is None else self.tissues[slices]
        kspace, infos = self.kspace[slices], self.slices[slices]
        return replace(self, kspace=kspace, slices=infos, labels=labels, tissues=tissues)

    def coil_images(self, shape: tuple[int, int] | None = None) -> Tensor:
        """Return complex (slices, contrasts, frames, coils, rows, columns). It needs every line.

        Args:
            shape: a coarser matrix, for which k-space is cropped.
        """
        assert len(self.lines) == self.matrix[1]
        rows, columns = shape or self.matrix
        return to_image(resize_centred(resize_centred(self.kspace, rows, -2), columns, -1))

    def magnitudes(self) -> Tensor:
        """Return the root-sum-of-squares images (slices, contrasts, frames, rows, columns)."""
        images = self.coil_images()
        # The squares of raw values may not fit in float32.
        peak = torch.view_as_real(images).abs().max().clamp_min(1e-30)
        return peak * root_sum_of_squares(images / peak)
