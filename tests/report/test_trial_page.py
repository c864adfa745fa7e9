import re

import pytest

from scantrial.report import wording
from scantrial.report.limits import limits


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
    assert wording.answer(results).startswith(opening)


def test_the_limits_come_from_the_cohort(finished):
    results = finished.results.model_copy(deep=True)
    assert "specificity per patient" not in " ".join(limits(results))
    results.cohort.targets["lesion"].clear_patients = 0
    assert "specificity per patient" in " ".join(limits(results))
