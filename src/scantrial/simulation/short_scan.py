"""Simulates the short scan that a scanner would record under a model's protocol."""

import numpy as np
from numpy.typing import NDArray

from scantrial.data.geometry import Affine
from scantrial.data.loader import PreparedScan
from scantrial.data.scan import Scan
from scantrial.protocol.protocol import Protocol
from scantrial.simulation.forward import measure_slices
from scantrial.simulation.image_formation import SliceStack
from scantrial.simulation.low_field import scanner_stack
from scantrial.simulation.preparation import prepare


def simulate_short_scan(scan: Scan, protocol: Protocol, *, as_acquired: bool = False) -> Scan:
    """Return what a protocol measures of a full scan, with the same noise as in `predict`."""
    prepared = prepare(scan, protocol, as_acquired)
    stack = scanner_stack(protocol, scan)
    # Where the scanner's slices are thicker than the scan's, a prepared scan repeats each.
    _, indices = np.unique(stack.covering, return_index=True)
    measured = np.array([_measure_slice(prepared, protocol, index) for index in indices.tolist()])

    # A model that reads frame 3 looks for it at index 3, so the frames before it hold copies.
    # The same goes for contrasts.
    names = tuple(contrast for contrast in protocol.contrasts if isinstance(contrast, str))
    contrasts = [
        names.index(contrast) if isinstance(contrast, str) else contrast or 0
        for contrast in protocol.contrasts
    ]
    frames = list(range(protocol.frames)) if protocol.is_cine else [protocol.frame or 0]
    kspace = np.tile(measured[:, :1, :1], (1, max(contrasts) + 1, max(frames) + 1, 1, 1, 1))
    kspace[:, np.array(contrasts)[:, None], frames] = measured

    if protocol.trajectory:
        coordinates = protocol.coordinates().astype(np.float32)
        trajectory = np.broadcast_to(coordinates, (*kspace.shape[:3], *coordinates.shape))
        acquired = np.zeros(kspace.shape[-1], bool)
    else:
        trajectory = None
        acquired = np.asarray(np.all(kspace.any(axis=(0, 3, 4)), axis=(0, 1)))
    return Scan(
        kspace,
        acquired,
        _short_scan_affine(prepared.scan, protocol, stack),
        prepared.scan.oriented,
        image_matrix=protocol.matrix,
        contrasts=names,
        trajectory=trajectory,
    )


def _measure_slice(prepared: PreparedScan, protocol: Protocol, index: int) -> NDArray[np.complex64]:
    """Return (contrasts, frames, coils, readout, lines or shots), with skipped lines as zeros."""
    measurement, has_signal = measure_slices(prepared.slices([index]), protocol)
    samples = measurement.samples[0].cpu().numpy()
    if not has_signal:  # With the simulated noise, an empty slice would seem to hold something.
        samples = np.zeros_like(samples)
    if protocol.trajectory:
        return samples
    line_count = protocol.matrix[1]
    kspace = np.zeros((*samples.shape[:-1], line_count), np.complex64)
    for image, mask in zip(np.ndindex(samples.shape[:2]), protocol.masks, strict=True):
        kspace[image][..., mask + line_count // 2] = samples[image][..., : len(mask)]
    return kspace


def _short_scan_affine(source: Scan, protocol: Protocol, stack: SliceStack) -> Affine | None:
    """Return the affine of the protocol's matrix and the scanner's slices, on the same centre."""
    if source.affine is None:
        return None
    pixel_ratio = np.divide(source.matrix, protocol.matrix)
    origin = np.array(source.image_shape) // 2 - pixel_ratio * (np.array(protocol.matrix) // 2)
    to_source_voxels = np.diag([*pixel_ratio, stack.spacing_mm / stack.source_mm, 1])
    to_source_voxels[:3, 3] = *origin, stack.centres[0]
    return source.affine @ to_source_voxels
