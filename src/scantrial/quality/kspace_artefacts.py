"""Detects gross artefacts in a scan's samples, on any trajectory.

They show there when an image hides them: a spike near the centre of k-space looks like shading, and
a spiral spreads a zipper over the whole image. Each detector takes one image's samples, or their
`power` (readout, lines or shots) summed over the coils, and returns a severity that is scaled so
that 1 is where the artefact is reported.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from scantrial.data.loader import evenly_spaced
from scantrial.data.scan import Scan

_MIN_SPIKE_PROMINENCE = 4.0  # in amplitude, over every sample around it
_MIN_SPIKE_ENERGY = 1e-3  # of all the samples': stripes at 3% of the image's RMS
_MIN_SPIKE_RADIUS = 2  # cycles/FOV: the echo itself may be this far from where it belongs
_SPIKE_MARGIN = 5
# A spike may last for a few samples of its readout, so the nearest of those are not compared.
_AROUND_SPIKE = torch.tensor(
    [(along, side) for along in range(-2, 3) for side in (-1, 1)]
    + [(along, 0) for along in (-5, -4, -3, 3, 4, 5)]
)

_INTERFERENCE_READOUTS = 16
_INTERFERENCE_NEIGHBOURS = 10  # frequencies on either side
_MIN_INTERFERENCE_PROMINENCE = 30.0  # in power
_MIN_INTERFERENCE_POWER = 0.1  # of the samples' mean, at one frequency

_MAX_SKIPPED_SAMPLES = 0.1
_MAX_UNVISITED_CELLS = 0.5  # as a radial scan with three tenths of its spokes leaves


class KspaceArtefacts(NamedTuple):
    """The severity (slices,) of each artefact in the samples."""

    spike: Tensor
    zipper: Tensor
    gaps: Tensor


def find_kspace_artefacts(scan: Scan, contrasts: Sequence[int]) -> KspaceArtefacts:
    """Examine every frame of some of a scan's contrasts. A slice has its worst severity."""
    severities = torch.zeros(scan.slices, len(contrasts), scan.frames, 3)
    for index, place, frame in np.ndindex(severities.shape[:3]):
        image = index, contrasts[place], frame
        trajectory = None if scan.trajectory is None else torch.tensor(scan.trajectory[image])
        severities[index, place, frame] = _examine_image(scan.kspace[image], trajectory)
    return KspaceArtefacts(*severities.amax(dim=(1, 2)).T)


def _examine_image(kspace: NDArray[np.complex64], trajectory: Tensor | None) -> Tensor:
    """Return the three severities of (coils, readout, lines or shots), with zeros for gaps."""
    magnitudes = torch.from_numpy(np.abs(kspace))
    if not (peak := float(magnitudes.amax())):
        return torch.zeros(3)
    power = magnitudes.div_(peak).square_().sum(dim=0)  # Raw squares may not fit in float32.
    measured = power.any(dim=0).nonzero()[:, 0]
    if trajectory is None:
        down, across = (torch.arange(size) - float(size // 2) for size in power.shape)
        radius, gaps = torch.hypot(down[:, None], across[measured]), detect_skipped_samples(power)
        mirror = power.flip(0, 1).roll([1 - size % 2 for size in power.shape], (0, 1))[:, measured]
    else:
        radius, gaps = trajectory[:, measured].norm(dim=2), detect_gaps(trajectory[:, measured])
        mirror = torch.zeros(radius.shape)
    power = power[:, measured]
    readouts = measured[evenly_spaced(len(measured), _INTERFERENCE_READOUTS)].numpy()
    zipper = detect_interference(torch.from_numpy(kspace[..., readouts] / peak), power)
    return torch.tensor([detect_outlier(power, radius, mirror), zipper, gaps])


def detect_outlier(power: Tensor, radius: Tensor, mirror: Tensor) -> float:
    """Return the severity of a spike: a sample far above those on its line and the lines beside it.

    The patient is smaller than the field of view or not much larger, so the signal in one sample
    always spills into its neighbours. It also appears at -k, if the image's phase is smooth.

    Args:
        radius: each sample's distance from the centre of k-space.
        mirror: the power at -k of each sample, or 0 if that was not measured.
    """
    is_candidate = (power >= _MIN_SPIKE_ENERGY * power.sum()) & (radius >= _MIN_SPIKE_RADIUS)
    if not is_candidate.any():
        return 0
    # The spectrum of anatomy falls roughly as 1 / |k|, so the centre would hide a spike beside it.
    power, mirror = (values * radius.square() for values in (power, mirror))
    around = is_candidate.nonzero()[:, None] + _AROUND_SPIKE + _SPIKE_MARGIN
    surroundings = functional.pad(power, [_SPIKE_MARGIN] * 4)[around[..., 0], around[..., 1]]
    highest = torch.maximum(surroundings.amax(dim=1), mirror[is_candidate])
    prominence = (power[is_candidate] / highest.clamp_min(1e-12)).sqrt()
    return float(prominence.max()) / _MIN_SPIKE_PROMINENCE


def detect_interference(readouts: Tensor, power: Tensor) -> float:
    """Return the severity of a zipper: a narrow peak in most of (coils, readout, some readouts)."""
    length = readouts.shape[1]
    if length <= 4 * _INTERFERENCE_NEIGHBOURS:
        return 0
    window = functional.normalize(torch.hann_window(length), dim=0)[:, None]
    spectra = torch.view_as_real(torch.fft.fft(readouts * window, dim=1))
    spectrum = spectra.square().sum(dim=0).sum(dim=2).median(dim=1).values
    padded = functional.pad(spectrum[None], (_INTERFERENCE_NEIGHBOURS,) * 2, mode="circular")[0]
    # The higher side is taken, so that the patient's outline against air is no peak.
    sides = padded.unfold(0, _INTERFERENCE_NEIGHBOURS, 1).median(dim=1).values
    surroundings = torch.maximum(sides[:length], sides[-length:])
    prominence = spectrum / surroundings.clamp_min(1e-12) / _MIN_INTERFERENCE_PROMINENCE
    strength = spectrum / (_MIN_INTERFERENCE_POWER * power.mean())
    return float(torch.minimum(prominence, strength).max())


def detect_skipped_samples(power: Tensor) -> float:
    """Return the severity of aliasing from zeros within the part of a grid that was reached.

    A partial echo, partial Fourier and an elliptical shutter leave zeros only around that part.
    """
    is_measured = power > 0
    rows, columns = (is_measured.any(dim=dim).nonzero()[:, 0] for dim in (1, 0))
    is_measured = is_measured[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    down, across = (torch.linspace(-1, 1, size) for size in is_measured.shape)
    is_inside = torch.hypot(down[:, None], across) < 1
    return (
        float((is_inside & ~is_measured).sum() / is_inside.sum().clamp_min(1))
        / _MAX_SKIPPED_SAMPLES
    )


def detect_gaps(trajectory: Tensor) -> float:
    """Return the severity of aliasing from the cells that (readout, shots, 2) passes by."""
    points = trajectory.flatten(0, 1)
    reach = points.abs().amax(dim=0).clamp_min(1)
    cells = points[(points / reach).norm(dim=1) <= 1].round()
    visited = len((cells[:, 0].double() * 2**20 + cells[:, 1]).unique())
    return (1 - visited / float(torch.pi * reach.prod())) / _MAX_UNVISITED_CELLS
