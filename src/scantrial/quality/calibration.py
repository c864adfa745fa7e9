"""Shifts heuristic scores so that what raters find just acceptable scores alike in any anatomy.

This is the calibration of Lei, Vasanawala and Pauly. Throughout, `scores` is (sets, 5), from the
noisiest version of each slice to the cleanest. `labels` holds each set's labels, one for each of
its raters: the least acceptable version, from 1 to 5, or 6 for none.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

DEFAULT_ETA = 0.85


def find_anchors(scores: Tensor, labels: Sequence[Sequence[int]]) -> Tensor:
    """Return (sets,) the score of each set's least acceptable version, averaged over its raters.

    A label of 6 stands for one more step beyond the last version, whose score is 2 y5 - y4.

    Args:
        scores: (sets, 5) heuristic scores.
        labels: each set's labels.
    """
    extended = torch.cat([scores, 2 * scores[:, -1:] - scores[:, -2:-1]], dim=1)
    return torch.stack(
        [
            set_scores[torch.tensor(set_labels) - 1].mean()
            for set_scores, set_labels in zip(extended, labels, strict=True)
        ]
    )


def calibrate(scores: Tensor, labels: Sequence[Sequence[int]], eta: float = DEFAULT_ETA) -> Tensor:
    """Return (sets, 5) the scores with each set shifted by eta (mean anchor - its anchor).

    Args:
        scores: (sets, 5) heuristic scores.
        labels: each set's labels.
        eta: the strength of calibration, from 0 (none) to 1 (all anchors become equal).

    Example:
        >>> scores = torch.tensor([[1.0, 2, 3, 4, 5], [1, 2, 3, 4, 5]])
        >>> calibrate(scores, [[2], [4]], eta=1)[:, 0]
        tensor([2., 0.])
    """
    anchors = find_anchors(scores, labels)
    return scores + eta * (anchors.mean() - anchors)[:, None]


def find_pass_mark(scores: Tensor, labels: Sequence[Sequence[int]]) -> float:
    """Return the score at which raters begin to accept an image.

    The versions are a step apart, so that limit lies on average half a step below the anchor.

    Args:
        scores: (sets, 5) heuristic scores.
        labels: each set's labels.
    """
    return float(find_anchors(scores, labels).mean() - scores.diff().mean() / 2)
