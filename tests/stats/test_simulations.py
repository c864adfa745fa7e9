"""Intervals and tests keep their promises when slices are clustered in patients."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.metrics import f1_score, roc_auc_score

from scantrial import InputError, bootstrap, compare
from scantrial.stats.floor import score_by_position
from scantrial.stats.non_inferiority import margin_test
from scantrial.stats.operating_point import measure_operating_point, threshold_for_sensitivity
from scantrial.stats.roc import roc_area, roc_curve


def clustered(rng, *aucs, patients=80):
    """Scores of unit variance, largely shared within a patient's class, with these AUROCs."""
    patient = np.repeat(np.arange(patients), rng.integers(8, 25, patients))
    truth = rng.random(len(patient)) < rng.uniform(0.1, 0.7, patients)[patient]

    def effect():
        return rng.standard_normal((patients, 2))[patient, truth.astype(int)]

    shared = effect()
    scores = [
        2**0.5 * special.ndtri(auc) * truth
        + 0.6 * shared
        + 0.48 * effect()
        + 0.64 * rng.standard_normal(len(truth))
        for auc in aucs
    ]
    return patient, truth, scores


def table(patient, truth, scores):
    base = pd.DataFrame({"patient": patient, "slice": range(len(truth)), "truth": truth * 1})
    arms = [base.assign(arm=f"arm{index}", score=score) for index, score in enumerate(scores)]
    return pd.concat(arms, ignore_index=True)


def test_95_percent_intervals_cover_95_percent(rng):
    covered = []
    for _ in range(2000):
        patient, truth, scores = clustered(rng, 0.85, 0.8)
        first, second = (roc_area(truth, score, patient) for score in scores)
        point = measure_operating_point(truth, scores[0] > 0.5, patient)
        intervals = [
            (first.interval(), 0.85),
            ((first - second).estimate().interval(), 0.05),
            (point.sensitivity.ci, special.ndtr(2**0.5 * special.ndtri(0.85) - 0.5)),
            (point.specificity.ci, special.ndtr(0.5)),
            (roc_area(truth, scores[0]).interval(), 0.85),
        ]
        covered.append([low <= true <= high for (low, high), true in intervals])
    *by_patient, ignoring_patients = np.mean(covered, axis=0)
    print("coverage", by_patient, ignoring_patients)
    assert by_patient == pytest.approx([0.95] * 4, abs=0.022)
    assert ignoring_patients < 0.75


def test_near_an_auroc_of_one_the_error_rates_are_as_documented(rng):
    results = []
    for _ in range(2000):
        patient, truth, scores = clustered(rng, 0.96, 0.94)
        first, second = (roc_area(truth, score, patient) for score in scores)
        test = margin_test(second, first, 0.02)
        (low, high), (least, most) = first.interval(), test.difference.interval()
        results.append([low < 0.96 < high, least < -0.02 < most, test.p < 0.025])
    area, difference, false_claims = np.mean(results, axis=0)
    print("near one", area, difference, false_claims)
    assert area > 0.91 and difference == pytest.approx(0.95, abs=0.015) and false_claims < 0.025


def test_many_arms_at_the_margin_seldom_give_any_false_claim(rng):
    claims = []
    for _ in range(300):
        comparison = compare(
            table(*clustered(rng, 0.85, *[0.8] * 6)), reference="arm0", margin=0.05
        )
        outcomes = [arm["target"] for name, arm in comparison.arms.items() if name != "arm0"]
        uncorrected = min(outcome.non_inferiority_p for outcome in outcomes) < 0.025
        claims.append([any(outcome.non_inferior for outcome in outcomes), uncorrected])
    corrected, uncorrected = np.mean(claims, axis=0)
    print("false claims", corrected, uncorrected)
    assert corrected < 0.04 and uncorrected > 2 * corrected


def test_the_three_verdicts(rng):
    predictions = table(*clustered(rng, 0.85, 0.87, 0.8, 0.6, patients=200))
    comparison = compare(predictions, reference="ARM0", margin=0.05)
    verdicts = [arm["target"].verdict for arm in comparison.arms.values()]
    assert verdicts == [None, "non-inferior", "inconclusive", "inferior"]


def test_a_few_perfect_patients_prove_nothing():
    def verdict(patients):
        truth = np.arange(patients) % 2 == 1
        comparison = compare(table(np.arange(patients), truth, [truth * 1.0] * 2), reference="arm0")
        return comparison.arms["arm1"]["target"].verdict

    assert (verdict(10), verdict(400)) == ("inconclusive", "non-inferior")


def test_repeats_add_the_variance_between_seeds(rng):
    patient, truth, scores = clustered(rng, 0.75, 0.85, 0.95)
    seeds = roc_area(truth, scores, patient).estimate()
    each = [roc_auc_score(truth, score) for score in scores]
    assert seeds.value == pytest.approx(np.mean(each))
    assert seeds.se > stats.sem(each) and 2 < seeds.df < 3
    alike = roc_area(truth, [scores[0]] * 3, patient).estimate()
    assert alike.se == pytest.approx(roc_area(truth, scores[0], patient).estimate().se)


