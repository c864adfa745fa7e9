"""The rating page, in real Chromium against a real server."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect
from scipy import ndimage

from scantrial import analyse_rating, prepare_rating, read_scan, serve_rating
from scantrial.rating.answers import AnswerStore
from scantrial.rating.names import rater_id
from scantrial.rating.questionnaire import (
    Choice,
    Item,
    Question,
    Questionnaire,
    new_token,
    write_picture,
)


def begin(page, url, rater):
    page.goto(url)
    page.get_by_label("Your name").fill(rater)
    page.keyboard.press("Enter")


def showing(page, item, question=""):
    expect(page.locator("#pictures")).to_have_attribute("data-item", item.id)
    expect(page.locator("[aria-current=true]")).to_contain_text(question)


def saved(folder, rater):
    answers = AnswerStore(folder).read_sheet(rater).answers
    return [[answer.value for answer in entry.values()] for entry in answers.values()]


def stop_clock(page):
    """The page's timers then run only when a test says so, however slow the machine is."""
    page.clock.install(time=0)
    page.clock.pause_at(3600)


@pytest.fixture
def sets(tmp_path, rng):
    """Write a questionnaire of one question, and return its items in the order of rater r1."""

    def write(sessions):
        def item(session):
            noise = rng.integers(0, 256, (3, 32, 32), np.uint8)
            pictures = [write_picture(tmp_path, entry) for entry in noise]
            return Item(id=new_token(), pictures=pictures, session=session)

        choices = [Choice(key=key, value=value, label=key) for value, key in enumerate("abc")]
        question = Question(name="best", text="Which is <best>?", choices=choices)
        items = list(map(item, sessions))
        questionnaire = Questionnaire(title="Sets", seed=0, questions=[question], items=items)
        questionnaire.write(tmp_path)
        return questionnaire.order(rater_id("r1"))

    return write


def test_a_rater_answers_by_keyboard_corrects_and_resumes_after_a_stop(page, prepared, serving):
    folder, rater, urls = prepared(patients=1, slices=1), "<b>r1</b>", []
    first, second = Questionnaire.read(folder).order(rater_id(rater))
    page.on("request", lambda request: urls.append(request.url))
    with serving(serve_rating, folder) as url:
        begin(page, url, rater)
        showing(page, first, "white matter lesions")
        expect(page.locator("#who")).to_have_text(rater)
        page.keyboard.type("3xY92")  # only Y and 2 are answers
        showing(page, first, "diagnostic quality")
        assert saved(folder, rater) == [[1, 2]]
        page.reload()
        showing(page, first, "diagnostic quality")
        page.keyboard.press("4")
        showing(page, second, "white matter lesions")
        page.keyboard.press("ArrowLeft")
        showing(page, first, "diagnostic quality")
        expect(page.locator("section [aria-pressed=true]")).to_have_text(["Yyes", "2good", "4poor"])
        page.keyboard.press("5")
        showing(page, second, "white matter lesions")
        expect(page.get_by_role("button", name="yes")).to_be_enabled()
        for word in ("high-field", "low-field", "case-", "volume-"):
            assert word not in page.content() + " ".join(urls)
        assert all(asked.startswith(url) for asked in urls)

    # The stopped server's port is no longer the test's, so the browser stands in for it.
    page.route("**/answer", lambda route: route.abort())
    page.keyboard.press("n")
    expect(page.get_by_role("alert")).to_contain_text("not saved")
    page.keyboard.press("1")  # meant for the next question
    page.evaluate("queue")
    expect(page.get_by_role("alert")).to_contain_text("not saved")
    showing(page, second, "white matter lesions")
    page.unroute("**/answer")

    with serving(serve_rating, folder) as url:
        begin(page, url, rater)
        showing(page, second, "white matter lesions")
        page.keyboard.press("n")
        page.keyboard.down("1")
        page.keyboard.down("1")  # held
        page.keyboard.up("1")
        showing(page, second, "diagnostic quality")
        page.get_by_role("button", name="nondiagnostic").click()
        expect(page.get_by_text("Finished. Thank you.")).to_be_visible()
    assert saved(folder, rater) == [[1, 2, 5], [0, 1, 5]]
    assert analyse_rating(folder).finished
    page.goto((folder / "report.html").as_uri())
    expect(page.get_by_role("cell", name=rater)).to_be_visible()


