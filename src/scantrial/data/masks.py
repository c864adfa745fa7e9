"""Turning the values in a mask's file into labels, without losing a lesion to rounding."""

from typing import Any

import numpy as np
import scipy  # which loads each of its parts on first use
from numpy.typing import NDArray

from scantrial.base.errors import InputError

_ROUNDING_ERROR = 1e-4  # what scaled integers and resampling leave in place of 0
_MAX_LABELS = 16
_FAINT_PROBABILITY = 0.1
_EDGE_PIXELS = 2
_MAX_LESION_FRACTION = 0.05  # of a probability map's voxels
_REMEDY = "Threshold it, and save it with 0 for background and whole numbers from 1 for labels."


def to_labels(volume: NDArray[Any]) -> NDArray[np.int16]:
    """Return a mask's labels, or refuse it if its foreground is in doubt.

    A mask of 0 and one other value is binary, however small that value. In any other, values round
    to the nearest label, and those that round to 0 must be faint or at the foreground's edge.

    Args:
        volume: (rows, columns, slices, frames) as stored.
    """
    values = np.unique(volume[volume != 0])
    has_grey_levels = len(values) > 64 and values.max() > 1 and volume.mean() > 4
    if np.iscomplexobj(volume) or has_grey_levels:
        raise InputError("it looks like an image, not a mask. Are the two columns swapped?")
    values = values[np.abs(values.astype(float)) > _ROUNDING_ERROR]
    if len(values) and (values[0] <= -0.5 or values[-1] < 0):
        raise InputError(
            f"it has negative values, down to {values[0]:g}, which could mean a lesion, background "
            f"or unknown. {_REMEDY}"
        )
    if not len(values) or values[0] > 0.5:
        return _round_to_labels(volume)
    if len(values) == 1 and (volume <= _ROUNDING_ERROR).any():
        return (volume > _ROUNDING_ERROR).astype(np.int16)
    labels = _round_to_labels(volume)
    are_scaled_labels = len(values) <= _MAX_LABELS
    is_doubtful = volume > (_ROUNDING_ERROR if are_scaled_labels else _FAINT_PROBABILITY)
    width = 2 * _EDGE_PIXELS + 1
    is_near_foreground = scipy.ndimage.maximum_filter(labels > 0, (width, width, 1, 1))
    if not labels.any() or (is_doubtful & ~is_near_foreground).any():
        raise InputError(
            "it has regions with values of 0.5 or less, which could be lesions or background "
            f"(probabilities, or labels divided by 255?). {_REMEDY}"
        )
    return labels


def looks_like_mask(volume: NDArray[Any]) -> bool:
    """Return whether values (x, y, ...) are labels or sparse probabilities, and no MR image."""
    if np.iscomplexobj(volume):
        return False
    is_foreground = volume != 0
    # Neighbours within a label are equal, and those of an image, which has noise, hardly ever.
    repeats = np.count_nonzero((volume[1:] == volume[:-1]) & is_foreground[1:])
    if 2 * repeats >= np.count_nonzero(is_foreground):
        return True
    is_probability = _FAINT_PROBABILITY < volume.max() <= 1
    if is_probability and np.mean(volume > _FAINT_PROBABILITY) < _MAX_LESION_FRACTION:
        return True
    return len(np.unique(volume[is_foreground])) <= _MAX_LABELS


def _round_to_labels(volume: NDArray[Any]) -> NDArray[np.int16]:
    return np.rint(volume.astype(np.float32)).clip(0, 32767).astype(np.int16)
