"""The quality page in real Chromium, and the rules that it states."""

import base64
import io
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from scantrial.data.virtual import virtual_patient
from scantrial.quality.checks import check_noise
from scantrial.quality.scoring import score_quality
from scantrial.report.quality import Assessment, QualityThresholds
from scantrial.report.quality_rules import explain_verdict, find_worst_slice


def test_the_page_shows_the_worst_slice_and_sorts_both_ways_by_every_heading(page, tmp_path, rng):
    head = virtual_patient(rng, matrix=64, slices=8)[0].image()[2:6, 0, 0]
    noise_by_slice = {"<i>a": 0.08, "scan 2": (0.01, 0.01, 0.25, 0.01), "scan 10": 0.2}
    for name, sds in noise_by_slice.items():
        noise = np.reshape(sds, (-1, 1, 1)) * head.max() * rng.standard_normal(head.shape)
        image = nibabel.Nifti1Image(np.abs(head + noise).T.astype("f4"), np.diag([-3, -3, 5, 1]))
        nibabel.save(image, tmp_path / f"{name}.nii")
    (tmp_path / "broken.nii").write_text("not an image")
    scans = score_quality(tmp_path, out=tmp_path / "page.html").scans
    page.goto((tmp_path / "page.html").as_uri())
    expect(page.locator(".answer")).to_contain_text("1 more file was not scored")

    row = page.locator("#scans tr", has_text="scan 2")
    (spoilt,) = (scan for scan in scans if "scan 2" in scan.file)
    expect(row).to_contain_text(explain_verdict(spoilt))
    expect(row).to_contain_text("Slice 2, score")
    content = base64.b64decode(row.locator("img").get_attribute("src").split(",")[1])
    with Image.open(io.BytesIO(content)) as picture:
        assert np.array(picture)[:8, :8].mean() > 20  # The other slices' corners are black.

    def shown():
        by_file = {scan.file: scan for scan in scans}
        return [by_file[file] for file in page.locator("#scans .file").all_inner_texts()]

    assert shown() == sorted(scans, key=lambda scan: scan.rank)
    keys = {
        "File": lambda scan: list(noise_by_slice).index(scan.file.split("/")[-1][:-4]),
        "Verdict": lambda scan: scan.rank,
        "Noise score": lambda scan: scan.score,
        "Motion": lambda scan: scan.motion,
        "Slices that fail": lambda scan: sum(one.verdict == "fail" for one in scan.slices),
        "Worst slice": lambda scan: min(one.score for one in scan.slices),
    }
    assert page.locator("#scans th").all_inner_texts() == list(keys)
    page.set_viewport_size({"width": 390, "height": 700})
    for heading, key in keys.items():
        orders = {}
        for _ in range(2):
            page.get_by_role("button", name=heading).click()
            order = page.locator("th[aria-sort]").get_attribute("aria-sort")
            orders[order] = list(map(key, shown()))
        assert orders["ascending"] == sorted(map(key, scans)) == orders["descending"][::-1]
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")

    score_quality(tmp_path / "scan 2.nii", out=tmp_path / "bare.html", pictures=False)
    assert "image/jpeg" not in (tmp_path / "bare.html").read_text()


@pytest.mark.parametrize(
    ("fields", "worst"),
    [
        ({}, 1),
        ({"verdict": "fail", "reason": "noise"}, 1),
        ({"verdict": "moderate", "reason": "motion"}, 2),
        ({"verdict": "fail", "reason": "spike", "artefacts": {"spike": [0]}}, 0),
        ({"verdict": "fail", "reason": "no anatomy", "slices": [], "left_out": [0, 1]}, 1),
    ],
)
def test_the_worst_slice_is_the_one_that_shows_the_reason(fields, worst):
    clean = {"score": 30, "motion": 0.1, "level": 7, "verdict": "pass", "reason": None}
    changes = [{}, {"score": 10, "verdict": "fail", "reason": "noise"}, {"motion": 0.6}]
    slices = [clean | {"slice": index} | change for index, change in enumerate(changes)]
    noise_limits = {"pass_mark": 20, "fails_below": 16, "passes_from": 23}
    motion_limits = {"motion_passes_below": 0.7, "motion_fails_from": 0.9}
    scan = Assessment(
        **clean | noise_limits | motion_limits | {"slices": slices, "left_out": []} | fields
    )
    assert find_worst_slice(scan) == worst
    assert scan.verdict in explain_verdict(scan)


@pytest.mark.parametrize(
    ("score", "verdict", "words"),
    [
        (30, "pass", "is 30.0. It passes from 23.0, and fails below 16.0."),
        (20, "moderate", "is 20.0. It passes from 23.0"),
        (15.98, "fail", "is 15.98. It passes from 23.00, and fails below 16.00."),
    ],
)
def test_a_score_is_never_printed_as_equal_to_the_limit_that_it_missed(score, verdict, words):
    limits = QualityThresholds(
        pass_mark=20, fails_below=16, passes_from=23, motion_passes_below=0.7, motion_fails_from=0.9
    )
    check = check_noise(SimpleNamespace(median_score=score), [], limits, None, is_short=False)
    assert check.verdict == verdict and words in check.explanation
