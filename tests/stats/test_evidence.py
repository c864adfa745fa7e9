"""A verdict of non-inferiority needs evidence, and any other verdict says what was lacking."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from scantrial import InputError, compare
from scantrial.stats.failures import FailureTest
from tests.stats.error_rates import TYPICAL, VARYING, Trial, dice_rates, verdict_rates

EASY = Trial(120, 12, 0.97, 0.95, 0.05, within=0.2)
KINDS = ["binary", "dice", "number", "class", "image"]


def judge(rows, **options):
    (outcome,) = compare(rows, reference="full", **options).arms["short"].values()
    return outcome


def equal_arms(kind, patients, rng, skill=1.0):
    """A table in which "short" repeats "full". With no skill, both are useless."""
    rows = pd.DataFrame({"patient": range(patients)})
    if kind == "binary":
        rows = pd.DataFrame({"patient": np.repeat(range(patients), 2), "truth": [0, 1] * patients})
        rows["score"] = 3 * skill * rows["truth"] + rng.normal(size=len(rows))
    elif kind == "dice":
        rows["dice"] = 0.1 + 0.75 * skill + rng.uniform(0, 0.05, patients)
    elif kind == "number":
        rows["truth"] = np.linspace(20, 70, patients)
        rows["score"] = 45 + skill * (rows["truth"] - 45) + rng.normal(size=patients)
    elif kind == "class":
        rows = rows.merge(pd.Series([0, 1, 2], name="class"), how="cross")
        rows["truth"] = (rows["patient"] % 3 == rows["class"]).astype(int)
        rows["score"] = skill * rows["truth"] + rng.random(len(rows)) / 2
    else:
        gain_db = 1 + 19 * skill + rng.random(patients)
        rows = rows.assign(psnr=12 + gain_db, ssim=0.9, nmse=10 ** (-gain_db / 10))
    return pd.concat([rows.assign(arm="full"), rows.assign(arm="short")], ignore_index=True)


@pytest.mark.parametrize(("patients", "margin"), [(30, 0.02), (88, 0.02), (150, 0.02), (50, 0.05)])
def test_an_arm_that_is_blind_in_a_few_patients_is_seldom_claimed(rng, patients, margin):
    trial = replace(TYPICAL, patients=patients, between=0.95, margin=margin, collapse=True)
    by_mean_alone, claimed = verdict_rates(trial, rng, margin, 400)
    assert claimed <= 0.05 and claimed < by_mean_alone


@pytest.mark.parametrize(("patients", "margin"), [(20, 0.02), (150, 0.02), (88, 0.05)])
def test_an_arm_with_a_dice_of_zero_in_a_few_patients_is_seldom_claimed(rng, patients, margin):
    by_mean_alone, claimed = dice_rates(rng, patients, margin, margin, 1000)
    assert claimed <= 0.05 < by_mean_alone


@pytest.mark.parametrize("folds", [1, 2, 5])
def test_a_lucky_fit_is_seldom_claimed(rng, folds):
    by_mean_alone, claimed = verdict_rates(replace(VARYING, folds=folds), rng, 0.02, 300)
    assert claimed <= 0.05 < by_mean_alone


@pytest.mark.parametrize(("abstentions", "power"), [(0, 0.9), (0.02, 0.85)])
def test_an_equal_arm_passes_on_88_patients(rng, abstentions, power):
    trial = replace(TYPICAL, folds=5, between=0.9, abstentions=abstentions)
    assert verdict_rates(trial, rng, 0, 300)[1] >= power


@pytest.mark.parametrize("failures", [0, 1, 4])
def test_the_count_of_failures_lies_between_the_exact_binomial_tails(failures):
    losses = np.where(np.arange(200) < failures, 0.8, 0)
    p = FailureTest.from_losses(losses, failure_loss=0.8, margin=0.02).p()
    assert stats.binom.cdf(failures - 1, 200, 0.025) < p < stats.binom.cdf(failures, 200, 0.025)


@pytest.mark.parametrize("kind", KINDS)
def test_an_equal_arm_passes_only_with_enough_patients_and_a_useful_reference(kind, rng):
    passing = judge(equal_arms(kind, 300, rng))
    assert (passing.verdict, passing.reason) == ("non-inferior", None)
    for rows, words in [
        (equal_arms(kind, 9, rng), "a verdict needs at least 10"),
        (equal_arms(kind, 300, rng, skill=0), "The reference"),
    ]:
        outcome = judge(rows)
        assert outcome.verdict == "inconclusive" and words in outcome.reason


@pytest.mark.parametrize("kind", ["dice", "number", "image"])
def test_a_small_trial_cannot_rule_out_failures_and_asks_for_one_that_can(kind, rng):
    outcome = judge(equal_arms(kind, 25, rng))
    assert outcome.verdict == "inconclusive" and "Failing outright" in outcome.reason
    assert judge(equal_arms(kind, outcome.patients_needed + 3, rng)).non_inferior


@pytest.mark.parametrize("kind", KINDS)
def test_abstaining_counts_against_an_arm_and_never_for_another(kind, rng):
    rows = equal_arms(kind, 300, rng)
    is_short, often = rows["arm"] == "short", rows["patient"] % 5 == 0
    outcome = judge(rows.assign(abstained=is_short & often))
    assert not outcome.non_inferior and "could not assess 20.0%" in outcome.reason
    assert judge(rows.assign(abstained=~is_short & often)) == judge(rows)
    assert not judge(rows.assign(abstained=often)).non_inferior
    assert judge(rows.assign(abstained=rows["patient"] % 40 == 0)).non_inferior


def test_abstaining_on_its_errors_does_not_help_an_arm(rng):
    rows = EASY.table(rng, short=0.045)
    is_error = (rows["arm"] == "short") & ((rows["score"] > 1.3) != rows["truth"])
    plain, abstaining = (
        judge(rows, margin=0.05),
        judge(rows.assign(abstained=is_error), margin=0.05),
    )
    assert abstaining.auc == plain.auc
    assert abstaining.non_inferiority_p_adjusted > plain.non_inferiority_p_adjusted


def test_an_abstention_is_0_or_1(rng):
    with pytest.raises(InputError, match="'abstained' has a value other than 0 and 1"):
        judge(equal_arms("dice", 20, rng).assign(abstained=0.5))


def test_one_fit_proves_less_than_a_fixed_reader_or_several_fits(rng):
    rows = replace(EASY, patients=300).table(rng, short=0)
    fixed, one_fit = judge(rows), judge(rows.assign(fold=0))
    assert fixed.non_inferior and judge(rows.assign(fold=rows["patient"] % 10)).non_inferior
    assert one_fit.verdict == "inconclusive" and "luck of training" in one_fit.reason
    assert (one_fit.difference_ci, one_fit.p_value) == (fixed.difference_ci, fixed.p_value)


def test_folds_that_disagree_widen_the_error(rng):
    rows = equal_arms("dice", 400, rng)
    rows["fold"] = rows["patient"] % 5
    assert judge(rows).non_inferior
    rows["dice"] += np.where(rows["arm"] == "short", 0.02 * (rows["fold"] - 2), 0)
    assert "luck of training" in judge(rows).reason


@pytest.mark.parametrize(
    ("small_patients", "margin", "has_areas"), [(18, 0.02, False), (18, 0.15, True), (6, 0.1, True)]
)
def test_an_arm_that_is_blind_to_small_lesions_does_not_pass(
    rng, small_patients, margin, has_areas
):
    patient = np.repeat(range(90), 20)
    is_small = patient < small_patients
    truth = rng.permuted(np.tile(range(20), (90, 1)), axis=1).ravel() < np.where(is_small, 1, 10)
    rows = pd.DataFrame({"patient": patient, "truth": truth.astype(int)})
    if has_areas:
        rows["lesion_area_mm2"] = np.where(is_small, 60, 1000)
    noise = rng.normal(size=len(rows))

    def with_signal(seen):
        full = rows.assign(arm="full", score=3.5 * truth + noise)
        return pd.concat([full, rows.assign(arm="short", score=3.5 * seen + 1.05 * noise)])

    assert judge(with_signal(truth), margin=margin).non_inferior
    blind = judge(with_signal(truth & ~is_small), margin=margin)
    assert blind.verdict == "inconclusive"
    assert not has_areas or "misses small lesions" in blind.reason


@pytest.mark.parametrize("kind", ["binary", "number"])
def test_a_reference_must_beat_the_position_of_the_slice(kind, rng):
    rows = pd.MultiIndex.from_product([range(150), range(10)], names=["patient", "slice"])
    rows = rows.to_frame(index=False)
    height = 5 - (rows["slice"] - 4.5).abs() + rng.normal(0, 0.3, len(rows))
    rows["truth"] = (height > 3).astype(int) if kind == "binary" else height
    rows["score"] = height + rng.normal(0, 0.8, len(rows))
    similar = rows["score"] + rng.normal(0, 0.05, len(rows))
    rows = pd.concat([rows.assign(arm="full"), rows.assign(arm="short", score=similar)])
    assert judge(rows.drop(columns="slice")).non_inferior
    assert "not shown to beat" in judge(rows).reason


def test_slice_numbers_that_only_count_rows_sorted_by_label_are_no_floor(rng):
    rows = equal_arms("binary", 150, rng)
    rows = pd.concat([rows.assign(slice=2 * rows["truth"] + copy) for copy in range(2)])
    assert judge(rows) == judge(rows.drop(columns="slice"))
    assert "not shown to beat" not in judge(rows).reason


def test_a_lesion_at_one_end_of_every_short_stack_still_gives_a_floor(rng):
    rows = equal_arms("binary", 150, rng)
    assert "not shown to beat" in judge(rows.assign(slice=rows["truth"])).reason
