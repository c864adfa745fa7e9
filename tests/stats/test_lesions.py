import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

from scantrial import InputError, compare
from scantrial.stats.froc import FROC_RATES, Froc
from scantrial.stats.lesion_accuracy import describe_lesions
from scantrial.stats.lesion_evidence import LesionEndpoint
from scantrial.stats.lesion_matching import find_marks, match_lesions
from tests.stats.lesion_error_rates import AT_ONE, FIXED, LesionTrial

SHAPE = (7, 60, 60)


def blob(index, row, column, height, sd=2):
    rows, columns = np.indices(SHAPE[1:])
    volume = np.zeros(SHAPE)
    volume[index] = height * np.exp(-((rows - row) ** 2 + (columns - column) ** 2) / (2 * sd**2))
    return volume


def of_kind(rows, kind):
    return rows[rows["kind"] == kind]


def test_the_true_mask_finds_each_lesion_once_whatever_its_shape():
    outlines = (blob(1, 20, 20, 1, 6) > 0.2) & (blob(1, 20, 20, 1, 6) < 0.5)  # a ring
    outlines[4, 40:44, 40:45] = outlines[5, 44, 45] = True  # These touch by a corner.
    rows = match_lesions(outlines.astype(np.uint8), outlines, (0.5, 2))
    assert rows["kind"].tolist() == ["scan", "lesion", "lesion"]
    assert of_kind(rows, "lesion")["score"].tolist() == [1, 1]
    assert rows["diameter_mm"].iloc[-1] == pytest.approx(2 * np.sqrt(20 / np.pi), abs=0.01)


@pytest.mark.parametrize(
    ("voxel", "is_hit"),
    [
        ((3, 30, 36), True),
        ((3, 30, 37), False),
        ((3, 32, 30), False),
        ((4, 30, 30), True),
        ((5, 30, 30), False),
    ],
)
def test_a_mark_hits_within_three_millimetres_and_one_slice(voxel, is_hit):
    outlines = blob(3, 30, 30, 1) == 1
    rows = match_lesions(blob(*voxel, 0.7), outlines, (2, 0.5))
    assert of_kind(rows, "lesion")["score"].notna().tolist() == [is_hit]
    assert len(of_kind(rows, "false positive")) == (0 if is_hit else 1)


def test_two_peaks_are_two_marks_only_if_the_map_dips_between_them():
    first = blob(3, 30, 20, 0.9)
    assert len(find_marks(np.maximum(first, blob(3, 30, 25, 0.6)), (1, 1))) == 1
    marks = find_marks(np.maximum(first, blob(3, 30, 29, 0.6)), (1, 1))
    assert [(mark.score, mark.voxel) for mark in marks] == [(0.9, (3, 30, 20)), (0.6, (3, 30, 29))]


def test_a_map_that_marks_everything_finds_next_to_nothing():
    outlines = blob(1, 10, 10, 1) + blob(5, 50, 50, 1) > 0.5
    rows = match_lesions(np.ones(SHAPE), outlines, (1, 1))
    assert of_kind(rows, "lesion")["score"].isna().all()


def test_a_mark_in_a_slice_that_nobody_labelled_is_no_false_positive():
    probabilities = blob(0, 9, 9, 0.8) + blob(6, 9, 9, 0.6)
    rows = match_lesions(probabilities, np.zeros(SHAPE, bool), (1, 1), np.arange(7) > 0)
    assert of_kind(rows, "false positive")["slice"].tolist() == [6]


@pytest.mark.parametrize("decimals", [1, 6], ids=["ties", "no-ties"])
def test_froc_agrees_with_monais(rng, decimals):
    monai = pytest.importorskip("monai.metrics", reason="needs MONAI, which is only an oracle")
    tables, false_scores, true_scores, targets = [], [], [], 0
    for patient in range(12):
        outlines = ndimage.binary_dilation(rng.random((1, 90, 90)) < 5e-4, iterations=4)
        probabilities = np.zeros(outlines.shape)
        rows, columns = rng.permutation(np.mgrid[2:90:5, 2:90:5].reshape(2, -1), axis=1)[:, :90]
        heights = rng.uniform(0.1, 0.7, 90) + 0.3 * outlines[0, rows, columns]
        probabilities[0, rows, columns] = heights.round(decimals)
        # With pixels this large, a mark hits only the lesion that it lies in, as in MONAI.
        tables.append(match_lesions(probabilities, outlines, (4, 4)).assign(patient=patient))
        lesions = ndimage.label(outlines[0], np.ones((3, 3)))[0]
        false, true, count = monai.compute_fp_tp_probs(
            probabilities[0, rows, columns], rows, columns, lesions
        )
        false_scores, true_scores = [*false_scores, *false], [*true_scores, *true]
        targets += count
    scores = (np.array(values, np.float32) for values in (false_scores, true_scores))
    curve = monai.compute_froc_curve_data(*scores, targets, len(tables))
    outcome = describe_lesions([Froc(pd.concat(tables))])
    assert outcome.count == targets and 0.2 < outcome.froc_score < 0.9
    assert outcome.froc_score == pytest.approx(monai.compute_froc_score(*curve, FROC_RATES))
    for point in outcome.froc:
        expected = monai.compute_froc_score(*curve, (point.false_positives_per_scan,))
        assert point.sensitivity == pytest.approx(expected)


