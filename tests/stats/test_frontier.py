"""Arms in a fixed order are claimed down to the first failure, at the stated error rate."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

from scantrial import InputError, compare
from scantrial.stats.comparison import Comparison
from scantrial.stats.estimate import Estimate
from scantrial.stats.evidence import PatientLosses, weigh_evidence
from scantrial.stats.fit_variation import FitVariation
from scantrial.stats.frontier import Frontier, judge_arms
from scantrial.stats.non_inferiority import MarginTest
from tests.stats.error_rates import ORDERED, Trial, frontier_claims


def with_p(p, se=0.01, patients=100, objection=None):
    """The evidence for a fixed reader that never fails outright, with this p-value."""
    difference = Estimate(-0.02 - se * special.ndtri(p), se, patients)
    return weigh_evidence(
        MarginTest(difference, difference, 0.02),
        FitVariation(),
        [PatientLosses(*np.zeros((3, 100)))],
        failure_loss=0.03,
        patients=100,
        objection=objection,
    )


def judged(p_values, in_order, **options):
    """From each arm's p-values: adjusted ones and verdicts, in the same order, and frontiers."""
    evidence = {
        arm: {f"t{i}": with_p(p, **options) for i, p in enumerate(by_target)}
        for arm, by_target in p_values.items()
    }
    judgements, frontiers = judge_arms(evidence, in_order)
    adjusted = [judgement.non_inferiority_p_adjusted for judgement in judgements.values()]
    return adjusted, [judgement.verdict for judgement in judgements.values()], frontiers


def test_a_sequence_stops_at_its_first_failure():
    p_values = {"a": [0.02], "b": [0.01], "c": [0.2], "d": [1e-6], "e": [0.9999]}
    adjusted, verdicts, frontiers = judged(p_values, {"3T": list("abcde")})
    assert adjusted == pytest.approx([0.02, 0.02, 0.2, 0.2, 0.9999])
    assert verdicts == ["non-inferior"] * 2 + ["inconclusive"] * 2 + ["inferior"]
    assert (frontiers["3T"].shortest, frontiers["3T"].stopped_at) == ("b", "c")


def test_an_arm_passes_on_all_its_targets_or_on_none():
    adjusted, verdicts, _ = judged({"a": [0.02, 0.024], "b": [1e-6, 0.03]}, {"3T": ["a", "b"]})
    assert adjusted == pytest.approx([0.024, 0.024, 0.03, 0.03])
    assert verdicts == ["non-inferior"] * 2 + ["inconclusive"] * 2


def test_sequences_and_the_other_arms_share_the_level():
    p_values = {"a": [0.008], "b": [0.009], "x": [0.004], "y": [0.012]}
    adjusted, verdicts, frontiers = judged(p_values, {"3T": ["a"], "64mT": ["b"]})
    assert adjusted == pytest.approx([0.024, 0.027, 0.024, 0.036])
    assert verdicts == ["non-inferior", "inconclusive", "non-inferior", "inconclusive"]
    assert (frontiers["3T"].shortest, frontiers["3T"].stopped_at) == ("a", None)
    assert frontiers["64mT"] == Frontier(order=["b"], alpha=0.025 / 3, stopped_at="b")


def test_each_arm_that_the_family_holds_back_is_told_why():
    evidence = {
        "a": {"t0": with_p(1e-6), "t1": with_p(1e-6, objection="The reference guesses.")},
        "b": {"t0": with_p(1e-6)},
        "x": {"t0": with_p(0.02)},
    }
    judgements, frontiers = judge_arms(evidence, {"3T": ["a", "b"]})
    expected = ["it failed t1", "reference guesses", "stopped at the longer scan a", "pass alone"]
    for judgement, words in zip(judgements.values(), expected, strict=True):
        assert judgement.verdict == "inconclusive" and words in judgement.reason
    assert frontiers["3T"].shortest is None


