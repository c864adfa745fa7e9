"""Resamples segmentations, slice labels and boxes onto a simulated scanner's coarser voxels."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

from scantrial.data.cohort import Member
from scantrial.data.targets import Box, Segmentation, Value
from scantrial.physics.resampling import Matrix, apply_along_axes
from scantrial.simulation.image_formation import SliceStack

_UNKNOWN = -1  # fills a slice that nobody has segmented


def resample_segmentation(
    segmentation: Segmentation, stack: SliceStack, shape: tuple[int, int]
) -> Segmentation:
    """Return (thick slices, frames, *shape) from (slices, frames, rows, columns).

    Each label keeps its volume to the nearest new voxel, and takes the voxels that it fills most.
    Each lesion, and each thick slice that the label reaches, keeps at least one voxel, in place of
    the label's least filled. A thick slice with no label is unknown if any slice within it is.
    """
    slices, frames, *source_shape = segmentation.shape
    overlaps = [_overlaps(stack.centres, slices)]
    for source_size, size in zip(source_shape, shape, strict=True):
        centres = (np.arange(size) - size // 2) * source_size / size + source_size // 2
        overlaps.append(_overlaps(centres, source_size))
    voxel_ratio = stack.spacing_mm / stack.source_mm * math.prod(source_shape) / math.prod(shape)
    volumes = [_resample_volume(segmentation[:, n], overlaps, voxel_ratio) for n in range(frames)]
    resampled = np.stack(volumes, axis=1)

    has_unknown = np.zeros(resampled.shape[:2], bool)
    np.logical_or.at(has_unknown, stack.covering, segmentation.max(axis=(2, 3)) < 0)
    resampled[has_unknown & ~resampled.any(axis=(2, 3))] = _UNKNOWN
    return resampled


def _overlaps(centres: NDArray[np.float64], source_size: int) -> Matrix:
    """Return (new voxels, source_size) the part of each source voxel in each new one, on one axis.

    Args:
        centres: (new voxels,) in units of source voxels. The outermost take all that lies beyond.
    """
    borders = np.concatenate([[-np.inf], (centres[1:] + centres[:-1]) / 2, [np.inf]])
    return np.diff((borders[:, None] - np.arange(source_size) + 0.5).clip(0, 1), axis=0)


def _resample_volume(
    volume: Segmentation, overlaps: list[Matrix], voxel_ratio: float
) -> Segmentation:
    """Resample the labels of (slices, rows, columns), from the smallest label to the largest.

    Args:
        overlaps: those of each axis, from `_overlaps`.
        voxel_ratio: the volume of a new voxel over that of a source voxel.
    """
    resampled = np.zeros([len(overlap) for overlap in overlaps], np.int16)
    undecided = np.ones(resampled.shape, np.float32)  # the part that no earlier label fills
    labels, counts = np.unique(volume[volume > 0], return_counts=True)
    for count, label in sorted(zip(counts, labels, strict=True)):
        is_label = volume == label
        filled = apply_along_axes(torch.from_numpy(is_label).float(), *overlaps).numpy()
        filled /= voxel_ratio
        # A voxel that a neighbouring label did not take is this one's, and not a hole between them.
        priority = np.where(resampled == 0, filled / undecided.clip(1e-3), 0)
        cores = _find_cores(is_label, priority, overlaps)
        cores = cores[resampled.flat[cores] == 0]
        priority.flat[cores] = np.inf
        candidates = np.flatnonzero(priority)
        ranked = candidates[np.argsort(-priority.flat[candidates], kind="stable")]
        resampled.flat[ranked[: max(round(count / voxel_ratio), len(cores))]] = label
        undecided -= filled
    return resampled


def _find_cores(
    is_label: NDArray[np.bool_], priority: NDArray[np.float32], overlaps: list[Matrix]
) -> NDArray[np.int64]:
    """Return the flat index of the new voxel of highest priority in each lesion and thick slice."""
    lesions, _ = ndimage.label(is_label, structure=np.ones((3, 3, 3)))
    positions = zip(overlaps, is_label.nonzero(), strict=True)
    new_positions = [overlap.argmax(axis=0)[position] for overlap, position in positions]
    voxels = np.ravel_multi_index(new_positions, priority.shape)
    order = np.argsort(-priority.flat[voxels], kind="stable")
    groupings = lesions[is_label], new_positions[0]
    firsts = [np.unique(groups[order], return_index=True)[1] for groups in groupings]
    return np.unique(voxels[order][np.concatenate(firsts)])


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
