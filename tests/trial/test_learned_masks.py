"""Masks and budgets learned from the diagnosis, on findings whose place in k-space is known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import scantrial
from scantrial import InputError, Scan, Study
from scantrial.data.cohort_builder import build_cohort
from scantrial.data.entries import Entry, Listing, SliceLabels
from scantrial.data.virtual import virtual_patient

SIZE, LINE = 40, 12
TABLES = {
    "targets": ["lesion"],
    "test_share": 0.3,
    "reader": {"backbone": "resnet-small"},
    "training": {"epochs": 14, "batch_size": 16, "learning_rate": 0.005},
    "arms": {},
}


def striped_patient(index):
    """Two contrasts of a healthy brain. In the second, some slices have a patch of fine stripes."""
    rng = np.random.default_rng(index)
    images = virtual_patient(rng, lesions=0, matrix=SIZE, slices=8)[0].image().repeat(2, axis=1)
    outlines, (y, x) = np.zeros((8, 1, SIZE, SIZE), np.int16), np.indices((SIZE, SIZE))
    for own in np.flatnonzero(rng.random(8) < 0.5):
        patch = np.exp(-((np.array([y, x]).T - rng.uniform(15, 25, 2)) ** 2).sum(axis=2).T / 50)
        images[own, 1] *= 1 + 0.7 * patch * np.cos(2 * np.pi * LINE * x / SIZE + rng.uniform(0, 7))
        outlines[own, 0] = patch > 0.5
    return replace(Scan.from_image(images), contrasts=("t1", "flair")), outlines


@pytest.fixture(scope="module")
def striped(tmp_path_factory):
    entries = [
        Entry(str(i), str(i), i, lambda i=i: striped_patient(i), {}, {"lesion": SliceLabels()})
        for i in range(40)
    ]
    return build_cohort(Listing(entries), tmp_path_factory.mktemp("striped"))


@pytest.fixture(scope="module")
def trial(striped, tmp_path_factory):
    arms = {
        "one": {"sampling": {"kind": ["centre", "learned"], "readouts": 6}, "contrast": "flair"},
        "searched": {
            "sampling": {"kind": "searched", "readouts": [6, 10], "candidates": 48},
            "train_rates": [0.15, 0.3],
            "contrast": "flair",
        },
        "two": {"sampling": {"kind": "learned", "readouts": 4}, "contrast": ["t1", "FLAIR"]},
    }
    study = Study(**TABLES | {"reference": "one+centre", "arms": arms})
    return scantrial.run(study, striped, tmp_path_factory.mktemp("trial"))


@pytest.mark.parametrize("arm", ["one+learned", "searched+6"])
def test_search_and_gradient_both_find_the_far_lines_and_beat_the_centre(trial, arm):
    lines = np.abs(trial.results.masks[arm].deployed)
    assert len(lines) == 6 and (np.abs(lines - LINE) <= 1).any()
    outcome = trial.results.arms[arm]["lesion"]
    assert outcome.auc > 0.9 and outcome.difference_ci[0] > 0.2


def test_one_reader_serves_every_rate(trial):
    short, longer = (trial.model(f"searched+{count}") for count in (6, 10))
    assert len(longer.card.protocol.masks[0]) == 10
    assert short.weights["reader.backbone.conv1.weight"].equal(
        longer.weights["reader.backbone.conv1.weight"]
    )
    assert trial.results.arms["searched+10"]["lesion"].auc > 0.9


def test_the_budget_moves_to_the_contrast_that_shows_the_finding(trial, tmp_path):
    scantrial.export(trial.model("two"), tmp_path / "lines.csv")
    counts = pd.read_csv(tmp_path / "lines.csv")["contrast"].value_counts()
    assert counts.sum() == trial.results.cost["two"].lines == 8 and counts["FLAIR"] >= 6
    assert trial.results.cost["two"].fraction == 0.1
    assert trial.results.arms["two"]["lesion"].auc > 0.9
    with pytest.raises(InputError, match="each needs a sequence"):
        scantrial.export(trial.model("two"), tmp_path / "a.seq")


def test_a_short_scan_with_other_lines_in_each_contrast_gives_the_same_scores(trial, striped):
    model, scan = trial.model("two"), striped.scan(0)
    kept = np.zeros((2, 1, 1, 1, SIZE), bool)
    for own, mask in zip(kept, model.card.protocol.masks, strict=True):
        own[..., np.add(mask, SIZE // 2)] = True
    short = replace(Scan.from_kspace(scan.kspace * kept), contrasts=scan.contrasts)
    np.testing.assert_allclose(model.predict(short)["score"], model.predict(scan)["score"], 1e-4)
    with pytest.raises(InputError, match="lacks"):
        model.predict(replace(short, contrasts=("flair", "t1")))


def test_loupe_and_varnet_learn_the_lines_that_make_the_image(cohort, tmp_path):
    network = {"kind": "varnet-small", "cascades": 2, "channels": 8, "steps": 120, "batch_size": 2}
    sampling = {"kind": ["random", "loupe"], "rate": 0.2, "centre_share": 0.1}
    tables = {"targets": ["lesion", "image"], "reference": "a+random", "training": {"epochs": 2}}
    arms = {"a": {"sampling": sampling, "reconstruction": network}}
    run = scantrial.run(Study(**TABLES | tables | {"arms": arms}), cohort, tmp_path)
    lines = run.results.masks["a+loupe"].deployed
    assert len(lines) == 8 and np.median(np.abs(lines)) < 6
    assert run.results.images["a+loupe"].ssim_difference_ci[0] > 0
    assert "<th>SSIM</th><th>AUROC</th>" in run.report.read_text()

    scan, model = cohort.scan(0), run.model("a+loupe")
    short = Scan.from_kspace(scan.kspace * np.isin(np.arange(40) - 20, lines))
    image = model.image(scan)
    found = scantrial.reconstruct(short, method=model)[:, 0, 0]
    np.testing.assert_allclose(found, image, atol=1e-3 * image.max())
