"""Small linear models that give a patient's targets from the volumes of segmented structures."""

from typing import Self

import numpy as np
import scipy  # which loads each of its parts on first use
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy import special

Floats = NDArray[np.float64]
_MAX_FEATURES, _MIN_PATIENTS_PER_FEATURE = 4, 4
_MAX_ERROR_RATIO = 0.9  # A further feature must bring the squared error under this fraction.
_PROBIT_TO_LOGIT = 1.7


def volume_features(volumes_ml: Floats) -> Floats:
    """Return (5 x structures,) features from (frames, structures) volumes.

    They are each structure's largest and smallest volume, the logarithms of those, and their
    ratio, which is 1 minus the ejection fraction.
    """
    largest, smallest = volumes_ml.max(axis=0), volumes_ml.min(axis=0)
    ratio = smallest / (largest + 1e-9)
    return np.concatenate([largest, smallest, np.log1p(largest), np.log1p(smallest), ratio])


class VolumetricModel(BaseModel):
    """A linear model that is fitted to (patients, features) of `volume_features`.

    Attributes:
        weights: a row for each logit or number, with its intercept last.
        positive: if present, the rows are classes, and those flagged make up one binary target.
    """

    weights: list[list[float]]
    positive: list[bool] | None = None

    def __call__(self, features: Floats) -> Floats:
        """Return one patient's logits, or their number, from (features,)."""
        outputs = np.array(self.weights) @ np.append(features, 1)
        if self.positive is None:
            return outputs
        is_positive = np.array(self.positive)
        log_positive = special.logsumexp(outputs[is_positive], keepdims=True)
        return log_positive - special.logsumexp(outputs[~is_positive])

    @classmethod
    def fit_number(cls, features: Floats, values: Floats) -> Self:
        """Fit (patients,) values by least squares, on the few features that predict them."""
        weights, _ = _fit_by_forward_selection(features, values)
        return cls(weights=[weights.tolist()])

    @classmethod
    def fit_cutoff(cls, features: Floats, values: Floats, cut: float, above: bool) -> Self:
        """Fit the log odds that a value lies above a cut-off, or below it.

        They are the estimate's distance from the cut-off, in units of the estimate's error.
        """
        weights, rms_error = _fit_by_forward_selection(features, values - cut)
        slope = _PROBIT_TO_LOGIT / max(rms_error, 1e-3 * values.std(), 1e-12)
        return cls(weights=[((slope if above else -slope) * weights).tolist()])

    @classmethod
    def fit_classes(cls, features: Floats, labels: NDArray[np.int64], num_classes: int) -> Self:
        """Fit multinomial logistic regression, with a unit normal prior on standardised weights."""
        mean, sd = features.mean(axis=0), features.std(axis=0) + 1e-6
        design, one_hot = _append_intercept((features - mean) / sd), np.eye(num_classes)[labels]

        def loss_and_gradient(flat_weights: Floats) -> tuple[float, Floats]:
            logits = design @ flat_weights.reshape(num_classes, -1).T
            log_probabilities = special.log_softmax(logits, axis=1)
            loss = flat_weights @ flat_weights / 2 - (one_hot * log_probabilities).sum()
            gradient = (np.exp(log_probabilities) - one_hot).T @ design
            return loss, gradient.ravel() + flat_weights

        start = np.zeros(num_classes * design.shape[1])
        best = scipy.optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B")
        standardised = best.x.reshape(num_classes, -1)
        coefficients = standardised[:, :-1] / sd
        intercepts = standardised[:, -1] - coefficients @ mean
        return cls(weights=np.column_stack([coefficients, intercepts]).tolist())


def _append_intercept(features: Floats) -> Floats:
    return np.column_stack([features, np.ones(len(features))])


def _fit_by_forward_selection(features: Floats, values: Floats) -> tuple[Floats, float]:
    """Return (features + 1,) weights, most of them 0, and their leave-one-out RMS error."""
    design, intercept_column = _append_intercept(features), features.shape[1]

    def leave_one_out_error(columns: list[int]) -> float:
        hat = design[:, columns] @ np.linalg.pinv(design[:, columns])
        return float(np.mean(((values - hat @ values) / (1 - hat.diagonal() + 1e-9)) ** 2))

    selected = [intercept_column]
    for _ in range(min(_MAX_FEATURES, len(values) // _MIN_PATIENTS_PER_FEATURE)):
        candidates = ([*selected, column] for column in range(features.shape[1]))
        best = min(candidates, key=leave_one_out_error)
        if leave_one_out_error(best) >= _MAX_ERROR_RATIO * leave_one_out_error(selected):
            break
        selected = best
    weights = np.zeros(design.shape[1])
    weights[selected] = np.linalg.pinv(design[:, selected]) @ values
    return weights, leave_one_out_error(selected) ** 0.5
