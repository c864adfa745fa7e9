"""What a model's card records of its training scans, so that new scans can be checked."""

from collections.abc import Iterable
from typing import Self

import numpy as np
from pydantic import BaseModel

from scantrial.data.scan import Scan
from scantrial.models.checks.appearance import Appearance
from scantrial.models.checks.coverage import Coverage

Range = tuple[float, float]


class Geometry(BaseModel):
    """The geometry of the training scans, before any scanner was simulated.

    Attributes:
        orientations: their usual `axis_codes`, the commonest first. Empty if they state none.
        fov_mm: the smallest and largest field of view down the rows, and across the columns.
        spacing_mm: the smallest and largest distance between slices.
        max_pixel_mm: the longest side of any of their pixels.
    """

    orientations: list[str]
    fov_mm: tuple[Range, Range] | None = None
    spacing_mm: Range | None = None
    max_pixel_mm: float | None = None

    @classmethod
    def of(cls, scans: Iterable[Scan], orientations: list[str]) -> Self:
        """Measure the scans that state their voxel size."""
        sized = [(scan.voxel_mm, scan.matrix) for scan in scans if scan.voxel_mm]
        if not sized:
            return cls(orientations=orientations)
        sizes = [np.multiply(voxel_mm, (*matrix, 1)) for voxel_mm, matrix in sized]
        down, across, spacing = zip(np.min(sizes, axis=0), np.max(sizes, axis=0), strict=True)
        return cls(
            orientations=orientations,
            fov_mm=(down, across),
            spacing_mm=spacing,
            max_pixel_mm=max(max(voxel_mm[:2]) for voxel_mm, _ in sized),
        )


class TrainingScans(BaseModel):
    """All that the input check knows of a model's training and validation scans.

    Attributes:
        appearance: None if there were too few patients.
        low_field_noise: for each value of `measure_noise`, the level above which a scan is nearer
            to the simulated scanner than to the source scans. None where the two are alike.
    """

    geometry: Geometry
    coverage: Coverage
    appearance: Appearance | None
    low_field_noise: list[float | None] = []
