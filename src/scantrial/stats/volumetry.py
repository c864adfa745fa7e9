"""A patient's targets from the volumes of their outlined structures, by small linear models."""

from typing import Self

import numpy as np
import scipy  # which loads each of its parts on first use
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy import special

Floats = NDArray[np.float64]
_MOST_TERMS, _WORTH_A_TERM = 4, 0.9
_PROBIT_TO_LOGIT = 1.7


def sizes_of(volumes_ml: Floats) -> Floats:
    """(5 x structures,) from (frames, structures): the most and the least of each, their
    logarithms, and the least over the most, which is 1 minus the ejection fraction."""
    most, least = volumes_ml.max(axis=0), volumes_ml.min(axis=0)
    return np.concatenate([most, least, np.log1p(most), np.log1p(least), least / (most + 1e-9)])


class FromVolumes(BaseModel):
    """A row of `weights` for each logit or number, with its offset last.

    With `positive`, the rows are classes, and those flagged make one binary finding.
    """

    weights: list[list[float]]
    positive: list[bool] | None = None

    def __call__(self, sizes: Floats) -> Floats:
        values = np.array(self.weights) @ np.append(sizes, 1)
        if self.positive is None:
            return values
        flags = np.array(self.positive)
        return special.logsumexp(values[flags], keepdims=True) - special.logsumexp(values[~flags])

    @classmethod
    def of_number(cls, sizes: Floats, values: Floats) -> Self:
        """Least squares on those few `sizes` (patients, sizes) that predict left-out patients."""
        return cls(weights=[_selected(sizes, values)[0].tolist()])

    @classmethod
    def of_cut(cls, sizes: Floats, values: Floats, cut: float, above: bool) -> Self:
        """The log odds that the number lies beyond a cut, given the error of its estimate."""
        weights, error = _selected(sizes, values - cut)
        slope = _PROBIT_TO_LOGIT / max(error, 1e-3 * values.std(), 1e-12)
        return cls(weights=[((slope if above else -slope) * weights).tolist()])

    @classmethod
    def of_classes(cls, sizes: Floats, codes: NDArray[np.int64], count: int) -> Self:
        """Multinomial logistic regression, with a unit normal prior on standardised weights."""
        mean, sd = sizes.mean(axis=0), sizes.std(axis=0) + 1e-6
        design, true = (
            np.column_stack([(sizes - mean) / sd, np.ones(len(sizes))]),
            np.eye(count)[codes],
        )

        def loss(flat: Floats) -> tuple[float, Floats]:
            logs = special.log_softmax(design @ flat.reshape(count, -1).T, axis=1)
            slope = (np.exp(logs) - true).T @ design
            return flat @ flat / 2 - (true * logs).sum(), slope.ravel() + flat

        start = np.zeros(count * design.shape[1])
        weights = scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B").x.reshape(
            count, -1
        )
        slopes = weights[:, :-1] / sd
        return cls(weights=np.column_stack([slopes, weights[:, -1] - slopes @ mean]).tolist())


def _selected(sizes: Floats, values: Floats) -> tuple[Floats, float]:
    """Weights by forward selection, and their leave-one-out error."""
    design = np.column_stack([sizes, np.ones(len(sizes))])

    def error(terms: list[int]) -> float:
        hat = design[:, terms] @ np.linalg.pinv(design[:, terms])
        return float(np.mean(((values - hat @ values) / (1 - hat.diagonal() + 1e-9)) ** 2))

    chosen = [sizes.shape[1]]
    while len(chosen) <= min(_MOST_TERMS, len(values) // 4):
        wider = min(([*chosen, term] for term in range(sizes.shape[1])), key=error)
        if error(wider) >= _WORTH_A_TERM * error(chosen):
            break
        chosen = wider
    weights = np.zeros(design.shape[1])
    weights[chosen] = np.linalg.pinv(design[:, chosen]) @ values
    return weights, error(chosen) ** 0.5