def test_a_radiologist_windows_zooms_pans_scrolls_and_marks(page, nifti, table, serving, tmp_path):
    volume = np.zeros((48, 48, 3), np.float32)  # towards the patient's right, front and top
    volume[8:40, 8:40] = 1
    volume[13:18, 30:35, 2] = 6  # a lesion at the front left of the top slice
    volume[15, 32, 2] = 12  # and its core
    path = nifti("a.nii", volume, np.diag([4, 4, 9, 1]))
    folder = prepare_rating(table(("p", "a", path.name)), out=tmp_path / "s", slices=1).folder
    canvas = page.locator("canvas")

    def screen():
        return np.asarray(Image.open(io.BytesIO(canvas.screenshot())).convert("RGB"))[..., 2]

    def white_spot():
        """Return the area of what is white, and its centre (x, y) on the page."""
        is_white, box = screen() == 255, canvas.bounding_box()
        y, x = ndimage.center_of_mass(is_white)
        return is_white.sum(), np.array([box["x"] + x, box["y"] + y])

    def drag(start, by, button="left"):
        page.mouse.move(*start)
        page.mouse.down(button=button)
        page.mouse.move(*(start + by))
        page.mouse.up(button=button)

    with serving(serve_rating, folder) as url:
        begin(page, url, "r1")
        canvas.hover()
        page.keyboard.press("ArrowDown")
        page.keyboard.press("ArrowDown")
        assert screen().max() < 255
        page.mouse.wheel(0, -100)
        expect(page.get_by_text("Slice 2 of 3")).to_be_visible()
        page.keyboard.press("ArrowUp")
        area, spot = white_spot()
        sides = {side.inner_text(): side.bounding_box() for side in page.locator(".side").all()}
        assert sides["R"]["x"] < sides["A"]["x"] < spot[0] < sides["L"]["x"]
        assert sides["A"]["y"] < spot[1] < sides["L"]["y"] < sides["P"]["y"]

        drag(spot, (480, 50), "right")  # A wider window shows the core within the lesion.
        assert 0 < white_spot()[0] < area / 2
        page.keyboard.press("r")
        page.mouse.move(*spot)
        page.keyboard.down("Control")
        for _ in range(3):
            page.mouse.wheel(0, -100)
        page.keyboard.up("Control")
        expect(page.locator("#readout")).to_contain_text("Zoom 200%")
        page.keyboard.press("p")
        drag(spot, (-60, 40))
        zoomed_area, moved = white_spot()
        assert zoomed_area == pytest.approx(4 * area, rel=0.1)
        np.testing.assert_allclose(moved - spot, (-60, 40), atol=3)

        page.keyboard.press("m")
        page.mouse.dblclick(*moved)
        page.mouse.click(*(moved + 90))
        expect(page.locator("#marks span")).to_have_count(2)
        page.mouse.click(*(moved + 92))
        expect(page.locator("#marks span")).to_have_count(1)
        page.reload()
        expect(canvas).to_be_visible()
        expect(page.get_by_text("Mark 1, slice 3")).to_be_visible()
        page.keyboard.press("y")
        expect(page.locator("[aria-current=true]")).to_contain_text("confident")
    analyse_rating(folder)
    (mark,) = pd.read_csv(folder / "marks.csv").itertuples()
    assert read_scan(path).image()[mark.slice, 0, 0, mark.row, mark.column] == pytest.approx(12)


