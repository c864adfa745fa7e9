"""The operator's page, in real Chromium against a real server."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
from playwright.sync_api import expect

from scantrial.serving.result import Result
from scantrial.serving.store import ResultStore

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>FLAIR</b>"
LINES = range(12, 36)


def series(number):
    return f"<initialSeriesNumber>{number}</initialSeriesNumber><seriesTime>09:30:05</seriesTime>"


def card(page, number):
    return page.locator(".card", has_text=f"Series {number} ")


def test_overlapping_and_interrupted_scans_keep_their_own_results(
    page, models, serving, wire, patient, tmp_path
):
    healthy = patient(101, 0)
    noise = np.random.default_rng(0).normal(0, 0.15 * healthy.image().max(), healthy.kspace.shape)
    noisy = replace(healthy, kspace=healthy.kspace + noise.astype("f4"))
    affected = wire.scan(patient(), LINES, protocol=MARKUP, series=series(3))
    with serving(models / "lines", allow=["127.0.0.1"]) as server:
        page.goto(server.page)
        expect(page.get_by_text("Waiting for the first scan")).to_be_visible()

        # Series 3 begins first, and ends after series 4.
        with wire.connected(server.port) as (link, stream):
            link.sendall(b"".join(affected[:60]))
            expect(card(page, 3)).to_contain_text("Receiving")
            wire.play(server.port, wire.scan(healthy, LINES, series=series(4)))
            expect(card(page, 4)).to_contain_text("lesion: negative")
            expect(card(page, 3)).to_contain_text("Receiving")
            link.sendall(b"".join(affected[60:]) + wire.close)
            wire.answer(stream)
        for words in ("lesion: positive", "the threshold of", MARKUP, "acquired 09:30:05"):
            expect(card(page, 3)).to_contain_text(words)
        expect(card(page, 4)).to_contain_text("no slice reaches the threshold")
        assert page.locator("b, img[src=x]").count() == 0 and page.title() == "scantrial"

        # Series 5 breaks off, once series 6 has failed and while series 7 is found negative.
        with wire.connected(server.port) as (link, _):
            link.sendall(b"".join(wire.scan(healthy, LINES, series=series(5))[:60]))
            expect(card(page, 5)).to_contain_text("Receiving")
            expect(page.locator(".card")).to_have_count(1)  # The others were other patients'.
            wire.play(server.port, wire.scan(noisy, LINES, series=series(6)))
        expect(page.get_by_role("alert")).to_have_count(2)
        wire.play(server.port, wire.scan(healthy, LINES, series=series(7)))
        expect(card(page, 7)).to_contain_text("lesion: negative")
        for number, words in [
            (5, "Resend: cannot assess"),
            (5, "ended before the scan did"),
            (6, "Rescan: cannot assess"),
            (6, "too noisy"),
        ]:
            expect(card(page, number)).to_contain_text(words)
        for number in (5, 6, 7):
            expect(card(page, number).locator("img")).to_have_js_property("naturalWidth", 48)
        colours = page.locator("li .tag:not(.caution)").evaluate_all(
            "tags => tags.map(tag => getComputedStyle(tag).backgroundColor)"
        )
        assert len(set(colours)) == 4 and page.title() == "RESCAN · scantrial"

        page.get_by_role("button", name="Series 3").click()
        expect(page.locator("#detail")).to_contain_text("positive in slice")
        for plot in ("against the pass mark", "How many slices pass"):
            expect(page.get_by_alt_text(plot)).not_to_have_js_property("naturalWidth", 0)
        page.set_viewport_size({"width": 390, "height": 700})
        page.locator("footer").scroll_into_view_if_needed()
        expect(page.get_by_text("2 calls to answer")).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390

        # The second call moves under the pointer, and a double click must not dismiss it too.
        page.set_viewport_size({"width": 1200, "height": 800})
        card(page, 6).get_by_role("button", name="Dismiss").click()
        expect(page.get_by_role("alert")).to_have_count(1)
        card(page, 5).get_by_role("button").dispatch_event("click", {"detail": 2})
        page.get_by_role("button", name="Series 6").click()
        expect(page.locator("#detail")).to_contain_text("Dismissed at")
    expect(page.locator("#problem")).to_contain_text("does not answer")
    expect(card(page, 5)).to_have_css("opacity", "1")

    with serving() as server:
        page.goto(server.page)
        expect(page.get_by_role("alert")).to_contain_text(["Series 5"])
        assert page.get_by_role("alert").count() == 1
        page.get_by_role("button", name="Series 6").click()
        page.get_by_role("button", name="Restore the call").click()
        expect(page.get_by_role("alert")).to_contain_text(["Series 6", "Series 5"])


def test_a_call_that_cannot_be_stored_is_shown_and_stored_later(
    page, serving, wire, patient, tmp_path
):
    image = patient().image()[3, 0, 0]
    messages = [wire.header((48, 48), (224, 224, 5), 6, series=series(8))]
    messages += [wire.image(image, (224, 224, 5), index, 5.0 * index) for index in range(2)]
    with serving() as server, closing(sqlite3.connect(tmp_path / "out/results.sqlite")) as other:
        page.goto(server.page)
        other.execute("BEGIN IMMEDIATE")  # Another program holds the database.
        answer = wire.play(server.port, messages, close=False)
        assert answer.summary.meta["ScantrialOutcome"] == ["resend"] and answer.result.id == 1
        expect(card(page, 8)).to_contain_text("Resend")
        expect(card(page, 8).locator("img")).to_have_js_property("naturalWidth", 48)
        expect(page.locator("#problem")).to_contain_text("Results cannot be stored")
        other.rollback()
        expect(page.locator("#problem")).to_be_hidden()
        assert other.execute("SELECT * FROM calls").fetchall() == [(1, None)]


def test_older_scans_are_reached_by_page_and_by_day(page, serving, tmp_path):
    with serving():
        pass
    first_day = datetime(2024, 1, 1, 12, tzinfo=UTC)
    with closing(ResultStore(tmp_path / "out")) as store:
        for day in range(60):
            result = Result(received=first_day + timedelta(day), status="assessed")
            store.save(result.abstain("It moved.") if day == 0 else result)
    with serving() as server:
        page.goto(server.page)
        listed = page.locator("#scans li")
        expect(listed).to_have_count(50)
        expect(page.get_by_role("alert")).to_contain_text("It moved.")  # though it is not listed
        page.get_by_role("button", name="Older").click()
        expect(listed).to_have_count(10)
        expect(page.get_by_role("button", name="Older")).to_be_disabled()
        listed.last.click()
        expect(page.locator("#detail")).to_contain_text("It moved.")
        page.get_by_label("Up to").fill("2024-01-05")
        expect(listed).to_have_count(5)
        expect(page.locator("#banners")).to_contain_text("Scan 60")
        page.get_by_role("button", name="Newer").click()
        expect(listed.first).to_contain_text("Scan 60")
