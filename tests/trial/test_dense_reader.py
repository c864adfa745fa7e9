import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import scantrial
from scantrial import InputError, Study
from scantrial.data.cohort_builder import build_cohort
from scantrial.data.entries import Entry, Listing, SliceLabels
from scantrial.data.measurement import Measurement
from scantrial.data.targets import Box
from scantrial.models.field_of_view import FieldOfView
from scantrial.training.dense_reader import draw_acquisitions
from scantrial.trial.fit import plan_fit
from scantrial.trial.plan import make_plan
from scantrial.trial.steps.shared_reader import train_shared_reader

ARMS = {
    "full": {"sampling": "full"},
    "coarse": {"sampling": "full", "scanner": {"voxel_mm": [9, 9, 18]}},
    "spiral": {"sampling": {"kind": "dense-spiral", "shots": 4}},
}
SMALL = {"kind": "dense", "backbone": "resnet-small"}


def study(arms=ARMS, **tables):
    usual = {"targets": ["lesion"], "reference": "full", "test_share": 0.4, "reader": SMALL}
    return Study(**usual | {"training": {"epochs": 1}} | tables, arms=arms)


def trial_study(arms=ARMS):
    training = {"epochs": 10, "learning_rate": 0.01}
    return study(arms, training=training, endpoint={"kind": "froc", "margin": 0.2})


@pytest.fixture(scope="module")
def trial(cohort, tmp_path_factory):
    return scantrial.run(trial_study(), cohort, tmp_path_factory.mktemp("dense"), jobs=1)


def readers(plan):
    return {name: arm.reader.kind for name, arm in plan.study.arms.items()}


def training_steps(plan):
    steps = [step for name in plan.study.arms for step in plan_fit(plan, name).steps]
    return {step.key: step for step in steps if step.is_distributed}


@pytest.mark.parametrize(
    ("tables", "kind"),
    [
        ({}, "dense"),
        ({"targets": ["lesion", "image"]}, "dense"),
        ({"reader": "image"}, "image"),
        ({"reader": {"backbone": "resnet-small"}}, "image"),
        ({"pooling": "learned"}, "image"),
        ({"targets": [{"name": "clear", "column": "lesion", "below": 1}]}, "image"),
        ({"targets": ["lesion", "mask"]}, "unet"),
    ],
)
def test_outlines_make_the_dense_reader_the_default(cohort, tables, kind):
    reader = tables.get("reader", {})
    reader = ({"kind": reader} if isinstance(reader, str) else reader) | {"weights": "none"}
    plan = make_plan(study({"full": ARMS["full"]}, **tables | {"reader": reader}), cohort)
    assert readers(plan) == {"full": kind}
    assert plan.study.blend_slices == (kind == "dense")


def test_one_frozen_reader_finds_the_lesions_under_every_protocol(trial):
    weights = [trial.model(arm).require_reader().state_dict() for arm in ARMS]
    for other in weights[1:]:
        assert all(torch.equal(other[name], tensor) for name, tensor in weights[0].items())
    assert trial.model("coarse").card.protocol.matrix < trial.model("full").card.protocol.matrix
    for arm in ARMS:
        outcome = trial.results.arms[arm]["lesion"]
        assert outcome.auc > 0.85 and outcome.lesions.froc_score > 0.6


def test_a_run_reports_its_lesions_and_is_judged_by_them(trial):
    results = json.loads((trial.folder / "results.json").read_text())
    lesions = results["arms"]["spiral"]["lesion"]["lesions"]
    rows = pd.read_csv(trial.folder / "lesions.csv").query("arm == 'spiral'")
    marked = rows[rows["score"] >= 0.5]["kind"].value_counts()
    assert lesions["count"] == (rows["kind"] == "lesion").sum()
    assert lesions["sensitivity"] == pytest.approx(marked["lesion"] / lesions["count"])
    false_positives = marked.get("false positive", 0) / results["cohort"]["test_patients"]
    assert lesions["false_positives_per_scan"] == pytest.approx(false_positives)
    assert sum(size["count"] for size in lesions["by_size"].values()) == lesions["count"]
    assert lesions["endpoint"]["value"] == pytest.approx(lesions["froc_score"])
    assert "Endpoint: FROC score" in trial.report.read_text()


def test_a_lesion_map_lies_on_the_scans_own_grid(trial, cohort):
    member = max(range(len(cohort)), key=lambda index: (cohort.segmentation(index) > 0).sum())
    outlines = cohort.segmentation(member)[:, 0] > 0
    probabilities = trial.model("coarse").lesion_maps(cohort.scan(member))["lesion"]

    def overlap(shift):
        return np.roll(probabilities, shift, (1, 2))[outlines].sum()

    assert overlap((0, 0)) > max(map(overlap, [(2, 0), (-2, 0), (0, 2), (0, -2)]))


