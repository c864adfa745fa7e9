import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

from scantrial import InputError
from scantrial.cli.rating import app
from scantrial.rating.reader_study.analysis import analyse_rating
from scantrial.rating.reader_study.key import UnblindingKey, make_questions
from scantrial.rating.reader_study.statistics import compare_arms, min_patients, summarise_answers

QUESTIONS = make_questions("lesions")


def frame(values):
    """From (arms, patients, levels, raters), the same for each question."""
    rows = [("abc"[arm], *rest) for arm, *rest in np.ndindex(values.shape)]
    answers = pd.DataFrame(rows, columns=["arm", "patient", "level", "rater"])
    return answers.assign(**{question.name: values.ravel() for question in QUESTIONS})


def exact_p(differences):
    """The signed-rank test, by trying every pattern of signs."""
    moved = differences[differences != 0]
    ranks = stats.rankdata(abs(moved))
    sums = np.array(list(product([-1, 1], repeat=len(moved)))) @ ranks
    return np.mean(abs(sums) >= abs(np.sign(moved) @ ranks))


def test_tests_are_of_patients_and_holm_corrected(rng):
    values = rng.integers(1, 4, (3, 9, 3, 2)) + np.array([0, 0, 2])[:, None, None, None]
    tests = compare_arms(frame(values), list("abc"), QUESTIONS[2:])
    totals = dict(zip("abc", values.sum(axis=(2, 3)), strict=True))
    expected = [exact_p(totals[test.arm] - totals[test.against]) for test in tests]
    assert [test.p_value for test in tests] == pytest.approx(expected)
    holm = np.maximum.accumulate(np.sort(expected) * [3, 2, 1]).clip(max=1)
    assert sorted(test.p_adjusted for test in tests) == pytest.approx(holm)
    assert [(t.against + t.arm, t.patients, t.differs) for t in tests] == [
        ("ab", 9, False),
        ("ac", 9, True),
        ("bc", 9, True),
    ]
    assert tests[1].difference == pytest.approx(values[2].mean() - values[0].mean())
    summary = summarise_answers(frame(values), "b", QUESTIONS[2])
    assert (summary.mean, summary.sd) == pytest.approx(
        (values[1].mean(), stats.tstd(values[1], axis=None))
    )


def test_a_larger_study_agrees_with_scipy(rng):
    values = rng.integers(1, 6, (2, 60, 3, 1))
    (test,) = compare_arms(frame(values), list("ab"), QUESTIONS[2:])
    assert test.p_value == pytest.approx(stats.wilcoxon(*values.sum(axis=(2, 3))).pvalue)


def test_a_harsh_rater_who_has_seen_one_arm_makes_no_difference():
    answers = frame(np.broadcast_to([1, 5], (2, 8, 2, 2))).query("rater == 0 or arm == 'b'")
    equal, *unpaired = compare_arms(answers, list("abc"), QUESTIONS[2:])
    assert (equal.difference, equal.p_value, equal.p_adjusted) == (0, 1, 1)
    assert [(test.patients, test.p_value) for test in unpaired] == [(0, None)] * 2


@pytest.mark.parametrize("tests", [1, 3, 9])
def test_fewer_patients_than_needed_can_never_differ(tests):
    needed = min_patients(tests)
    assert exact_p(np.ones(needed)) * tests < 0.05 <= exact_p(np.ones(needed - 1)) * tests


def test_a_partly_finished_study_says_so_and_names_stay_text(prepared, rate):
    arms = ("<b>high</b>", "=1+1")
    folder = prepared(arms=arms)
    with pytest.raises(InputError, match="no answers yet"):
        analyse_rating(folder)
    rate(folder, "r1", lambda o: [1, 1, 2] if o.arm == arms[0] else [o.level, 3, 5])
    first = analyse_rating(folder)
    assert first.finished and first == analyse_rating(folder)
    assert [summary["lesion_seen"].mean for summary in first.arms.values()] == [1, 0.5]
    assert [test.difference for test in first.tests] == [-0.5, 2, 3]
    assert first.notes[0].startswith("Too few patients")

    rate(folder, "@<i>r2", lambda o: [0] if (o.arm, o.level) == (arms[0], 0) else [])
    with pytest.raises(InputError, match="--force"):
        analyse_rating(folder)
    second = analyse_rating(folder, force=True)
    assert (second.finished, second.raters) == (False, {"r1": 8, "@<i>r2": 0})
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "Not finished: 8 of 16" in page and "&lt;b&gt;high" in page
    assert "<b>" not in page and "<i>" not in page
    rows = pd.read_csv(folder / "answers.csv")
    assert rows["rater"].value_counts().to_dict() == {"r1": 8, "'@<i>r2": 2}
    assert rows.groupby("arm")["quality"].mean().to_dict() == {arms[0]: 2, "'=1+1": 5}


def test_the_page_says_which_way_the_arms_differ(prepared, rate):
    folder = prepared(patients=7, slices=1)
    rate(folder, "r1", lambda origin: [1, 2, 1] if origin.arm == "high-field" else [0, 2, 4])
    assert [test.differs for test in analyse_rating(folder).tests] == [True, False, True]
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "low-field against high-field: the finding was seen less often" in page
    assert "low-field against high-field: lower quality" in page


def test_a_study_of_version_1_gives_the_analysis_that_it_stored(stored_study):
    stored = json.loads((stored_study / "analysis.json").read_text())
    answers = (stored_study / "answers.csv").read_text()
    for force in (False, True):
        analysis = analyse_rating(stored_study, force=force).model_dump(exclude={"detection"})
        assert analysis == {name: stored[name] for name in stored.keys() - {"format", "version"}}
    assert (stored_study / "answers.csv").read_text() == answers
    assert "percentile 99.8" in (stored_study / "report.html").read_text()


def test_another_studys_key_is_refused(prepared):
    folder = prepared()
    key = UnblindingKey.read(folder)
    key.origins.popitem()
    key.write(folder)
    with pytest.raises(InputError, match=r"key\.json is another study's"):
        analyse_rating(folder)


def test_the_commands_work_from_the_first_answer(head, table, rate, tmp_path):
    def run(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout

    scans, folder = table(("p", "a", head("a.nii")), ("p", "b", "a.nii")), tmp_path / "s"
    assert "Wrote 6 pictures" in run("prepare", scans, "--out", folder)
    printed = run("prepare", scans, "--out", folder, "--slices", 1, "--force", "--json")
    assert json.loads(printed)["arms"] == {"a": 1, "b": 1}
    rate(folder, "r1", lambda origin: [1] if origin.arm == "a" else [])
    assert "nothing is tested" in run("analyse", folder)
    assert json.loads(run("analyse", folder, "--json"))["arms"]["a"]["lesion_seen"]["mean"] == 1


@pytest.mark.parametrize("name", ["answers.csv", "report.html"])
def test_an_analysis_replaces_no_file_of_the_users_and_names_no_folder(prepared, rate, name):
    folder = prepared()
    rate(folder, "r1", lambda origin: [1, 1, 2])
    (folder / name).write_text("mine")
    with pytest.raises(InputError, match="not written by scantrial"):
        analyse_rating(folder, force=True)
    assert (folder / name).read_text() == "mine"
    (folder / name).unlink()
    analyse_rating(folder)
    for file in filter(lambda path: path.is_file(), folder.iterdir()):
        assert str(folder.parent) not in file.read_text()
