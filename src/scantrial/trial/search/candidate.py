"""A candidate: a variant of a baseline protocol, on the same scanner and the same patients."""

import math
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from scantrial.models.card import ModelCard
from scantrial.protocol.protocol import Protocol, on_scanner
from scantrial.protocol.sampling import Console, SamplingSettings, with_sampling
from scantrial.protocol.sequence import PulseSequence
from scantrial.trial.defaults import stock_reconstruction
from scantrial.trial.search.settings import Family


class Candidate(BaseModel, frozen=True):
    """The settings in which a protocol differs from its baseline.

    Attributes:
        voxel_mm: the spacing of rows, columns and slices.
        sequence: it has the baseline's field of view and slices, which `voxel_mm` may merge.
        scan_time_s: 0 until it has been scheduled.
    """

    family: Family
    voxel_mm: tuple[float, float, float]
    sequence: PulseSequence
    sampling: SamplingSettings
    scan_time_s: float = 0

    def protocol(self, baseline: Protocol) -> Protocol:
        """Return the protocol, with the noise that its voxels and bandwidth give."""
        scanner = baseline.scanner.model_copy(update={"voxel_mm": self.voxel_mm})
        full = on_scanner(baseline, scanner, self.sequence)
        protocol = with_sampling(full, self.sampling, Path(), np.random.default_rng(0))
        gain = protocol.snr_factor / baseline.snr_factor
        averaging = math.sqrt(self.sequence.averages / baseline.sequence.averages)
        snr, relative_snr = baseline.scanner.snr, baseline.relative_snr
        # Without parallel imaging, an array's combined image is one channel's, at the same SNR.
        is_parallel = isinstance(self.sampling, Console) and self.sampling.is_parallel
        physics = {
            "scanner": scanner.model_copy(update={"snr": snr and snr * gain}),
            "relative_snr": relative_snr and relative_snr * gain * averaging,
            "coils": baseline.coils if is_parallel else None,
        }
        return protocol.model_copy(update=physics)

    def imaging(self, baseline: Protocol) -> ModelCard:
        """Return the protocol with the reconstruction that a scanner would give it."""
        protocol = self.protocol(baseline)
        return ModelCard(
            protocol=protocol, reconstruction=stock_reconstruction(self.sampling, protocol)
        )