def test_the_same_anatomy_in_a_wider_field_of_view_is_read_at_the_same_size(trial, cohort):
    reader, scan = trial.model("full").frozen_reader, cohort.scan(0)
    images = torch.from_numpy(scan.image())
    image_mm = FieldOfView.of(scan, trial.model("full").card.protocol).image_mm
    wider = FieldOfView((2 * image_mm[0], image_mm[1]), image_mm)
    stacks = np.array([2, 3, 4])
    usual = reader.read_stacks(
        Measurement.of_images(images), stacks, wider._replace(encoded_mm=image_mm)
    )
    padded = Measurement.of_images(torch.nn.functional.pad(images, (0, 0, 20, 20)))
    maps = reader.read_stacks(padded, stacks, wider).lesion_maps
    torch.testing.assert_close(maps, usual.lesion_maps, atol=0.1, rtol=0)
    alone = reader.read_stacks(padded, np.array([3, 3, 3]), wider).lesion_maps
    assert (alone - maps).abs().max() > 0.1  # The neighbours count.


def test_an_arm_that_is_added_costs_no_training(trial, cohort, tmp_path, monkeypatch):
    folder = shutil.copytree(trial.folder, tmp_path / "run")
    monkeypatch.setattr("scantrial.training.dense_reader.train", None)
    arms = ARMS | {"lines": {"sampling": {"kind": "centre", "readouts": 12}}}
    extended = scantrial.run(trial_study(arms), cohort, folder, jobs=1)
    assert (
        extended.results.arms["spiral"]["lesion"].auc == trial.results.arms["spiral"]["lesion"].auc
    )
    assert extended.results.study["reader_family"] == list(ARMS)


def test_only_arms_that_learn_with_the_reader_train_their_own(cohort, compute):
    arms = {
        "full": ARMS["full"],
        "solved": {"sampling": {"kind": "centre", "rate": 0.5}, "reconstruction": "cg-sense"},
        "learned": {"sampling": {"kind": "learned", "rate": 0.25}, "training": {"epochs": 2}},
    }
    plan = make_plan(study(arms), cohort)
    shared, _ = training_steps(plan).values()
    assert shared.function is train_shared_reader and len(shared.inputs) == 1
    assert shared.arguments["settings"].epochs == 2  # The reference trains as long as any arm.
    solved, learned = (compute(plan_fit(plan, name).steps[-3]) for name in ("solved", "learned"))
    assert solved.card.reconstruction.regularisation is not None
    assert len(learned.card.protocol.masks[0]) == 10
    assert len(training_steps(make_plan(study(share_reader=False), cohort))) == 3


def test_every_arm_is_fine_tuned_alike_from_the_shared_reader(cohort):
    shared, *tunings = training_steps(make_plan(study(fine_tune_epochs=2), cohort)).values()
    assert [step.inputs[0].key for step in tunings] == [shared.key] * 3
    assert {step.arguments["settings"].epochs for step in tunings} == {2}


def test_the_reference_keeps_a_quarter_of_the_batches_of_a_large_family():
    counts = np.bincount(draw_acquisitions(301, 800, seed=0))
    assert counts[0] == 200 and (counts[1:] == 2).all()


def test_boxes_serve_as_outlines_beside_a_target_that_has_none(cohort, tmp_path, compute):
    def entry(index, member):
        scan, boxes = cohort.scan(index), []
        for number, outline in enumerate(cohort.segmentation(index)[:, 0] > 0):
            if outline.any():
                pixels = np.argwhere(outline)
                corner, size = pixels.min(axis=0), np.ptp(pixels, axis=0) + 1
                boxes.append(Box(number, *corner.tolist(), *size.tolist()))
        labels = (
            {"old": float(index % 2)},
            {"mass": SliceLabels(dict(enumerate(member.scan.lesion)))},
        )
        source = Entry(member.patient, member.patient, index, lambda: (scan, None), *labels)
        return replace(source, boxes=lambda rows: {"mass": boxes})

    boxed = build_cohort(
        Listing([entry(*pair) for pair in enumerate(cohort.members)]), tmp_path / "c"
    )
    tables = {"targets": ["old", "mass"], "reader": SMALL}
    fit = plan_fit(make_plan(study({"full": ARMS["full"]}, **tables), boxed), "full")
    lesions = compute(fit.evaluation).table("lesions")
    assert set(lesions["target"]) == {"mass"} and (lesions["kind"] == "lesion").any()


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"endpoint": "froc", "reader": {"backbone": "resnet-small"}}, "reader makes none"),
        ({"targets": ["lesion", "mask"]}, "answers no mask target"),
        ({"reader": SMALL | {"pixel_mm": 0.05}}, "over 1024 pixels"),
        ({"reader_family": ["spirals"]}, "no arm 'spirals'"),
    ],
)
def test_a_study_that_the_dense_reader_cannot_serve_is_refused(cohort, tables, message):
    with pytest.raises(InputError, match=message):
        make_plan(study(**tables), cohort)
