"""Scoring a volume of 30 slices of 256 x 256, for noise and motion."""

import subprocess
import sys

import nibabel
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import scantrial
from benchmarks.timing import Result, median_seconds
from scantrial.data.virtual import virtual_patient
from scantrial.quality.model import QualityModel


def plain_chen(image):
    """Return Chen's estimate of the noise's SD, from the covariance of all 8 x 8 patches."""
    patches = sliding_window_view(image, (8, 8)).reshape(-1, 64)
    patches = patches - patches.mean(axis=0)
    eigenvalues = np.linalg.eigvalsh(patches.T @ patches / len(patches))
    while (eigenvalues > eigenvalues.mean()).sum() < (eigenvalues < eigenvalues.mean()).sum():
        eigenvalues = eigenvalues[:-1]
    return np.sqrt(eigenvalues.mean())


def quality_score(folder):
    images = virtual_patient(np.random.default_rng(0), matrix=256, slices=30)[0].image()[:, 0, 0]
    nibabel.save(nibabel.Nifti1Image(images.T, np.diag([1, 1, 3, 1])), folder / "head.nii.gz")
    model, scan = QualityModel.load(), scantrial.read_scan(folder / "head.nii.gz")
    command = [sys.executable, "-m", "scantrial", "quality", "score", folder / "head.nii.gz"]
    images_s, peer_s, kspace_s = median_seconds(
        lambda: model.assess(images),
        lambda: [plain_chen(image) for image in images],
        lambda: model.assess(scan),
    )
    (command_s,) = median_seconds(
        lambda: subprocess.run(command, check=True, capture_output=True), repeats=3
    )
    note = (
        f"noise and motion, against noise alone; {kspace_s:.2f} s from k-space, "
        f"and {command_s:.1f} s as a command"
    )
    yield Result("quality score", "NumPy Chen", images_s, peer_s, target=2, note=note)