@pytest.mark.parametrize(
    ("p_values", "options", "expected"),
    [
        ([1e-9], {}, 197),  # taken as equal: 100 ((1.96 + 0.8416) 0.01 / 0.02)^2
        ([1e-9, special.ndtr(-2.5)], {"se": 0.005}, 126),  # the weaker: 100 (2.8016 / 2.5)^2
        ([1e-9], {"se": 0.001}, 30),
        ([1e-9], {"se": 0.001, "patients": 8}, 125),  # for 10 with the rarer class
    ],
)
def test_the_size_of_a_prospective_trial(p_values, options, expected):
    frontier = judged({"a": p_values}, {"3T": ["a"]}, **options)[2]["3T"]
    assert frontier.prospective_patients == expected


@pytest.mark.parametrize(("sequences", "position", "others"), [(1, 1, 0), (1, 0, 1)])
def test_an_arm_at_the_margin_is_seldom_reached_or_passed(rng, sequences, position, others):
    runs = 600
    limit = 0.025 + 2 * (0.025 * 0.975 / runs) ** 0.5
    assert 0 < frontier_claims(ORDERED, rng, sequences, position, runs, 2, others) < limit


@pytest.fixture
def predictions(rng):
    patient, truth, scores = Trial(150, 5, 0.95, 0.9, 0.04).draw(rng, [0, 0.2, 0])
    rows = pd.DataFrame({"patient": patient, "truth": truth * 1})
    named = zip(["full", "half", "quarter", "eighth"], scores, strict=True)
    return pd.concat([rows.assign(arm=arm, score=s[0]) for arm, s in named], ignore_index=True)


def test_compare_gives_the_frontier_and_older_results_load_without_one(predictions):
    order = {"3T": ("half", "quarter", "eighth")}
    comparison = compare(predictions, reference="full", margin=0.04, in_order=order)
    verdicts = [arm["target"].verdict for arm in comparison.findings.values()]
    assert verdicts == [None, "non-inferior", "inferior", "inconclusive"]
    assert comparison.frontiers["3T"].shortest == "half"
    assert 30 <= comparison.frontiers["3T"].prospective_patients < 150
    assert Comparison.model_validate_json(comparison.model_dump_json()) == comparison
    assert Comparison.model_validate(comparison.model_dump(exclude={"frontiers"})).frontiers == {}


@pytest.mark.parametrize(
    ("in_order", "message"),
    [
        ({"3T": ["halve"]}, "Did you mean 'half'"),
        ({"3T": ["full", "half"]}, "holds the reference"),
        ({"3T": ["half", "half"]}, "repeats the arm"),
        ({"3T": ["half"], "64mT": ["half"]}, "'64mT' repeats the arm"),
        ({"3T": []}, "no list of arms"),
        ({"3T": "half"}, "no list of arms"),
    ],
)
def test_a_sequence_that_cannot_be_tested_is_refused(predictions, in_order, message):
    with pytest.raises(InputError, match=message):
        compare(predictions, reference="full", in_order=in_order)


def test_a_table_can_state_its_order_of_testing(predictions):
    order = {"3T": ["half", "quarter", "eighth"]}
    steps = predictions["arm"].map({"half": 1, "quarter": 2, "eighth": 3})
    stated = predictions.assign(frontier=np.where(steps.notna(), "3T", None), frontier_step=steps)
    expected = compare(predictions, reference="full", margin=0.04, in_order=order)
    assert compare(stated, reference="full", margin=0.04) == expected
    with pytest.raises(InputError, match="needs a 'frontier_step' of its own"):
        compare(stated.assign(frontier_step=1), reference="full")


@pytest.mark.parametrize(
    ("half_s", "eighth_s", "shortest", "of_frontier"),
    [
        (30, 40, "half", "half"),
        (30, 8, "eighth", "half"),
        (90, 8, "eighth", None),
        (60, 70, None, None),
    ],
)
def test_the_shortest_scan_is_the_quickest_that_passed_and_saves_time(
    predictions, half_s, eighth_s, shortest, of_frontier
):
    times_s = {"full": 60, "half": half_s, "quarter": 1, "eighth": eighth_s}
    timed = predictions.assign(scan_time_s=predictions["arm"].map(times_s))
    comparison = compare(timed, reference="full", margin=0.04, in_order={"3T": ["half", "quarter"]})
    assert comparison.passed == ["half", "eighth"]
    assert (comparison.shortest, comparison.frontiers["3T"].shortest) == (shortest, of_frontier)
