"""The quality page in real Chromium, and the rules that it states."""

import base64
import io
import re

import nibabel
import numpy as np
import torch
from PIL import Image
from playwright.sync_api import expect

from scantrial.data.virtual import virtual_patient
from scantrial.quality.model import QualityModel
from scantrial.quality.scoring import score_quality
from scantrial.quality.verdicts import ArtefactLimits, judge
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
    expect(row).to_contain_text("The median slice passes, but 1 of its 4 slices fails")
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


def test_an_explanation_read_as_a_rule_gives_the_verdict(rng):
    gate = QualityModel.load()
    head = virtual_patient(rng, matrix=64, slices=9)[0].image()[2:7, 0, 0]
    metrics, verdicts = gate.measure(head), set()
    number = r"(-?\d+\.\d+)"
    for _ in range(200):
        scores, logits = torch.tensor(rng.normal((23, 0), (6, 2), (5, 2)).T)
        drawn = metrics._replace(scores=scores, motion_logits=logits)
        scan = judge(drawn, gate.ruler, None, ArtefactLimits())
        text = explain_verdict(scan)
        if match := re.search(r"but (\d) of its 5 slices", text):
            assert int(match[1]) == sum(one.verdict == "fail" for one in scan.slices) > 5 / 5
            stated = "moderate"
        elif match := re.search(f"is {number}, and from {number} to {number} is moderate", text):
            assert float(match[2]) <= float(match[1]) < float(match[3])
            stated = "moderate"
        else:
            stated = "fail" if "fails" in text else "pass"
            for value, limit in re.findall(f"is {number}, and below {number}", text):
                assert float(value) < float(limit)
            for value, limit in re.findall(f"is {number}, and {number} or more", text):
                assert float(value) >= float(limit)
        assert stated == scan.verdict and (scan.reason or "passes") in text
        if scan.reason:
            worst = scores.argmin() if scan.reason == "noise" else logits.argmax()
            assert find_worst_slice(scan) == worst
        verdicts.add((scan.verdict, scan.reason))
    assert len(verdicts) == 5

    spiked = scan.model_copy(update={"reason": "spike", "artefacts": {"spike": [3]}})
    assert explain_verdict(spiked).startswith("Spike in slice 3.") and find_worst_slice(spiked) == 3
