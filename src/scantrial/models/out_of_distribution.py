"""The out-of-distribution detector: whether a scan is like those that a reader was trained on.

A slice's embedding comes from the reader's first two stages, since later ones keep little but the
finding. It is compared with the training slices' by Mahalanobis distance (Lee et al. 2018).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_SHRINKAGE, _FOLDS = 0.01, 5
# In log distance: how far a scan's limit lies beyond the most distant held-out scans, and how far
# a single slice may lie beyond that limit.
_SCAN_MARGIN, _SLICE_MARGIN = 0.1, 0.7

Embeddings = Sequence[Sequence[Tensor]]  # by patient and scan, (slices, channels)


@dataclass(frozen=True)
class OutOfDistributionDetector:
    """A Gaussian of the training slices' embeddings.

    Attributes:
        mean: (channels,).
        whitening: (channels, channels).
        limit: for the median log distance of a scan's slices.
    """

    mean: Tensor
    whitening: Tensor
    limit: Tensor

    @classmethod
    def fit(cls, patients: Embeddings) -> Self:
        """The limit comes from how far patients lie from a Gaussian that left them out."""
        folds, held_out = min(_FOLDS, len(patients)), []
        for fold in range(folds):
            others = [scans for number, scans in enumerate(patients) if number % folds != fold]
            detector = cls._fit_gaussian(others)
            for scans in patients[fold::folds]:
                held_out += [detector.log_distance(embeddings).median() for embeddings in scans]
        distances = torch.stack(held_out)
        robust_sd = 1.4826 * (distances - distances.median()).abs().median()
        # A few scans do not show the tail, so it is at least a normal one, with room for doubt.
        normal_limit = distances.median() + (2.3 + 10 / len(distances)) * robust_sd
        limit = torch.maximum(normal_limit, distances.quantile(0.98) + _SCAN_MARGIN)
        detector = cls._fit_gaussian(patients)
        return cls(detector.mean, detector.whitening, limit)

    @classmethod
    def _fit_gaussian(cls, patients: Embeddings) -> Self:
        rows = torch.cat([embeddings for scans in patients for embeddings in scans]).double()
        centred = rows - rows.mean(dim=0)
        sd = centred.square().mean(dim=0).sqrt()
        sd = sd + 0.05 * sd.mean() + 1e-9  # A channel may be dead.
        values, vectors = torch.linalg.eigh((centred / sd).T @ (centred / sd) / len(rows))
        whitening = vectors / (len(values) * (values + _SHRINKAGE)).sqrt() / sd[:, None]
        return cls(rows.mean(dim=0).float(), whitening.float().contiguous(), torch.tensor(0.0))

    def log_distance(self, embeddings: Tensor) -> Tensor:
        """Return (slices,) the logarithm of each embedding's Mahalanobis distance."""
        return ((embeddings - self.mean) @ self.whitening).norm(dim=1).clamp_min(1e-9).log()

    def accepts(self, embeddings: Tensor, has_signal: Tensor) -> Tensor:
        """Return (slices,) which slices are in distribution: none, if their scan is not."""
        distances = self.log_distance(embeddings)
        if not has_signal.any() or not distances[has_signal].median() <= self.limit:
            return torch.zeros_like(has_signal)
        return has_signal & (distances <= self.limit + _SLICE_MARGIN)
