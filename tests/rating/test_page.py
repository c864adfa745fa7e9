"""The rating page, in real Chromium against a real server."""

import numpy as np
from playwright.sync_api import expect

from scantrial.rating.answers import AnswerStore, rater_id
from scantrial.rating.questionnaire import (
    Choice,
    Item,
    Question,
    Questionnaire,
    new_token,
    write_picture,
)
from scantrial.rating.reader_study.analysis import analyse_rating


def begin(page, url, rater):
    page.goto(url)
    page.get_by_label("Your name").fill(rater)
    page.keyboard.press("Enter")


def showing(page, item, question):
    expect(page.locator(f"img[src$='{item.pictures[0]}']")).to_be_visible()
    expect(page.locator("[aria-current=true]")).to_contain_text(question)


def saved(folder, rater):
    answers = AnswerStore(folder).read_sheet(rater).answers
    return [[answer.value for answer in entry.values()] for entry in answers.values()]


def test_a_rater_answers_by_keyboard_corrects_and_resumes_after_a_kill(page, prepared, served):
    folder, rater, urls = prepared(patients=1, slices=1), "<b>r1</b>", []
    first, second = Questionnaire.read(folder).order(rater_id(rater))
    page.on("request", lambda request: urls.append(request.url))
    with served(folder) as (_, url):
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
        expect(page.locator("[aria-pressed=true]")).to_have_text(["Yyes", "2good", "4poor"])
        page.keyboard.press("5")
        showing(page, second, "white matter lesions")
        for word in ("high-field", "low-field", "case-", "volume-"):
            assert word not in page.content() + " ".join(urls)
        assert all(asked.startswith(url) for asked in urls)

    # The killed server's port is no longer the test's entry, so the browser stands in for it.
    page.route("**/answer", lambda route: route.abort())
    page.keyboard.press("n")
    expect(page.get_by_role("alert")).to_contain_text("not saved")
    page.keyboard.press("1")  # meant for the next question
    page.evaluate("queue")
    expect(page.get_by_role("alert")).to_contain_text("not saved")
    showing(page, second, "white matter lesions")
    page.unroute("**/answer")

    with served(folder) as (_, url):
        begin(page, url, rater.upper())
        showing(page, second, "white matter lesions")
        page.keyboard.press("n")
        page.keyboard.down("1")
        page.keyboard.down("1")  # held
        page.keyboard.up("1")
        showing(page, second, "diagnostic quality")
        page.get_by_role("button", name="nondiagnostic").click()
        expect(page.get_by_text("Finished")).to_be_visible()
    assert saved(folder, rater) == [[1, 2, 5], [0, 1, 5]]
    assert analyse_rating(folder).finished
    page.goto((folder / "report.html").as_uri())
    expect(page.get_by_role("cell", name=rater)).to_be_visible()


def test_pictures_stand_side_by_side_and_are_not_answered_unseen(page, served, tmp_path, rng):
    def item():
        noise = rng.integers(0, 256, (3, 32, 32), np.uint8)
        return Item(id=new_token(), pictures=[write_picture(tmp_path, entry) for entry in noise])

    choices = [Choice(key=key, value=value, label=key) for value, key in enumerate("abc")]
    question = Question(name="best", text="Which is <best>?", choices=choices)
    questionnaire = Questionnaire(
        title="Sets", seed=0, questions=[question], items=[item(), item()]
    )
    questionnaire.write(tmp_path)
    first, second = questionnaire.order(rater_id("r1"))
    with served(tmp_path) as (_, url):
        begin(page, url, "r1")
        showing(page, first, question.text)
        boxes = [picture.bounding_box() for picture in page.locator("img").all()]
        assert boxes[0]["x"] < boxes[1]["x"] < boxes[2]["x"] and boxes[0]["y"] == boxes[2]["y"]
        held, slow = [], f"**/{second.pictures[2]}"
        page.route(slow, lambda route: held.append(route))
        with page.expect_request(slow):
            page.keyboard.press("c")
        page.keyboard.press("a")
        expect(page.locator("img")).to_have_count(0)
        held[0].continue_()
        showing(page, second, question.text)
        page.keyboard.press("b")
        expect(page.get_by_text("Finished")).to_be_visible()
    assert saved(tmp_path, "r1") == [[2], [1]]
