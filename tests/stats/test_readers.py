"""The multi-reader, multi-case analysis."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

from scantrial import InputError, compare
from scantrial.cli import app
from scantrial.stats.obuchowski_rockette import ReaderFigures, ReaderVariance
from scantrial.stats.roc import roc_area
from tests.stats.roe_metz import ReaderTrial, measure_rates


def short(table, **options):
    return compare(table, reference="full", **options).arms["short"]["target"]


def wins(truth, scores):
    """(..., positives, negatives) 1 for each pair that is ranked right, and a half for a tie."""
    return (1 + np.sign(scores[..., truth, None] - scores[..., None, ~truth])) / 2


def textbook_anova(truth, scores):
    """Hillis's F test of two arms, from (arms, readers, cases) and DeLong's covariance matrix."""
    arms, readers, _ = scores.shape
    won = wins(truth, scores).reshape(arms * readers, truth.sum(), -1)
    matrix = np.cov(won.mean(2)) / truth.sum() + np.cov(won.mean(1)) / (~truth).sum()
    arm, reader = np.indices((arms, readers)).reshape(2, -1)
    same_arm, same_reader = arm[:, None] == arm, reader[:, None] == reader
    cov2, cov3 = matrix[same_arm & ~same_reader].mean(), matrix[~same_arm & ~same_reader].mean()
    auc = won.mean((1, 2)).reshape(arms, readers)
    ms_t = readers * auc.mean(1).var(ddof=1)
    ms_tr = ((auc - auc.mean(0) - auc.mean(1)[:, None] + auc.mean()) ** 2).sum() / (readers - 1)
    denominator = ms_tr + readers * max(cov2 - cov3, 0)
    df = denominator**2 / (ms_tr**2 / (readers - 1))
    return (
        auc.mean(1),
        np.sqrt(2 * denominator / readers),
        df,
        stats.f.sf(ms_t / denominator, 1, df),
    )


@pytest.mark.parametrize("seed", range(6))
def test_the_analysis_is_the_textbooks_in_any_order_of_rows(seed):
    trial = ReaderTrial(2 + seed, 15, correlation=("high", "low")[seed % 2], ordinal=seed < 3)
    table = trial.table(np.random.default_rng(seed))
    scores = table["score"].to_numpy(float).reshape(2, trial.readers, -1)
    auc, se, df, p_value = textbook_anova(trial.truth, scores)
    outcome = short(table.sample(frac=1, random_state=seed))
    found = outcome.auc, outcome.difference, outcome.readers.df, outcome.p_value
    assert found == pytest.approx((auc[1], auc[1] - auc[0], df, p_value))
    assert outcome.difference_ci == pytest.approx(stats.t.interval(0.95, df, auc[1] - auc[0], se))


def test_van_dykes_published_analysis_of_variance_gives_the_published_test():
    """MS(T:R), Cov2 and Cov3 are as the MRMCaov manual prints them, with DeLong's method."""
    variance = ReaderVariance(
        readers=5,
        patients=114,
        between_readers=2 * 0.0005510306,
        error=2 * (0.0007921325 - 0.0003420090),
        covariance=2 * (0.0003395265 - 0.0002358497),
    )
    assert variance.error_of_mean() == pytest.approx((0.0206825, 15.06611), rel=1e-5)


def test_van_dykes_ratings_give_mrmcaovs_results_and_rjafrocs_power(shared):
    path = shared / "stats" / "vandyke.csv"
    if not path.exists():
        pytest.skip("needs MRMCaov's VanDyke data, with the columns of a table of readings")
    arms = compare(path, reference="2").arms
    first, second = arms["1"]["target"], arms["2"]["target"]
    assert (first.auc, *first.auc_ci) == pytest.approx((0.8970370, 0.8253461, 0.9687280), abs=1e-7)
    assert (second.auc, second.auc_se) == pytest.approx((0.9408374, 0.02150464), abs=1e-7)
    assert (first.difference, *first.difference_ci, first.p_value) == pytest.approx(
        (-0.04380032, -0.0878671960, 0.0002665519, 0.05123303), abs=1e-8
    )
    table = pd.read_csv(path).sort_values(["arm", "reader", "patient"])
    called = compare(table.assign(threshold=3), reference="2").arms["1"]["target"]
    assert called.operating_point.sensitivity.ci == pytest.approx((0.6961876, 0.9482568), abs=1e-7)
    assert called.sensitivity_difference.ci == pytest.approx((-0.1780371, -0.0175185), abs=1e-7)

    # RJafroc sizes a study from the jackknife's covariances.
    truth, scores = (
        table["truth"].to_numpy()[:114] == 1,
        table["score"].to_numpy().reshape(2, 5, -1),
    )

    def differences(kept):
        return np.subtract(*wins(truth[kept], scores[..., kept]).mean((2, 3)))

    left_out = np.transpose([differences(kept) for kept in ~np.eye(114, dtype=bool)])
    contributions = (left_out - left_out.mean(1, keepdims=True)) * np.sqrt(113 / 114)
    variance = ReaderFigures(differences(slice(None)), contributions, 45).variance()
    powers = [variance.power(0.04380032, *size) for size in [(10, 165), (6, 111)]]
    assert powers == pytest.approx([0.80541995, 0.5526116], abs=1e-4)  # less the other tail


