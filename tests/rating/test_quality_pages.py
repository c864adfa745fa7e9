"""The quality gate's pages, in real Chromium."""

import numpy as np
import pytest
from playwright.sync_api import expect

from scantrial import InputError, virtual_cohort
from scantrial.quality.agreement import quality_agreement
from scantrial.quality.make_ruler import make_ruler
from scantrial.quality.ruler import Ruler, set_pass_level
from scantrial.quality.sets import QualityLabels
from scantrial.rating.answers import AnswerStore
from scantrial.rating.names import rater_id
from scantrial.rating.quality import collect_labels, label_quality, pick_pass_level, prepare_labels
from scantrial.rating.questionnaire import Questionnaire


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    return virtual_cohort(tmp_path_factory.mktemp("heads"), patients=2, matrix=64, slices=3)


def begin(page, url, rater):
    page.goto(url)
    page.get_by_label("Your name").fill(rater)
    page.keyboard.press("Enter")


def test_one_key_labels_a_set_and_agreement_shows_it(page, serving, heads, tmp_path):
    folder, rater = tmp_path / "labels", "<b>r1</b>"
    with serving(label_quality, heads.folder, folder, sets=2) as url:
        begin(page, url, rater)
        items = Questionnaire.read(folder).order(rater_id(rater))
        for item, keys in zip(items, ("73", "6"), strict=True):  # 7 is no answer
            expect(page.locator("#pictures")).to_have_attribute("data-item", item.id)
            expect(page.locator("figcaption")).to_have_text(list("12345"))
            page.keyboard.type(keys)
        expect(page.get_by_text("Finished")).to_be_visible()
    labels = {case.item: case.labels for case in QualityLabels.read(folder).cases}
    assert [labels[item.id] for item in items] == [{rater: 3}, {rater: 6}]

    quality_agreement(heads, folder, out=tmp_path / "agreement.html")
    page.goto((tmp_path / "agreement.html").as_uri())
    expect(page.get_by_role("cell", name=rater)).to_be_visible()
    counts = [element.locator("td").all_inner_texts() for element in page.locator(".matrix").all()]
    assert [sum(map(int, element)) for element in counts] == [10, 2]


def test_the_pass_mark_page_always_shows_the_saved_mark(page, serving, heads, tmp_path):
    make_ruler(heads.scan(0), tmp_path)
    chosen = page.locator("#questions [aria-pressed=true]")
    with serving(pick_pass_level, tmp_path) as url:
        page.clock.install()
        page.goto(url)
        expect(page.locator("figcaption")).to_have_text(list("01234567"))
        expect(page.locator("#status")).to_contain_text("Nobody has chosen")
        page.keyboard.press("6")
        expect(chosen).to_have_text("6")
        assert (Ruler.read(tmp_path).pass_level, Ruler.read(tmp_path).chosen) == (6, True)
        set_pass_level(tmp_path, 3)  # as another tab, or `quality mark --level`, would
        page.clock.fast_forward(2000)
        expect(chosen).to_have_text("3")
        page.route("**/answer", lambda route: route.abort())
        page.keyboard.press("5")
        expect(page.get_by_role("alert")).to_contain_text("not saved")
        expect(page.locator("#status")).to_have_text("The saved pass mark is level 3.")
    with serving(pick_pass_level, tmp_path) as url:
        page.goto(url)
        expect(chosen).to_have_text("3")


def test_raters_match_images_to_a_ruler(heads, tmp_path):
    ruler, folder = tmp_path / "ruler", tmp_path / "labels"
    make_ruler(heads.scan(0), ruler)
    prepare_labels(heads, folder, sets=2, ruler=ruler, seed=0, force=False)
    store = AnswerStore(folder)
    for rater, levels in {"a": (3, 6), "b": (4, 7)}.items():
        for item, level in zip(store.questionnaire.items, levels, strict=True):
            assert len(item.pictures) == 9
            store.record(rater, item.id, "quality", level)
    collect_labels(folder)
    raters = quality_agreement(heads, folder).comparisons[0]
    assert (raters.accuracy, raters.class_error, np.shape(raters.confusion)) == (0.5, 1, (8, 8))
    with pytest.raises(InputError, match="another cohort or ruler"):
        prepare_labels(heads, folder, sets=2, ruler=None, seed=0, force=False)
