"""Magnitude images straight from a scan's readouts, which is quicker than building its k-space."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.formats.line_grid import LineGrid
from scantrial.data.formats.raw_scan import assemble
from scantrial.data.formats.readouts import Readouts, assign_planes, is_cartesian
from scantrial.data.geometry import Affine
from scantrial.data.scan import Scan, check_finite
from scantrial.physics.coils import root_sum_of_squares
from scantrial.physics.gridding import adjoint_nufft, density_weights

Images = NDArray[np.float32]  # (slices, contrasts, frames, rows, columns)


class Pictures(NamedTuple):
    """A scan's magnitude images and geometry. The fields are as in `Scan`.

    Attributes:
        images: (slices, contrasts, frames, rows, columns), as from `Scan.image`.
        acquired: (lines,), or None unless the scan is measured Cartesian k-space.
    """

    images: Images
    affine: Affine | None
    oriented: bool
    acquired: NDArray[np.bool_] | None = None

    @classmethod
    def of(cls, scan: Scan, images: Images | None = None) -> Self:
        images = scan.image() if images is None else images
        check_finite(images)
        has_lines = scan.trajectory is None and not scan.simulated
        return cls(images, scan.affine, scan.oriented, scan.acquired if has_lines else None)


def reconstruct_pictures(
    readouts: Readouts, encoding: EncodingSpace, finished: Mapping[int, Images] | None = None
) -> Pictures:
    """Reconstruct the root-sum-of-squares images of some readouts.

    Args:
        finished: by slice counter, the images of every slice, if they were reconstructed already.
    """
    planes = assign_planes(readouts, encoding)
    images = None
    if finished:
        _, first_readouts = np.unique(planes[:, 0], return_index=True)
        counters = readouts.slice[first_readouts].tolist()
        images = np.concatenate([finished[number] for number in counters])
    if is_cartesian(readouts, encoding):
        grid = LineGrid(readouts, encoding, planes)
        if images is None and grid.shape.partitions == 1:
            images = _reconstruct_cartesian(grid)
        if images is not None:
            return Pictures(images, grid.affine, grid.oriented, grid.acquired)
    scan = assemble(readouts, encoding)
    if images is None and scan.trajectory is not None:
        images = _grid_images(scan, scan.trajectory)
    return Pictures.of(scan, images)


def _grid_images(scan: Scan, trajectory: NDArray[np.float32]) -> Images:
    """Return `Scan.image`, reusing the density weights for slices that arrive one by one."""
    images = np.empty((*scan.kspace.shape[:3], *scan.matrix), np.float32)
    for plane in np.ndindex(images.shape[:3]):
        points, weights = _load_points_and_weights(trajectory[plane].tobytes())
        samples = torch.tensor(scan.kspace[plane]).flatten(1)
        peak = samples.abs().max().clamp_min(1e-30)  # squares must fit in float32
        coils = adjoint_nufft(samples / peak * weights, points, scan.matrix)
        images[plane] = (peak * root_sum_of_squares(coils)).numpy()
    return images


@lru_cache(2)
def _load_points_and_weights(coordinates: bytes) -> tuple[torch.Tensor, torch.Tensor]:
    points = torch.tensor(np.frombuffer(coordinates, np.float32)).view(-1, 2)
    return points, density_weights(points)


def _reconstruct_cartesian(grid: LineGrid) -> Images | None:
    """Return a 2-D scan's images, or None if the squares of its values do not fit in float32.

    Centring k-space changes only an image's phase, and so is left out; the image is centred once
    the coils are combined. That and the transform back to k-space are most of a Scan's time.
    """
    rows, columns, _ = grid.image_shape
    lines = grid.shape.lines
    unscaled_ifft = partial(torch.fft.ifft, norm="forward")
    # Without padding, lines that lie a power of two apart would evict each other from the cache.
    hybrid = grid.average_lines(
        lambda block: _crop_uncentred(unscaled_ifft(block), rows), padding=1
    )
    hybrid = hybrid[:, :, :, 0]  # (slices, contrasts, frames, lines, coils, rows)
    images = np.empty((*hybrid.shape[:3], rows, columns), np.float32)
    for plane in np.ndindex(hybrid.shape[:3]):
        squares = torch.zeros(rows, lines, 2)
        for coil in hybrid[plane].permute(1, 2, 0):  # one at a time stays in cache
            parts = torch.view_as_real(unscaled_ifft(coil))
            squares.addcmul_(parts, parts)
        power = torch.cat(_crop_uncentred(squares[..., 0] + squares[..., 1], columns), -1)
        torch.sqrt(power / (lines * grid.padded_samples), out=torch.from_numpy(images[plane]))
    return images if 1e-12 < images.max() < np.inf else None


def _crop_uncentred(uncentred: torch.Tensor, size: int) -> list[torch.Tensor]:
    """Return the two halves that `crop_image` keeps of a last axis whose centre is at index 0."""
    length = uncentred.shape[-1]
    before = length // 2 - (length - size) // 2
    return [uncentred[..., length - before :], uncentred[..., : size - before]]
