"""The operator's page, in real Chromium against a real server."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>FLAIR</b>"


def test_the_page_follows_the_scans_and_markup_stays_text(models, serving, wire, patient):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH (Debian's chromium package)")
    expect.set_options(timeout=60_000)
    scan, errors = wire.scan(patient(), range(12, 36), protocol=MARKUP), []
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as b:
        page = b.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        banners, detail = page.locator("#banners"), page.locator("#detail")
        with serving(models / "lines", allow=["127.0.0.1"]) as server:
            page.goto(server.page)
            expect(banners).to_have_text("Waiting for the first scan")

            wire.play(server.port, scan)
            expect(banners).to_contain_text("lesion: positive")
            expect(banners).to_contain_text(MARKUP)
            expect(detail).to_contain_text("positive in slice")
            for plot in ("against the pass mark", "How many slices pass"):
                expect(page.get_by_alt_text(plot)).not_to_have_js_property("naturalWidth", 0)
            assert page.locator("b, img[src=x]").count() == 0 and page.title() == "scantrial"

            with wire.connected(server.port) as (link, _):
                link.sendall(b"".join(scan[:30]))
                expect(banners).to_contain_text("Receiving")
                expect(banners).not_to_contain_text("positive")  # it was another patient's
            expect(page.get_by_role("alert")).to_contain_text("Rescan: cannot assess")
            expect(detail).to_contain_text("ended before the scan did")

            page.get_by_role("button", name="Scan 1").click()
            expect(detail).to_contain_text("positive in slice")
            page.set_viewport_size({"width": 380, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= 380
        expect(page.locator("#problem")).to_contain_text("does not answer")
    assert not errors
