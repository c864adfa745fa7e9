"""Nerve stimulation as a differentiable function, for learning a trajectory within its limit."""

import scipy  # which loads each of its parts on first use
import torch
from torch import Tensor

from scantrial.protocol.safety.limits import SafetyLimits
from scantrial.protocol.safety.stimulation import squared_stimulation


def differentiable_stimulation_percent(
    hz_m: Tensor, limits: SafetyLimits, *, any_orientation: bool = True
) -> Tensor:
    """Return (points, shots) what `stimulation_percent` does, on the device of `hz_m`.

    Args:
        hz_m: (points, shots, 3) gradients on the logical axes, on the 10 us raster.
        limits: holds the scanner's SAFE parameters.
        any_orientation: as in `stimulation_percent`.
    """
    steps_hz_m = torch.diff(hz_m, dim=0, prepend=torch.zeros_like(hz_m[:1])).permute(2, 1, 0)
    squares = torch.stack(squared_stimulation(steps_hz_m, limits, _low_pass, any_orientation))
    # The floor keeps the square root's gradient finite where the coils are at rest.
    return squares.amax(dim=0).clamp_min(1e-12).sqrt().T


def _low_pass(values: Tensor, alpha: float) -> Tensor:
    """Convolve with the filter's impulse response, as torch has no recursive filter."""
    points = values.shape[-1]
    lags = torch.arange(points, dtype=values.dtype, device=values.device)
    length = scipy.fft.next_fast_len(2 * points, real=True)
    transfer = torch.fft.rfft(alpha * (1 - alpha) ** lags, length)
    return torch.fft.irfft(torch.fft.rfft(values, length) * transfer, length)[..., :points]
