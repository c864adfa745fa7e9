"""The trial's report, as a reader uses it in a browser."""

import re

import pandas as pd
import pytest
from playwright.sync_api import expect


@pytest.fixture
def report(page, finished):
    page.goto(finished.report.as_uri())
    return page


def test_the_contents_lead_to_every_section(report):
    links = report.locator("nav a")
    assert links.all_inner_texts() == report.locator("h2").all_inner_texts()
    links.get_by_text("Who took part").click()
    expect(report.get_by_role("heading", name="Who took part")).to_be_in_viewport()
    assert not re.search(r"\b(floor|budgets?|tenth)\b", report.inner_text("main"), re.IGNORECASE)


def test_the_viewer_shows_a_listed_mistake_under_every_arm(report, finished):
    buttons = report.locator(".mistakes[open] button")
    caption = report.locator("#viewer figure:visible figcaption")
    buttons.nth(1).click()
    expect(caption).to_contain_text(buttons.nth(1).inner_text() + ":")
    report.keyboard.press("ArrowLeft")
    expect(caption).to_contain_text(buttons.first.inner_text() + ":")

    number, index = map(int, re.findall(r"\d+", buttons.first.inner_text()))
    patient = pd.read_csv(finished.folder / "folds.csv", index_col="number")["patient"][number]
    rows = pd.read_csv(finished.predictions)
    rows = rows[(rows["patient"] == patient) & (rows["slice"] == index)].set_index("arm")
    tiles = report.locator("#viewer figure:visible .tiles > div")
    for tile, arm in zip(tiles.all(), ["full", "searched-25"], strict=True):
        assert re.fullmatch(rf"{arm}: .* {rows['score'][arm]:.2f}", tile.inner_text().strip())
        assert tile.locator("img").evaluate("image => image.naturalWidth") == 40
    expect(tiles.last).to_contain_text("missed")

    report.get_by_role("button", name="Next").click()
    expect(caption).to_contain_text(buttons.nth(1).inner_text() + ":")
    expect(tiles.first.locator("svg")).to_be_visible()
    report.get_by_label("Outline").uncheck()
    expect(tiles.first.locator("svg")).to_be_hidden()


def test_the_copy_for_sharing_lists_the_mistakes_and_shows_no_patient(page, finished):
    page.goto((finished.folder / "report-no-pictures.html").as_uri())
    expect(page.locator(".mistakes[open] td").first).to_contain_text("Patient")
    assert page.locator("img:not(.plot), svg, #activations").count() == 0
    assert page.locator("img").count() == len(list(finished.folder.glob("figures/*.svg")))


def test_the_page_fits_a_phone_goes_dark_and_prints_on_white(report):
    def lightness(style):
        colour = report.evaluate(f"getComputedStyle(document.body).{style}")
        return max(map(int, re.findall(r"\d+", colour)))

    report.set_viewport_size({"width": 390, "height": 800})
    assert report.evaluate("document.documentElement.scrollWidth") == 390
    scales = report.eval_on_selector_all(".plot", "all => all.map(p => p.width / p.naturalWidth)")
    assert min(scales) > 0.7  # so that 10-point text is at least 9 pixels high
    report.emulate_media(color_scheme="dark")
    assert lightness("backgroundColor") < 50 and lightness("color") > 200
    report.emulate_media(media="print")
    report.set_viewport_size({"width": 720, "height": 1000})
    assert lightness("color") < 60
    assert report.evaluate("document.documentElement.scrollWidth") == 720
