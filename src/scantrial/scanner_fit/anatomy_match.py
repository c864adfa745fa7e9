"""Measures whether two registered scans show the same person's brain.

Any two heads line up in outline, so only detail of the size of gyri and sulci is compared. How well
that can correlate depends on noise and blur, so there is a control too: the mirror image of the
high-field scan, registered in the same way. It is a brain of the same shape with other folds, and
matches a stranger's scan about as well as the unmirrored one does.
"""

import torch

from scantrial.physics.anatomy import Region
from scantrial.physics.noise import Images
from scantrial.simulation.image_formation import Voxel, blurred

MIN_BRAIN_VOXELS = 500
_DETAIL_MM = (1.5, 3)  # the SDs of two Gaussians, whose difference keeps the detail


def correlate_detail(high: Images, low: Images, brain: Region, voxel_mm: Voxel) -> float:
    """Return the correlation of two images' band-passed detail within the brain.

    Args:
        high, low, brain: (slices, rows, columns) on one grid.
    """
    if brain.sum() < MIN_BRAIN_VOXELS:
        return 0
    details = []
    for image in (high, low):
        fine, coarse = (blurred(torch.from_numpy(image), (sd, 0), voxel_mm) for sd in _DETAIL_MM)
        details.append((fine - coarse)[torch.from_numpy(brain)])
    return float(torch.corrcoef(torch.stack(details))[0, 1].nan_to_num())
