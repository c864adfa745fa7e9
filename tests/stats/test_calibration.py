"""Scaling mends logits that are off, spares those that are not, and its error is measured."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss, roc_auc_score

from scantrial import compare
from scantrial.stats.calibration import Scaling, fit_scaling, measure_calibration


def calibrated(rng, patients, slices=25):
    """Logits that are the true log odds; 30% of their noise is shared within a patient's class."""
    patient = np.repeat(np.arange(patients), slices)
    truth = rng.random(len(patient)) < 0.35
    shared = rng.standard_normal((patients, 2))[patient, truth * 1]
    noise = 0.3**0.5 * shared + 0.7**0.5 * rng.standard_normal(len(truth))
    return 2.5 * (2.5 * (truth - 0.5) + noise) + special.logit(0.35), truth, patient


def pooled(rng, spoil):
    """Mean (AUROC, calibration error), raw then scaled, of 5 folds with 10 validation patients."""
    results = []
    for _ in range(30):
        logits, truth, patient = calibrated(rng, 100)
        raw, scaled = np.empty((2, len(truth)))
        for fold in range(5):
            seen, *labels = calibrated(rng, 10)
            rows = patient % 5 == fold
            raw[rows] = Scaling().risk(spoil(logits[rows], fold))
            scaled[rows] = fit_scaling(spoil(seen, fold), *labels).risk(spoil(logits[rows], fold))
        results.append(
            [
                (roc_auc_score(truth, r), measure_calibration(truth, r, patient).error)
                for r in (raw, scaled)
            ]
        )
    return np.mean(results, axis=0)


def test_good_logits_lose_next_to_nothing(rng):
    raw, scaled = pooled(rng, lambda logits, fold: logits)
    assert scaled[0] > raw[0] - 0.001 and scaled[1] < raw[1] + 0.002


def test_folds_that_are_off_in_different_ways_are_brought_together(rng):
    raw, scaled = pooled(rng, lambda logits, fold: 2 * logits + 2 * fold)
    assert scaled[0] > raw[0] + 0.003 and scaled[1] < 0.6 * raw[1]


def test_many_patients_give_the_true_scaling(rng):
    logits, truth, patient = calibrated(rng, 2000, 5)
    scaling = fit_scaling((logits - 1) / 0.5, truth, patient)
    assert (scaling.slope, scaling.offset) == pytest.approx((0.5, 1), rel=0.12)


@pytest.mark.parametrize("logits", [[-1, -0.5, 0.5, 1], [9, 5, -5, -9], [0] * 4, [np.inf] * 4])
def test_separated_reversed_or_constant_logits_keep_a_moderate_positive_slope(logits):
    assert 0.02 < fit_scaling(logits * 2, [0, 0, 1, 1] * 2, range(8)).slope < 2


@pytest.mark.parametrize("truth", [[], [1, 1, 1], [0, 0, np.nan]])
def test_one_class_changes_nothing(truth):
    assert fit_scaling(np.full(len(truth), -9), truth, range(len(truth))) == Scaling()


def test_bins_and_brier_agree_with_scikit_learn(rng):
    logits, truth, patient = calibrated(rng, 40)
    risk = special.expit(2 * logits)
    once = measure_calibration(truth, risk, patient)
    observed, mean = calibration_curve(truth, risk, n_bins=10)
    np.testing.assert_allclose(
        [(b.observed.value, b.risk) for b in once.bins], np.c_[observed, mean]
    )
    assert once.brier == pytest.approx(brier_score_loss(truth, risk))
    counts = [b.count for b in once.bins]
    assert once.error == pytest.approx(np.average(abs(observed - mean), weights=counts))
    twice = measure_calibration(truth, np.array([risk, risk]), patient)
    assert twice.error_ci == pytest.approx(once.error_ci)
    assert twice.bins[0].observed.ci == pytest.approx(once.bins[0].observed.ci)


@pytest.mark.parametrize("offset", [0, 1])
def test_the_interval_covers_the_true_error_even_if_that_is_zero(rng, offset):
    logits = calibrated(rng, 20_000)[0]
    true = np.mean(special.expit(logits + offset) - special.expit(logits))
    covered = []
    for _ in range(100):
        logits, truth, patient = calibrated(rng, 60)
        low, high = measure_calibration(truth, special.expit(logits + offset), patient).error_ci
        covered.append(low <= true <= high)
    assert np.mean(covered) >= 0.92


def test_only_scores_that_are_probabilities_get_a_calibration(rng):
    logits, truth, patient = calibrated(rng, 20)
    rows = pd.DataFrame({"patient": patient, "truth": truth * 1})
    arms = {"logits": logits, "risks": special.expit(logits), "calls": 1.0 * (logits > 0)}
    table = pd.concat([rows.assign(arm=a, score=s) for a, s in arms.items()], ignore_index=True)
    by_arm = {a: o["target"].calibration for a, o in compare(table, reference="risks").arms.items()}
    assert (
        by_arm["logits"] is None and by_arm["risks"].error < 0.1 and len(by_arm["calls"].bins) == 2
    )
