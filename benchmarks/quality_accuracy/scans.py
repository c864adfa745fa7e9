"""The real scans, and their true SNR, measured with no help from the quality gate."""

from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np

from scantrial.physics.noise import noise_sd

PATTERNS = {"glioma": "lgg_flair/*_flair.nii.gz", "ACDC": "acdc_ed_es/*_edes.nii.gz"}


@dataclass
class Data:
    """Every fourth patient is for `tuning` a design. The rest are for its figures."""

    folder: Path
    tuning: bool

    def files(self, kind):
        return self.matching(PATTERNS[kind])

    def matching(self, pattern):
        every = sorted(self.folder.glob(pattern))
        return [file for place, file in enumerate(every) if (place % 4 == 0) == self.tuning]


def volume_of(file):
    """The first frame (slices, rows, columns), and its spacing in mm."""
    image = nibabel.load(file)
    values = np.asarray(image.dataobj, np.float32).reshape(*image.shape[:3], -1)[..., 0]
    return np.ascontiguousarray(values.T), image.header.get_zooms()[2::-1]


def two_slices(volume):
    return volume[[len(volume) // 4, 2 * len(volume) // 3]]


def signal_of(image):
    """The mean of the pixels over a fifth of the 99th percentile."""
    return float(image[image > 0.2 * np.percentile(image, 99)].mean())


def own_noise(image, kind):
    """The SD in tissue's finest detail, or if more, by Rayleigh's law in a head's corners."""
    corners = [image[::down, ::across][4:24, 4:24] for down in (1, -1) for across in (1, -1)]
    in_air = np.median([corner.std() for corner in corners]) / 0.655 if kind == "glioma" else 0
    return max(noise_sd(image[None]), in_air)


def with_noise(images, sd, rng):
    """Magnitudes after white noise in k-space, whose image is as white."""
    real, imaginary = rng.standard_normal((2, *np.broadcast(images, sd).shape), np.float32) * sd
    return np.hypot(images + real, imaginary).astype(np.float32)
