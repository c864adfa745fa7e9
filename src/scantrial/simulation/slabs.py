"""3-D scans with a ky-kz mask, which joins all of a slab's slices and so is applied beforehand."""

from dataclasses import replace

import numpy as np
import torch

from scantrial.data.loader import PreparedScan, load_measurement, load_source
from scantrial.data.scan import Scan
from scantrial.device import full_precision
from scantrial.protocol.protocol import Protocol
from scantrial.recon.slabs import reconstruct_slab
from scantrial.simulation.forward import acquire_slices

_SLICES_PER_BATCH = 8


@torch.no_grad()
def scan_slab(prepared: PreparedScan, protocol: Protocol) -> Scan:
    """Return the one-coil scan of the images that a masked slab gives.

    A full scan is simulated, with one fixed draw of noise. A real short scan is only reconstructed.
    """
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
        # A scan with more slices or fewer than the protocol's gets its mask stretched to them.
        count, mask = len(indices), protocol.slab_mask()
        stretched = (np.arange(count) - count // 2) * mask.shape[1] / count + mask.shape[1] // 2
        mask = mask[:, stretched.round().astype(int).clip(0, mask.shape[1] - 1)]
        images = reconstruct_slab(torch.cat(samples), protocol.masks[0], mask, protocol.matrix)
    finished = Scan.from_image(images.numpy()[copies], prepared.scan.affine)
    return replace(finished, acquired=np.ones(protocol.matrix[1], bool))
