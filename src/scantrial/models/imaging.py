"""A whole scan's images under a protocol, for whatever cannot work on a batch of slices."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from scantrial.data.loader import PreparedScan
from scantrial.data.scan import Scan
from scantrial.external.program import is_command
from scantrial.external.volume import Volume
from scantrial.protocol.protocol import Protocol
from scantrial.recon.base import Reconstruction
from scantrial.recon.external import ExternalReconstruction
from scantrial.recon.zero_filled import ZeroFilled
from scantrial.simulation.forward import measure_slices
from scantrial.simulation.grids import to_scan_grid
from scantrial.simulation.volumes import to_protocol_images, to_scan_images, to_volumes

_IMAGES_PER_BATCH = 8


def batches_of(
    prepared: PreparedScan, indices: Sequence[int] | None, protocol: Protocol
) -> list[list[int]]:
    """Divide some slices of a scan, or all of them, into batches."""
    indices = range(prepared.scan.slices) if indices is None else indices
    size = max(_IMAGES_PER_BATCH // protocol.frames, 1)
    return [list(indices[start : start + size]) for start in range(0, len(indices), size)]


@torch.no_grad()
def reconstruct_slices(
    method: Reconstruction | None,
    prepared: PreparedScan,
    protocol: Protocol,
    indices: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """Measure and reconstruct some slices, or all. Without a method, they are zero-filled.

    Returns:
        Magnitudes (slices, contrasts, frames, *matrix), and (slices,) which hold signal. Both are
        on the CPU.
    """
    if isinstance(method, ExternalReconstruction):
        images, has_signal = _reconstruct_externally(method, prepared, protocol)
        chosen = slice(None) if indices is None else list(indices)
        return images[chosen], has_signal[chosen]
    batches = []
    for batch in batches_of(prepared, indices, protocol):
        measurement, has_signal = measure_slices(prepared.slices(batch), protocol)
        batches.append(((method or ZeroFilled()).images(measurement).abs().cpu(), has_signal.cpu()))
    images, has_signal = map(torch.cat, zip(*batches, strict=True))
    return images, has_signal


def reconstruct_volumes(
    method: Reconstruction | None, prepared: PreparedScan, protocol: Protocol, scan: Scan
) -> tuple[list[Volume], Tensor]:
    """Return each frame's volume, on a scan's grid and in its units, and (slices,) has_signal."""
    images, has_signal = reconstruct_slices(method, prepared, protocol)
    return to_volumes(to_scan_images(images, protocol, scan), scan), has_signal


def prefetching_images(
    method: Reconstruction | None, scans: Iterable[PreparedScan], protocols: Sequence[Protocol]
) -> AbstractContextManager[None]:
    """Have a reconstruction that is a command make all these images in one call, for a block."""
    if not (isinstance(method, ExternalReconstruction) and is_command(method.settings)):
        return nullcontext()
    return method.cache.prefetching(
        volume
        for prepared in scans
        for protocol in protocols
        for volume in _zero_filled_volumes(prepared, protocol)[0]
    )


def _zero_filled_volumes(prepared: PreparedScan, protocol: Protocol) -> tuple[list[Volume], Tensor]:
    """Return what an external reconstruction gets. A low-field scanner's are on its own grid."""
    images, has_signal = reconstruct_slices(None, prepared, protocol)
    on_grid = to_scan_grid(images, protocol, prepared.scan).numpy()
    return to_volumes(on_grid, prepared.scan), has_signal


def _reconstruct_externally(
    method: ExternalReconstruction, prepared: PreparedScan, protocol: Protocol
) -> tuple[Tensor, Tensor]:
    if method.settings.input == "measurement":
        measurement, has_signal = measure_slices(prepared.slices(), protocol)
        return method.from_samples(measurement), has_signal.cpu()
    volumes, has_signal = _zero_filled_volumes(prepared, protocol)
    return to_protocol_images(method.from_volumes(volumes), protocol, prepared.scan), has_signal
