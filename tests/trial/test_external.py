import json
import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import scantrial
from scantrial.cli import app
from scantrial.external import program
from scantrial.trial.fit import plan_fit
from scantrial.trial.plan import make_plan

CUT = 2000  # Lesions are brighter than this, and nothing else is.
AFFINE = np.array([[0, 4, 0, -60], [-4, 0, 0, 70], [0, 0, -6, 9], [0, 0, 0, 1.0]])
SCRIPT = f"""
import pathlib, shutil, sys, nibabel
inputs, outputs = map(pathlib.Path, sys.argv[1:3])
shutil.copytree(inputs, f"calls/{{len(list(pathlib.Path().glob('calls/*')))}}")
for path in inputs.iterdir():
    image = nibabel.load(path)
    mask = (image.get_fdata() > {CUT}).astype("uint8")
    nibabel.Nifti1Image(mask, image.affine).to_filename(outputs / path.name)
"""
STUDY = """
targets = ["lesion"]
reference = "full"
reader = { kind = "external", command = ["{python}", "read.py", "{input}", "{output}", "SECRET"] }
[arms.full]
sampling = "full"
[arms.short]
sampling = { kind = "centre", readouts = 3 }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Six patients' files. Each has a lesion of 2 x 2 voxels, which three lines blur away."""
    folder, rng, rows = tmp_path_factory.mktemp("external"), np.random.default_rng(0), []
    for number in range(6):
        mask = np.zeros((32, 28, 4), np.uint8)
        mask[8 + number : 10 + number, 12:14, number % 4] = 1
        image = (
            np.pad(rng.uniform(900, 1100, (24, 20, 4)), ((4, 4), (4, 4), (0, 0))) + 1500.0 * mask
        )
        for name, volume in {"image": image, "mask": mask}.items():
            nibabel.save(nibabel.Nifti1Image(volume, AFFINE), folder / f"{name}{number}.nii.gz")
        rows.append(f"Name{number},image{number}.nii.gz,mask{number}.nii.gz")
    (folder / "manifest.csv").write_text("\n".join(["patient,image,mask", *rows]))
    (folder / "read.py").write_text(SCRIPT)
    (folder / "study.toml").write_text(STUDY)
    scantrial.import_cohort(folder / "manifest.csv", folder / "cohort")
    return folder


@pytest.fixture(scope="module")
def run(folder):
    return scantrial.run(folder / "study.toml", folder / "cohort", folder / "run", jobs=1)


def study_with(function, arm=None, **tables):
    scantrial.register_function("mine", function)
    arms = {"full": {"sampling": "full"}, "other": {"sampling": "full"} | (arm or {})}
    tables = {"targets": ["lesion"], "reader": {"kind": "external", "function": "mine"}} | tables
    return scantrial.Study(reference="full", arms=arms, **tables)


@pytest.fixture
def predictions(folder, compute):
    """One arm's rows, without the time that a whole run's report takes."""

    def read(study, arm):
        fit = plan_fit(make_plan(study, folder / "cohort"), arm)
        return compute(fit.evaluation).table("predictions")

    return read


def threshold(voxels, affine):
    return voxels > CUT


def test_a_command_reads_every_patient_in_one_call_for_each_arm(run, folder):
    assert run.results.cohort.test_patients == 6
    full, short = (run.results.arms[arm]["lesion"] for arm in ("full", "short"))
    assert (full.auc, full.lesions.sensitivity, full.lesions.false_positives_per_scan) == (1, 1, 0)
    assert (short.auc, short.lesions.sensitivity) == (0.5, 0)
    calls = [sorted((folder / "calls" / str(number)).iterdir()) for number in range(3)]
    assert [len(files) for files in calls] == [1, 6, 6]  # The first is the trial of the command.
    for number, file in enumerate(calls[1]):
        image, original = nibabel.load(file), nibabel.load(folder / f"image{number}.nii.gz")
        np.testing.assert_allclose(image.affine, AFFINE)
        np.testing.assert_allclose(image.get_fdata(), original.get_fdata(), atol=0.01)
    assert "cross-validation" not in run.report.read_text()


