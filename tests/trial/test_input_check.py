"""A negative call must be earned: the scan is whole, and is what the model was trained for."""

import json
import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import scantrial
from scantrial import InputError, Scan, Study
from scantrial.data.formats.writers import write_nifti
from scantrial.data.orientation import Reorientation
from scantrial.data.virtual import virtual_patient
from scantrial.stats.patient_calls import agreeing_thresholds

STORED = Path(__file__).parents[1] / "stored"
SIZE = {"matrix": 32, "slices": 12, "diameter_mm": (22, 40)}
LOW_FIELD = {"voxel_mm": [9.3, 9.3, 7], "snr": 6}
SETTINGS = {
    "targets": ["lesion"],
    "reference": "full",
    "test_share": 0.25,
    "reader": {"backbone": "resnet-small"},
}


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patients")
    return scantrial.virtual_cohort(folder, patients=64, healthy_share=0.4, **SIZE)


@pytest.fixture(scope="module")
def trial(patients, tmp_path_factory):
    arms = {
        "full": {"sampling": "full"},
        "half": {"sampling": {"kind": "centre", "rate": 0.5}, "training": {"epochs": 2}},
        "low": {"sampling": "full", "scanner": LOW_FIELD, "training": {"epochs": 2}},
    }
    study = Study(**SETTINGS, training={"epochs": 6, "batch_size": 16}, arms=arms)
    return scantrial.run(study, patients, tmp_path_factory.mktemp("trial"), jobs=1)


@pytest.fixture(scope="module")
def model(trial):
    return trial.model("full")


def new_scan(seed, lesions=0, **changes):
    return virtual_patient(np.random.default_rng([7, seed]), lesions=lesions, **SIZE | changes)[0]


@pytest.fixture(scope="module")
def cleared(model):
    """New healthy patients whom the model calls negative, so that only a change can stop that."""
    scans = [new_scan(seed) for seed in range(10)]
    scans = [scan for scan in scans if model.predict(scan)["patient_call"][0] == "negative"]
    assert len(scans) >= 8
    return scans


def with_images(scan, change):
    return Scan.from_image(change(scan.image()[:, 0, 0]), scan.affine)


def with_slice_scaled(images, factor):
    return images * np.where(np.arange(len(images)) == 6, factor, 1)[:, None, None]


def weighted(scan, **signal):
    image = sum(signal[name] * fraction.astype("f4") for name, fraction in scan.tissues.items())
    noise = 0.02 * np.random.default_rng(0).standard_normal(image.shape)
    return Scan.from_image(np.abs(image + noise), scan.affine)


PARTIAL = {
    "one slice": lambda scan: with_images(scan, lambda images: images[5:6]),
    "one slice short": lambda scan: with_images(scan, lambda images: images[1:]),
    "no geometry": lambda scan: Scan.from_image(scan.image()[:8]),
    "padded": lambda scan: with_images(scan, lambda x: np.pad(x[2:], [(2, 0), (0, 0), (0, 0)])),
    "repeated": lambda scan: with_images(scan, lambda images: images[[3, 4, 5, 6] * 3]),
    "zero inside": lambda scan: with_images(scan, lambda images: with_slice_scaled(images, 0)),
    "faint inside": lambda scan: with_images(scan, lambda images: with_slice_scaled(images, 0.01)),
}
WRONG = {
    "field of view": lambda scan: replace(scan, affine=scan.affine @ np.diag([0.6, 0.6, 1, 1])),
    "spacing": lambda scan: replace(scan, affine=scan.affine @ np.diag([1, 1, 3, 1])),
    "plane": lambda scan: replace(scan, affine=scan.affine[[2, 1, 0, 3]]),
    "padded field": lambda scan: Scan.from_image(np.pad(scan.image()[:, 0, 0], [(0,), (8,), (8,)])),
    "transposed": lambda scan: with_images(scan, lambda images: images.mT),
    "transposed, no geometry": lambda scan: Scan.from_image(scan.image().mT),
    "upside down": lambda scan: Scan.from_image(scan.image()[..., ::-1, :]),
    "T1": lambda scan: weighted(scan, white=1, grey=0.7, csf=0.2, lesion=0.6, scalp=1.4),
    "T2": lambda scan: weighted(scan, white=0.4, grey=0.55, csf=1, lesion=0.8, scalp=0.6),
}


@pytest.mark.parametrize("kind", PARTIAL)
def test_a_partial_stack_clears_nobody(kind, model, cleared):
    for scan in cleared:
        rows = model.predict(PARTIAL[kind](scan))
        assert rows["patient_call"][0] != "negative" and rows["note"][0]


