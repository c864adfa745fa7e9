"""Resamples segmentations, slice labels and boxes onto a simulated scanner's coarser voxels."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from scantrial.data.cohort import Member
from scantrial.data.targets import Box, Segmentation, Value
from scantrial.simulation.image_formation import SliceStack

_UNKNOWN = -1  # fills a slice that nobody has segmented


def resample_segmentation(
    segmentation: Segmentation, stack: SliceStack, shape: tuple[int, int]
) -> Segmentation:
    """Return (thick slices, frames, *shape) from (slices, frames, rows, columns).

    No lesion is lost: a thick slice has those of every slice within it. If it has none, and any
    slice within it is unknown, then it is unknown too.
    """
    resampled = np.zeros((len(stack.centres), segmentation.shape[1], *shape), np.int16)
    has_unknown = np.zeros(resampled.shape[:2], bool)
    thick_slices = stack.covering
    for index, frame in np.ndindex(segmentation.shape[:2]):
        plane, destination = segmentation[index, frame], (thick_slices[index], frame)
        if plane.max() < 0:
            has_unknown[destination] = True
        elif plane.max() > 0:
            _paint_plane(plane, resampled[destination])
    resampled[has_unknown & ~resampled.any(axis=(2, 3))] = _UNKNOWN
    return resampled


def _paint_plane(plane: Segmentation, canvas: Segmentation) -> None:
    """Add a slice's labels to a coarser one. A lesion between the new pixels still gets one."""
    nearest = np.ix_(*map(_nearest_indices, plane.shape, canvas.shape))
    np.maximum(canvas, plane[nearest], out=canvas)
    canvas_rows, canvas_columns = map(_nearest_indices, canvas.shape, plane.shape)
    lesions, count = ndimage.label(plane > 0, structure=np.ones((3, 3)))
    for missed in np.setdiff1d(np.arange(1, count + 1), lesions[nearest]):
        pixels = np.argwhere(lesions == missed)
        row, column = pixels[len(pixels) // 2]
        canvas[canvas_rows[row], canvas_columns[column]] = plane[row, column]


def _nearest_indices(source_size: int, size: int) -> NDArray[np.int64]:
    """Return (size,) the nearest source pixel to each pixel over the same field of view."""
    positions = (np.arange(size) - size // 2) * source_size / size + source_size // 2
    return np.rint(positions).clip(0, source_size - 1).astype(int)


def resample_slice_labels(labels: list[Value], stack: SliceStack) -> dict[int, Value]:
    """Return each thick slice's label, from one label for each source slice."""
    return {
        thick: _merge_labels([labels[index] for index in np.flatnonzero(stack.covering == thick)])
        for thick in range(len(stack.centres))
    }


def _merge_labels(labels: list[Value]) -> Value:
    """Return the highest number, or the middle slice's class. Zero beside unknown is unknown."""
    known = [label for label in labels if label is not None]
    if any(isinstance(label, str) for label in known):
        return labels[len(labels) // 2]
    highest = max(known, default=None)
    return None if None in labels and not highest else highest


def resample_boxes(
    member: Member, stack: SliceStack, shape: tuple[int, int]
) -> dict[str, list[Box]]:
    """Return a scan's boxes by target, each at least one pixel high and wide."""
    row_scale, column_scale = np.divide(shape, member.scan.image_shape)

    def resample(box: Box) -> Box:
        return Box(
            slice=int(stack.covering[box.slice]),
            top=round(box.top * row_scale),
            left=round(box.left * column_scale),
            height=max(round(box.height * row_scale), 1),
            width=max(round(box.width * column_scale), 1),
        )

    return {target: [resample(box) for box in boxes] for target, boxes in member.boxes.items()}
