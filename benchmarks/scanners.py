"""Simulating a low-field volume, from a 1 mm NIfTI file to an array."""

import nibabel
import numpy as np
from scipy import ndimage

import scantrial
from benchmarks.timing import Result, median_seconds
from scantrial.data.virtual import virtual_patient

VOXEL_MM = (1.6, 1.6, 5.0)


def _write_volume(folder):
    brain = virtual_patient(np.random.default_rng(0), matrix=112, slices=42)[0].image()[:, 0, 0]
    volume = ndimage.zoom(brain.T, np.divide((182, 218, 182), brain.T.shape), order=1)
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), folder / "head.nii")
    return folder / "head.nii"


def simulation(folder):
    import torchio

    path = _write_volume(folder)
    # These are the steps of Arnold et al. without their brain mask, which TorchIO cannot find.
    blur_mm = (0.8, 2.5)
    noise = {"first_noise": 0.1, "second_noise": 0.05}
    scanner = scantrial.Scanner(voxel_mm=VOXEL_MM, blur_mm=blur_mm, empirical=noise)
    pipeline = torchio.Compose(
        [
            torchio.Resample(VOXEL_MM, antialias=True),
            torchio.Noise(mean=0, std=50, seed=0),
            torchio.Blur((0.8, 0.8, 2.5)),
            torchio.Noise(mean=0, std=25, seed=1),
        ]
    )
    seconds = median_seconds(
        lambda: scantrial.simulate(path, scanner).image(),
        lambda: pipeline(torchio.ScalarImage(path)).numpy(),
        repeats=3,
    )
    note = "182 x 218 x 182 at 1 mm: reslicing, noise, blur and noise"
    return Result("empirical scanner", "TorchIO", *seconds, target=2, note=note)
