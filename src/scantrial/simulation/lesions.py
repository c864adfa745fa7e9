"""Outlined lesions in magnitude images (slices, rows, columns): their brightness, and fading it."""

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
_USUAL_BRIGHTNESS, _USUAL_RADII_MM = 1.5, (5, 20)  # of the sham lesions of a scan with none


class Fading(NamedTuple):
    """The fraction of their contrast that lesions keep, and whether clear slices get sham edits."""

    contrast: float
    sham: bool


@dataclass(frozen=True)
class SegmentedVolume:
    """`outlines` has labels above 0, and -1 where nobody looked."""

    images: Images
    outlines: NDArray[np.int16]
    voxel_mm: tuple[float, ...]

    @cached_property
    def _tissue(self) -> Region:
        """Within the brain, since the scalp's fat would raise the mean; else anywhere."""
        tissue = self.images > foreground_level(self.images)
        brain = tissue & (brain_fraction(self.images, self.voxel_mm) > 0.5)
        return np.where(
            (brain & (self.outlines <= 0)).any(axis=(1, 2), keepdims=True), brain, tissue
        )

    def _means(self, region: Region) -> NDArray[np.float64]:
        with np.errstate(invalid="ignore"):
            return (self.images * region).sum(axis=(1, 2), dtype=float) / region.sum(axis=(1, 2))

    @cached_property
    def _healthy(self) -> NDArray[np.float64]:
        return self._means(self._tissue & (self.outlines <= 0))

    def relative_intensities(self) -> NDArray[np.float64]:
        """(slices,) the lesions' mean over that of healthy tissue. NaN where there is no lesion."""
        return self._means(self.outlines > 0) / self._healthy

    def homogeneity(self) -> float:
        """The mean within the lesions over their SD."""
        values = self.images[self.outlines > 0].astype(float)
        return float(values.mean() / max(values.std(), 1e-9 * values.mean(), 1e-300))

    def faded(self, contrast: float, sham: bool) -> Images:
        """Each label of each slice with this share of its contrast: at 0, its mean is the tissue's.

        Fading also scales a lesion's texture and leaves a rim, which a reader could learn. With
        `sham`, each clear slice gets those traces without the lesion: an outline is raised by just
        what fading then takes away. It is one of the patient's own, or else an ellipse.
        """
        result, usable, gains = self.images.copy(), np.isfinite(self._healthy), []
        for index in np.flatnonzero((self.outlines > 0).any(axis=(1, 2)) & usable).tolist():
            labels, gain = self.outlines[index], np.ones_like(result[index])
            for label in np.unique(labels[labels > 0]):
                if mean := result[index][labels == label].mean():
                    gain[labels == label] = contrast + (1 - contrast) * self._healthy[index] / mean
            gains.append(gain)
            result[index] *= ndimage.gaussian_filter(gain, _RIM_PIXELS)
        clear = (self.outlines == 0).all(axis=(1, 2)) & usable & sham
        for number, index in enumerate(np.flatnonzero(clear).tolist()):
            gain = gains[number % len(gains)] if gains else self._ellipse(index, contrast)
            gain = np.where(ndimage.binary_erosion(self._tissue[index], iterations=2), gain, 1)
            if (inside := gain != 1).any():
                raised = result[index] + result[index][inside].mean() * (1 / gain - 1)
                result[index] = np.maximum(raised * ndimage.gaussian_filter(gain, _RIM_PIXELS), 0)
        return result

    def _ellipse(self, index: int, contrast: float) -> Images:
        """The gain that would fade a usual lesion, somewhere in this slice's tissue."""
        places = np.argwhere(self._tissue[index])
        rng = np.random.default_rng([index, len(places)])
        offsets = np.indices(self.images.shape[1:]).T - places[rng.integers(len(places))]
        radius = np.linalg.norm(
            offsets * self.voxel_mm[:2] / rng.uniform(*_USUAL_RADII_MM, 2), axis=2
        )
        gain = contrast + (1 - contrast) / _USUAL_BRIGHTNESS
        return np.where(radius.T < 1, gain, 1).astype(np.float32)


def segmented_volume(
    scan: Scan, segmentation: Segmentation, contrast: int, frame: int
) -> SegmentedVolume:
    """Return one contrast and frame. A frame that nobody drew takes the lesions of all others."""
    labels = segmentation[:, min(frame, segmentation.shape[1] - 1)]
    labels = np.where(labels < 0, segmentation.max(axis=1), labels)
    voxel_mm = scan.voxel_mm or NOMINAL_VOXEL_MM
    return SegmentedVolume(scan.image()[:, contrast, frame], labels, voxel_mm)


def fade_lesions(
    scan: Scan, segmentation: Segmentation, protocol: Protocol, fading: Fading
) -> Scan:
    """Fade the lesions in each image that a protocol reads. The coil images keep their phase."""
    kspace = scan.kspace.copy()
    contrasts, frames = locate_images(protocol, scan)
    for contrast, frame in product(contrasts, set(frames)):
        volume = segmented_volume(scan, segmentation, contrast, frame)
        faded = volume.faded(*fading)
        gains = np.divide(faded, volume.images, np.ones_like(faded), where=volume.images > 0)
        for planes, gain in zip(torch.from_numpy(kspace[:, contrast, frame]), gains, strict=True):
            images = to_image(planes)
            scan.cropped(images).mul_(torch.from_numpy(gain))
            planes.copy_(to_kspace(images))
    return replace(scan, kspace=kspace)
