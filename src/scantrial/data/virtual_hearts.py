"""Virtual beating hearts: short-axis cines with bright blood, whose volumes are known exactly."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import fft, special

from scantrial.base.files import PathLike
from scantrial.data.cohort import Cohort
from scantrial.data.cohort_builder import build_cohort
from scantrial.data.entries import Entry, Listing
from scantrial.data.scan import Scan, check_size
from scantrial.data.targets import Segmentation, Value

Plane = NDArray[np.floating[Any]]
FOV_MM = 192.0
RIGHT_VENTRICLE, MYOCARDIUM, LEFT_VENTRICLE = 1, 2, 3  # as ACDC numbers them
# The ranges of the cavity's radius at the base and the wall's thickness in mm, the ejection
# fraction, and the right ventricle's size beside the left's.
GROUPS = {
    "normal": ((22, 29), (6, 9), (0.54, 0.70), (0.8, 1.15)),
    "dilated": ((30, 40), (5, 8), (0.12, 0.42), (0.55, 0.95)),
    "hypertrophic": ((19, 26), (11, 18), (0.58, 0.78), (0.7, 1.05)),
    "infarct": ((25, 34), (6, 10), (0.25, 0.50), (0.6, 1.0)),
}
_TAPER = 0.8  # the fraction of the cavity's area that is lost from base to apex


@dataclass(frozen=True)
class Heart:
    """A left ventricle at end diastole, which is frame 0.

    Attributes:
        radius_mm: the cavity's radius at the base.
        ejection: the ejection fraction, from 0 to 1.
        right_size: the size of the right ventricle relative to the left.
    """

    group: str
    radius_mm: float
    length_mm: float
    wall_mm: float
    ejection: float
    right_size: float

    @classmethod
    def draw(cls, group: str, rng: np.random.Generator) -> Self:
        radius, wall, ejection, right = (rng.uniform(*span) for span in GROUPS[group])
        length = (42 + 1.4 * radius) * rng.uniform(0.9, 1.1)
        return cls(group, radius, length, wall, ejection, right)

    def radii_mm(self, slices: int) -> Plane:
        """Return (slices,) the cavity's radius, from base to apex."""
        return self.radius_mm * np.sqrt(1 - _TAPER * ((np.arange(slices) + 0.5) / slices) ** 2)

    def labels(self, slices: int) -> dict[str, Value]:
        diastolic_ml = math.pi * float(np.mean(self.radii_mm(slices) ** 2)) * self.length_mm / 1000
        return {
            "group": self.group,
            "lv_edv_ml": round(diastolic_ml, 2),
            "lv_esv_ml": round(diastolic_ml * (1 - self.ejection), 2),
            "lv_ef_percent": round(100 * self.ejection, 2),
        }


def virtual_cine(
    heart: Heart, rng: np.random.Generator, *, matrix: int = 64, slices: int = 3, frames: int = 8
) -> tuple[Scan, Segmentation]:
    """Generate one heartbeat of this heart in a random chest, and every frame's segmentation."""
    chest = _Chest(heart, rng, matrix)
    systole = max(round(0.4 * frames), 1)
    phase = np.interp(np.arange(frames), [0, systole, max(frames, 2)], [0, np.pi, 2 * np.pi])
    contraction = ((1 - np.cos(phase)) / 2).astype(np.float32)[:, None, None]
    planes = [chest.draw_slice(float(radius), contraction) for radius in heart.radii_mm(slices)]
    images, segmentation = (np.stack(parts) for parts in zip(*planes, strict=True))
    noise = rng.standard_normal((2, *images.shape), np.float32) / rng.uniform(25, 70)
    images = rng.uniform(200, 900) * np.hypot(images + noise[0], noise[1])
    affine = np.diag([0, 0, heart.length_mm / slices, 1])
    affine[0, 1] = affine[1, 0] = -FOV_MM / matrix
    return replace(Scan.from_image(images[:, None], affine), format="virtual"), segmentation


