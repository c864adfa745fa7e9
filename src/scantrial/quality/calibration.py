"""Moving heuristic scores so that what raters find just acceptable scores alike."""

from collections.abc import Sequence

import torch
from torch import Tensor

ETA = 0.85


def anchors(scores: Tensor, labels: Sequence[Sequence[int]]) -> Tensor:
    """(sets,) the score of each set's least acceptable version, as a mean over its raters.

    `scores` is (sets, 5). A label of 6 stands for one more step beyond the last version.
    """
    extended = torch.cat([scores, 2 * scores[:, -1:] - scores[:, -2:-1]], dim=1)
    pairs = zip(extended, labels, strict=True)
    return torch.stack([own[torch.tensor(given) - 1].mean() for own, given in pairs])


def calibrated(scores: Tensor, labels: Sequence[Sequence[int]], eta: float = ETA) -> Tensor:
    """Each set shifted a share `eta` of the way from its anchor to the anchors' mean."""
    own = anchors(scores, labels)
    return scores + eta * (own.mean() - own)[:, None]
