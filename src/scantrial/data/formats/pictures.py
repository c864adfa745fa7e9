"""A scan's magnitude images straight from its readouts, where no k-space is wanted."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.formats.readouts import LineGrid, Readouts, assemble, is_cartesian, planes_of
from scantrial.data.geometry import Affine
from scantrial.data.scan import Scan, check_finite
from scantrial.physics.coils import root_sum_of_squares
from scantrial.physics.gridding import adjoint_nufft, density_weights

Images = NDArray[np.float32]  # (slices, contrasts, frames, rows, columns)


class Pictures(NamedTuple):
    """`Scan.image`, and what else the Scan would say. `acquired` is None unless it has lines."""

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


def pictures_of(
    readouts: Readouts, encoding: EncodingSpace, finished: Mapping[int, Images] | None = None
) -> Pictures:
    """`finished` has, by slice counter, the images of slices that were each made on arriving."""
    (planes, centres), images = planes_of(readouts), None
    if finished:
        counters = readouts.slice[np.unique(planes[:, 0], return_index=True)[1]].tolist()
        images = np.concatenate([finished[number] for number in counters])
    if is_cartesian(readouts, encoding):
        grid = LineGrid(readouts, encoding, planes, centres)
        if images is None and grid.outer[3] == 1:
            images = _magnitudes(grid)
        if images is not None:
            return Pictures(images, grid.affine, grid.oriented, grid.acquired)
    scan = assemble(readouts, encoding)
    if images is None and scan.trajectory is not None:
        images = _gridded(scan, scan.trajectory)
    return Pictures.of(scan, images)


def _gridded(scan: Scan, trajectory: NDArray[np.float32]) -> Images:
    """`Scan.image`, without finding the same weights again for slices that arrive one by one."""
    images = np.empty((*scan.kspace.shape[:3], *scan.matrix), np.float32)
    for plane in np.ndindex(images.shape[:3]):
        points, weights = _weighted(trajectory[plane].tobytes())
        samples = torch.tensor(scan.kspace[plane]).flatten(1)
        peak = samples.abs().max().clamp_min(1e-30)  # squares must fit in float32
        coils = adjoint_nufft(samples / peak * weights, points, scan.matrix)
        images[plane] = (peak * root_sum_of_squares(coils)).numpy()
    return images


@lru_cache(2)
def _weighted(coordinates: bytes) -> tuple[torch.Tensor, torch.Tensor]:
    points = torch.tensor(np.frombuffer(coordinates, np.float32)).view(-1, 2)
    return points, density_weights(points)


def _magnitudes(grid: LineGrid) -> Images | None:
    """None if squares of these values do not fit in float32.

    Centring k-space changes only an image's phase, and so is left out; the image is centred once
    the coils are combined. That and the transform back to k-space are most of a Scan's time.
    """
    (rows, columns, _), width = grid.shown, grid.outer[4]
    unscaled = partial(torch.fft.ifft, norm="forward")
    # Lines that lie a power of two apart would evict each other from the cache.
    hybrid = grid.averaged(lambda block: _middle(unscaled(block), rows), spare=1)[:, :, :, 0]
    images = np.empty((*hybrid.shape[:3], rows, columns), np.float32)
    for plane in np.ndindex(hybrid.shape[:3]):
        power = torch.zeros(rows, width, 2)
        for coil in hybrid[plane].permute(1, 2, 0):  # one at a time stays in cache
            parts = torch.view_as_real(unscaled(coil))
            power.addcmul_(parts, parts)
        mean = torch.cat(_middle(power[..., 0] + power[..., 1], columns), -1) / (
            width * grid.padded
        )
        torch.sqrt(mean, out=torch.from_numpy(images[plane]))
    return images if 1e-12 < images.max() < np.inf else None


def _middle(uncentred: torch.Tensor, size: int) -> list[torch.Tensor]:
    """The halves that `crop_image` keeps of the last axis, if the image's centre is at index 0."""
    length = uncentred.shape[-1]
    before = length // 2 - (length - size) // 2
    return [uncentred[..., length - before :], uncentred[..., : size - before]]
