"""Outlines, slice labels and boxes, carried onto a scanner's coarser voxels."""

import numpy as np
from scipy import ndimage

from scantrial.data.cohort import Member
from scantrial.data.targets import Box, Segmentation, Value
from scantrial.simulation.image_formation import Stack


def _places(old: int, new: int) -> np.ndarray:
    """For each of `new` pixels, the nearest of `old` ones over the same field of view."""
    return np.rint((np.arange(new) - new // 2) * old / new + old // 2).clip(0, old - 1).astype(int)


def carried_outlines(outlines: Segmentation, stack: Stack, shape: tuple[int, int]) -> Segmentation:
    """Outlines on a coarser grid. A thick slice has every lesion that any slice in it has, and a
    lesion too small for the new pixels keeps one."""
    down, across = map(_places, outlines.shape[2:], shape)
    to_row, to_column = map(_places, shape, outlines.shape[2:])
    result = np.zeros((len(stack.centres), outlines.shape[1], *shape), np.int16)
    unknown = np.zeros(result.shape[:2], bool)
    for index, frame in np.ndindex(outlines.shape[:2]):
        plane, into = outlines[index, frame], result[stack.covering[index], frame]
        unknown[stack.covering[index], frame] |= plane.max() < 0
        if plane.max() > 0:
            np.maximum(into, plane[down][:, across], out=into)
            pieces, count = ndimage.label(plane > 0, np.ones((3, 3)))
            for lost in np.setdiff1d(np.arange(1, count + 1), pieces[down][:, across]):
                row, column = (own := np.argwhere(pieces == lost))[len(own) // 2]
                into[to_row[row], to_column[column]] = plane[row, column]
    result[unknown & ~result.any(axis=(2, 3))] = -1
    return result


def carried_values(values: list[Value], stack: Stack) -> dict[int, Value]:
    """A thick slice has the highest value within it. A nought beside an unknown is unknown."""
    merged = {}
    for thick in range(len(stack.centres)):
        own = [values[index] for index in np.flatnonzero(stack.covering == thick)]
        known = [value for value in own if value is not None]
        if any(isinstance(value, str) for value in known):
            merged[thick] = own[len(own) // 2]
        else:
            highest = max(known, default=None)
            merged[thick] = None if None in own and not highest else highest
    return merged


def carried_boxes(member: Member, stack: Stack, shape: tuple[int, int]) -> dict[str, list[Box]]:
    down, across = np.divide(shape, member.scan.image_shape)

    def moved(box: Box) -> Box:
        sizes = (max(round(box.height * down), 1), max(round(box.width * across), 1))
        return Box(
            int(stack.covering[box.slice]), round(box.top * down), round(box.left * across), *sizes
        )

    return {name: list(map(moved, boxes)) for name, boxes in member.boxes.items()}