def virtual_hearts(
    out: PathLike,
    *,
    patients: int = 60,
    matrix: int = 64,
    slices: int = 3,
    frames: int = 8,
    seed: int = 0,
    force: bool = False,
    progress: bool = False,
) -> Cohort:
    """Generate a cohort of short-axis cines, segmented on every frame.

    The targets are `group`, `lv_ef_percent`, `lv_edv_ml` and `lv_esv_ml`. The segmentation's labels
    are the right ventricle (1), the myocardium (2) and the left ventricle (3).

    Args:
        out: the cohort's folder.
        matrix: the number of rows and of columns, over a field of view of 192 mm.
        slices: the number of slices from base to apex.
        frames: the number of frames in one heartbeat, starting at end diastole.
        force: allow scans to be replaced, or a folder that holds other files.
        progress: show a progress bar.

    Example:
        >>> cohort = scantrial.virtual_hearts("cohorts/hearts", patients=20)  # doctest: +SKIP
    """
    check_size((slices, frames, matrix, matrix))
    size = {"matrix": matrix, "slices": slices, "frames": frames}
    groups = list(GROUPS)
    entries = []
    for index in range(patients):
        rng = np.random.default_rng([seed, index])
        heart = Heart.draw(groups[index % len(groups)], rng)
        name = f"heart-{index:04d}"
        load = partial(virtual_cine, heart, rng, **size)
        entries.append(Entry(name, name, ["heart", seed, index, size], load, heart.labels(slices)))
    return build_cohort(Listing(entries), Path(out), force=force, progress=progress)


