import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import scantrial
from scantrial import InputError, Model
from scantrial.data.cohort_builder import build_cohort
from scantrial.data.entries import Entry, Listing, SliceLabels

SHORT = ("epochs = 10", "epochs = 2")


def rebuilt(cohort, folder, change):
    """A copy of the cohort, with `change(index, scan, labels)` giving (patient, scan, labels)."""
    entries = []
    for index, member in enumerate(cohort.members):
        patient, scan, labels = change(index, cohort.scan(index), dict(member.labels))
        lesion = {"lesion": SliceLabels(dict(enumerate(labels.pop("lesion"))))}
        entries.append(Entry(patient, "", index, lambda scan=scan: (scan, None), labels, lesion))
    return build_cohort(Listing(entries), folder)


def stages(folder):
    return {path: path.stat().st_mtime_ns for path in (folder / "stages").iterdir()}


def test_a_run_finds_the_lesions_and_tests_every_slice_once(finished, cohort):
    rows = pd.read_csv(finished.predictions)
    assert list(rows)[:6] == ["arm", "patient", "slice", "target", "truth", "score"]
    folds = pd.read_csv(finished.folder / "folds.csv").set_index("patient")["fold"]
    assert (rows["patient"].map(folds) == rows["fold"]).all()
    for arm, own in rows.groupby("arm"):
        assert len(own) == len(own.drop_duplicates(["patient", "slice"])) == cohort.slices
        auc = finished.results.arms[arm]["lesion"].auc
        assert auc == pytest.approx(roc_auc_score(own["truth"], own["score"]))
        assert auc > 0.8
    assert finished.results.cost["searched-25"].lines == 10


def test_compare_gives_the_runs_own_statistics(finished, cli):
    printed = cli(
        "compare", finished.predictions, "--reference", "full", "--margin", 0.05, "--json"
    )
    stored = json.loads((finished.folder / "results.json").read_text())
    assert json.loads(printed.stdout).items() <= stored.items()


def test_no_patient_is_named_in_the_report_results_or_models(finished):
    files = [finished.report, finished.folder / "results.json"]
    files += finished.folder.glob("models/**/*.json")
    assert len(files) == 2 + 2 * 3
    assert not any("virtual-00" in file.read_text() for file in files)


def test_a_saved_model_reproduces_its_predictions_in_a_new_process(finished, cohort, cli, tmp_path):
    model = finished.folder / "models" / "searched-25" / "folds" / "1"
    cli("predict", model, cohort.folder, "--out", tmp_path / "again.csv")
    during = pd.read_csv(finished.predictions).query("arm == 'searched-25' and fold == 1")
    both = during.merge(pd.read_csv(tmp_path / "again.csv"), on=["patient", "slice", "truth"])
    assert len(both) == len(during)
    np.testing.assert_allclose(both["score_x"], both["score_y"], atol=1e-7)
    assert ((both["score_x"] >= both["threshold_x"]) == (both["call"] == "positive")).all()


def test_unsampled_kspace_cannot_change_a_prediction(finished, cohort, rng):
    model, scan = finished.model("searched-25"), cohort.scan(0)
    sampled = np.isin(scan.lines, model.card.protocol.masks[0])
    expected = model.predict(scan)
    for others in (0, np.nan, 1e9 * rng.standard_normal(scan.kspace.shape)):
        changed = replace(scan, kspace=np.where(sampled, scan.kspace, others).astype(np.complex64))
        pd.testing.assert_frame_equal(model.predict(changed), expected, check_exact=True)
    short = scantrial.Scan.from_kspace(scan.kspace * sampled)
    pd.testing.assert_frame_equal(model.predict(short, as_acquired=True), expected)
    assert not model.predict(replace(scan, kspace=scan.kspace * ~sampled)).equals(expected)
    with pytest.raises(InputError, match="lacks 30 of the 40 lines"):
        finished.model("full").predict(short)


