"""3-D scans with a ky-kz mask, which joins all of a slab's slices and so is applied beforehand."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scantrial.data.loader import PreparedScan, load_measurement, load_source
from scantrial.data.scan import Scan
from scantrial.device import full_precision
from scantrial.physics.fourier import to_image, to_kspace
from scantrial.protocol.protocol import Protocol
from scantrial.recon.slabs import reconstruct_slab
from scantrial.simulation.forward import acquire_slices

_SLICES_PER_BATCH = 8
_ROUNDING_ERROR = 1e-5  # of a line's largest sample, in the partitions that were not measured


@torch.no_grad()
def scan_slab(prepared: PreparedScan, protocol: Protocol) -> Scan:
    """Return the one-coil scan of the images that a masked slab gives.

    A full scan is simulated, with one fixed draw of noise. A real short scan is only reconstructed.
    """
    if prepared.scan.simulated and not prepared.as_acquired:
        prepared = replace(prepared, scan=_with_one_phase(prepared.scan))
    # A prepared scan repeats a thick slice for each source slice in it, and one copy is enough.
    _, indices, copies = np.unique(prepared.scanner_slices, return_index=True, return_inverse=True)
    samples, cpu = [], torch.device("cpu")
    with full_precision(cpu):
        for batch in np.array_split(indices, -(-len(indices) // _SLICES_PER_BATCH)):
            slices = prepared.slices(batch.tolist())
            if prepared.as_acquired:
                measurement = load_measurement(slices, protocol.matrix, protocol.lines, None, cpu)
            else:
                measurement = acquire_slices(load_source(slices, protocol.matrix), protocol)
            samples.append(measurement.samples[:, 0, 0])
        kspace = to_kspace(torch.cat(samples), (0,))
        mask = _measured(kspace) if prepared.as_acquired else _stretched(protocol, len(indices))
        images = reconstruct_slab(kspace, protocol.masks[0], mask, protocol.matrix)
    finished = Scan.from_image(images.numpy()[copies], prepared.scan.affine)
    return replace(finished, acquired=np.ones(protocol.matrix[1], bool))


def _with_one_phase(scan: Scan) -> Scan:
    """Magnitude images get another phase in each slice, which would spread them over all of kz."""
    images = to_image(torch.from_numpy(scan.kspace.copy()))
    phase = images[len(images) // 2].sgn()
    return replace(scan, kspace=to_kspace(images.abs() * phase).numpy())


def _stretched(protocol: Protocol, slices: int) -> NDArray[np.bool_]:
    """Return the mask (lines, slices) for a scan with more slices or fewer than the protocol."""
    mask = protocol.slab_mask()
    partitions = (np.arange(slices) - slices // 2) * mask.shape[1] / slices + mask.shape[1] // 2
    return mask[:, partitions.round().astype(int).clip(0, mask.shape[1] - 1)]


def _measured(kspace: Tensor) -> NDArray[np.bool_]:
    """Return (lines, partitions) what a real scan holds. Turning it may have mirrored its mask."""
    peaks = kspace.abs().amax(dim=(1, 2))
    return (peaks > _ROUNDING_ERROR * peaks.amax(dim=0)).T.numpy()