def test_the_figures_by_size_are_those_counted_by_hand():
    marks = [("a", "lesion", 0.9, 4), ("a", "lesion", 0.3, 4), ("b", "lesion", np.nan, 25)]
    marks += [("b", "false positive", 0.6, 7), ("c", "false positive", 0.2, 7)]
    scans = [(patient, "scan", np.nan, np.nan) for patient in "abcc"]
    rows = pd.DataFrame(marks + scans, columns=["patient", "kind", "score", "diameter_mm"])
    outcome = describe_lesions([Froc(rows)])
    assert (outcome.count, outcome.patients, outcome.scans) == (3, 2, 4)
    assert (outcome.sensitivity, outcome.false_positives_per_scan) == (1 / 3, 1 / 4)
    small, medium, _, large = outcome.by_size.values()
    assert [point.sensitivity for point in small.froc] == [0.5] + [1] * 6
    assert (medium.sensitivity, medium.false_positives_per_scan) == (None, 1 / 4)
    assert large.froc_score == 0 and large.sensitivity_ci[1] > 0.5


def test_many_lesions_in_each_patient_do_not_narrow_the_interval(rng):
    rows, _ = LesionTrial(AT_ONE, 40, reference=0.6).draw(rng, 0)
    copied = pd.concat([rows, *[of_kind(rows, "lesion")] * 9])
    once, tenfold = (describe_lesions([Froc(table)]) for table in (rows, copied))
    assert tenfold.count == 10 * once.count
    assert tenfold.sensitivity_ci == pytest.approx(once.sensitivity_ci, abs=0.01)
    assert tenfold.froc[3].sensitivity_ci == pytest.approx(once.froc[3].sensitivity_ci, abs=0.01)


def test_an_arm_at_the_margin_seldom_passes_and_an_equal_one_mostly_does():
    trial = LesionTrial(AT_ONE, 80, lesions=3, reference=0.7, between=0.95)
    assert trial.claims(AT_ONE.margin, runs=30)[1] <= 2 / 30
    assert trial.claims(0, runs=10)[1] >= 0.6


def judge(endpoint, reference, arm):
    """The arm's outcome, where both read the slices perfectly and differ in their lesions alone."""
    lesions = pd.concat([reference.assign(arm="full"), arm.assign(arm="short")])
    scans = of_kind(lesions, "scan")[["arm", "patient"]]
    slices = pd.concat([scans.assign(truth=truth, score=truth) for truth in (0, 1)])
    comparison = compare(slices, reference="full", margin=0.1, lesions=lesions, endpoint=endpoint)
    return comparison.arms["short"]["target"]


def test_the_endpoint_decides_the_verdict_for_its_own_sizes(rng):
    rows, _ = LesionTrial(FIXED, 120, lesions=2).draw(rng, 0)
    rows["diameter_mm"] = rng.choice([4, 15], len(rows))
    blind = rows.assign(score=rows["score"].mask(rows["diameter_mm"] < 5))
    assert judge(None, rows, blind).verdict == "non-inferior"
    assert judge(LesionEndpoint(kind="froc"), rows, blind).verdict == "inferior"
    large = LesionEndpoint(kind="lesion-sensitivity", diameter_mm=(10, 20))
    assert judge(large, rows, blind).verdict == "non-inferior"
    absent = judge(LesionEndpoint(kind="froc", diameter_mm=(50, 90)), rows, blind)
    assert absent.verdict == "inconclusive" and "Only 0 patients" in absent.reason


@pytest.mark.parametrize(
    ("kind", "shift", "reason"),
    [("lesion-sensitivity", 0.3, "more false positives"), ("false-positives", -0.3, "fewer of")],
)
def test_moving_the_threshold_does_not_buy_a_verdict(rng, kind, shift, reason):
    rows, _ = LesionTrial(FIXED, 120, lesions=2).draw(rng, 0)
    outcome = judge(LesionEndpoint(kind=kind), rows, rows.assign(score=rows["score"] + shift))
    assert outcome.verdict == "inconclusive" and reason in outcome.reason


def test_an_endpoint_needs_the_same_scans_from_each_arm(rng):
    rows, _ = LesionTrial(FIXED, 20).draw(rng, 0)
    with pytest.raises(InputError, match="not of the reference's scans"):
        judge(FIXED, rows, rows.assign(scan=1))
