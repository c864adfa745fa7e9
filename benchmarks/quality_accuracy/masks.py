"""Lesion volumes before and after `simulate` takes real masks to a low-field scanner's voxels."""

import numpy as np
from scipy import ndimage

from benchmarks.quality_accuracy import scans
from scantrial import Scanner
from scantrial.scans.label_resampling import resample_segmentation
from scantrial.simulation.image_formation import SliceStack

_VOXEL_MM = (1.6, 1.6, 5.0)
_LARGE_ML = 0.1


def lesion_volumes(data):
    ratios, large_ratios = [], []
    for file in data.matching("ms_flair/*_mask.nii.gz"):
        mask, spacing_mm = scans.load_volume(file)
        stack = SliceStack.of(Scanner(voxel_mm=_VOXEL_MM), len(mask), float(spacing_mm[0]))
        shape = np.rint(np.multiply(mask.shape[1:], spacing_mm[1:]) / _VOXEL_MM[:2]).astype(int)
        coarse = resample_segmentation(mask[:, None].astype(np.int16), stack, tuple(shape))[:, 0]
        voxel_ml = np.prod(spacing_mm) / 1000
        coarse_ml = voxel_ml * stack.spacing_mm / stack.source_mm * mask[0].size / shape.prod()
        before, after = _lesion_sizes(mask) * voxel_ml, _lesion_sizes(coarse) * coarse_ml
        ratios.append(after.sum() / before.sum())
        large_ratios.append([sizes[sizes >= _LARGE_ML].sum() for sizes in (after, before)])
        print(
            f"{file.name}: {before.sum():.2f} ml in {len(before)} lesions becomes "
            f"{after.sum():.2f} ml in {len(after)}"
        )
    print(
        f"{len(ratios)} loads keep {min(ratios):.3f} to {max(ratios):.3f} of their volume; lesions "
        f"of {_LARGE_ML} ml or more keep {np.divide(*np.sum(large_ratios, axis=0)):.3f} in all"
    )


def _lesion_sizes(mask):
    return np.bincount(ndimage.label(mask > 0, np.ones((3, 3, 3)))[0].ravel())[1:]
