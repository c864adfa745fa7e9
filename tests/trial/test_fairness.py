"""A comparison is fair: nothing is free, empty slices take no part, and training is equal."""

import nibabel
import numpy as np
import pandas as pd
import pytest

import scantrial
from scantrial import InputError, Scanner, Study
from scantrial.simulation.forward import measure_slices
from scantrial.simulation.preparation import prepare
from scantrial.trial.plan import make_plan

FLAIR = {"kind": "flair", "tr_ms": 9000, "te_ms": 100, "ti_ms": 2480, "echo_train": 16}
LOW_FIELD = {"field_t": 0.055, "snr": 12, "voxel_mm": [8, 8, 21]}
LESION = {"name": "lesion", "density": 0.9, "t1_ms": 1300, "t2_ms": 150}
CENTRE = {"kind": "centre", "rate": 0.25}


def study(arm, **tables):
    arms = {"full": {"sampling": "full"}, "short": {"sampling": "full"} | arm}
    usual = {"targets": ["lesion"], "reference": "full", "test_share": 0.4, "arms": arms}
    usual |= {"reader": {"backbone": "resnet-small"}, "training": {"epochs": 1}}
    return Study(**usual | tables)


@pytest.mark.parametrize(
    ("tables", "arm", "key"),
    [
        ({}, {"sequence": {"flip_deg": 5}}, "sequence.flip_deg"),
        ({}, {"sequence": {"echo_train": 8}}, "sequence.kind"),
        ({}, {"sequence": {"dummy_shots": 3}}, "sequence.dummy_shots"),
        ({}, {"sequence": {"slices": 2}}, "sequence.slices"),
        ({"sequence": FLAIR}, {"sequence": {"slice_mm": 30}}, "sequence.slice_mm"),
        ({"scanner": "64mT-paper"}, {"sequence": {"readout_ms": 4}}, "sequence.readout_ms"),
        ({"scanner": "64mT-paper"}, {"sequence": {"averages": 2}}, "sequence.averages"),
        ({}, {"scanner": {"field_t": 3, "voxel_mm": [8, 8, 2]}}, "scanner.voxel_mm"),
        ({"scanner": "3T"}, {"scanner": {"voxel_mm": [0.5, 0.5, 21]}}, "scanner.voxel_mm"),
    ],
)
def test_a_difference_that_the_simulation_ignores_is_refused(tables, arm, key, cohort, tmp_path):
    with pytest.raises(InputError, match=rf"arms\.short: {key} is "):
        scantrial.run(study(arm, **tables), cohort, tmp_path / "run")


def test_a_fitted_snr_belongs_to_the_fitted_field(cohort, tmp_path):
    Scanner(**LOW_FIELD).write(tmp_path / "fitted.toml")
    fitted = {"preset": str(tmp_path / "fitted.toml")}
    for field_t in (0.055, 0.01):
        plan = make_plan(study({"scanner": fitted | {"field_t": field_t}}), cohort)
        expected = 12 * (field_t / 0.055) ** 1.75
        assert plan.arms["short"].cards[0].protocol.snr == pytest.approx(expected)


@pytest.mark.parametrize(
    ("tables", "arm"),
    [
        ({"sequence": FLAIR}, {"scanner": "64mT"}),
        ({"sequence": FLAIR}, {"sequence": {"kind": "gre"}}),
        ({"sequence": FLAIR}, {"sequence": {"tr_ms": 6000}}),
        ({"sequence": FLAIR}, {"sequence": {"echo_train": 32}}),
        ({"scanner": "3T"}, {"sequence": {"dummy_shots": 0}}),
        ({}, {"sequence": {"readout_ms": 2}}),
        ({"sequence": {"averages": 4}}, {"sequence": {"averages": 1}}),
        ({"scanner": {"preset": "3T", "snr": 30}}, {"scanner": "64mT"}),
        ({"scanner": "3T"}, {"scanner": {"field_t": 0.55}, "sequence": {"readout_ms": 4}}),
        ({"scanner": LOW_FIELD}, {"scanner": {"field_t": 0.01, "snr": 2}}),
        ({"scanner": {"snr": 10}}, {"sequence": {"averages": 2}}),
        ({}, {"scanner": {"voxel_mm": [8, 8, 21]}}),
        ({"scanner": {"preset": "3T", "tissues": [LESION]}}, {"sequence": {"te_ms": 60}}),
    ],
)
def test_a_difference_that_is_simulated_is_accepted(tables, arm, cohort):
    arms = make_plan(study(arm, **tables), cohort).arms
    samples = []
    for protocol in (arms[name].cards[0].protocol for name in ("full", "short")):
        measurement, _ = measure_slices(prepare(cohort.scan(0), protocol).slices([4]), protocol)
        samples.append(measurement.samples)
    assert samples[0].shape != samples[1].shape or not samples[0].allclose(samples[1], rtol=0.01)


def test_the_reference_trains_as_long_as_the_last_budget_of_a_frontier(cohort):
    frontier = {"readouts": [16, 12, 8], "sampling": "centre"}
    arms = make_plan(study({}, frontier=frontier, training={"epochs": 6}), cohort).study.arms
    assert [arm.training.epochs for arm in arms.values()] == [6 + 3 + 3, 6, 6, 3, 3]


def test_an_arm_that_starts_from_the_reference_gets_no_more_training(cohort, tmp_path):
    asked = study({"sampling": CENTRE, "start_from": "full"})
    trained = scantrial.run(asked, cohort, tmp_path / "both")
    assert trained.results.study["arms"]["full"]["training"]["epochs"] == 2
    alone = study({}, arms={"full": {"sampling": "full"}}, training={"epochs": 2})
    expected = pd.read_csv(scantrial.run(alone, cohort, tmp_path / "alone").predictions)
    scores = pd.read_csv(trained.predictions).query("arm == 'full'")["score"]
    np.testing.assert_array_equal(scores, expected["score"])


def test_empty_slices_are_not_counted_as_negatives(cohort, tmp_path):
    rows = ["patient,image,mask"]
    for index in range(16):
        volumes = cohort.scan(index).image()[:, 0, 0], cohort.segmentation(index)[:, 0]
        for name, volume in zip(("image", "mask"), volumes, strict=True):
            padded = np.pad(volume.T, ((0, 0), (0, 0), (2, 2)))
            image = nibabel.Nifti1Image(padded, np.diag([5, 5, 10, 1]))
            nibabel.save(image, tmp_path / f"{name}{index}.nii")
        rows.append(f"p{index},image{index}.nii,mask{index}.nii")
    (tmp_path / "manifest.csv").write_text("\n".join(rows))
    padded = scantrial.import_cohort(tmp_path / "manifest.csv", tmp_path / "cohort")
    run = scantrial.run(study({"sampling": CENTRE}, scanner={"snr": 20}), padded, tmp_path / "run")
    assert sorted(pd.read_csv(run.predictions)["slice"].unique()) == list(range(2, 10))
