"""Measures the noise and the motion in a scan's samples, to compare with others of its protocol.

The samples show what a short scan's image hides. Its blur and aliasing drown its noise, and motion
between its few lines or shots only adds to that blur.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from scantrial.data.loader import PreparedScan, evenly_spaced
from scantrial.data.measurement import Measurement
from scantrial.data.scan import Scan
from scantrial.models.quality_baseline import MotionTrace
from scantrial.physics.coils import root_sum_of_squares
from scantrial.protocol.protocol import Protocol
from scantrial.quality import line_motion
from scantrial.quality.shot_motion import measure_shot_shift
from scantrial.quality.tissue import normalise
from scantrial.simulation.forward import measure_slices

_NOISE_SEGMENT = 16  # samples of a readout
_NOISE_QUANTILE = 0.1
_MAX_NOISE_READOUTS = 32
_MAX_SURVEYED_SLICES = 8
_COARSE_MATRIX = 64  # on which the tissue's intensity is measured


class KspaceMetrics(NamedTuple):
    """What a scan's samples say of it.

    Attributes:
        snr_db: the tissue's intensity over the noise of one coil's samples, in the median slice.
            Its zero depends on the protocol.
        motion: the size of each trace of motion that this sampling can show.
        shots: how many shots its trajectory has, or None for a Cartesian scan.
    """

    snr_db: float
    motion: Mapping[MotionTrace, float]
    shots: int | None


def survey_scan(scan: Scan) -> KspaceMetrics | None:
    """Measure some slices of a scan's first contrast and frame. It is None if they are empty."""
    indices = evenly_spaced(scan.slices, _MAX_SURVEYED_SLICES)
    if scan.trajectory is None:
        lines = scan.lines_in(0, 0)
        samples = scan.kspace[indices, 0, 0][..., lines + scan.matrix[1] // 2]
        return _survey(Measurement(torch.from_numpy(samples), scan.matrix, torch.tensor(lines)))
    trajectory = scan.trajectory[indices[len(indices) // 2], 0, 0]
    indices = [n for n in indices if np.array_equal(scan.trajectory[n, 0, 0], trajectory)]
    samples = scan.kspace[indices, 0, 0]
    return _survey(
        Measurement(torch.from_numpy(samples), scan.matrix, trajectory=torch.tensor(trajectory))
    )


def survey_protocol(prepared: PreparedScan, protocol: Protocol) -> KspaceMetrics | None:
    """Measure what a protocol samples of some slices, in its first contrast and frame.

    It is None if they hold no signal, or if the protocol's slices are partitions of a 3-D scan.
    """
    if protocol.partitions:
        return None
    indices = evenly_spaced(prepared.scan.slices, _MAX_SURVEYED_SLICES)
    measurement, has_signal = measure_slices(prepared.slices(indices), protocol)
    return _survey(measurement.select(0, 0).of_slices(has_signal))


def _survey(measurement: Measurement) -> KspaceMetrics | None:
    """The samples are (slices, coils, readout, lines or shots). Empty slices count for nothing."""
    samples = measurement.samples[measurement.samples.flatten(1).any(dim=1)]
    if not samples.numel():
        return None
    samples = samples / samples.abs().max()  # Squares of the raw values may not fit in float32.
    coarse = replace(measurement, samples=samples).coil_images(
        max(min(measurement.shape) // _COARSE_MATRIX, 1)
    )
    intensity, samples = normalise(root_sum_of_squares(coarse).cpu()).intensity, samples.cpu()
    noise_sd = torch.stack([_estimate_noise_sd(one_slice) for one_slice in samples])
    snr_db = 20 * float((intensity / noise_sd.clamp_min(1e-12)).log10().nanquantile(0.5))
    if not math.isfinite(snr_db):
        return None

    motion: dict[MotionTrace, float] = {}
    if measurement.trajectory is not None:
        shift = measure_shot_shift(samples, measurement.trajectory.cpu())
        return KspaceMetrics(
            snr_db, {} if math.isnan(shift) else {"shot_shift": shift}, samples.shape[3]
        )
    assert measurement.lines is not None
    if (centre := line_motion.select_centre(samples, measurement.lines.cpu())) is not None:
        motion["half_shift"] = line_motion.measure_half_shift(centre)
        motion["ghosting"] = line_motion.measure_ghosting(centre)
        motion["phase_steps"] = line_motion.measure_phase_steps(centre)
    return KspaceMetrics(snr_db, motion, None)


def _estimate_noise_sd(samples: Tensor) -> Tensor:
    """Return the RMS of the coils' noise, from (coils, readout, lines or shots).

    Noise is white along a readout, and the same throughout it. Signal fades away from the echo and
    comes only from where the patient is, so the quietest part of a spectrogram holds noise alone.
    """
    samples = samples[..., evenly_spaced(samples.shape[2], _MAX_NOISE_READOUTS)]
    samples = samples[samples.flatten(1).any(dim=1) | ~samples.any()]  # A batch pads its coils.
    length = min(_NOISE_SEGMENT, samples.shape[1])
    segments = samples.unfold(1, length, max(length // 2, 1))  # (coils, times, lines, length)
    # A partial echo leaves zeros, which are not free of noise but unmeasured.
    is_whole = (segments != 0).any(dim=0).all(dim=2)
    window = functional.normalize(torch.hann_window(length), dim=0)
    power = torch.fft.fft(segments * window).abs().square().mean(dim=0)
    power = power.where(is_whole[..., None], torch.nan).nanmean(dim=1)
    return power.nanquantile(_NOISE_QUANTILE).sqrt()
