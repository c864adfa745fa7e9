"""Whether a scan is like those that a reader was trained on.

A slice is described by the mean of every channel at the network's first two stages (later ones
keep little but the finding), and by a coarse map of where the first is active. Its strangeness is
the Mahalanobis distance of that from the training slices (Lee et al. 2018).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_SHRINKAGE, _FOLDS = 0.01, 5
# A scan's limit lies this far, in nepers of distance, beyond the strangest held-out scans. A single
# slice may be stranger still.
_BEYOND, _FOR_A_SLICE = 0.1, 0.7


@dataclass(frozen=True)
class Familiarity:
    """`whitening` is (channels, channels), and `limit` is for the median strangeness of a scan."""

    mean: Tensor
    whitening: Tensor
    limit: Tensor

    @classmethod
    def of(cls, patients: Sequence[Sequence[Tensor]]) -> Self:
        """From descriptions (slices, channels) of each patient's scans. The limit comes from how
        strange patients look to a fit that left them out."""
        folds, held_out = min(_FOLDS, len(patients)), []
        for fold in range(folds):
            rest = cls._fit([own for i, own in enumerate(patients) if i % folds != fold])
            held_out += [rest.strangeness(s).median() for own in patients[fold::folds] for s in own]
        values = torch.stack(held_out)
        spread = 1.4826 * (values - values.median()).abs().median()
        # A few scans do not show the tail, so it is at least a normal one, with room for doubt.
        normal = values.median() + (2.3 + 10 / len(values)) * spread
        limit = torch.maximum(normal, values.quantile(0.98) + _BEYOND)
        whole = cls._fit(patients)
        return cls(whole.mean, whole.whitening, limit)

    @classmethod
    def _fit(cls, patients: Sequence[Sequence[Tensor]]) -> Self:
        rows = torch.cat([scan for own in patients for scan in own]).double()
        centred = rows - rows.mean(dim=0)
        spread = centred.square().mean(dim=0).sqrt()
        spread = spread + 0.05 * spread.mean() + 1e-9  # a channel may be dead
        values, vectors = torch.linalg.eigh((centred / spread).T @ (centred / spread) / len(rows))
        whitening = vectors / (len(values) * (values + _SHRINKAGE)).sqrt() / spread[:, None]
        return cls(rows.mean(dim=0).float(), whitening.float().contiguous(), torch.tensor(0.0))

    def strangeness(self, descriptions: Tensor) -> Tensor:
        """(slices,) the logarithm of the distance."""
        return ((descriptions - self.mean) @ self.whitening).norm(dim=1).clamp_min(1e-9).log()

    def accepts(self, descriptions: Tensor, has_signal: Tensor) -> Tensor:
        """(slices,) which of one scan's slices can be assessed: none, if the scan is strange."""
        strangeness = self.strangeness(descriptions)
        if not has_signal.any() or not strangeness[has_signal].median() <= self.limit:
            return torch.zeros_like(has_signal)
        return has_signal & (strangeness <= self.limit + _FOR_A_SLICE)
