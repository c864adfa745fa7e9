"""Reconstructs the Siemens raw data of github.com/pulseq/tutorials by their `.seq` files.

    python -m benchmarks.pulseq_tutorials PATH/TO/tutorials

Each scan is compared with the plain gradient echo of the same phantom, at the scan's resolution.
"""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from scipy import ndimage

from scantrial import read_scan
from scantrial.physics.fourier import resize_centred, to_image

TWINS = [
    "02_GRE_3echoes",
    "03_GRE_3echoes_bipolar",
    "04a_GRE_3seg",
    "04b_GRE_5seg_fast",
    "04c_improvised_EPI",
]
EPI = ["04c_improvised_EPI", "05_EPI", "06_EPI_singleTraj"]


def correlate(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def find_phantom(image):
    smooth = ndimage.gaussian_filter(image, 3)
    return ndimage.binary_fill_holes(smooth > 0.35 * np.percentile(smooth, 95))


def measure_ghost(image, phantom):
    """Return the mean of the ghost outside the phantom, less the background's, over its own."""
    surroundings = ndimage.binary_dilation(phantom, iterations=4)
    ghost = np.roll(phantom, image.shape[1] // 2, axis=1) & ~surroundings
    background = image[~surroundings.any(axis=1)].mean()
    return (image[ghost].mean() - background) / image[phantom].mean()


def main(folder):
    def read(name):
        return read_scan(folder / f"{name}.dat", seq=folder / f"{name}.seq")

    full = torch.from_numpy(read("01_GRE").kspace[0, 0, 0, 0].copy())
    for name in TWINS:
        images = read(name).image()[0, :, 0]
        size = images.shape[-1]
        twin = to_image(resize_centred(resize_centred(full, size, 0), size, 1)).abs().numpy()
        print(
            name, "correlation with 01_GRE:", *(f"{correlate(each, twin):.3f}" for each in images)
        )
    for name in EPI:
        corrected = read(name).image().squeeze()
        with patch("scantrial.data.formats.relabelling.correct_ghosts"):
            plain = read(name).image().squeeze()
        ghosts = [measure_ghost(image, find_phantom(corrected)) for image in (plain, corrected)]
        print(name, "ghost: {:.1%} uncorrected, {:.1%} corrected".format(*ghosts))
    pair = [read(name).image() for name in EPI[1:]]
    print(f"{EPI[2]} correlation with {EPI[1]}: {correlate(*pair):.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) / "11_from_GRE_to_EPI" / "data")
