"""Where a lesion could lie in a scan, and how much of each voxel it would fill there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from scantrial.data.targets import Box
from scantrial.data.virtual import LesionShape
from scantrial.physics.anatomy import Region, brain_fraction
from scantrial.physics.noise import Images

Spacing = NDArray[np.float64]  # (3,) in mm between slices, rows and columns

_MAX_DEVIATION = 0.2  # of plausible tissue from its slice's median, as a fraction of that
_MIN_DEPTH_MM = 10  # of a lesion's centre below the organ's surface, which is past the cortex
_MIN_CLEARANCE_MM = 3  # of its centre from fluid, vessels and other unlike tissue
_MIN_AREA_MM2 = 300  # of the centres that a slice offers
_MIN_AREA_FRACTION = 0.15  # of that area in the scan's roomiest slice
_MIN_INSIDE = 0.9  # of a lesion's volume, in plausible tissue
_GAP_MM = 8  # between two lesions, so that each is a component by itself and is seen by itself
_MAX_TRIES = 40
_NEAREST_SHAPES = 20  # in size, among which a real shape is drawn
_LOG_AXIS_SD, _ROUGHNESS = 0.55, 0.15  # of generated shapes


@dataclass(frozen=True)
class HostTissue:
    """The tissue in which lesions may lie. Both masks are (slices, rows, columns).

    Attributes:
        tissue: where a lesion's voxels may be.
        centres: where its centre may be. A slice with too little such tissue has none.
    """

    tissue: Region
    centres: Region
    spacing_mm: Spacing

    @classmethod
    def find(cls, images: Images, spacing_mm: Spacing) -> Self:
        """Find the deep, even tissue of magnitudes (slices, rows, columns): a brain's white matter.

        It is told by depth and by brightness near the slice's median, so any contrast serves.
        """
        pixel_mm = spacing_mm[1:]
        organ = brain_fraction(images, tuple(pixel_mm)) > 0.5
        smooth = ndimage.gaussian_filter(images, (0, *(1 / pixel_mm)))
        tissue, centres = np.zeros((2, *images.shape), bool)
        for index in np.flatnonzero(organ.any(axis=(1, 2))):
            level = np.median(smooth[index][organ[index]])
            tissue[index] = organ[index] & (np.abs(smooth[index] - level) < _MAX_DEVIATION * level)
            is_deep = ndimage.distance_transform_edt(organ[index], pixel_mm) > _MIN_DEPTH_MM
            is_clear = ndimage.distance_transform_edt(tissue[index], pixel_mm) > _MIN_CLEARANCE_MM
            centres[index] = is_deep & is_clear
        areas_mm2 = centres.sum(axis=(1, 2)) * pixel_mm.prod()
        centres[areas_mm2 < max(_MIN_AREA_MM2, _MIN_AREA_FRACTION * areas_mm2.max())] = False
        return cls(tissue, centres, spacing_mm)

    @property
    def has_room(self) -> NDArray[np.bool_]:
        """(slices,) whether a lesion may be centred in each."""
        return np.asarray(self.centres.any(axis=(1, 2)))

    def of_slices(self, slices: slice) -> "HostTissue":
        return HostTissue(self.tissue[slices], self.centres[slices], self.spacing_mm)


@dataclass(frozen=True)
class Site:
    """A lesion's place in a scan.

    Attributes:
        box: the slices, rows and columns around it.
        fraction: how much of each voxel in that box it fills.
        diameter_mm: of a sphere with its volume.
    """

    box: tuple[slice, ...]
    fraction: Images
    diameter_mm: float

    @property
    def mask(self) -> Region:
        """The voxels of the box that it fills at least half as much as its fullest one.

        A lesion that is thinner than a slice may fill no voxel by half, and still has a mask.
        """
        components, _ = ndimage.label(self.fraction >= self.fraction.max() / 2, np.ones((3, 3, 3)))
        return components == components.flat[self.fraction.argmax()]


def draw_sites(
    host: HostTissue,
    diameters_mm: Sequence[float],
    shapes: Sequence[LesionShape],
    rng: np.random.Generator,
) -> list[Site]:
    """Place a lesion of each diameter, apart from the others. One that fits nowhere is left out.

    Every slice with room is as likely as any other, so that a slice's anatomy does not tell whether
    it has a lesion.

    Args:
        shapes: real lesions to take the shapes from. Without any, they are generated.
    """
    sites, is_free = [], host.tissue & host.has_room[:, None, None]
    gap = np.ceil(_GAP_MM / host.spacing_mm).astype(int)
    for diameter_mm in diameters_mm:
        centres = np.argwhere(host.centres[index := rng.choice(np.flatnonzero(host.has_room))])
        for _ in range(_MAX_TRIES):
            shape = _choose_shape(shapes, diameter_mm, rng) if shapes else generate_shape(rng)
            centre = np.array([index, *rng.choice(centres)]) + rng.uniform(-0.5, 0.5, 3)
            site = render(shape, diameter_mm, centre, host.spacing_mm, is_free.shape, rng)
            inside_mm3 = site.fraction[is_free[site.box]].sum() * host.spacing_mm.prod()
            fits = inside_mm3 >= _MIN_INSIDE * np.pi / 6 * diameter_mm**3
            if fits and is_free[site.box][site.mask].all():
                sites.append(site)
                is_free[widen(site.box, gap)] = False
                break
    return sites


def central_box(mask: Region, place: Sequence[slice]) -> Box:
    """Return the box around a lesion, in the slice where it is largest.

    Args:
        mask: (slices, rows, columns) the lesion, within a part of its scan.
        place: that part's slices, rows and columns.
    """
    index = int(mask.sum(axis=(1, 2)).argmax())
    ((rows, columns),) = ndimage.find_objects(mask[index].astype(int))
    top, left = place[1].start + rows.start, place[2].start + columns.start
    height, width = rows.stop - rows.start, columns.stop - columns.start
    return Box(place[0].start + index, top, left, height, width)


def widen(box: Sequence[slice], margins: Sequence[int] | NDArray[np.int64]) -> tuple[slice, ...]:
    """Return a box with so many more voxels on either side of each axis."""
    return tuple(
        slice(max(part.start - margin, 0), part.stop + margin)
        for part, margin in zip(box, margins, strict=True)
    )


def render(
    shape: LesionShape,
    diameter_mm: float,
    centre: NDArray[np.float64],
    spacing_mm: Spacing,
    grid: tuple[int, ...],
    rng: np.random.Generator,
) -> Site:
    """Scale a shape to a diameter, turn it at random within the slice, and average it over voxels.

    Args:
        centre: (3,) where its centre of mass lies, in slices, rows and columns.
        grid: the scan's slices, rows and columns, beyond which the lesion is cut off.
    """
    angle, mirror = rng.uniform(0, 2 * np.pi), rng.choice([-1, 1])
    cos, sin = np.cos(angle), np.sin(angle)
    rotation = np.array([[1, 0, 0], [0, cos, -sin], [0, mirror * sin, mirror * cos]])
    scale = diameter_mm / equivalent_diameter_mm(shape)
    to_voxels = rotation * scale * shape.spacing_mm / spacing_mm[:, None]
    # Each of the shape's voxels is cut into equal points, which are counted in the scan's voxels.
    points = np.argwhere(shape.mask)
    steps = np.ceil(np.abs(to_voxels).max(axis=0) / 0.15).astype(int)
    offsets = (np.indices(steps).reshape(3, -1).T + 0.5) / steps
    points = (points[:, None] + offsets).reshape(-1, 3)
    voxels = np.rint((points - points.mean(axis=0)) @ to_voxels.T + centre).astype(int)
    start, stop = voxels.min(axis=0), voxels.max(axis=0) + 1
    places = np.ravel_multi_index(tuple((voxels - start).T), stop - start)
    counts = np.bincount(places, minlength=(stop - start).prod()).reshape(stop - start)
    fraction = counts * (np.pi / 6 * diameter_mm**3 / spacing_mm.prod() / len(points))
    first, last = start.clip(0, grid), stop.clip(0, grid)
    fraction = fraction[*map(slice, first - start, last - start)].clip(max=1).astype(np.float32)
    return Site(tuple(map(slice, first.tolist(), last.tolist())), fraction, diameter_mm)


def equivalent_diameter_mm(shape: LesionShape) -> float:
    """Return the diameter of a sphere with a shape's volume."""
    return float(np.cbrt(6 / np.pi * shape.mask.sum() * np.prod(shape.spacing_mm)))


def generate_shape(rng: np.random.Generator) -> LesionShape:
    """Draw a rough ellipsoid, about as elongated as the small lesions of multiple sclerosis are."""
    radii = np.exp(rng.normal(0, _LOG_AXIS_SD, 3))
    axes = np.linalg.qr(rng.standard_normal((3, 3)))[0]
    positions = np.moveaxis(np.indices((21, 21, 21)), 0, -1) / 8 - 1.25
    radius = np.linalg.norm(positions @ axes / (radii / radii.max()), axis=-1)
    bumps = ndimage.gaussian_filter(rng.standard_normal(radius.shape), 2, mode="wrap")
    mask = radius < 1 + _ROUGHNESS * bumps / bumps.std()
    return LesionShape(mask.astype(np.float32), (1.0, 1.0, 1.0))


def _choose_shape(
    shapes: Sequence[LesionShape], diameter_mm: float, rng: np.random.Generator
) -> LesionShape:
    """Large lesions are less round than small ones, so a shape is scaled as little as may be."""
    misfits = [abs(np.log(equivalent_diameter_mm(shape) / diameter_mm)) for shape in shapes]
    return shapes[rng.choice(np.argsort(misfits)[:_NEAREST_SHAPES])]
