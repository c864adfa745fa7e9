"""Moving images and label maps between a scan's grid and a protocol's, in space and in time."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from scantrial.data.scan import Scan
from scantrial.data.targets import Segmentation
from scantrial.physics.fourier import fourier_resample
from scantrial.protocol.compatibility import locate_images, nearest_frames
from scantrial.protocol.protocol import Protocol

Structures = Sequence[Sequence[int]]  # for each class but the background, its labels


def to_scan_grid(images: Tensor, protocol: Protocol, scan: Scan) -> Tensor:
    """Return magnitudes (..., *protocol.matrix) on the grid of the scan's own image."""
    if protocol.scanner.simulates_low_field:  # Low-field simulation has left out any oversampling.
        return fourier_resample(images, scan.image_shape).abs()
    return scan.cropped(fourier_resample(images, scan.matrix).abs())


def to_protocol_pixels(images: Tensor, protocol: Protocol, scan: Scan) -> Tensor:
    """Return magnitudes from `to_scan_grid` at the protocol's pixel size, without oversampling."""
    if protocol.scanner.simulates_low_field:
        return fourier_resample(images, protocol.matrix).abs()
    rows, columns = np.multiply(scan.image_shape, protocol.matrix) // scan.matrix
    return fourier_resample(images, (int(rows), int(columns))).abs()


def class_map(
    segmentation: Segmentation | None, structures: Structures, protocol: Protocol, scan: Scan
) -> Segmentation:
    """Return (slices, frames, rows, columns) classes on the scan's grid, with -1 where unknown.

    The frames are those that a reader answers for: all of a cine's, or else the one that it reads.
    A single segmentation of a cine does not say which frame it is of, so all are then unknown.
    """
    frames = scan.frames if protocol.is_cine else 1
    if segmentation is None or (protocol.is_cine and segmentation.shape[1] != frames):
        return np.full((scan.slices, frames, *scan.image_shape), -1, np.int16)
    if not protocol.is_cine:
        frame = min(locate_images(protocol, scan)[1][0], segmentation.shape[1] - 1)
        segmentation = segmentation[:, frame : frame + 1]
    classes = np.minimum(segmentation, 0)
    for number, labels in enumerate(structures, start=1):
        classes[np.isin(segmentation, labels)] = number
    return classes


def undrawn_structures(
    classes: Segmentation, structure_count: int, protocol: Protocol
) -> NDArray[np.bool_]:
    """Return (frames, structures): those that nobody drew, given a whole scan's `class_map`.

    A cine's structures are always there, so one that no slice of a frame shows was not drawn on
    it. In a still image it is absent, as a lesion may be.
    """
    numbers = range(1, structure_count + 1)
    is_shown = np.stack([(classes == number).any(axis=(0, 2, 3)) for number in numbers], axis=1)
    return ~is_shown & protocol.is_cine


def labelled_frames(protocol: Protocol, is_drawn: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return, for each of the protocol's frames, the frame of a `class_map` that labels it.

    That is the nearest. If it was not drawn, another that is nearest to the same frame serves.
    """
    chosen = nearest_frames(protocol.frames, len(is_drawn))
    for frame, nearest in enumerate(nearest_frames(len(is_drawn), protocol.frames)):
        if is_drawn[frame] and not is_drawn[chosen[nearest]]:
            chosen[nearest] = frame
    return chosen


def classes_on_matrix(classes: Segmentation, protocol: Protocol, scan: Scan) -> Segmentation:
    """Resample classes (..., rows, columns) to the protocol's matrix. Oversampling is unknown."""
    full_shape = scan.image_shape if protocol.scanner.simulates_low_field else scan.matrix
    for axis, full_length, length in zip((-2, -1), full_shape, protocol.matrix, strict=True):
        if classes.shape[axis] == full_length == length:
            continue
        pixels = np.rint((np.arange(length) - length // 2) * full_length / length).astype(int)
        pixels += full_length // 2 - (full_length - classes.shape[axis]) // 2
        is_outside = (pixels < 0) | (pixels >= classes.shape[axis])
        classes = classes.take(pixels, axis, mode="clip")
        classes.swapaxes(0, axis)[is_outside] = -1
    return classes


def likeliest_classes(probabilities: Tensor, protocol: Protocol, scan: Scan) -> Segmentation:
    """Return a `class_map`, from probabilities (slices, frames, classes, *protocol.matrix)."""
    on_scan_grid = to_scan_grid(probabilities, protocol, scan)
    classes = on_scan_grid.max(dim=2).indices.short().cpu().numpy()
    return classes[:, nearest_frames(scan.frames, protocol.frames)] if protocol.is_cine else classes