def test_the_order_of_rows_does_not_matter(rng):
    rows = table(*clustered(rng, 0.85, 0.8))
    shuffled = compare(rows.sample(frac=1, random_state=0), reference="arm0")
    assert shuffled.arms == compare(rows, reference="arm0").arms


def test_small_lesions_are_set_against_all_negatives(rng):
    patient, truth, scores = clustered(rng, 0.85)
    area = np.where(truth, rng.uniform(0, 1000, len(truth)), np.nan)
    rows = table(patient, truth, scores).assign(lesion_area_mm2=area)
    small = compare(rows, reference="arm0").arms["arm0"]["target"].small_lesions
    is_included = ~(area >= 400)
    assert small.auc == pytest.approx(roc_auc_score(truth[is_included], scores[0][is_included]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: rows.drop(index=3), "only one of this arm"),
        (lambda rows: pd.concat([rows, rows[:1]]), "repeats an earlier row"),
        (lambda rows: rows.assign(truth=rows.truth ^ (rows.index == 0)), "another truth"),
        (lambda rows: rows.assign(truth=0), "two patients with a positive"),
        (lambda rows: rows.replace("arm0", "arm"), "no arm 'arm0'. Did you mean"),
    ],
)
def test_predictions_that_cannot_be_paired_are_refused(rng, spoil, message):
    with pytest.raises(InputError, match=message):
        compare(spoil(table(*clustered(rng, 0.8, 0.8))), reference="arm0")


@pytest.mark.parametrize("patients", [30, 1600])
def test_the_fast_bootstrap_equals_resampling_rows(rng, patients):
    patient, truth, (score,) = clustered(rng, 0.8, patients=patients)
    score = score.round(1)  # with ties
    options = {"patient": patient, "replicates": 20}
    fast, slow = (bootstrap(m, truth, score, **options) for m in ("auc", roc_auc_score))
    np.testing.assert_allclose([fast.value, *fast.replicates], [slow.value, *slow.replicates])
    fast, slow = (bootstrap(m, score, **options) for m in ("mean", np.mean))
    np.testing.assert_allclose(fast.replicates, slow.replicates)


def test_the_bootstrap_agrees_with_clustered_delong(rng):
    patient, truth, (score,) = clustered(rng, 0.8)
    expected = roc_area(truth, score, patient).estimate().se
    assert bootstrap("auc", truth, score, patient=patient).se == pytest.approx(expected, rel=0.07)


@pytest.mark.parametrize("positives", [1, 7, 20, 100])
def test_the_threshold_reaches_the_sensitivity_and_no_more(rng, positives):
    truth, score = np.arange(200) < positives, rng.random(200)
    assert (score[truth] >= threshold_for_sensitivity(truth, score, 0.85)).sum() == np.ceil(
        0.85 * positives
    )


def test_f1_and_the_curve_agree_with_scikit_learn(rng):
    patient, truth, (score,) = clustered(rng, 0.8)
    assert measure_operating_point(truth, score > 0, patient).f1.value == pytest.approx(
        f1_score(truth, score > 0)
    )
    false, true = roc_curve(truth, score.round())
    assert np.trapezoid(true, false) == pytest.approx(roc_auc_score(truth, score.round()))


def test_the_floor_finds_where_lesions_lie(rng):
    position = rng.random(5000)
    truth = 1.0 * (rng.random(5000) < np.where(abs(position - 0.5) < 0.2, 0.8, 0.1))
    scores = score_by_position(position, truth, np.array([0.05, 0.5, 0.95]))
    assert scores == pytest.approx([0.1, 0.8, 0.1], abs=0.05)


def false_claims_after_a_search(rng, runs, candidates):
    """Every candidate lies at the margin. Each of four finalists is the best on other patients."""
    claims = []
    for _ in range(runs):
        patient, truth, (reference, *scores) = clustered(rng, 0.85, *[0.8] * 4 * candidates)
        is_validation = patient < 15
        aurocs = [
            roc_area(truth[is_validation], one[is_validation], patient[is_validation])
            for one in scores
        ]
        by_budget = np.reshape([area.estimate().value for area in aurocs], (4, candidates))
        finalists = [scores[i * candidates + row.argmax()] for i, row in enumerate(by_budget)]
        rows = table(patient, truth, [reference, *finalists]).query("patient >= 15")
        order = {"search": ["arm1", "arm2", "arm3", "arm4"]}
        claims.append(bool(compare(rows, reference="arm0", margin=0.05, in_order=order).passed))
    return np.mean(claims)


def test_a_search_among_candidates_at_the_margin_adds_no_false_claims(rng):
    assert false_claims_after_a_search(rng, runs=100, candidates=10) <= 0.025
