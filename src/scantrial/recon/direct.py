"""Reconstructions that solve nothing: unmeasured samples count as zero."""

import numpy as np
import torch
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.data.scan import Scan
from scantrial.physics.espirit import espirit


def coil_maps(scan: Scan) -> NDArray[np.complex64]:
    """ESPIRiT maps (slices, coils, rows, columns), from the first contrast's mean over frames."""
    if scan.trajectory is not None:
        raise InputError("coil maps need a Cartesian scan. Use the method 'rss'.")
    maps = np.zeros((scan.slices, scan.coils, *scan.image_shape), np.complex64)
    for frames, into in zip(scan.kspace[:, 0], maps, strict=True):
        if frames.any():
            mean = frames.sum(axis=0) / np.maximum(frames.any(axis=1).sum(axis=0), 1).astype("f4")
            into[:] = scan.cropped(espirit(torch.from_numpy(mean))).numpy()
    return maps


def combined_by_maps(scan: Scan, maps: NDArray[np.complex64]) -> NDArray[np.float32]:
    """The magnitude (slices, contrasts, frames, rows, columns) of the matched coil combination."""
    images = [scan.coil_images(index).numpy() * own.conj() for index, own in enumerate(maps)]
    return np.abs([image.sum(axis=-3) for image in images])
