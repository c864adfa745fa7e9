import html
import re

import numpy as np
import pytest

from scantrial.report.answer import compose_answer
from scantrial.report.limits import describe_limits
from scantrial.report.methods import describe_methods
from scantrial.report.plots.sampling import plot_masks
from scantrial.report.results import Masks


def test_the_report_is_one_offline_file_that_opens_with_the_answer(finished):
    page = finished.report.read_text()
    assert page.index(finished.results.answer) < page.index("<img")
    assert all(
        link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="(.*?)"', page)
    )
    for words in ("slice position alone", "Small lesions", "simulated", "not a medical device"):
        assert words in page


def test_markup_in_a_title_stays_text(finished):
    page = finished.report.read_text()
    assert "A &lt;b&gt;small&lt;/b&gt; trial" in page and "<b>" not in page


@pytest.mark.parametrize(
    ("verdict", "objection", "opening"),
    [
        ("non-inferior", None, "Yes: searched-25, with 25% of the lines,"),
        ("inconclusive", None, "Inconclusive:"),
        ("inferior", None, "No:"),
        ("inconclusive", "The reference guesses.", "No answer on lesion. The reference guesses."),
    ],
)
def test_the_answer_follows_the_verdict_unless_the_reference_failed(
    finished, verdict, objection, opening
):
    results = finished.results.model_copy(deep=True)
    results.arms["searched-25"]["lesion"].verdict = verdict
    results.arms["full"]["lesion"].reason = objection
    assert compose_answer(results).startswith(opening)


def test_the_limits_come_from_the_cohort(finished):
    results = finished.results.model_copy(deep=True)
    assert "specificity per patient" not in " ".join(describe_limits(results))
    results.cohort.targets["lesion"].clear_patients = 0
    assert "specificity per patient" in " ".join(describe_limits(results))


def test_an_arm_that_starts_from_another_is_no_limit(finished):
    results = finished.results.model_copy(deep=True)
    results.study["arms"]["searched-25"]["start_from"] = "full"
    assert describe_limits(results) == finished.results.limits
    assert "at least as many epochs as any other arm" in finished.report.read_text()


def test_several_contrasts_are_a_limit_on_a_trajectory_too(finished):
    results = finished.results.model_copy(deep=True, update={"masks": {}})
    assert "Every contrast is timed" not in " ".join(describe_limits(results))
    results.study["arms"]["full"]["contrast"] = ["flair", "t1"]
    assert "Every contrast is timed" in " ".join(describe_limits(results))


def test_the_report_says_that_thresholds_follow_the_patients_call(finished):
    page = finished.report.read_text()
    assert "the slices agree with the patient's call" in page
    assert "No patient is called" not in page


def test_the_methods_say_when_a_mask_is_chosen_through_a_reconstruction(finished):
    results = finished.results.model_copy(deep=True)
    assert "reconstruction" not in describe_methods(results)["searched-25"][0]
    results.study["arms"]["searched-25"]["reconstruction"] = {"kind": "interpolation"}
    assert "through the reconstruction" in describe_methods(results)["searched-25"][0]


def test_each_contrast_of_a_cine_has_a_row_with_only_its_frames(finished):
    lines = {("flair", 0): -3, ("flair", 1): -1, ("t1", 0): 2, ("t1", 1): 4}
    first, *others = (
        Masks(available=(-8, 7), deployed=(line,), folds=[(0,)], contrast=contrast, frame=frame)
        for (contrast, frame), line in lines.items()
    )
    masks = {"full": first.model_copy(update={"others": others})}
    (axes,) = plot_masks(finished.results.model_copy(update={"masks": masks})).axes
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert labels == ["full, contrast flair", "full, contrast t1"]
    bars = [bar.get_extents() for strip in axes.collections for bar in strip.get_paths()]
    centres = [bar.get_points().mean(axis=0) for bar in bars]
    np.testing.assert_allclose(centres, [(-3, -0.2), (-1, 0.2), (2, 0.8), (4, 1.2)])


def test_the_report_gives_the_reason_for_a_verdict(finished):
    outcome = finished.results.arms["searched-25"]["lesion"]
    sentence = f"<strong>searched-25</strong> is {outcome.verdict}. {outcome.reason}"
    assert (sentence in html.unescape(finished.report.read_text())) == bool(outcome.reason)