def test_a_lesion_is_still_reported_from_a_partial_stack(model):
    scan = new_scan(1, lesions=3, contrast=(1.0, 1.1))
    rows = model.predict(with_images(scan, lambda images: images[1:-1]))
    assert rows["patient_call"][0] == "positive" and "too short" in rows["note"][0]


@pytest.mark.parametrize("kind", WRONG)
def test_another_geometry_or_contrast_cannot_be_assessed(kind, model, cleared):
    for scan in cleared:
        rows = model.predict(WRONG[kind](scan))
        assert {*rows["call"], *rows["patient_call"]} == {"cannot assess"}


def test_predict_compares_a_headers_timing(model, cleared):
    sequence = model.card.protocol.sequence.model_copy(update={"te_ms": 100})
    protocol = model.card.protocol.model_copy(update={"sequence": sequence})
    timed = scantrial.Model(model.card.model_copy(update={"protocol": protocol}))
    timed.load_weights(model.weights)
    assert timed.answer(cleared[0], header={"te_ms": [104]}).rows["patient_call"][0] == "negative"
    assert "TE is 10 ms" in timed.answer(cleared[0], header={"te_ms": [10]}).rows["note"][0]


def stored_as(images, affine, transpose, flips):
    """The same voxels in another order. `flips` is for rows, columns and slices."""
    if transpose:
        images, affine = images.mT, affine[:, [1, 0, 2, 3]]
    affine = affine.copy()
    for column, axis in enumerate((1, 2, 0)):
        if flips[column]:
            affine[:, 3] += affine[:, column] * (images.shape[axis] - 1)
            images, affine[:, column] = np.flip(images, axis), -affine[:, column]
    return Scan.from_image(images, affine)


ORDERS = list(product([False, True], product([False, True], repeat=3)))


@pytest.mark.parametrize(("shape", "crop"), [((6, 8), None), ((7, 5), None), ((10, 7), (5, 4))])
def test_reorienting_kspace_reorders_the_images_voxels(shape, crop, rng):
    images = rng.standard_normal((3, *shape)) + 1j * rng.standard_normal((3, *shape))
    affine = new_scan(0).affine
    for transpose, flips in ORDERS:
        scan = replace(stored_as(images, affine, transpose, flips), image_matrix=crop)
        turn = Reorientation.to_match(scan, ["PLS"])
        for keep_lines in {False, not transpose}:
            turned = turn.apply(scan, keep_lines=keep_lines)
            np.testing.assert_allclose(turn.restore_images(turned.image()), scan.image(), atol=1e-5)
            if crop is None:
                np.testing.assert_allclose(turned.image()[:, 0, 0], np.abs(images), atol=1e-5)
                np.testing.assert_allclose(turned.affine, affine, atol=1e-9)


def test_a_scan_in_any_known_orientation_gets_the_same_scores_in_its_own_order(trial):
    scan = new_scan(1, lesions=2)
    images = np.stack([scan.coil_images(index)[0, 0, 0] for index in range(scan.slices)])
    for arm, orders in (("half", ORDERS), ("low", ORDERS[-1:])):
        model = trial.model(arm)
        expected = model.predict(Scan.from_image(images, scan.affine))
        for transpose, flips in orders:
            rows = model.predict(stored_as(images, scan.affine, transpose, flips))
            scores = rows["score"][:: -1 if flips[2] else 1]
            # A simulated scanner's noise is seeded by the content, which rounding changes.
            np.testing.assert_allclose(
                scores, expected["score"], atol=0.3 if arm == "low" else 1e-4
            )
            assert "note" not in rows


def test_a_short_scan_may_be_mirrored_but_not_encoded_along_the_other_axis(trial):
    model, scan = trial.model("half"), new_scan(1, lesions=2)
    sampled = np.isin(scan.lines, model.card.protocol.masks[0])

    def short_scan(transpose, flips):
        full = stored_as(scan.image()[:, 0, 0], scan.affine, transpose, flips)
        return replace(Scan.from_kspace(full.kspace * sampled), affine=full.affine)

    mirrored = model.predict(short_scan(False, (True, True, False)))
    np.testing.assert_allclose(mirrored["score"], model.predict(scan)["score"], atol=0.1)
    with pytest.raises(InputError, match="another direction"):
        model.predict(short_scan(True, (False, False, False)))