def test_thresholds_give_the_stated_sensitivity_on_validation_patients(finished, cohort):
    folds = pd.read_csv(finished.folder / "folds.csv").fillna("")
    validation = folds["patient"][folds["validates"].str.contains("last")]
    rows = scantrial.predict(finished.model("full"), cohort)
    assert rows["truth"].isna().all()  # the model saw these scans, so they must not be scored
    positive = np.concatenate([member.labels["lesion"] for member in cohort.members]) == 1
    calls = rows["call"][rows["patient"].isin(validation) & positive]
    assert (calls == "positive").sum() == np.ceil(0.85 * len(calls))


def test_files_are_predicted_without_labels_and_a_bad_one_loses_nothing(
    finished, cohort, nifti, cli, tmp_path
):
    scan = cohort.scan(0)
    volume = scan.image()[:, 0, 0].transpose(1, 2, 0) * (np.arange(8) != 5)
    good = nifti("=good.nii.gz", 1e-6 * volume, scan.affine)
    (tmp_path / "bad.nii").write_text("not an image")
    arguments = ["predict", finished.folder / "models" / "full", good, tmp_path / "bad.nii"]
    arguments += ["--out", tmp_path / "calls.csv"]
    assert "bad.nii" in cli(*arguments, status=1).stderr
    rows = pd.read_csv(tmp_path / "calls.csv")
    assert rows["patient"].tolist() == ["'=good"] * 8 + ["bad"]
    assert np.flatnonzero(rows["call"] == "cannot assess").tolist() == [5, 8]
    expected = finished.model("full").predict(scan)["score"]
    np.testing.assert_allclose(rows["score"][:5], expected[:5], atol=1e-4)
    with pytest.raises(InputError, match="--force"):
        scantrial.predict(finished.model("full"), good, out=tmp_path / "calls.csv")


def test_a_damaged_model_says_so(finished, tmp_path):
    folder = shutil.copytree(finished.folder / "models" / "full", tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"broken")
    with pytest.raises(InputError, match="damaged"):
        Model.load(folder)
    with pytest.raises(InputError, match="is a run"):
        Model.load(finished.folder)


def test_with_shuffled_labels_the_interval_covers_chance(study, cohort, tmp_path, rng):
    labels = rng.permutation([label for m in cohort.members for label in m.labels["lesion"]])

    def shuffle(index, scan, _):
        return f"p{index}", scan, {"lesion": labels.reshape(len(cohort), -1)[index].tolist()}

    run = scantrial.run(study, rebuilt(cohort, tmp_path / "cohort", shuffle), tmp_path / "run")
    for outcomes in run.results.arms.values():
        low, high = outcomes["lesion"].auc_ci
        assert low < 0.5 < high
    assert run.results.answer.startswith("No answer")
    lenient = scantrial.compare(run.predictions, reference="full", margin=0.4)
    assert not lenient.arms["searched-25"]["lesion"].non_inferior


def test_test_patients_change_no_weight_mask_or_threshold(edited_study, cohort, tmp_path, rng):
    study, models = edited_study(SHORT, ("folds = 2", 'split = "set"')), []
    for spoil in (False, True):

        def change(index, scan, labels, spoil=spoil):
            if spoil and index < 10:
                scan = scantrial.Scan.from_image(1e3 * rng.random((8, 48, 44)))
                labels["lesion"] = [1 - label for label in labels["lesion"]]
            return f"p{index}", scan, labels | {"set": "test" if index < 10 else "Train"}

        folder = tmp_path / str(spoil)
        run = scantrial.run(study, rebuilt(cohort, folder / "cohort", change), folder / "run")
        assert set(pd.read_csv(run.predictions)["patient"]) == {f"p{i}" for i in range(10)}
        models.append([f.read_bytes() for f in sorted((run.folder / "models").glob("*/model.*"))])
    assert len(models[0]) == 4 and models[0] == models[1]


