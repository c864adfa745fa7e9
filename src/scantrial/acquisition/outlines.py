"""Outlines between a source's grid and an acquisition's, in space and in time."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from scantrial.acquisition.matching import nearest_frames
from scantrial.acquisition.protocol import Acquisition
from scantrial.data.scan import Scan
from scantrial.data.targets import Segmentation


def outlined_frames(acquisition: Acquisition, source: Scan, outlines: Segmentation) -> Segmentation:
    """The frames of a source's outlines that a reader answers for: a cine's all, or else its one.

    A single outline of a cine says nothing of which frame it is for, so all are then unknown.
    """
    if not acquisition.cine:
        frame = min(acquisition.volume(source)[1], outlines.shape[1] - 1)
        return outlines[:, frame : frame + 1]
    if outlines.shape[1] == source.frames:
        return outlines
    return np.full((source.slices, source.frames, *source.image_shape), -1, np.int16)


def from_source(
    acquisition: Acquisition, source: Scan, outlines: Segmentation, drawn: NDArray[np.bool_]
) -> tuple[Segmentation, NDArray[np.int64]]:
    """`outlined_frames` on the acquisition's grid, and which of them each of its frames is.

    `drawn` (frames,) says which have outlines. Oversampling, which nobody outlined, is -1.
    """
    chosen = nearest_frames(acquisition.phases or 1, len(drawn))
    # A frame shows the source's nearest. If that has no outline, another that maps to it serves.
    for frame, own in enumerate(nearest_frames(len(drawn), len(chosen))):
        chosen[own] = frame if drawn[frame] and not drawn[chosen[own]] else chosen[own]
    outlines = outlines[:, chosen]
    whole = source.image_shape if acquisition.scanner.remakes_images else source.matrix
    for axis, length, wanted in zip((2, 3), whole, acquisition.matrix, strict=True):
        if outlines.shape[axis] == length == wanted:
            continue
        places = np.rint((np.arange(wanted) - wanted // 2) * length / wanted).astype(int)
        places = places + length // 2 - (length - outlines.shape[axis]) // 2
        outside = (places < 0) | (places >= outlines.shape[axis])
        outlines = outlines.take(places, axis, mode="clip")
        outlines.swapaxes(0, axis)[outside] = -1
    return outlines, chosen


def to_source(acquisition: Acquisition, source: Scan, chances: Tensor) -> Segmentation:
    """The likeliest class of each source voxel, from (slices, frames, classes, rows, columns)."""
    classes = acquisition.on_grid_of(source, chances).max(dim=2).indices.short().cpu().numpy()
    if acquisition.phases:
        return classes[:, nearest_frames(source.frames, acquisition.phases)]
    return classes
