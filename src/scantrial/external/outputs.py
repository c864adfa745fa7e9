"""What a reader's output means: probabilities, a mask, a label map or logits."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from scantrial.base.errors import InputError
from scantrial.external.settings import Activation
from scantrial.external.volume import Voxels

_OVERSHOOT = 0.02  # beyond 0 and 1, which resampling or rounding may leave in a probability map


def activate(logits: Voxels, activation: Activation | None) -> Voxels:
    """Return probabilities. By default, one channel takes a sigmoid and several a softmax."""
    is_softmax = activation == "softmax" or (activation is None and len(logits) > 1)
    return special.softmax(logits, axis=0) if is_softmax else special.expit(logits)


def holds_logits(output: Voxels) -> bool:
    """Return whether an output can be neither probabilities nor a label map."""
    return not (_holds_labels(output) or _holds_probabilities(output))


def has_background(output: Voxels) -> bool:
    """Return whether the channels add up to 1 everywhere, so that the first is the background's."""
    return len(output) > 1 and np.allclose(output.sum(axis=0), 1, atol=_OVERSHOOT)


def probability_of(output: Voxels, labels: Sequence[int] = ()) -> Voxels:
    """Return (x, y, z): the probability that each voxel has one of some labels.

    Args:
        output: (channels, x, y, z). One channel is a label map, a mask or a probability map.
            Several are a probability for each label, counted from 0. If they add up to 1, the
            first is the background's.
        labels: those that count. By default, all but the background do.
    """
    if len(output) == 1 and _holds_labels(output):
        is_inside = np.isin(output[0], labels) if labels else output[0] > 0
        return is_inside.astype(np.float32)
    if not _holds_probabilities(output):
        raise InputError(
            f"its output runs from {output.min():.3g} to {output.max():.3g}, so it is neither "
            'probabilities nor labels. If it holds logits, add activation = "sigmoid" or "softmax".'
        )
    if len(output) == 1:
        if labels and 1 not in labels:
            raise InputError(
                f"it gave one probability map, which has no label {labels[0]}. Let it give a label "
                "map, or a channel for each label."
            )
        return output[0].clip(0, 1)
    if labels and max(labels) >= len(output):
        raise InputError(
            f"it gave {len(output)} channels, counted from 0, so none is label {max(labels)}. "
            "Correct the label."
        )
    if has_background(output):
        return output[list(labels) or slice(1, None)].sum(axis=0).clip(0, 1)
    return output[list(labels) or slice(None)].max(axis=0).clip(0, 1)


def _holds_labels(output: Voxels) -> bool:
    return bool(output.min() >= 0 and (output == output.round()).all())


def _holds_probabilities(output: Voxels) -> bool:
    return bool(output.min() >= -_OVERSHOOT and output.max() <= 1 + _OVERSHOOT)
