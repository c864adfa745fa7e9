"""What a stock scanner does with its samples: GRAPPA, partial Fourier and gridding."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from scantrial.base.errors import InputError
from scantrial.data.measurement import Measurement
from scantrial.physics.coils import root_sum_of_squares
from scantrial.physics.fourier import resize_centred, to_image
from scantrial.physics.grappa import grappa
from scantrial.recon.base import MethodSettings, Reconstruction
from scantrial.recon.zero_filled import ZeroFilled

_MIN_REFERENCE_LINES = 6
_CALIBRATION_SAMPLES = 64  # of each reference line, whose ends hold little but noise
_MIN_ASYMMETRY_LINES = 4  # A matrix of even size has one more line on one side anyway.


class StockSettings(MethodSettings):
    """All three kinds do whatever the samples need. The names say what a protocol needs most.

    Attributes:
        kind: what a scanner does with parallel imaging, partial Fourier or a trajectory.
    """

    needs_coil_maps = False

    kind: Literal["grappa", "homodyne", "gridding"]

    def build(self) -> Reconstruction:
        return StockReconstruction()


class StockReconstruction(Reconstruction):
    """Fills skipped lines by GRAPPA and a missing side by homodyne detection, coil by coil.

    Along a trajectory it first evens out the shots, which an echo train leaves unequally strong.
    """

    def forward(self, measurement: Measurement) -> Tensor:
        if measurement.lines is None:
            return ZeroFilled()(_with_even_shots(measurement))
        samples, width = measurement.samples, measurement.shape[1]
        # The samples are scaled, as the squares of raw values may not fit in float32.
        peak = torch.view_as_real(samples.detach()).abs().flatten(1).amax(dim=1).clamp_min(1e-30)
        kspace = samples.new_zeros(*samples.shape[:3], width)
        kspace[..., measurement.lines + width // 2] = samples / peak.view(-1, 1, 1, 1)
        lines = measurement.lines.tolist()
        if samples.shape[1] > 1 and len(lines) <= lines[-1] - lines[0]:
            kspace = _fill_by_grappa(kspace, lines)
        if lines[0] < 0 < lines[-1] and abs(lines[0] + lines[-1]) >= _MIN_ASYMMETRY_LINES:
            images = homodyne(kspace, lines[0], lines[-1])
        else:
            images = to_image(kspace)
        return peak.view(-1, 1, 1) * root_sum_of_squares(images)


def reference_lines(lines: list[int]) -> range:
    """Return the run of adjacent lines around the centre, or raise if GRAPPA cannot use it."""
    measured, first, last = set(lines), 0, -1
    while last + 1 in measured:
        last += 1
    while first - 1 in measured:
        first -= 1
    if last < 0 or last - first + 1 < _MIN_REFERENCE_LINES:
        raise InputError(
            f"GRAPPA needs {_MIN_REFERENCE_LINES} adjacent lines at the centre of k-space. Give "
            'sampling = { kind = "cartesian", acceleration = 2 }, or another reconstruction.'
        )
    return range(first, last + 1)


def _fill_by_grappa(kspace: Tensor, lines: list[int]) -> Tensor:
    """Fill (slices, coils, readout, lines) between the first line and the last."""
    centre, reference = kspace.shape[-1] // 2, reference_lines(lines)
    span = slice(centre + lines[0], centre + lines[-1] + 1)
    filled = kspace.clone()
    for index, one_slice in enumerate(kspace):
        calibration = one_slice[..., centre + reference.start : centre + reference.stop].detach()
        calibration = resize_centred(calibration, min(kspace.shape[2], _CALIBRATION_SAMPLES), -2)
        # A blank slice holds only simulated noise, and perhaps not even that in every line.
        if calibration.flatten(0, 1).any(dim=0).all():
            filled[index, ..., span] = grappa(one_slice[None, ..., span], calibration)[0]
    return filled


def homodyne(kspace: Tensor, first: int, last: int) -> Tensor:
    """Return phase-free coil images, with one side of k-space made up (Noll et al. 1991).

    Args:
        kspace: (..., readout, lines), which is zero outside the lines `first` to `last`.
    """
    lines = torch.arange(kspace.shape[-1], device=kspace.device) - kspace.shape[-1] // 2
    within_centre = (lines / (min(-first, last) + 1)).clamp(-1, 1)
    ramp = 1 + within_centre if last > -first else 1 - within_centre
    phase = to_image(kspace * torch.cos(torch.pi / 2 * within_centre) ** 2).detach().sgn()
    return (to_image(kspace * ramp) * phase.conj()).real.to(kspace.dtype)


def _with_even_shots(measurement: Measurement) -> Measurement:
    """Scale each shot so that all agree where they pass the centre of k-space."""
    assert measurement.trajectory is not None
    distance, nearest = measurement.trajectory.detach().norm(dim=2).min(dim=0)
    if distance.max() > 0.5:
        return measurement
    samples = measurement.samples
    at_centre = samples.detach()[:, :, nearest, torch.arange(len(nearest))].abs().sum(dim=1)
    gains = at_centre.mean(dim=1, keepdim=True) / at_centre.clamp_min(1e-30)
    return replace(measurement, samples=samples * gains.clamp(0.25, 4)[:, None, None])
