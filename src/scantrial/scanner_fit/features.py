"""What real and simulated images are compared by. Each is taken within a pair's brain."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from scantrial.scanner_fit.pairs import Pair

Floats = NDArray[np.float64]
BANDS = 20  # of spatial frequency, up to the low-field grid's Nyquist


class Features:
    """Measures images (slices, rows, columns) on one pair's grid."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        rows, columns = pair.low.shape[1:]
        self.down = np.abs(np.fft.fftfreq(rows, pair.voxel_mm[0]))
        self.across = np.fft.rfftfreq(columns, pair.voxel_mm[1])
        self._voxels = pair.brain.flatten().nonzero()[:, 0]

    def values(self, images: Tensor) -> Tensor:
        return images.flatten()[self._voxels]

    def moments(self, images: Tensor) -> Floats:
        """Mean, SD and skewness."""
        values = self.values(images).double()
        centred = values - values.mean()
        sd = centred.square().mean().sqrt().clamp_min(1e-12)
        return np.array([values.mean(), sd, (centred / sd).pow(3).mean()])

    def correlation(self, first: Tensor, second: Tensor) -> float:
        return float(torch.corrcoef(torch.stack([self.values(first), self.values(second)]))[0, 1])

    def gradient_entropy(self, images: Tensor) -> float:
        """McGee's measure in bits, as the mean over slices and the two directions."""
        entropies = []
        for image, brain in zip(images.numpy(), self.pair.brain.numpy(), strict=True):
            for own, inside in ((image, brain), (image.T, brain.T)):
                steps = np.abs(np.diff(own, axis=0))[inside[1:] & inside[:-1]].astype(float)
                if len(shares := steps[steps > 0] / (steps.sum() or 1)):
                    entropies.append(-(shares * np.log2(shares)).sum())
        return float(np.mean(entropies))

    @cached_property
    def _window(self) -> Tensor:
        """Fades over 12 mm inside the brain's edge, which would else swamp the spectrum."""
        spacing = (1e6, *self.pair.voxel_mm[:2])
        depth = ndimage.distance_transform_edt(self.pair.brain.numpy(), spacing)
        ramp = ndimage.gaussian_filter(np.clip(depth / 12, 0, 1), 2 / np.array(spacing))
        return torch.from_numpy(np.sin(np.pi / 2 * ramp) ** 2).float()

    def power(self, images: Tensor) -> Floats:
        """(rows, columns // 2 + 1) the mean power spectrum of a slice, relative to its mean."""
        window = self._window
        means = (images * window).sum((1, 2), True) / window.sum((1, 2), True).clamp_min(1e-9)
        parts = torch.view_as_real(torch.fft.rfft2((images - means) * window))
        scale = window.square().sum() * self.values(images).mean() ** 2
        return (parts.square().sum(dim=0).sum(dim=-1) / scale).double().numpy()

    @property
    def frequencies(self) -> Floats:
        """The middle of each band, in cycles/mm."""
        return (np.arange(BANDS) + 0.5) / BANDS / (2 * max(self.pair.voxel_mm[:2]))

    @cached_property
    def _bands(self) -> NDArray[np.int64]:
        radius = np.hypot.outer(self.down, self.across).ravel()
        return np.minimum(radius / (2 * self.frequencies[0]), BANDS).astype(int)

    def spectrum_db(self, images: Tensor) -> Floats:
        """(bands,) the mean power in each ring of frequencies."""
        total = np.bincount(self._bands, self.power(images).ravel(), BANDS)[:BANDS]
        return 10 * np.log10(total / np.bincount(self._bands, None, BANDS)[:BANDS].clip(1) + 1e-12)
