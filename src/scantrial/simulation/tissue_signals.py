"""Giving each tissue the signal that a sequence leaves it in each sample.

    s(n) = sum over tissues of signal(tissue, n) F[amount(tissue) x phase](k(n))

The water tissues' signals vary alike along a train, so a few mixes of them stand for all four, and
each mix costs one Fourier transform. Fat, at its own frequency, is one more.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scantrial.data.source import Source
from scantrial.device import to_device
from scantrial.physics.fourier import fourier_resample
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.signal_model import ShotSignals
from scantrial.protocol.tissues import FAT, TISSUES, WHITE

_TOLERANCE = 0.01  # of white matter's signal, for what the mixes leave out
_CENTRE_CYCLES = 8  # Errors count less beyond this distance from the centre, as the signal does.


class _Components(NamedTuple):
    """The signal of a tissue in a sample is the sum over components of `mixes` times `weights`.

    Attributes:
        mixes: real (components, tissues), the strongest first.
        weights: complex (passes, components, samples, shots). With lines, the shots are all of the
            matrix's, and both axes have DC first.
        white_gain: (shots,) the size of white matter's signal in each shot that is measured.
    """

    mixes: Tensor
    weights: Tensor
    white_gain: Tensor


def split_by_signal(
    source: Source, protocol: Protocol, shape: tuple[int, int]
) -> tuple[Tensor, Tensor | None]:
    """Return the images whose samples, times some weights, add up to the protocol's samples.

    With lines, the weights are a filter in k-space. That is applied here, which leaves one image.

    Args:
        shape: the matrix to give the images on.

    Returns:
        Complex (images, components, coils, rows, columns), and either (images, components,
        samples, shots) or None for one component with no weights.
    """
    if not protocol.signal_model:
        return source.coil_images(shape).flatten(0, 2)[:, None], None
    assert source.tissues is not None
    device, components = source.kspace.device, _components(protocol)
    amounts = (to_device(components.mixes, device) @ source.tissues.flatten(2))[:, :, None]
    amounts, phases = amounts.unflatten(3, source.matrix), _coil_phases(source)
    passes = [info.scanner_slice % len(components.weights) for info in source.slices]
    weights = to_device(components.weights, device)
    if protocol.trajectory:
        return fourier_resample(amounts * phases[:, None], shape), weights[passes]
    spectra = [  # One slice's components stay in the processor's cache, where a batch's do not.
        (torch.fft.fft2(amount * phase) * weights[index, :, None]).sum(dim=0)
        for amount, phase, index in zip(amounts, phases, passes, strict=True)
    ]
    return fourier_resample(torch.fft.ifft2(torch.stack(spectra)), shape)[:, None], None


def reference_images(source: Source, protocol: Protocol) -> Tensor:
    """Return magnitudes (slices, contrasts, frames, rows, columns) to judge a protocol's images by.

    They are the source's. Under a signal model they have its contrast, with none of its artefacts.
    """
    if not protocol.signal_model or protocol.partitions:
        return source.magnitudes()
    assert source.tissues is not None
    signals = to_device(_centre_signals(protocol), source.tissues.device)
    return torch.einsum("t,stxy->sxy", signals, source.tissues).abs()[:, None, None]


@lru_cache(maxsize=32)
def _centre_signals(protocol: Protocol) -> Tensor:
    assert protocol.signal_model is not None
    return torch.from_numpy(protocol.centre_signals() / protocol.signal_model.white_signal).float()


def white_matter_gain(protocol: Protocol, device: torch.device) -> Tensor:
    """Return (lines or shots,) white matter's signal in each, relative to that in the source."""
    return to_device(_components(protocol).white_gain, device)


def _coil_phases(source: Source) -> Tensor:
    """Return (slices, coils, rows, columns) the coil images over their root sum of squares."""
    images = source.coil_images()[:, 0, 0]
    if images.shape[1] == 1:
        return images.sgn()
    images = images / torch.view_as_real(images).abs().max().clamp_min(1e-30)
    return images / images.norm(dim=1, keepdim=True).clamp_min(1e-12)


@lru_cache(maxsize=32)
def _components(protocol: Protocol) -> _Components:
    assert protocol.signal_model is not None
    signals, coordinates = protocol.shot_signals(), protocol.coordinates()
    signals = signals._replace(amplitude=signals.amplitude / protocol.signal_model.white_signal)
    white_gain = np.abs(signals.at(signals.delay_s[None])[0, WHITE, 0])
    if not protocol.trajectory:
        signals = _on_every_line(signals, protocol)
        coordinates = protocol.with_masks([_every_line(protocol)]).coordinates()
    trains = protocol.schedule().trains
    from_echo_s = (np.arange(len(coordinates)) - trains.encodings.echo_sample) * trains.dwell_s
    time_s = signals.delay_s + np.outer(from_echo_s, np.where(signals.is_reversed, -1, 1))
    by_tissue = torch.from_numpy(signals.at(time_s)).to(torch.complex64)

    importance = 1 / (1 + np.linalg.norm(coordinates, axis=2) / _CENTRE_CYCLES)
    weighted = torch.view_as_real(by_tissue * torch.from_numpy(importance).float())
    weighted = weighted.transpose(0, 1).flatten(1)
    gram = (weighted @ weighted.T).double()
    powers, water_mixes = torch.linalg.eigh(gram[:FAT, :FAT])
    mixes = torch.block_diag(water_mixes.T.flip(0), torch.ones(1, 1)).float()
    is_needed = torch.cat([powers.flip(0), gram[FAT, FAT:]]) > _TOLERANCE**2 * gram[WHITE, WHITE]
    mixes = mixes[is_needed].view(-1, len(TISSUES))
    weights = torch.einsum("ct,ptns->pcns", mixes.to(by_tissue.dtype), by_tissue)
    if not protocol.trajectory:
        weights = torch.fft.ifftshift(weights, dim=(2, 3))
    return _Components(mixes, weights.contiguous(), torch.from_numpy(white_gain).float())


def _every_line(protocol: Protocol) -> np.ndarray:
    return np.arange(protocol.matrix[1]) - protocol.matrix[1] // 2


def _on_every_line(signals: ShotSignals, protocol: Protocol) -> ShotSignals:
    """Give each line that is skipped the signal of the nearest that is measured.

    Coils and off-resonance act after this filter, and mix a little of those into the measured ones.
    """
    lines, every_line = protocol.masks[0], _every_line(protocol)
    nearest = np.abs(every_line[:, None] - lines).argmin(axis=1)
    delay_s = np.interp(every_line, lines, signals.delay_s)
    return signals.of_shots(nearest)._replace(delay_s=delay_s)
