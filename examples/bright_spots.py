"""The reader of own-reader.toml: `python bright_spots.py INPUT_FOLDER OUTPUT_FOLDER`.

It stands in for a segmentation tool, and knows nothing of scantrial. It takes FLAIR images whose
slices are the third axis, and calls a voxel a lesion if it is much brighter than the brain.
"""

import sys
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage, special

SCALP_MM = 16  # The scalp is bright too, so nothing this near the skin counts.
LESION_LEVEL = 1.35  # as a multiple of the brain's median


def map_lesions(voxels, voxel_mm):
    smooth = ndimage.gaussian_filter(voxels, (1 / voxel_mm[0], 1 / voxel_mm[1], 0))
    is_deep = np.zeros(voxels.shape, bool)
    for index in range(voxels.shape[2]):
        head = ndimage.binary_fill_holes(smooth[:, :, index] > 0.5 * smooth.mean())
        is_deep[:, :, index] = ndimage.distance_transform_edt(head, voxel_mm[:2]) > SCALP_MM
    if not is_deep.any():
        return np.zeros_like(voxels)
    brightness = smooth / np.median(smooth[is_deep])
    return is_deep * special.expit((brightness - LESION_LEVEL) / 0.05)


if __name__ == "__main__":
    inputs, outputs = map(Path, sys.argv[1:])
    for path in inputs.glob("*.nii.gz"):
        image = nibabel.load(path)
        probabilities = map_lesions(image.get_fdata(dtype="f4"), image.header.get_zooms())
        nibabel.save(nibabel.Nifti1Image(probabilities, image.affine), outputs / path.name)