@given(
    st.lists(st.floats(1e-6, 1), min_size=1, max_size=6),
    st.lists(st.floats(1e-6, 1), min_size=4, max_size=4),
)
def test_a_patient_is_positive_just_if_a_slice_is(risks, levels):
    score, for_slices, *limits = levels
    for_slices, for_patient = agreeing_thresholds(
        np.array(risks),
        score,
        slice_threshold=for_slices,
        positive_from=max(limits),
        clear_below=min(limits),
    )
    assert (max(risks) >= for_slices) == (score >= for_patient)
    assert score >= for_patient or (score < max(limits) and max(risks) < max(levels[1], 0.5))


@pytest.mark.parametrize("arm", ["full", "half", "low"])
def test_the_trials_tables_hold_the_calls_of_predict(arm, trial, patients):
    rows = scantrial.predict(trial.model(arm), patients)
    by_patient = rows.groupby("patient")
    has_positive = by_patient["call"].agg(lambda calls: "positive" in set(calls))
    assert has_positive.equals(by_patient["patient_call"].first() == "positive")
    for name, keys, column in [
        ("predictions.csv", ["patient", "slice"], "call"),
        ("patients.csv", ["patient"], "patient_call"),
    ]:
        table = pd.read_csv(trial.folder / name).query("arm == @arm")
        calls = np.where(table["score"] >= table["threshold"], "positive", "negative")
        calls = np.where(table["abstained"], "cannot assess", calls)
        expected = table[keys].merge(rows.drop_duplicates(keys))[column]
        assert calls.tolist() == expected.tolist() and table["abstained"].mean() < 0.15


def test_a_model_that_saw_no_healthy_patient_calls_slices_only(tmp_path):
    cohort = scantrial.virtual_cohort(tmp_path / "ill", patients=12, healthy_share=0, **SIZE)
    study = Study(**SETTINGS, training={"epochs": 1}, arms={"full": {"sampling": "full"}})
    run = scantrial.run(study, cohort, tmp_path / "run", jobs=1)
    rows = scantrial.predict(run.model("full"), cohort)
    assert rows["patient_call"].isna().all() and {"positive", "negative"} <= set(rows["call"])
    assert not run.results.patient_calls


def test_a_low_field_scan_is_not_degraded_again(trial, tmp_path):
    model, source = trial.model("low"), new_scan(2, lesions=2)

    def is_read_as_it_is(scan, **header):
        scores = model.answer(scan, header=header).rows["score"]
        return np.allclose(scores, model.predict(scan, as_acquired=True)["score"], atol=1e-6)

    coarse = scantrial.simulate(source, scantrial.Scanner(**LOW_FIELD))
    noisy = scantrial.simulate(source, scantrial.Scanner(snr=5))
    assert is_read_as_it_is(coarse) and is_read_as_it_is(noisy)
    assert is_read_as_it_is(source, field_t=[0.064])
    assert not is_read_as_it_is(source) and not is_read_as_it_is(noisy, field_t=[3])


def test_one_changed_weight_is_noticed(trial, tmp_path):
    folder = shutil.copytree(trial.folder / "models" / "full", tmp_path / "model")
    content = bytearray((folder / "model.safetensors").read_bytes())
    content[len(content) // 2] ^= 1
    (folder / "model.safetensors").write_bytes(content)
    assert json.loads((folder / "model.json").read_text())["version"] == 4
    with pytest.raises(InputError, match="damaged"):
        scantrial.Model.load(folder)


def test_an_older_model_gets_the_checks_that_its_card_allows():
    model = scantrial.Model.load(STORED / "run-2" / "models" / "learned-1" / "folds" / "0")
    cohort = scantrial.Cohort(STORED / "cohort")
    scans = [cohort.scan(index) for index in range(len(cohort))]
    scan = next(scan for scan in scans if "note" not in model.predict(scan))
    assert "too short" in model.predict(replace(scan, kspace=scan.kspace[:2]))["note"][0]
    assert "field of view" in model.predict(WRONG["field of view"](scan))["note"][0]


def test_the_table_holds_no_folder_of_this_computer(model, cleared, tmp_path):
    paths = [tmp_path / name / "flair.nii" for name in ("a", "b", "c")]
    for path in paths:
        path.parent.mkdir()
        write_nifti(path, cleared[0].image(), cleared[0])
    paths[2].write_text("not an image")
    rows = scantrial.predict(model, *paths, tmp_path / "absent.nii", out=tmp_path / "calls.csv")
    assert rows["patient"].unique().tolist() == [
        "a/flair.nii",
        "b/flair.nii",
        "c/flair.nii",
        "absent",
    ]
    assert rows["reason"].notna().sum() == 2
    assert tmp_path.parent.name not in (tmp_path / "calls.csv").read_text()
