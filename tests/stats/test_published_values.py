"""Against pROC, the FDA's clustered ROC code, R and bdpv, as listed in stats/SOURCE.txt."""

import numpy as np
import pandas as pd
import pytest

from scantrial import InputError, compare
from scantrial.stats import sample_size
from scantrial.stats.operating_point import clustered_rate, predictive_values, proportion_interval
from scantrial.stats.roc import roc_area


def close(expected):
    return pytest.approx(expected, abs=1e-8)


@pytest.fixture(scope="module")
def asah(shared):
    wide = pd.read_csv(shared / "stats" / "asah.csv").rename(columns={"poor": "truth"})
    wide["patient"] = wide.index
    return wide.melt(["patient", "truth"], var_name="arm", value_name="score")


def outcome(table, arm, reference, **options):
    rows = table[table["arm"].isin([arm, reference])]
    return compare(rows, reference=reference, **options).arms[arm]["target"]


@pytest.mark.parametrize(
    ("arm", "auc", "variance", "interval"),
    [
        ("s100b", 0.731368563686, 0.00266868245717, (0.630118211762, 0.832618915610)),
        ("wfns", 0.823678861789, 0.00146991470882, (0.748534887819, 0.898822835758)),
        ("ndka", 0.611957994580, 0.00319081054939, (0.501244999272, 0.722670989888)),
    ],
)
def test_delong(asah, arm, auc, variance, interval):
    arm_outcome = outcome(asah, arm, arm)
    assert (arm_outcome.auc, arm_outcome.auc_se**2, *arm_outcome.auc_ci) == close(
        (auc, variance, *interval)
    )


@pytest.mark.parametrize(
    ("arm", "reference", "z", "p", "interval"),
    [
        ("s100b", "wfns", -2.20898359144, 0.0271757822292, (-0.174214419249, -0.0104061769565)),
        ("s100b", "ndka", 1.39077002574, 0.164295175223, (-0.0488706064228, 0.287691744634)),
        ("wfns", "ndka", 2.79777591869, 0.00514557970691, (0.063401170934, 0.360040563483)),
    ],
)
def test_paired_delong(asah, arm, reference, z, p, interval):
    arm_outcome = outcome(asah, arm, reference)
    assert arm_outcome.difference / arm_outcome.difference_se == close(z)
    assert (arm_outcome.p_value, *arm_outcome.difference_ci) == close((p, *interval))


def test_unpaired_delong(asah):
    apart = asah.assign(patient=asah["arm"] + asah["patient"].astype(str))
    arm_outcome = outcome(apart, "s100b", "wfns")
    assert not arm_outcome.paired
    assert arm_outcome.difference / arm_outcome.difference_se == close(-1.43490640927)
    assert arm_outcome.p_value == close(0.152825378809)


@pytest.mark.parametrize(
    ("reference", "se", "p"),
    [("ndka", 0.0858593203017, 0.024241060808), ("wfns", 0.0417885847865, 0.844346794284)],
)
def test_non_inferiority(asah, reference, se, p):
    arm_outcome = outcome(asah, "s100b", reference, margin=0.05)
    assert (arm_outcome.difference_se, arm_outcome.non_inferiority_p) == close((se, p))
    assert arm_outcome.non_inferior == (reference == "ndka")


def test_paired_sample_size(asah):
    ndka, wfns = (asah[asah["arm"] == arm] for arm in ("ndka", "wfns"))
    areas = [roc_area(rows["truth"], rows["score"]) for rows in (ndka, wfns)]
    growth = sample_size.growth_for_difference(*areas, power=0.9)
    assert (41 * growth, 72 * growth) == pytest.approx((64.77777, 113.7561), rel=1e-6)


def test_clustered_by_slide_and_by_region(shared):
    cells = pd.read_csv(shared / "stats" / "mitotic_clustered.csv")
    first, second = (roc_area(cells.truth, cells[c], cells.slide) for c in ("micro1", "scanA1"))
    for area, auc, variance in (
        (first, 0.76409743076, 0.00271256911144),
        (second, 0.71296296296, 0.00085345484326),
    ):
        assert (area.estimate().value, area.estimate().se ** 2) == close((auc, variance))
    difference = (first - second).estimate()
    assert (difference.se, difference.p_differs()) == close((0.04004427627, 0.20162052425))

    arms = [
        pd.DataFrame({"patient": cells.roi, "truth": cells.truth}).assign(
            arm=arm, score=cells.filter(like=arm).sum(axis=1)
        )
        for arm in ("micro", "scanA")
    ]
    arm_outcome = outcome(pd.concat(arms, ignore_index=True), "scanA", "micro")
    assert (arm_outcome.auc, arm_outcome.auc_se) == close((0.79270937604, 0.04715832665))
    assert (arm_outcome.difference_se, arm_outcome.p_value) == close((0.04774394328, 0.00281122622))


def test_hanley_and_mcneil(shared):
    counts = pd.read_csv(shared / "stats" / "hanley_mcneil_1982.csv")
    score = np.concatenate([np.repeat(counts.rating, counts[c]) for c in ("normal", "abnormal")])
    auc = roc_area(np.arange(109) >= 58, score).estimate()
    assert (auc.value, auc.se) == close((0.89317106, 0.03072441))


@pytest.mark.parametrize(
    ("hits", "total", "wilson", "exact"),
    [
        (81, 263, (0.255288519878, 0.366209576983), (0.252736745585, 0.367621922601)),
        (15, 148, (0.062386399531, 0.160487241723), (0.057844010083, 0.161650490349)),
        (0, 20, (0, 0.161125158053), (0, 0.168433470983)),
        (1, 29, (0.006113214293, 0.171755218793), (0.000872646884, 0.177644295489)),
        (17, 17, (0.815681864991, 1), (0.804935677031, 1)),
        (5, 5, (0.565517535217, 1), (0.478176249895, 1)),
    ],
)
def test_proportions(hits, total, wilson, exact):
    one_row_each = clustered_rate(1.0 * (np.arange(total) < hits), np.ones(total))
    assert one_row_each.ci == close(wilson)
    assert proportion_interval(hits, total, "clopper-pearson") == close(exact)


@pytest.mark.parametrize(
    ("prevalence", "expected"),
    [
        (0.03, (0.0710993701, 0.0588709729, 0.0856366657, 0.983140389, 0.980948791, 0.985083705)),
        (0.5, (0.712216894, 0.669155190, 0.751753114, 0.643303729, 0.614268597, 0.671322731)),
    ],
)
def test_predictive_values(prevalence, expected):
    ppv, npv = predictive_values(240 / 418, 418, 288 / 375, 375, prevalence)
    assert (ppv.value, *ppv.ci, npv.value, *npv.ci) == close(expected)


def test_one_curve_sample_size():
    assert sample_size.cases_for_auc(0.73, 1.7, 0.95) == close(29.6701956187)
    assert sample_size.cases_for_auc(0.80) == close(12.743616529)
    assert sample_size.power_for_auc(0.73, 41, 72) == close(0.989745343551)


def test_equal_areas_have_no_sample_size_that_tells_them_apart(rng):
    area = roc_area(np.arange(40) >= 20, rng.random(40))
    with pytest.raises(InputError, match="equal"):
        sample_size.growth_for_difference(area, area)
