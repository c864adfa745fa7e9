"""A receive array of loops on a helmet, by the Biot-Savart law.

Lengths are in fields of view, so the helmet fits any image as a real one fits a head. Positions
are (down, across, height), and the main field is along the last.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

# With this radius and _ELECTRONIC_NOISE, eight loops have the g-factors and the noise correlation
# of a measured 8-channel brain scan. In a field of view of 22 cm, the radius is 14 cm.
_RADIUS, _HALF_LENGTH = 0.65, 0.4
_DOME_HEIGHT = 0.7  # where the helmet would close, above its centre
_HEAD_RADIUS = 0.4
_OVERLAP = 1.15  # a loop's width over the spacing of the loops
_WIRE_RADIUS = 0.06  # It is thick, so that maps stay smooth where an image's corners reach it.
_SEGMENTS = 16
_ELECTRONIC_NOISE = 1.0  # the noise power of a loop's own circuit over that from the head


def loop_sensitivities(num_coils: int, points: Tensor) -> Tensor:
    """Return each loop's sensitivity (coils, points) from its field B_x - i B_y, unscaled.

    Args:
        num_coils: The number of loops.
        points: (points, 3) positions.
    """
    fields = []
    for centres, steps in zip(*_wire_segments(num_coils), strict=True):
        offsets, distances = _offsets_and_distances(points, centres)
        field = (torch.linalg.cross(steps[None], offsets) / distances[..., None] ** 3).sum(dim=1)
        fields.append(torch.complex(field[:, 0], -field[:, 1]))
    return -1j * torch.stack(fields)  # The induced voltage lags the flux by a quarter of a turn.


@lru_cache(maxsize=4)
def noise_covariance(num_coils: int) -> Tensor:
    """Return the covariance (coils, coils) of the loops' noise, in arbitrary units.

    The head's noise is shared as far as two loops' electric fields overlap in it (Roemer et al.,
    1990), and those fields follow the vector potential. The result is cached: do not change it.
    """
    axis = torch.linspace(-_HEAD_RADIUS, _HEAD_RADIUS, 16)
    points = torch.cartesian_prod(axis, axis, axis)
    points = points[points.norm(dim=1) < _HEAD_RADIUS]
    potentials = torch.stack(
        [
            (_offsets_and_distances(points, centres)[1].reciprocal() @ steps).flatten()
            for centres, steps in zip(*_wire_segments(num_coils), strict=True)
        ]
    )
    from_head = potentials @ potentials.T
    return from_head + _ELECTRONIC_NOISE * from_head.diagonal().diag()


def _offsets_and_distances(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Return (points, segments, 3) vectors from the wire, and their softened lengths."""
    offsets = points[:, None] - centres
    return offsets, (offsets.square().sum(dim=-1) + _WIRE_RADIUS**2).sqrt()


def _wire_segments(num_coils: int) -> tuple[Tensor, Tensor]:
    """Return the centres and the vectors (coils, segments, 3) of each loop's straight pieces.

    Eight loops form one ring, 20 form two and 32 three. Alternate rings are staggered.
    """
    rings = max(round(math.sqrt(num_coils / 5)), 1)
    around_rad = torch.linspace(0, 2 * math.pi, _SEGMENTS + 1)
    loops = []
    for ring, members in enumerate(torch.arange(num_coils).tensor_split(rings)):
        count = len(members)
        middle_rad = 2 * math.pi * (torch.arange(count)[:, None] + ring % 2 / 2) / count
        azimuth_rad = middle_rad + min(_OVERLAP * math.pi / count, 0.8) * around_rad.cos()
        height = _HALF_LENGTH * ((2 * ring + 1 + _OVERLAP * around_rad.sin()) / rings - 1)
        radius = _RADIUS * (1 - (height.clamp_min(0) / _DOME_HEIGHT) ** 2).sqrt()
        x, y = radius * azimuth_rad.cos(), radius * azimuth_rad.sin()
        loops.append(torch.stack([x, y, height.expand_as(x)], dim=-1))
    corners = torch.cat(loops)
    return (corners[:, 1:] + corners[:, :-1]) / 2, corners.diff(dim=1)
