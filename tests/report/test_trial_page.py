import html
import re

import numpy as np
import pandas as pd
import pytest

from scantrial.report.answer import compose_answer
from scantrial.report.headline import compose_headline
from scantrial.report.limits import describe_limits
from scantrial.report.methods import describe_methods
from scantrial.report.plots.forest import plot_endpoint_differences
from scantrial.report.plots.sampling import plot_masks
from scantrial.report.plots.style import arm_colours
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


def test_the_headline_says_how_much_faster_read_by_what_and_what_is_missed(finished):
    results = finished.results.model_copy(deep=True)
    results.arms["searched-25"]["lesion"].verdict = "non-inferior"
    results.arms["full"]["lesion"].reason = None
    rows = pd.read_csv(finished.predictions).query("arm == 'searched-25' and truth == 1")
    missed = (rows["score"] < rows["threshold"]).sum()
    headline = compose_headline(results)
    assert headline.startswith("A scan that measures 25% of the k-space lines, 4.0 times faster")
    assert "read by a neural network" in headline and f"missed {missed} of {len(rows)}" in headline
    results.arms["searched-25"]["lesion"].verdict = "inferior"
    assert compose_headline(results).startswith("No scan was shown to be as good")


def test_every_mistake_is_listed_and_those_that_the_reference_avoided_come_first(finished):
    listed = pd.read_csv(finished.folder / "tables/mistakes.csv").query("arm == 'searched-25'")
    patients = pd.read_csv(finished.folder / "folds.csv", index_col="number")["patient"]
    rows = pd.read_csv(finished.predictions).set_index(["arm", "patient", "slice"])
    is_right = (rows["score"] >= rows["threshold"]) == rows["truth"]
    places = list(zip(patients[listed["patient_number"]], listed["slice"], strict=True))
    assert sorted(places) == sorted(is_right["searched-25"].loc[lambda right: ~right].index)
    assert listed["reference_was_right"].tolist() == is_right["full"][places].tolist()
    order = list(zip(listed["mistake"] != "missed", -listed["reference_was_right"], strict=True))
    assert order == sorted(order)


def test_no_file_of_the_report_names_a_patient(finished):
    paths = [*finished.folder.glob("*.html"), *finished.folder.glob("tables/*")]
    paths += [finished.folder / "methods.txt", finished.folder / "results.json"]
    assert [path.name for path in paths if "virtual-00" in path.read_text()] == []


def test_an_arm_keeps_its_colour_whatever_its_verdict(finished):
    results = finished.results.model_copy(deep=True)
    colour = arm_colours(results)["searched-25"]
    for verdict, fill in {"non-inferior": colour, "inferior": "white"}.items():
        results.arms["searched-25"]["lesion"].verdict = verdict
        dot = plot_endpoint_differences(results)[0].axes[0].lines[1]
        assert (dot.get_color(), dot.get_markerfacecolor()) == (colour, fill)
