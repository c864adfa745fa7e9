"""The real scans, and their true SNR, measured with no help from the quality gate."""

from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np

from scantrial.physics.noise import noise_sd

PATTERNS = {"glioma": "lgg_flair/*_flair.nii.gz", "ACDC": "acdc_ed_es/*_edes.nii.gz"}
_RAYLEIGH_SD = 0.655  # of the magnitude of complex noise whose parts have an SD of 1


@dataclass
class PublicScans:
    """Every fourth patient is for `tuning` a design. The rest give the reported figures."""

    folder: Path
    tuning: bool

    def files(self, kind):
        return self.matching(PATTERNS[kind])

    def matching(self, pattern):
        files = sorted(self.folder.glob(pattern))
        return [file for place, file in enumerate(files) if (place % 4 == 0) == self.tuning]


def load_volume(file):
    """Return the first frame (slices, rows, columns), and its spacing in mm."""
    image = nibabel.load(file)
    values = np.asarray(image.dataobj, np.float32).reshape(*image.shape[:3], -1)[..., 0]
    return np.ascontiguousarray(values.T), image.header.get_zooms()[2::-1]


def two_slices(volume):
    return volume[[len(volume) // 4, 2 * len(volume) // 3]]


def signal_of(image):
    """Return the mean of the pixels that are above a fifth of the 99th percentile."""
    return float(image[image > 0.2 * np.percentile(image, 99)].mean())


def source_noise_sd(image, kind):
    """Return the SD of tissue's finest detail, or if larger, the SD that a head's air implies."""
    corners = [image[::down, ::across][4:24, 4:24] for down in (1, -1) for across in (1, -1)]
    air_sd = np.median([corner.std() for corner in corners]) / _RAYLEIGH_SD
    return max(noise_sd(image[None]), air_sd if kind == "glioma" else 0)


def with_noise(images, sd, rng):
    """Return the magnitudes after adding complex white noise, whose parts have this SD."""
    real, imaginary = rng.standard_normal((2, *np.broadcast(images, sd).shape), np.float32) * sd
    return np.hypot(images + real, imaginary).astype(np.float32)