def test_adding_an_arm_reuses_the_rest_and_other_changes_need_force(
    finished, cohort, edited_study, tmp_path
):
    folder = shutil.copytree(finished.folder, tmp_path / "run")
    before = stages(folder)
    own = [shutil.copytree(folder / "models/full", folder / "models/kept") / "model.json"]
    own += [shutil.copy(finished.predictions, folder / "models/full/calls.csv")]
    retrained = '[arms.again]\nreader = "kspace-net"\n'
    retrained += 'sampling = { kind = "searched", rate = 0.25, candidates = 8, retrain = true }\n'
    longer = edited_study(extra=retrained)
    estimate = scantrial.dry_run(longer, cohort, folder)
    assert estimate.stages_left == 3 + 3 + 2  # It shares its training and its search.
    assert estimate.seconds > sum(estimate.seconds_by_arm.values()) > 0
    assert [arm for arm, seconds in estimate.seconds_by_arm.items() if seconds] == ["again"]
    run = scantrial.run(longer, cohort, folder)
    assert before.items() < stages(folder).items()
    assert run.results.masks["again"] == run.results.masks["searched-25"]
    aucs = {arm: outcomes["lesion"].auc for arm, outcomes in run.results.arms.items()}
    assert (
        aucs["again"] != aucs["searched-25"] == finished.results.arms["searched-25"]["lesion"].auc
    )

    before, other = stages(folder), edited_study(("margin = 0.05", "margin = 0.2"))
    with pytest.raises(InputError, match=r"differs in: margin, arms.again"):
        scantrial.run(other, cohort, folder)
    assert scantrial.run(other, cohort, folder, force=True).results.margin == 0.2
    assert stages(folder) == before and not (folder / "models" / "again").exists()
    assert all(file.exists() for file in own)


def test_a_killed_run_resumes_to_the_same_predictions(finished, study, cohort, cli, tmp_path):
    arguments = ["run", study, "--cohort", cohort.folder, "--out", tmp_path]
    with subprocess.Popen([sys.executable, "-m", "scantrial", *arguments]) as process:
        while process.poll() is None and len(list(tmp_path.glob("stages/[!.]*"))) < 3:
            time.sleep(0.02)
        process.kill()
    assert not (tmp_path / "results.json").exists()
    done = {path: when for path, when in stages(tmp_path).items() if path.name[0] != "."}
    resumed = cli(*arguments, "--json")
    assert done.items() < stages(tmp_path).items()
    assert (tmp_path / "predictions.csv").read_text() == finished.predictions.read_text()
    assert json.loads(resumed.stdout)["answer"] == finished.results.answer
    assert " left" in resumed.stderr


def test_visits_repeats_patient_targets_and_every_sampling_and_reader(
    edited_study, cohort, tmp_path
):
    def visits(index, scan, labels):
        labels["lesion"] = [None, *labels["lesion"][1:]]
        return f"p{index % 24}", scan, labels

    arms = """
        [arms.paper]
        sampling = { kind = "random", rate = 0.3 }
        reader = { kind = "kspace-net-paper", backbone = "resnet-small", kernels = 2 }
        [arms.spaced]
        sampling = { kind = "equispaced", rate = 0.25 }
        [arms.own]
        sampling = { kind = "lines", lines = [3, 0, -1] }
    """
    study = edited_study(
        ("epochs = 10", "epochs = 1"),
        ('["lesion"]', '["disease", "lesion"]\nrepeats = 2\nprevalence = 0.03'),
        extra=arms,
    )
    run = scantrial.run(study, rebuilt(cohort, tmp_path / "cohort", visits), tmp_path / "run")
    rows = pd.read_csv(run.predictions)
    assert rows.groupby("patient")["fold"].nunique().max() == 1
    assert rows.groupby("target").size().to_dict() == {"disease": 32 * 10, "lesion": 32 * 7 * 10}
    assert (rows["slice"].isna() == (rows["target"] == "disease")).all()
    assert rows.groupby("repeat")["score"].mean().nunique() == 2
    assert run.results.masks["own"].deployed == (-1, 0, 3)
    again = scantrial.compare(run.predictions, reference="full", margin=0.05, prevalence=0.03)
    assert again.arms == run.results.arms
    assert len(run.model("paper").predict(cohort.scan(0))) == 1 + 8