def test_a_patients_slices_count_as_one_patient(rng):
    table = ReaderTrial(patients=15).table(rng)
    copies = pd.concat([table.assign(slice=index) for index in range(3)])
    assert short(copies).difference_ci == pytest.approx(short(table).difference_ci)


def test_readers_who_agree_leave_only_the_patients_error(rng):
    trial = ReaderTrial(readers=1, patients=20, slices=3)
    table = trial.table(rng)
    alone, twins = short(table), short(pd.concat([table, table.assign(reader="twin")]))
    assert alone.readers is None and twins.readers.df is None
    assert twins.difference_se == pytest.approx(alone.difference_se)


def test_readers_with_their_own_patients_are_a_t_test_over_readers(rng):
    table = ReaderTrial(readers=4, patients=48).table(rng)
    table = table[table["reader"] == "r" + (table["patient"] % 4).astype(str)]
    areas = table.groupby(["arm", "reader"])[["truth", "score"]].apply(
        lambda rows: roc_area(rows["truth"], rows["score"]).repeats[0]
    )
    expected = stats.ttest_rel(areas["short"], areas["full"]).pvalue
    assert short(table).p_value == pytest.approx(expected)


def test_a_reader_column_that_names_each_arms_model_changes_nothing(rng):
    table = ReaderTrial(readers=1).table(rng)
    assert short(table.assign(reader=table["arm"])) == short(table.drop(columns="reader"))


def test_error_rates_hold_in_roe_and_metzs_model(rng):
    """With 500 runs, a true 5% is under 8%, and a true 2.5% under 4.6%, 999 times in 1,000."""
    assert 0.02 < measure_rates(ReaderTrial(patients=25), 500, rng)[0] < 0.08
    _, plain, verdict = measure_rates(ReaderTrial(3, separation=2.5, loss=0.05), 500, rng)
    assert verdict < 0.046 < plain


@pytest.mark.parametrize(
    ("trial", "verdict", "reason"),
    [
        (ReaderTrial(8, 200, reader_variance=0.001), "non-inferior", None),
        (ReaderTrial(8, 200, loss=0.2), "inferior", "exceed the margin"),
        (ReaderTrial(3, 15), "inconclusive", "do not rule out"),
        (ReaderTrial(5, 9), "inconclusive", "needs at least 10"),
        (ReaderTrial(5, 50, separation=0), "inconclusive", "not shown to beat chance"),
    ],
)
def test_verdicts(trial, verdict, reason, rng):
    outcome = short(trial.table(rng), margin=0.05)
    assert outcome.verdict == verdict
    assert reason in outcome.reason if reason else outcome.non_inferior


def test_more_readers_need_fewer_patients_and_perfect_readers_give_no_size(rng):
    table = ReaderTrial().table(rng)
    summary = short(table, margin=0.08).readers
    sizes = [size.patients for size in summary.sizes if size.patients]
    assert len(sizes) > 3 and sizes == sorted(sizes, reverse=True)
    needed = summary.variance.patients_for_power(0.05, 10)
    assert (
        summary.variance.power(0.05, 10, needed - 1)
        < 0.8
        <= summary.variance.power(0.05, 10, needed)
    )
    perfect = short(table.assign(score=table["truth"]))
    assert perfect.verdict == "inconclusive" and perfect.difference_ci[0] < -0.02
    assert not any(size.patients for size in perfect.readers.sizes)


def test_small_lesions_are_described_apart(rng):
    table = ReaderTrial(patients=20).table(rng)
    table["lesion_area_mm2"] = np.where(table["patient"] % 2, 100, 900)
    expected = short(table.query("truth == 0 or lesion_area_mm2 == 100"))
    assert short(table).small_lesions.difference_ci == pytest.approx(expected.difference_ci)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.query("reader != 'r1' or arm == 'full'"), "no rating .* these readers: r1"),
        (lambda t: t.drop(3), "reader 'r0', arm 'short'.*1 cases are in only one"),
        (lambda t: t.assign(reader=t["reader"].mask(t.index == 3)), "row 3 names no reader"),
        (lambda t: t.assign(truth=t["truth"] ^ (t["reader"] == "r1")), "same for every reader"),
        (lambda t: t.assign(truth=t["patient"]), "only on a 'truth' of 0 and 1"),
        (lambda t: t.assign(abstained=t["truth"]), "abstentions"),
    ],
)
def test_a_table_that_cannot_be_analysed_is_refused(edit, message, rng):
    with pytest.raises(InputError, match=message):
        short(edit(ReaderTrial(patients=5).table(rng)))


def test_the_command_takes_a_reader_column(rng, tmp_path):
    table, path = ReaderTrial().table(rng), tmp_path / "readings.csv"
    table.rename(columns={"reader": " Reader"}).to_csv(path, sep=";", index=False)
    arguments = ["compare", str(path), "--reference", "full", "--margin", "0.08"]
    printed = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert printed["arms"]["short"]["target"]["p_value"] == pytest.approx(short(table).p_value)
    text = CliRunner().invoke(app, arguments).stdout
    assert "Obuchowski-Rockette" in text and "r4" in text and "80% power" in text
