"""Where a scan's pixels lie in millimetres, so that scans and protocols meet on one grid.

Positions run down and across from the centre of the field of view. As for the FFT, that centre is
pixel N // 2 of N.
"""

from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from scantrial.data.scan import Scan
from scantrial.device import full_precision, to_device
from scantrial.protocol.protocol import Protocol

Size = tuple[float, float]  # down and across


class FieldOfView(NamedTuple):
    """The extent of one scan under one protocol.

    Attributes:
        encoded_mm: what the protocol's images cover, with any oversampling.
        image_mm: what the scan's own image, and so its segmentation, covers.
    """

    encoded_mm: Size
    image_mm: Size

    @classmethod
    def of(cls, scan: Scan, protocol: Protocol) -> Self:
        """A scan that states no voxel size is taken to have the protocol's field of view."""
        # Low-field simulation leaves out any oversampling.
        encoded = scan.image_shape if protocol.scanner.simulates_low_field else scan.matrix
        pixel_mm = np.divide(protocol.sequence.fov_mm or encoded, encoded)
        if scan.voxel_mm:
            pixel_mm = np.array(scan.voxel_mm[:2])
        return cls(*(tuple((pixel_mm * shape).tolist()) for shape in (encoded, scan.image_shape)))


def pixel_positions(shape: tuple[int, int], size_mm: Size) -> Tensor:
    """Return (rows, columns, 2): the position in mm of each pixel of an image of this size."""
    axes = [
        (torch.arange(count) - count // 2) * (length_mm / count)
        for count, length_mm in zip(shape, size_mm, strict=True)
    ]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)


def sample_at(
    images: Tensor,
    size_mm: ArrayLike,
    positions_mm: Tensor,
    beyond: Literal["zeros", "border"] = "zeros",
) -> Tensor:
    """Interpolate images linearly.

    Args:
        images: (batch, channels, rows, columns).
        size_mm: (2,) or (batch, 2) what the images cover.
        positions_mm: (height, width, 2), or that for each of the batch.
        beyond: whether zeros lie beyond the field of view, or its edge is repeated.

    Returns:
        (batch, channels, height, width).
    """
    shape = torch.tensor(images.shape[2:])
    centre = (2 * (shape // 2) + 1) / shape - 1
    half_mm = torch.from_numpy(np.array(size_mm, np.float32)).view(-1, 1, 1, 2) / 2
    grid = to_device((positions_mm / half_mm + centre).flip(-1), images.device)
    with full_precision(images.device):
        grid = grid.expand(len(images), -1, -1, -1)
        return functional.grid_sample(images.float(), grid, "bilinear", beyond, False)
