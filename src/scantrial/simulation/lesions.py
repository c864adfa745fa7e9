"""Segmented lesions in magnitude images: how bright they are, and making them fainter."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

from scantrial.data.scan import Scan
from scantrial.data.targets import Segmentation
from scantrial.physics.anatomy import Region, brain_fraction
from scantrial.physics.fourier import to_image, to_kspace
from scantrial.physics.noise import Images, foreground_level
from scantrial.protocol.compatibility import locate_images
from scantrial.protocol.protocol import Protocol
from scantrial.simulation.image_formation import NOMINAL_VOXEL_MM

_RIM_PIXELS = 1.0
_SHAM_BRIGHTNESS, _SHAM_RADII_MM = 1.5, (5, 20)  # of the sham lesions of a scan that has none


class Fading(NamedTuple):
    """The fraction of their contrast that lesions keep, and whether clear slices get sham edits."""

    contrast: float
    sham: bool


@dataclass(frozen=True)
class SegmentedVolume:
    """One contrast and frame of a scan, with its lesions.

    Attributes:
        images: (slices, rows, columns) magnitudes.
        labels: the same shape. Lesions are above 0, and pixels that nobody looked at are -1.
    """

    images: Images
    labels: NDArray[np.int16]
    voxel_mm: tuple[float, ...]

    def relative_intensities(self) -> NDArray[np.float64]:
        """Return (slices,) the lesions' mean over healthy tissue's, or NaN where there is none."""
        return self._slice_means(self.labels > 0) / self._healthy_means

    def homogeneity(self) -> float:
        """Return the mean within the lesions over their SD."""
        values = self.images[self.labels > 0].astype(float)
        return float(values.mean() / max(values.std(), 1e-9 * values.mean(), 1e-300))

    def fade(self, contrast: float, sham: bool) -> Images:
        """Return the images with each label of each slice scaled by c + (1 - c) healthy / lesion.

        Args:
            contrast: the fraction c of its contrast that a lesion keeps. At 0, its mean is that of
                the slice's healthy tissue.
            sham: fading also scales a lesion's texture and leaves a rim, which a reader could
                learn. With this, each clear slice gets those traces without a lesion, in the shape
                of one of the patient's lesions or else of an ellipse.
        """
        faded, has_tissue = self.images.copy(), np.isfinite(self._healthy_means)
        gains = []
        for index in np.flatnonzero((self.labels > 0).any(axis=(1, 2)) & has_tissue).tolist():
            gains.append(self._lesion_gain(index, contrast))
            faded[index] *= ndimage.gaussian_filter(gains[-1], _RIM_PIXELS)
        if sham:
            is_clear = (self.labels == 0).all(axis=(1, 2)) & has_tissue
            for number, index in enumerate(np.flatnonzero(is_clear).tolist()):
                gain = gains[number % len(gains)] if gains else self._ellipse_gain(index, contrast)
                faded[index] = self._sham_edit(index, gain)
        return faded

    @cached_property
    def _tissue(self) -> Region:
        """The tissue within the brain, if a slice has any, as the scalp's fat would raise means."""
        tissue = self.images > foreground_level(self.images)
        brain = tissue & (brain_fraction(self.images, self.voxel_mm) > 0.5)
        has_healthy_brain = (brain & (self.labels <= 0)).any(axis=(1, 2), keepdims=True)
        return np.where(has_healthy_brain, brain, tissue)

    @cached_property
    def _healthy_means(self) -> NDArray[np.float64]:
        return self._slice_means(self._tissue & (self.labels <= 0))

    def _slice_means(self, region: Region) -> NDArray[np.float64]:
        with np.errstate(invalid="ignore"):
            return self.images.sum(axis=(1, 2), dtype=float, where=region) / region.sum(axis=(1, 2))

    def _lesion_gain(self, index: int, contrast: float) -> Images:
        """Return the factor (rows, columns) that fades one slice's lesions."""
        image, labels, healthy = self.images[index], self.labels[index], self._healthy_means[index]
        gain = np.ones_like(image)
        for label in np.unique(labels[labels > 0]):
            if mean := image[labels == label].mean():
                gain[labels == label] = contrast + (1 - contrast) * healthy / mean
        return gain

    def _ellipse_gain(self, index: int, contrast: float) -> Images:
        """Return the factor that would fade a typical lesion, somewhere in this slice's tissue."""
        pixels = np.argwhere(self._tissue[index])
        rng = np.random.default_rng([index, len(pixels)])
        centre = pixels[rng.integers(len(pixels))]
        grid = np.moveaxis(np.indices(self.images.shape[1:]), 0, -1)
        offsets_mm = (grid - centre) * self.voxel_mm[:2]
        is_inside = np.linalg.norm(offsets_mm / rng.uniform(*_SHAM_RADII_MM, 2), axis=2) < 1
        gain = contrast + (1 - contrast) / _SHAM_BRIGHTNESS
        return np.where(is_inside, gain, 1).astype(np.float32)

    def _sham_edit(self, index: int, gain: Images) -> Images:
        """Return a clear slice, brightened by just as much as `gain` then fades it."""
        image = self.images[index]
        gain = np.where(ndimage.binary_erosion(self._tissue[index], iterations=2), gain, 1)
        if (gain == 1).all():
            return image
        brightened = image + image[gain != 1].mean() * (1 / gain - 1)
        return np.maximum(brightened * ndimage.gaussian_filter(gain, _RIM_PIXELS), 0)


def segmented_volume(
    scan: Scan, segmentation: Segmentation, contrast: int, frame: int
) -> SegmentedVolume:
    """Return one contrast and frame. A frame that nobody drew takes the lesions of all others."""
    labels = segmentation[:, min(frame, segmentation.shape[1] - 1)]
    labels = np.where(labels < 0, segmentation.max(axis=1), labels)
    # Only this image is transformed, or fading a cine would take the square of its frames.
    one_image = replace(scan, kspace=scan.kspace[:, contrast, frame, None, None])
    if scan.trajectory is not None:
        one_image = replace(one_image, trajectory=scan.trajectory[:, contrast, frame, None, None])
    return SegmentedVolume(one_image.image()[:, 0, 0], labels, scan.voxel_mm or NOMINAL_VOXEL_MM)


def fade_lesions(
    scan: Scan, segmentation: Segmentation, protocol: Protocol, fading: Fading
) -> Scan:
    """Fade the lesions in each image that a protocol reads. The coil images keep their phase."""
    kspace = scan.kspace.copy()
    contrasts, frames = locate_images(protocol, scan)
    for contrast, frame in product(contrasts, set(frames)):
        volume = segmented_volume(scan, segmentation, contrast, frame)
        faded = volume.fade(*fading)
        gains = np.divide(faded, volume.images, np.ones_like(faded), where=volume.images > 0)
        for planes, gain in zip(torch.from_numpy(kspace[:, contrast, frame]), gains, strict=True):
            images = to_image(planes)
            scan.cropped(images).mul_(torch.from_numpy(gain))
            planes.copy_(to_kspace(images))
    return replace(scan, kspace=kspace)
