"""Measuring a model's training scans, to make the record that new scans are checked against."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from scantrial.data.loader import PreparedScan
from scantrial.data.scan import Scan
from scantrial.models.checks.abstention import survey_scan, zero_filled_images
from scantrial.models.checks.appearance import Appearance
from scantrial.models.checks.coverage import Coverage, Extent, measure_extent
from scantrial.models.checks.low_field_detection import (
    LOW_FIELD_T,
    measure_noise,
    middle_slices,
    noise_limits,
    source_noise,
)
from scantrial.models.checks.training_scans import Geometry, TrainingScans
from scantrial.protocol.protocol import Protocol


class TrainingScansSurvey:
    """Gathers one scan at a time what `TrainingScans` records.

    Args:
        geometry: that of the same scans.
    """

    def __init__(self, protocol: Protocol, geometry: Geometry) -> None:
        self._protocol, self._geometry = protocol, geometry
        self._patients: list[str] = []
        self._extents: list[Extent] = []
        self._appearances: list[NDArray[np.float64]] = []
        self._noise_before: list[NDArray[np.float64]] = []
        self._noise_after: list[NDArray[np.float64]] = []

    def add(self, scan: Scan, prepared: PreparedScan, patient: str) -> None:
        """Measure a scan that is in the model's orientation, before and after its preparation."""
        # The simulated air cavities are generic, and a real head's may distort a long readout far
        # less. So every second scan is surveyed without them, and both ends count as ordinary.
        protocol = self._protocol
        has_long_readout = protocol.trajectory or protocol.sequence.family == "echo-planar"
        if has_long_readout and prepared.air_field_ppm is not None and len(self._patients) % 2:
            prepared = replace(prepared, air_field_ppm=0 * prepared.air_field_ppm, measured=None)
        survey = survey_scan(scan, prepared, protocol)
        self._patients.append(patient)
        self._extents.append(
            measure_extent(survey.areas, scan.voxel_mm[2] if scan.voxel_mm else None)
        )
        self._appearances.append(survey.appearance)
        scanner = self._protocol.scanner
        if scanner.simulates_low_field and (scanner.field_t or 0) < LOW_FIELD_T:
            # Only the noise counts here, and the sequence might not fit every line before its TE.
            sequence = self._protocol.sequence.model_copy(update={"kind": "spin-echo"})
            plain = {"signal_model": None, "sequence": sequence}
            full = self._protocol.fully_sampled().model_copy(update=plain)
            simulated = zero_filled_images(prepared, full, middle_slices(scan))[0]
            self._noise_before.append(source_noise(scan, full))
            self._noise_after.append(measure_noise(simulated, full.matrix))

    def result(self) -> TrainingScans:
        record = TrainingScans(
            geometry=self._geometry,
            coverage=Coverage.fit(self._extents),
            appearance=Appearance.fit(np.array(self._appearances), self._patients),
        )
        if self._noise_before:
            before, after = np.array(self._noise_before), np.array(self._noise_after)
            record.low_field_noise = noise_limits(before, after)
        return record
