import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special

import scantrial
from scantrial import InputError, Scanner, Study
from scantrial.models.readers.activation import activation_maps
from scantrial.simulation.forward import measure_slices
from scantrial.simulation.preparation import prepare
from scantrial.stats.detection import fit_detection
from scantrial.stats.patient_calls import patient_threshold, simulate_chance, window_mean
from scantrial.trial.plan import make_plan

THICK = {"voxel_mm": [8, 8, 21], "snr": 6, "contrast": [0, 0.25, 0.5, 0.75, 1, 1.1, 1.2, 1.4, 1.8]}
TABLES = {
    "targets": ["lesion"],
    "reference": "full",
    "folds": 2,
    "reader": {"backbone": "resnet-small"},
    "training": {"epochs": 10, "batch_size": 16, "learning_rate": 0.005},
    "arms": {
        "full": {"sampling": "full"},
        "thick": {"sampling": "full", "scanner": THICK},
        "faded": {"sampling": "full", "lesion_contrast": [0]},
    },
}


@pytest.fixture(scope="module")
def low(cohort, tmp_path_factory):
    return scantrial.run(Study(**TABLES), cohort, tmp_path_factory.mktemp("low"))


def test_a_thick_slice_is_read_once_for_each_label_that_it_covers(low):
    outcome = low.results.arms["thick"]["lesion"]
    assert outcome.paired and outcome.difference < 0
    rows = pd.read_csv(low.predictions).query("arm == 'thick'")
    np.testing.assert_allclose(rows["score"][::2], rows["score"][1::2], atol=1e-5)
    assert "one curve of intensity" in " ".join(low.results.limits)


def test_lesions_faded_to_nothing_are_hard_to_find(low):
    arms = low.results.arms
    assert arms["faded+0"]["lesion"].auc < 0.75 < 0.85 < arms["full"]["lesion"].auc


def test_a_model_repeats_its_scanner_and_its_patient_calls(low, cohort):
    calls = pd.read_csv(low.folder / "patients.csv").query("arm == 'thick' and fold == 0")
    rows = scantrial.predict(low.folder / "models" / "thick" / "folds" / "0", cohort)
    both = calls.merge(rows.drop_duplicates("patient"), on="patient")
    np.testing.assert_allclose(both["score_x"], both["patient_score"], atol=1e-4)
    assert ((both["score_x"] >= both["threshold_x"]) == (both["patient_call"] == "positive")).all()
    assert low.results.patient_calls["full"]["lesion"].specificity is not None


def test_the_report_has_the_papers_analyses(low):
    page = low.report.read_text()
    for words in ("Which lesions are found", "Calls by patient", "Grad-CAM", "random scores"):
        assert words in page


def test_activation_maps_peak_on_the_lesion(low, cohort):
    model, hits = low.model("full"), []
    for index in range(12):
        outlines, scan = cohort.segmentation(index)[:, 0] > 0, cohort.scan(index)
        if (sizes := outlines.sum(axis=(1, 2))).max() > 10:
            protocol = model.card.protocol
            measured, _ = measure_slices(prepare(scan, protocol).slices([sizes.argmax()]), protocol)
            early = activation_maps(model.reader, measured, 0)[0, 0]
            hits.append(
                float(early[torch.from_numpy(outlines[sizes.argmax()])].mean() / early.mean())
            )
    assert np.median(hits) > 3


@pytest.mark.parametrize(
    "sampling", [{"kind": "spiral", "shots": 4}, {"kind": "centre", "rate": 0.3}]
)
def test_a_preset_combines_with_any_sampling_and_the_densenet(sampling, cohort, tmp_path):
    reader = {"kind": "densenet-paper", "backbone": "densenet121", "weights": "none"}
    arms = {"full": {"sampling": sampling, "scanner": "64mT", "reader": reader}}
    study = Study(**TABLES | {"arms": arms, "training": {"batch_size": 2}})
    assert scantrial.dry_run(study, cohort, tmp_path).seconds > 0
    start = make_plan(study, cohort).arms["full"].cards[0].protocol
    assert start.sequence.slab and start.timing().scan_time_s % 4 == 0


def test_a_scanner_fitted_to_a_test_patient_is_refused(cohort, tmp_path):
    Scanner(snr=9, seen=[cohort.members[3].scan.fingerprint]).write(tmp_path / "s.toml")
    study = Study(**TABLES | {"scanner": str(tmp_path / "s.toml")})
    with pytest.raises(InputError, match="fitted to scans of patients whom this study tests"):
        make_plan(study, cohort)


def test_only_the_more_even_lesions_and_the_healthy_take_part(cohort):
    plan = make_plan(Study(**TABLES | {"homogeneous_share": 0.5}), cohort)
    affected = sum(any(member.labels["lesion"]) for member in cohort.members)
    assert len(plan.splits[0].patients) == len(cohort) - affected + round(affected / 2)


def test_the_regression_recovers_known_odds_and_clusters_its_errors(rng):
    patient = np.repeat(np.arange(400), 6)
    area, brightness = 2 ** rng.uniform(2, 10, 2400), rng.uniform(1, 2, 2400)
    found = 1.0 * (rng.random(2400) < special.expit(0.7 * np.log2(area) + 3 * brightness - 8))
    own = fit_detection(found, area, brightness, patient)
    assert own.size.odds_ratio_ci[0] < np.exp(0.7) < own.size.odds_ratio_ci[1]
    assert own.intensity.odds_ratio_ci[0] < np.exp(0.3) < own.intensity.odds_ratio_ci[1]
    near = np.abs(np.log(2 * np.sqrt(area / np.pi) / own.smallest_mm)) < 0.2
    assert found[near].mean() == pytest.approx(0.82, abs=0.05)
    copied = fit_detection(*(np.repeat(x, 4) for x in (found, area, brightness, patient)))
    assert copied.size.z == pytest.approx(own.size.z, rel=0.01)  # copies add no evidence


def test_the_sliding_filter_needs_neighbours_to_agree():
    assert window_mean(np.array([0, 0.9, 0, 0, 0.6, 0.6, 0.6]), spacing_mm=5) == pytest.approx(0.6)
    assert patient_threshold(np.array([False, False, True]), np.array([0.1, 0.3, 0.9])) == 0.6


def test_chance_has_the_closed_form():
    own = simulate_chance(np.arange(1000) < 200, seed=0)
    assert (own.auc, own.f1) == pytest.approx((0.5, 0.2 / 0.7), abs=0.005)
    sd = np.sqrt(1001 / (12 * 200 * 800))
    assert own.auc_range == pytest.approx((0.5 - 1.96 * sd, 0.5 + 1.96 * sd), abs=0.006)


def test_virtual_lesions_can_take_real_shapes(nifti, tmp_path):
    mask = np.zeros((30, 30, 30), np.uint8)
    mask[4:24, 10:14, 8:22] = 1
    nifti("mask.nii.gz", mask, np.eye(4))
    made = scantrial.virtual_cohort(tmp_path / "c", patients=2, matrix=112, shapes=tmp_path)
    areas = [own for scan in made.members for own in scan.scan.lesion_areas_mm2 if own]
    assert np.median(np.concatenate(areas)) == pytest.approx(80, rel=0.3)