def test_pictures_stand_side_by_side_and_are_not_answered_unseen(page, serving, sets, tmp_path):
    first, second, third, fourth = sets([0] * 4)
    stop_clock(page)
    with serving(serve_rating, tmp_path) as url:
        begin(page, url, "r1")
        showing(page, first, "Which is <best>?")
        boxes = [picture.bounding_box() for picture in page.locator("canvas").all()]
        assert boxes[0]["x"] < boxes[1]["x"] < boxes[2]["x"] and boxes[0]["y"] == boxes[2]["y"]
        held, slow = [], f"**/{second.pictures[2]}"
        page.route(slow, lambda route: held.append(route))
        with page.expect_request(slow):
            page.keyboard.press("c")
        page.keyboard.press("a")
        expect(page.locator("canvas")).to_have_count(0)
        held[0].continue_()
        showing(page, second)
        page.keyboard.press("c")  # struck twice
        page.clock.run_for(500)

        def click(count, then_showing):
            page.mouse.down(click_count=count)
            page.mouse.up(click_count=count)
            page.evaluate("queue")
            showing(page, then_showing)

        page.locator("section button").nth(1).hover()
        click(1, third)
        click(1, third)  # The second tap of a finger has no count, and is known by its haste.
        page.clock.run_for(500)
        click(2, third)  # A slow double click is known by its count.
        click(1, fourth)
    assert saved(tmp_path, "r1") == [[2], [1], [1]]


def test_a_correction_returns_to_the_first_unanswered_picture(page, serving, sets, tmp_path):
    items = sets([0] * 4)
    stop_clock(page)
    with serving(serve_rating, tmp_path) as url:
        begin(page, url, "r1")
        for item, key in zip(items, ["a", "b", "a", "ArrowLeft"], strict=True):
            showing(page, item)
            page.keyboard.press(key)
        for item, key in zip(items[2::-1], ["ArrowLeft", "ArrowLeft", "c"], strict=True):
            showing(page, item)
            expect(page.locator("#status")).to_contain_text("gone back")
            page.keyboard.press(key)
        showing(page, items[3])
        expect(page.locator("#status")).to_contain_text("correction is saved")
        page.clock.run_for(500)
        page.keyboard.press("c")
        expect(page.get_by_text("Finished. Thank you.")).to_be_visible()
    assert saved(tmp_path, "r1") == [[2], [1], [0], [2]]


def test_a_session_ends_in_a_pause_and_cannot_be_changed_from_the_next(
    page, serving, sets, tmp_path
):
    first, second = sets([0, 1])
    with serving(serve_rating, tmp_path) as url:
        begin(page, url, "r1")
        showing(page, first)
        page.keyboard.press("a")
        expect(page.get_by_text("Session 1 of 2 is finished")).to_be_visible()
        page.reload()
        expect(page.get_by_text("Session 1 of 2 is finished")).to_be_visible()
        page.keyboard.press("b")
        page.get_by_role("button", name="Begin the next").click()
        showing(page, second)
        page.keyboard.press("ArrowLeft")
        page.keyboard.press("c")
        expect(page.get_by_text("Finished. Thank you.")).to_be_visible()
    assert saved(tmp_path, "r1") == [[0], [2]]


def test_a_like_name_is_asked_about_in_a_study_of_version_1(page, serving, stored_study):
    def rename(rater):
        page.get_by_role("button", name="Change rater").click()
        page.get_by_label("Your name").fill(rater)
        page.keyboard.press("Enter")

    with serving(serve_rating, stored_study) as url:
        begin(page, url, "Dr Chen")
        page.get_by_role("button", name="Yes, I am Dr. Chen").click()
        expect(page.locator("#who")).to_have_text("Dr. Chen")
        expect(page.locator("canvas")).to_be_visible()
        expect(page.get_by_role("button", name="M Mark")).to_be_hidden()
        expect(page.locator(".side")).to_have_count(0)
        page.keyboard.press("4")
        expect(page.get_by_text("Finished. Thank you.")).to_be_visible()
        rename("Li Chen")
        page.get_by_role("button", name="someone else").click()
        expect(page.locator("#who")).to_have_text("Li Chen")
        rename("li chen")
        page.get_by_role("button", name="someone else").click()
        expect(page.get_by_role("alert")).to_contain_text("Add to your name")
    assert analyse_rating(stored_study, force=True).raters == {"Dr. Chen": 2}
