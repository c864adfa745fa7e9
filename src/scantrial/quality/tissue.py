"""Where the tissue is in magnitude images (slices, rows, columns), and how bright.

Whatever is darker than `FLOOR` times the tissue's level is unseen. So neither the intensity scale
nor a background that was zeroed changes a score.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

FLOOR = 0.3
BLOCK = 4  # pixels a side, over which noise is averaged before tissue is told from air
_TISSUE = 0.5  # of the level


class Levelled(NamedTuple):
    """What the networks see: `images` above the floor in units of each one's `level` (slices,),
    and which blocks are `tissue` (1) or not (0)."""

    images: Tensor
    tissue: Tensor
    level: Tensor


def levelled(images: Tensor) -> Levelled:
    """Differentiable in the images."""
    peak = images.detach().amax(dim=(1, 2), keepdim=True).clamp_min(1e-30)
    images = images / peak  # squares of raw values may not fit in float32
    rough = _level(_blocks(images.detach()))
    blocks = _blocks(images * (images > FLOOR * rough))
    level = _level(blocks)
    above = (images / level - FLOOR).relu()
    return Levelled(above, (blocks > _TISSUE * level).float(), (level * peak).flatten())


def has_anatomy(seen: Levelled) -> Tensor:
    """(slices,) which of one volume's slices hold enough to be judged."""
    return tissue_area(seen) > 0


def tissue_area(seen: Levelled) -> Tensor:
    """(slices,) the blocks of tissue in one volume's slices, or 0 where too few to be judged."""
    blocks = (_blocks(seen.images) + FLOOR) * seen.tissue * seen.level[:, None, None]
    blocks = blocks / blocks.max().clamp_min(1e-30)
    # By the whole volume's level, since a slice of air is all "tissue" by its own.
    areas = (blocks > _TISSUE * _level(blocks.flatten(0, 1)[None])).sum(dim=(1, 2))
    return torch.where(areas > 0.15 * areas.max(), areas, 0)


def _blocks(images: Tensor) -> Tensor:
    return functional.avg_pool2d(images, BLOCK, ceil_mode=True)


def _level(blocks: Tensor) -> Tensor:
    """(slices, 1, 1) the mean of the blocks that are over half as bright as that mean."""
    weights = blocks.detach()
    for _ in range(6):
        total = weights.sum(dim=(1, 2), keepdim=True).clamp_min(1e-12)
        level = ((blocks * weights).sum(dim=(1, 2), keepdim=True) / total).clamp_min(1e-6)
        # A soft edge, or one block that crosses it would make the level jump.
        weights = ((blocks / level - _TISSUE) * 5 + 0.5).detach().clamp(0, 1)
    return level
