"""Decisions for whole patients, and declining to make one."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import scantrial
from benchmarks.coil_arrays import with_simulated_coils
from scantrial import Scan, Study
from scantrial.models.targets.base import (
    CalibrationData,
    DecisionRules,
    LabelledReading,
    ScanReading,
)
from scantrial.models.targets.binary import BinaryTarget
from scantrial.models.targets.pooling import learned_pool
from scantrial.physics.fourier import fourier_resample

TABLES = {
    "test_share": 0.4,
    "reader": {"backbone": "resnet-small"},
    "training": {"epochs": 8, "batch_size": 16, "learning_rate": 0.005},
}


@pytest.fixture(scope="module")
def controls(tmp_path_factory):
    return scantrial.virtual_cohort(
        tmp_path_factory.mktemp("controls"),
        patients=70,
        healthy_share=0.5,
        matrix=32,
        slices=10,
        diameter_mm=(20, 32),
        contrast=(1.0, 1.6),
    )


@pytest.fixture(scope="module")
def weak(controls, tmp_path_factory):
    """Trained with one label a patient."""
    reader = {"kind": "image", "context": 1}
    arms = {"full": {"sampling": "full", "reader": reader, "pooling": "learned"}}
    study = Study(**TABLES, targets=["disease"], reference="full", arms=arms)
    return scantrial.run(study, controls, tmp_path_factory.mktemp("weak"))


def test_learned_pooling_spans_the_mean_and_the_maximum_and_prefers_neighbours():
    logits = torch.tensor([[-4.0], [3], [-4], [-4], [3], [-4]])

    def pooled(values, *weights):
        return learned_pool(values.double(), torch.tensor(weights).double()[:, None]).item()

    assert pooled(logits, -3, -12, 0, 0) == pytest.approx(-5 / 3, abs=1e-3)
    assert pooled(logits, -3, 9, 0, 0) == pytest.approx(3, abs=1e-3)
    assert pooled(logits.sort(dim=0).values, 0, 1, 0, 0) > pooled(logits, 0, 1, 0, 0) + 0.5


def test_patient_labels_alone_give_slice_scores_that_find_the_lesions(weak, controls):
    assert weak.results.arms["full"]["disease"].auc > 0.8
    lesions = {member.patient: member.labels["lesion"] for member in controls.members}
    rows = pd.read_csv(weak.folder / "slices.csv")
    rows = rows[[any(lesions[patient]) for patient in rows["patient"]]]
    truth = [lesions[p][index] for p, index in zip(rows["patient"], rows["slice"], strict=True)]
    assert roc_auc_score(truth, rows["score"]) > 0.75
    assert "Where in the scan" in weak.report.read_text()


def test_predict_repeats_the_run_and_gives_slice_scores_when_asked(weak, controls, cli, tmp_path):
    out = tmp_path / "calls.csv"
    cli("predict", weak.folder / "models" / "full", controls.folder, "--slices", "--out", out)
    rows = pd.read_csv(out)
    for name, key in (
        ("predictions.csv", rows["slice"].isna()),
        ("slices.csv", rows["slice"] >= 0),
    ):
        both = pd.read_csv(weak.folder / name).merge(rows[key], on=["patient", "slice"])
        assert len(both) >= 28
        np.testing.assert_allclose(both["score_x"], both["score_y"], atol=1e-4)


def test_a_stack_may_run_either_way(weak, controls):
    scan, model = controls.scan(0), weak.model("full")
    turned = replace(scan, kspace=scan.kspace[::-1].copy())
    assert model.predict(turned)["score"][0] == pytest.approx(model.predict(scan)["score"][0], 1e-4)


def strange_scans(size, rng):
    y, x = np.indices((size, size)) / size - 0.5
    return {
        "empty": np.zeros((8, size, size)),
        "noise": np.abs(rng.standard_normal((8, size, size, 2)).view(complex)[..., 0]),
        "bottles": np.repeat([np.hypot(y, np.abs(x) - 0.25) < 0.2], 8, axis=0)
        + rng.uniform(0, 0.02, (8, size, size)),
        "grid": np.repeat([np.sin(20 * x) * np.sin(14 * y) + 1], 8, axis=0),
    }


@pytest.mark.parametrize("kind", ["empty", "noise", "bottles", "grid"])
def test_a_scan_unlike_any_in_training_is_never_called_negative(kind, weak, finished, rng):
    for model in (weak.model("full"), finished.model("full"), finished.model("searched-25")):
        scan = Scan.from_image(strange_scans(model.card.protocol.matrix[0], rng)[kind])
        rows = model.predict(scan)
        assert set(rows["call"]) | set(rows.get("patient_call", [])) == {"cannot assess"}


def test_a_brain_model_declines_hearts(finished, shared):
    calls = []
    for path in sorted((shared / "acdc_ed_es").glob("*_edes.nii.gz"))[:40]:
        images = fourier_resample(
            torch.from_numpy(scantrial.read_scan(path).image()[:, 0, 0]), (40, 40)
        )
        calls.append(
            finished.model("full").predict(Scan.from_image(images.abs()))["patient_call"][0]
        )
    assert len(calls) == 40 and calls.count("cannot assess") >= 38


def test_unseen_patients_are_assessed(weak, finished):
    assert max(*weak.results.declined.values(), *finished.results.declined.values()) < 0.1


@pytest.mark.parametrize(("kind", "count"), [("noise", 4), ("empty", 6)])
def test_a_scan_that_is_largely_noise_or_empty_is_not_cleared(kind, count, weak, controls, rng):
    healthy = next(i for i, m in enumerate(controls.members) if not m.labels["disease"])
    images = controls.scan(healthy).image()[:, 0, 0]
    assert weak.model("full").predict(Scan.from_image(images))["call"][0] == "negative"
    images[:count] = images.mean() * strange_scans(32, rng)[kind][:count]
    assert weak.model("full").predict(Scan.from_image(images))["call"][0] != "negative"


@pytest.mark.parametrize("reader", ["multi-coil", "kspace-net", "kspace-net-paper"])
def test_a_reader_takes_any_number_of_coils_in_any_order(reader, cohort, tmp_path, rng):
    arm = {"sampling": {"kind": "random", "rate": 0.25}, "reader": reader}
    tables = TABLES | {"training": {"epochs": 1}, "scanner": {"snr": 5}, "arms": {"a": arm}}
    model = scantrial.run(
        Study(**tables, targets=["lesion"], reference="a"), cohort, tmp_path
    ).model("a")
    for count in (3, 8):
        scan = with_simulated_coils(cohort.scan(0), count)
        mixed = replace(scan, kspace=scan.kspace[:, :, :, rng.permutation(count)])
        scores = model.predict(scan)["score"]
        assert scores.std() > 1e-4
        np.testing.assert_allclose(model.predict(mixed)["score"], scores, atol=1e-5)


def test_blending_is_chosen_only_where_neighbours_tell_something(rng, cohort):
    target = BinaryTarget(settings={"name": "lesion"}, level="slice")
    rules, everywhere = (
        DecisionRules(sensitivity=0.85, threshold=None, blend_slices=True),
        np.ones(12, bool),
    )

    def chosen(truth):
        cases = []
        for member in cohort.members[:30]:
            logits = np.float32(2 * truth + rng.standard_normal(12))[:, None]
            reading = ScanReading(logits, everywhere, 5, everywhere)
            cases.append(LabelledReading(reading, member, truth[:, None]))
        return target.calibrated(CalibrationData(cases, [], [], rules)).blend

    assert chosen(np.repeat([0.0, 1, 0], 4)) >= 0.3
    assert chosen(np.tile([0.0, 1, 0], 4)) == 0


def test_a_noisy_short_scan_declines_noise_and_empty_slices(cohort, tmp_path, rng):
    arm = {"sampling": {"kind": "centre", "rate": 0.08}, "coils": {"kind": "simulated", "count": 4}}
    tables = TABLES | {"training": {"epochs": 3}, "scanner": {"snr": 4}, "arms": {"a": arm}}
    run = scantrial.run(Study(**tables, targets=["lesion"], reference="a"), cohort, tmp_path)
    for _ in range(8):
        rows = run.model("a").predict(Scan.from_image(strange_scans(40, rng)["noise"]))
        assert set(rows["patient_call"]) == {"cannot assess"}
    images = cohort.scan(0).image()[:, 0, 0]
    images[0] = 0
    calls = run.model("a").predict(Scan.from_image(images))["call"]
    assert (calls == "cannot assess").tolist() == [True] + [False] * 7
