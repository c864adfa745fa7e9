"""Measuring a fit's scans for its input check, in the orientation that the model will use."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from scantrial.data.orientation import Reorientation, common_orientations
from scantrial.data.scan import Scan
from scantrial.readers.appearance import Appearance
from scantrial.readers.coverage import Coverage, Extent, measure_extent
from scantrial.trial.abstention import survey_scan, zero_filled_images
from scantrial.trial.low_field import measure_noise, middle_slices, noise_limits, source_noise
from scantrial.trial.stage import Chain, Tensors
from scantrial.trial.training_scans import Geometry, TrainingScans


class OrientedScan(NamedTuple):
    """A member's scan in the model's orientation, before and after `Acquisition.prepare`."""

    source: Scan
    prepared: Scan
    reorientation: Reorientation


class Surveyor:
    """Builds the `TrainingScans` of one fit.

    Args:
        chain: the fit.
        members: the training and validation scans that the record is made from.
    """

    def __init__(self, chain: Chain, members: Sequence[int]) -> None:
        self._chain, self._cohort, self._members = chain, chain.plan.cohort, members

    @cached_property
    def orientations(self) -> list[str]:
        """The usual `axis_codes` of the training scans."""
        return common_orientations(map(self._cohort.scan, self._members))

    def orient(self, member: int) -> OrientedScan:
        """Turn a scan that lies unlike the training scans, as the deployed model would."""
        source = self._cohort.scan(member)
        reorientation = Reorientation.to_match(source, self.orientations)
        # Lesions are faded on the cohort's own grid, and no deployed model fades them.
        if reorientation == Reorientation() or self._chain.fading:
            return OrientedScan(source, self._chain.scans.scan(member), Reorientation())
        source = reorientation.apply(source)
        return OrientedScan(source, self._chain.grid.prepare(source), reorientation)

    def measure(self, member: int) -> Tensors:
        """Measure one training scan. `record` takes these, stacked in the order of the members."""
        (source, prepared, _), grid = self.orient(member), self._chain.grid
        survey = survey_scan(source, prepared, self._chain.acquisition)
        extent = measure_extent(survey.areas, None)
        measures = {
            "extents": np.array([extent.slices, extent.narrow_end], float),
            "appearance": survey.appearance,
        }
        if grid.scanner.remakes_images:
            simulated = zero_filled_images(prepared, grid, middle_slices(source))[0]
            measures["source_noise"] = source_noise(source, grid)
            measures["simulated_noise"] = measure_noise(simulated, grid.matrix)
        return {name: torch.from_numpy(values) for name, values in measures.items()}

    def record(self, measures: Tensors) -> TrainingScans:
        """Return the record that the deployed model checks new scans against."""
        voxels_mm = [self._cohort.voxel_mm(member) for member in self._members]
        extents = [
            Extent(int(slices), voxel_mm[2] if voxel_mm else None, narrow_end)
            for (slices, narrow_end), voxel_mm in zip(
                measures["extents"].tolist(), voxels_mm, strict=True
            )
        ]
        patients = [self._cohort.members[member].patient for member in self._members]
        record = TrainingScans(
            geometry=Geometry.of(map(self._cohort.scan, self._members), self.orientations),
            coverage=Coverage.fit(extents),
            appearance=Appearance.fit(measures["appearance"].numpy(), patients),
        )
        if "source_noise" in measures:
            before, after = measures["source_noise"], measures["simulated_noise"]
            record.low_field_noise = noise_limits(before.numpy(), after.numpy())
        return record