class _Chest:
    """Coordinates in mm from the left ventricle's axis, with x towards the right ventricle."""

    def __init__(self, heart: Heart, rng: np.random.Generator, matrix: int) -> None:
        self.heart, self.rng, self.pixel_mm = heart, rng, FOV_MM / matrix
        axis_mm = (np.arange(matrix, dtype=np.float32) - matrix // 2) * np.float32(self.pixel_mm)
        rotation = np.exp(1j * rng.normal(2.7, 0.4))
        shift_mm = complex(*rng.normal(0, 6, 2))
        positions = (axis_mm + 1j * axis_mm[:, None] + shift_mm) * rotation + 12
        self.x, self.y = positions.real.astype(np.float32), positions.imag.astype(np.float32)
        self.blood, self.muscle = rng.uniform(0.6, 1), rng.uniform(0.12, 0.3)
        self.shading = np.exp(0.2 * self.draw_field(50))

    def draw_field(self, scale_mm: float) -> Plane:
        """Draw a smooth random field of unit variance."""
        white = self.rng.standard_normal(self.x.shape, np.float32)
        gain = np.exp(-2 * (np.pi * scale_mm * fft.fftfreq(len(white), self.pixel_mm)) ** 2) + 1e-3
        low_pass = np.outer(gain, gain[: len(white) // 2 + 1]).astype(np.float32)
        smooth = fft.irfft2(fft.rfft2(white) * low_pass, white.shape)
        return (smooth - smooth.mean()) / smooth.std()

    def partial_volume(self, depth_mm: Plane) -> Plane:
        """Return the fraction of each pixel inside a surface, from its centre's depth below it."""
        return special.expit(3 * depth_mm / max(self.pixel_mm, 1.5))

    def draw_slice(self, radius_mm: float, contraction: Plane) -> tuple[Plane, Segmentation]:
        """Draw one slice's images and label maps, both (frames, rows, columns).

        Args:
            radius_mm: the cavity's radius in this slice at end diastole.
            contraction: (frames, 1, 1) from 0 at end diastole to 1 at end systole.
        """
        rng, heart = self.rng, self.heart
        x, y = self.x + rng.uniform(0, 4) * contraction, self.y + rng.normal(0, 2) * contraction
        angle = np.arctan2(self.y, self.x)

        def draw_lobes(size: float, *orders: int) -> Plane:
            waves = (rng.normal(0, size) * np.cos(n * angle + rng.uniform(0, 7)) for n in orders)
            return sum(waves, np.ones_like(angle))

        # These act on the squared radius, so that they change no area.
        scar = draw_lobes(0.15 if heart.group == "infarct" else 0.04, 1).clip(0.7, 1.3)
        relative_area = draw_lobes(0.05, 2, 3) * (1 - heart.ejection * contraction * scar)
        cavity = radius_mm * np.sqrt(relative_area)
        wall = heart.wall_mm * draw_lobes(0.1, 1, 2)
        outer = np.sqrt(cavity**2 + 0.9 * wall * (wall + 2 * radius_mm))  # muscle keeps its volume
        distance = np.hypot(x, y)
        left_depth, muscle_depth = cavity - distance, outer - distance
        right_shrinkage = 1 - rng.uniform(0.1, 0.3) * contraction
        right_radius = heart.right_size * (radius_mm + heart.wall_mm) * right_shrinkage
        right_distance = np.hypot(
            (x - 0.65 * outer) / rng.uniform(1, 1.3), (y + rng.normal(0, 5)) / 1.3
        )
        right_depth = right_radius - right_distance + 1.5 * self.draw_field(9)
        right_depth = np.minimum(right_depth, -muscle_depth)

        image = self._draw_surroundings(np.maximum(muscle_depth, right_depth + 2))
        wall_signal = self.muscle * (1 + 0.1 * self.draw_field(3))
        blood = self.blood * (1 + 0.07 * self.draw_field(4))
        # Trabeculae line the cavities, and the labels count them as blood, as ACDC's do.
        trabeculae = self.partial_volume(
            2 * self.draw_field(1.6) - rng.uniform(1, 4) - 0.5 * np.maximum(left_depth, right_depth)
        )
        for side in rng.normal([2.1, -2.1], 0.3):  # the papillary muscles
            from_papillary = np.hypot(
                x - 0.68 * cavity * np.cos(side), y - 0.68 * cavity * np.sin(side)
            )
            trabeculae = np.maximum(
                trabeculae, self.partial_volume(rng.uniform(-1, 6) - from_papillary)
            )
        image += self.partial_volume(np.maximum(muscle_depth, right_depth + 2.5)) * (
            wall_signal - image
        )
        image += (
            self.partial_volume(np.maximum(left_depth, right_depth))
            * (1 - 0.8 * trabeculae)
            * (blood - image)
        )
        label_maps = np.select(
            [left_depth > 0, muscle_depth > 0, right_depth > 0],
            [LEFT_VENTRICLE, MYOCARDIUM, RIGHT_VENTRICLE],
        )
        return (image * self.shading).astype(np.float32), label_maps.astype(np.int16)

    def _draw_surroundings(self, heart_depth: Plane) -> Plane:
        """Draw the lungs, liver, gut and chest wall, and the fat that moves with the heart."""
        rng, x, y = self.rng, self.x, self.y
        image = 0.04 + 0.3 * self.partial_volume(3 * self.draw_field(1.8) - 7)
        wall = (
            0.7 * x + 0.7 * y + (x - y) ** 2 / 500 + 3 * self.draw_field(15) - rng.uniform(45, 70)
        )
        below = 0.4 * x - 0.9 * y + 8 * self.draw_field(18) - rng.uniform(25, 55)
        gut = np.minimum(below - 5, 9 * self.draw_field(9) - 5)
        for depth, signal in (
            (below, rng.uniform(0.15, 0.4) * (1 + 0.15 * self.draw_field(2))),
            (gut, rng.uniform(0.3, 0.9) * np.exp(0.4 * self.draw_field(3))),
            (
                wall,
                0.2
                + rng.uniform(0.3, 0.9)
                * self.partial_volume(3 * np.sin(wall / 3) + 3 * self.draw_field(4)),
            ),
            (wall - rng.uniform(25, 50), 0),
            (heart_depth + rng.uniform(-3, 5) + 4 * self.draw_field(12), rng.uniform(0.5, 1.2)),
        ):
            image = image + self.partial_volume(depth) * (signal - image)
        return image
