"""The statistics by which real and simulated images are compared, all taken within the brain."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from scantrial.scanner_fit.pairs import ScanPair

Floats = NDArray[np.float64]
_BANDS = 20  # rings of spatial frequency, up to the low-field grid's Nyquist frequency
_TAPER_MM = 12


class PairFeatures:
    """Measures images (slices, rows, columns) that lie on one pair's grid.

    Attributes:
        axis_frequencies: |k| along each axis of `power_spectrum`, in cycles/mm.
        band_frequencies: (bands,) the middle of each ring of `spectrum_db`, in cycles/mm.
    """

    def __init__(self, pair: ScanPair) -> None:
        self.pair = pair
        rows, columns = pair.low_field.shape[1:]
        self.axis_frequencies = (
            np.abs(np.fft.fftfreq(rows, pair.voxel_mm[0])),
            np.fft.rfftfreq(columns, pair.voxel_mm[1]),
        )
        self.band_frequencies = (np.arange(_BANDS) + 0.5) / _BANDS / (2 * max(pair.voxel_mm[:2]))
        self._brain_indices = pair.brain_mask.flatten().nonzero()[:, 0]

    def brain_values(self, images: Tensor) -> Tensor:
        """Return (voxels,) the intensities within the brain."""
        return images.flatten()[self._brain_indices]

    def moments(self, images: Tensor) -> Floats:
        """Return the histogram's mean, SD and skewness."""
        values = self.brain_values(images).double()
        centred = values - values.mean()
        sd = centred.square().mean().sqrt().clamp_min(1e-12)
        return np.array([values.mean(), sd, (centred / sd).pow(3).mean()])

    def correlation(self, first: Tensor, second: Tensor) -> float:
        values = torch.stack([self.brain_values(first), self.brain_values(second)])
        return float(torch.corrcoef(values)[0, 1])

    def gradient_entropy(self, images: Tensor) -> float:
        """Return McGee's measure in bits, as the mean over slices and the two directions.

        It is -sum(h log2 h), where h is each pixel's fraction of the total |gradient|.
        """
        entropies = []
        for image, brain in zip(images.numpy(), self.pair.brain_mask.numpy(), strict=True):
            for plane, mask in ((image, brain), (image.T, brain.T)):
                gradients = np.abs(np.diff(plane, axis=0))[mask[1:] & mask[:-1]].astype(float)
                if gradients.any():
                    fractions = gradients[gradients > 0] / gradients.sum()
                    entropies.append(-(fractions * np.log2(fractions)).sum())
        return float(np.mean(entropies))

    def power_spectrum(self, images: Tensor) -> Floats:
        """Return (rows, columns // 2 + 1) a slice's mean power, over its mean intensity squared."""
        window, plane = self._window, (1, 2)
        window_areas = window.sum(plane, keepdim=True).clamp_min(1e-9)
        slice_means = (images * window).sum(plane, keepdim=True) / window_areas
        spectra = torch.view_as_real(torch.fft.rfft2((images - slice_means) * window))
        scale = window.square().sum() * self.brain_values(images).mean() ** 2
        return (spectra.square().sum(dim=0).sum(dim=-1) / scale).double().numpy()

    def spectrum_db(self, images: Tensor) -> Floats:
        """Return (bands,) the mean power in each ring of frequencies."""
        power = self.power_spectrum(images).ravel()
        totals = np.bincount(self._band_indices, weights=power, minlength=_BANDS)[:_BANDS]
        counts = np.bincount(self._band_indices, minlength=_BANDS)[:_BANDS]
        return 10 * np.log10(totals / counts.clip(1) + 1e-12)

    @cached_property
    def _window(self) -> Tensor:
        """A taper inside the brain's edge, which would otherwise swamp the spectrum."""
        spacing_mm = (1e6, *self.pair.voxel_mm[:2])  # The huge gap keeps the slices independent.
        depth_mm = ndimage.distance_transform_edt(self.pair.brain_mask.numpy(), spacing_mm)
        ramp = np.clip(depth_mm / _TAPER_MM, 0, 1)
        ramp = ndimage.gaussian_filter(ramp, 2 / np.array(spacing_mm))
        return torch.from_numpy(np.sin(np.pi / 2 * ramp) ** 2).float()

    @cached_property
    def _band_indices(self) -> NDArray[np.int64]:
        """The ring of each point of a flattened spectrum. The corners get one more, unused ring."""
        radii = np.hypot.outer(*self.axis_frequencies).ravel()
        band_width = 2 * self.band_frequencies[0]
        return np.minimum(radii / band_width, _BANDS).astype(int)