def test_a_stored_model_runs_nothing_until_the_study_is_given_again(
    run, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(program, "_ENABLED", {})  # as in a new process
    for file in (path for path in run.folder.rglob("*") if path.suffix in (".json", ".html")):
        assert "SECRET" not in file.read_text() and str(folder) not in file.read_text()
    model = shutil.copytree(run.folder / "models/full", tmp_path / "model")
    card = json.loads((model / "model.json").read_text())
    card["reader"]["command"] = ["touch", str(tmp_path / "ran"), "{input}", "{output}"]
    (model / "model.json").write_text(json.dumps(card))
    with pytest.raises(scantrial.InputError, match="--study"):
        scantrial.predict(model, folder / "image1.nii.gz")
    words = ["predict", model, folder / "image1.nii.gz", "--out", tmp_path / "calls.csv"]
    CliRunner().invoke(app, [*map(str, words), "--study", str(folder / "study.toml")])
    assert pd.read_csv(tmp_path / "calls.csv")["score"].round().tolist() == [0, 1, 0, 0]
    assert not (tmp_path / "ran").exists()


def test_a_reader_that_answers_differently_is_not_passed_off_as_the_old_one(folder):
    def key(function):
        return plan_fit(make_plan(study_with(function), folder / "cohort"), "full").evaluation.key

    assert key(threshold) == key(threshold) != key(lambda voxels, affine: voxels > CUT / 2)


def test_another_scanners_images_keep_the_scans_grid_and_level(folder, tmp_path):
    levels = []

    def read(voxels, affine):
        np.testing.assert_allclose(affine, AFFINE)
        levels.append(np.median(voxels[0, 8:-8, 8:-8]))
        return voxels > CUT

    study = study_with(read, {"scanner": "64mT"}, targets=["mask"])
    results = scantrial.run(study, folder / "cohort", tmp_path, jobs=1).results
    assert len(set(levels)) > 6 and np.allclose(levels, 1000, rtol=0.15)
    assert results.arms["full"]["mask"].dice == 1


@pytest.mark.parametrize("kind", ["function", "command"])
def test_a_reconstruction_comes_between_the_samples_and_the_reader(predictions, tmp_path, kind):
    scantrial.register_function("halve", lambda m: m.select(0, 0).coil_images()[:, None] / 2)
    copy = [
        "sh",
        "-c",
        'cp "$0"/* "$1"; echo >> "$2"',
        "{input}",
        "{output}",
        str(tmp_path / "log"),
    ]
    keys, gain = {
        "function": ({"function": "halve", "input": "measurement"}, 0.5),
        "command": ({"command": copy}, 1),
    }[kind]
    arm = {"reconstruction": {"kind": "external", **keys}}
    study = study_with(lambda voxels, affine: voxels / 4000, arm)
    full, other = (predictions(study, arm)["score"] for arm in ("full", "other"))
    np.testing.assert_allclose(other, gain * full, rtol=1e-4)
    if kind == "command":  # Each of the two plans tries it, and one call makes every test image.
        assert len(full) == 24 and (tmp_path / "log").read_text() == "\n" * 3


@pytest.mark.parametrize("kind", ["dense", "image"])
def test_a_trained_reader_reads_an_external_reconstruction(predictions, kind):
    arm = {"reconstruction": {"kind": "external", "function": "mine"}}
    tables = {"reader": {"kind": kind, "backbone": "resnet-small"}, "training": {"epochs": 1}}
    study = study_with(lambda voxels, affine: voxels, arm, test_share=0.34, **tables)
    full, other = (predictions(study, arm)["score"] for arm in ("full", "other"))
    np.testing.assert_allclose(other, full, atol=0.01)


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ({"sampling": {"kind": "searched", "rate": 0.5}}, "fixed sampling"),
        ({"reader": {"kind": "external", "onnx": "missing.onnx"}}, "missing.onnx"),
        ({"reader": {"kind": "external", "name": "a", "fingerprint": "b"}}, "nothing is run"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(folder, tmp_path, arm, message):
    with pytest.raises(scantrial.InputError, match=message):
        scantrial.run(study_with(threshold, arm, folds=2), folder / "cohort", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_each_arms_images_are_written_as_the_reader_got_them(run, folder, tmp_path):
    table = scantrial.write_images(run, folder / "cohort", tmp_path / "nifti")
    row = table.query("arm == 'short' and patient == 'Name2'").iloc[0]
    written, read = (
        nibabel.load(path)
        for path in (tmp_path / "nifti" / row["image"], folder / "calls/2/scan00002_0000.nii.gz")
    )
    np.testing.assert_array_equal(written.get_fdata(), read.get_fdata())
    masks = (
        nibabel.load(path) for path in (tmp_path / "nifti" / row["mask"], folder / "mask2.nii.gz")
    )
    np.testing.assert_array_equal(*(mask.get_fdata() for mask in masks))
    with pytest.raises(scantrial.InputError, match="--force"):
        scantrial.write_images(run, folder / "cohort", tmp_path / "nifti")

    words = ["images", run.folder, "--cohort", folder / "cohort", "--out", tmp_path / "dicom"]
    CliRunner().invoke(app, [*map(str, words), "--arm", "full", "--dicom"], catch_exceptions=False)
    series = scantrial.read_scan(tmp_path / "dicom/images/full/scan00002_0000")
    original = scantrial.read_scan(folder / "image2.nii.gz")
    order = slice(None, None, int(np.sign(series.affine[2, 2] * original.affine[2, 2])))
    np.testing.assert_allclose(series.image()[order], original.image(), atol=0.1)
