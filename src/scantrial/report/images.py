"""Writing a scan's images in the format that a file's suffix asks for."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scantrial.data.formats.writers import write_nifti, write_npy
from scantrial.data.scan import Scan

IMAGE_SUFFIXES = (".npy", ".nii", ".nii.gz", ".png")


def write_image(path: Path, image: NDArray[np.float32], scan: Scan) -> None:
    """Write (slices, contrasts, frames, rows, columns) magnitudes, with the scan's geometry."""
    if path.suffix.lower() == ".png":
        from scantrial.report.pictures import write_montage  # only this needs matplotlib

        write_montage(path, image, scan.pixel_aspect)
    elif path.suffix.lower() == ".npy":
        write_npy(path, image)
    else:
        write_nifti(path, image, scan)
