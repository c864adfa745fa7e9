"""What users stored must always open. Never regenerate `tests/stored`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import scantrial

STORED = Path(__file__).parent / "stored"


def test_a_version_1_cohort_opens_whole():
    cohort = scantrial.Cohort(STORED / "cohort")
    assert (len(cohort), cohort.slices, set(cohort.targets)) == (8, 24, {"disease", "lesion"})
    for index, member in enumerate(cohort.members):
        scan, outlines = cohort.scan(index), cohort.segmentation(index)
        assert scan.fingerprint() == member.scan.fingerprint
        assert outlines.any(axis=(1, 2, 3)).tolist() == member.labels["lesion"]
        np.testing.assert_array_equal(scan.tissues["lesion"] > 0.5, outlines[:, 0] > 0)


def test_a_version_1_model_gives_its_lines_and_says_how_to_get_its_sequence(tmp_path):
    model = STORED / "run" / "models" / "short" / "folds" / "0"
    assert scantrial.export(model, tmp_path / "a.csv").shots == len(pd.read_csv(tmp_path / "a.csv"))
    with pytest.raises(scantrial.InputError, match="Run its study again"):
        scantrial.export(model, tmp_path / "a.seq")


@pytest.mark.parametrize(
    ("name", "arm", "model"),
    [
        ("run", "full", "folds/0"),
        ("run", "short", "folds/0"),
        ("run-2", "learned-1", "folds/0"),
        ("run-4", "short", "."),
    ],
)
def test_a_run_of_each_version_opens_and_its_models_give_their_predictions(name, arm, model):
    run = scantrial.Run(STORED / name)
    again = scantrial.compare(run.predictions, reference=run.results.reference).arms[arm]["lesion"]
    assert again.auc == pytest.approx(run.results.arms[arm]["lesion"].auc)
    stored = pd.read_csv(run.predictions).query("arm == @arm and fold == 0 and slice >= 0")
    rows = scantrial.predict(run.folder / "models" / arm / model, STORED / "cohort")
    both = stored.merge(rows, on=["patient", "slice"])
    assert len(both) == 12
    np.testing.assert_allclose(both["score_x"], both["score_y"], atol=1e-4)


def test_a_version_3_run_of_hearts_opens_and_its_model_gives_its_numbers_and_outlines():
    run, hearts = scantrial.Run(STORED / "run-3"), scantrial.Cohort(STORED / "hearts")
    stored = pd.read_csv(run.predictions)
    dice = stored.query("target == 'cavity'")["dice"].mean()
    assert run.results.arms["short"]["cavity"].dice == pytest.approx(dice)
    rows = scantrial.predict(run.model("short"), hearts).dropna(subset="score")
    both = stored.merge(rows, on=["patient", "target"]).query("target == 'lv_edv_ml'")
    assert len(both) == 4 and run.model("short").card.quality
    np.testing.assert_allclose(both["score_x"], both["score_y"], rtol=0.02)


def test_a_version_3_kmae_keeps_its_plain_form_and_its_image():
    model = scantrial.Model.load(STORED / "kmae-3")
    assert model.card.reconstruction.kind == "kmae-paper"
    image = model.image(scantrial.Cohort(STORED / "hearts").scan(0))
    expected = np.load(STORED / "kmae-3" / "image.npy")
    np.testing.assert_allclose(image, expected, atol=2e-3 * expected.max())


def test_a_version_1_scanner_gives_the_image_that_it_did():
    scan = scantrial.Cohort(STORED / "cohort").scan(0)
    made = scantrial.simulate(scan, STORED / "scanner" / "fitted.toml", noise=False).image()
    expected = np.load(STORED / "scanner" / "image.npy")
    np.testing.assert_allclose(made, expected, atol=1e-3 * expected.max())
