"""Studies that measure and outline, from cohort to report and to masks on new scans."""

import json
from dataclasses import replace

import nibabel
import numpy as np
import pandas as pd
import pytest

import scantrial
from scantrial import InputError, Model, Study
from scantrial.trial.fit import plan_fit
from scantrial.trial.plan import make_plan

SHORT = {"kind": "gaussian", "acceleration": 3}
TARGETS = [
    {"name": "lv_ef_percent", "margin": 3},
    {"name": "dysfunction", "column": "lv_ef_percent", "below": 50},
    "group",
    {"name": "cavity", "label": 3},
    {"name": "ventricle", "label": [2, 3]},
]
SMALL = {"kind": "kmae", "width": 16, "layers": 1, "decoder_layers": 1, "pretraining": {"steps": 4}}


def study(targets=TARGETS, epochs=1, **arms):
    tables = {"test_share": 0.3, "training": {"epochs": epochs}}
    return Study(targets=targets, reference=next(iter(arms)), arms=arms, **tables)


@pytest.fixture(scope="module")
def hearts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hearts")
    return scantrial.virtual_hearts(folder, patients=36, matrix=32, slices=2, frames=2)


@pytest.fixture(scope="module")
def beating(hearts, tmp_path_factory):
    unet = {"sampling": "full", "reader": {"kind": "unet", "channels": 16}}
    own = study(epochs=20, unet=unet, short={"sampling": SHORT})
    return scantrial.run(own, hearts, tmp_path_factory.mktemp("beating"))


def test_a_third_of_the_lines_outline_and_measure_the_heart(beating):
    assert beating.results.study["arms"]["short"]["reader"]["kind"] == "cine-cascade"
    found = beating.results.arms["short"]
    assert found["cavity"].dice > 0.7 and found["ventricle"].dice > 0.75
    assert found["lv_ef_percent"].mae < 0.7 * found["lv_ef_percent"].floor
    assert beating.results.cost["short"].fraction == pytest.approx(1 / 3, abs=0.02)
    page = beating.report.read_text()
    assert "Bland-Altman" in page and 'srcset="data:image/webp' in page


def test_the_predictions_file_gives_the_runs_statistics(beating, cli):
    margin = "--margin-of", "lv_ef_percent=3"
    again = cli("compare", beating.predictions, "--reference", "unet", *margin, "--json").stdout
    stored = json.loads((beating.folder / "results.json").read_text())["arms"]["short"]
    for target, key in [("lv_ef_percent", "mae"), ("group", "accuracy"), ("cavity", "dice")]:
        own = json.loads(again)["arms"]["short"][target]
        assert own[key] == pytest.approx(stored[target][key])
        assert own["difference_ci"] == pytest.approx(stored[target]["difference_ci"])


def test_a_stored_model_gives_the_runs_numbers_and_dice(beating, hearts):
    rows = pd.read_csv(beating.predictions).query("arm == 'short'").set_index(["patient", "target"])
    model, checked = beating.model("short"), 0
    for index, member in enumerate(hearts.members):
        found, outlines = model.answer(hearts.scan(index))
        if member.patient in rows.index and outlines is not None:
            own, checked = rows.loc[member.patient], checked + 1
            score = found.set_index("target").loc["lv_ef_percent", "score"]
            assert score == pytest.approx(own.loc["lv_ef_percent", "score"], abs=1e-3)
            ours, true = (np.moveaxis(a == 3, 1, 0) for a in (outlines, hearts.segmentation(index)))
            dice = [
                2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in zip(ours, true, strict=True)
            ]
            assert np.mean(dice) == pytest.approx(own.loc["cavity", "dice"])
    assert checked >= 8


def test_masks_lie_on_the_inputs_own_grid(beating, hearts, nifti, tmp_path, cli):
    def as_file(volume):  # twice as fine as the model's grid, and stored from right to left
        return np.kron(volume.T, np.ones((2, 2, 1, 1))).swapaxes(2, 3)[::-1]

    affine = np.diag([3.0, -3, 40, 1])
    affine[:3, 3] = 11, 22, 33
    path = nifti("new.nii.gz", as_file(np.abs(hearts.scan(0).image()[:, 0])).astype("f4"), affine)
    model, masks = beating.folder / "models" / "unet", tmp_path / "masks"
    cli("predict", model, path, "--out", tmp_path / "a.csv", "--masks", masks)
    written = nibabel.load(masks / "new.nii.gz")
    np.testing.assert_allclose(written.affine, affine)
    ours, true = written.get_fdata() == 3, as_file(hearts.segmentation(0)) == 3
    assert 2 * (ours & true).sum() / (ours.sum() + true.sum()) > 0.7
    with pytest.raises(InputError, match="force"):
        scantrial.predict(model, path, masks=masks)


def test_noise_gets_no_number_and_no_outline(beating, hearts, rng):
    scan = hearts.scan(0)
    noise = rng.standard_normal((*scan.kspace.shape, 2), "f4").view("c8")[..., 0]
    rows, outlines = beating.model("short").answer(replace(scan, kspace=noise))
    assert outlines is None and set(rows["call"]) == {"cannot assess"}
    assert rows.query("target == 'lv_ef_percent'")["score"].isna().all()


def test_a_frozen_encoder_keeps_the_pretraining_that_arms_share(hearts, tmp_path):
    arms = {
        "frozen": {"sampling": SHORT, "reader": SMALL | {"frozen": True}},
        "free": {"sampling": {"kind": "vista", "acceleration": 2}, "reader": SMALL},
    }
    own = study(TARGETS[:3], **arms)
    run = scantrial.run(own, hearts, tmp_path)
    first, second = (plan_fit(make_plan(own, hearts), arm).steps[0] for arm in arms)
    assert first.activity == "pre-training" and first.key == second.key
    name, pretrained = "reader.core.encoder.embedding.weight", first.load(tmp_path / "stages")
    taught = pretrained.weights[name]
    assert not Model(pretrained.card, first.arguments["seed"]).weights[name].equal(taught)
    kept = [run.model(arm).weights[name].equal(taught) for arm in arms]
    assert kept == [True, False]
    assert run.results.protocols["frozen"].pretraining_psnr > 10


def test_kmae_learns_to_fill_in_unseen_cines(tmp_path):
    cines = scantrial.virtual_hearts(tmp_path / "c", patients=20, matrix=32, slices=1, frames=8)
    sampling = {"kind": "gaussian", "acceleration": 4}
    methods = {"zero-filled": "rss", "kmae": {"kind": "kmae", "steps": 150}}
    arms = {name: {"sampling": sampling, "reconstruction": one} for name, one in methods.items()}
    images = scantrial.run(study(["image"], **arms), cines, tmp_path / "run").results.images
    assert images["kmae"].psnr > images["zero-filled"].psnr + 3


def test_a_reconstruction_starts_a_reader_in_another_study_but_not_on_its_own_patients(
    hearts, tmp_path
):
    others = scantrial.virtual_hearts(tmp_path / "c", patients=8, matrix=24, frames=3, seed=1)
    arm = {"sampling": SHORT, "reconstruction": {"kind": "kspace-transformer", "steps": 2}}
    taught = scantrial.run(study(["image"], a=arm), others, tmp_path / "a").model("a")
    assert taught.image(others.scan(0)).shape == (3, 3, 24, 24)
    reader = {"kind": "kspace-transformer", "weights": str(tmp_path / "a" / "models" / "a")}
    reusing = study(["lv_ef_percent"], b={"sampling": SHORT, "reader": reader})
    planned = make_plan(reusing, hearts).arms["b"]
    planned.weights.load_into(reader := Model(planned.cards[0]).reader)
    start = reader.core.decoder.head.weight
    assert start.any() and start.equal(taught.weights["reconstruction.decoder.head.weight"])
    with pytest.raises(InputError, match="patients whom this study tests"):
        make_plan(reusing.model_copy(update={"test_share": 0.5}), others)


def test_a_cine_at_low_field_is_coarser_and_noisier_and_still_outlined(hearts, tmp_path):
    scanner = {"snr": 15, "voxel_mm": [12, 12, 40]}
    arm = {"sampling": "full", "scanner": scanner, "reader": {"kind": "unet", "channels": 16}}
    run = scantrial.run(study(TARGETS[3:4], epochs=10, low=arm), hearts, tmp_path)
    protocol = run.model("low").card.protocol
    assert protocol.frames == 2 and protocol.matrix[0] < 32 and protocol.snr == 15
    assert run.results.arms["low"]["cavity"].dice > 0.6


@pytest.mark.parametrize(
    ("reader", "epochs"),
    [({"kind": "unet", "channels": 8}, 3), ({"kind": "image", "backbone": "resnet-small"}, 12)],
)
def test_lesions_of_the_brain_are_outlined_too(reader, epochs, cohort, tmp_path):
    arm = {"sampling": "full", "reader": reader}
    found = scantrial.run(study(["lesion", "mask"], epochs, full=arm), cohort, tmp_path).results
    assert found.arms["full"]["mask"].dice > 0.5 and found.arms["full"]["lesion"].auc > 0.8


@pytest.mark.parametrize(
    ("targets", "arm", "message"),
    [
        ([{"name": "x", "label": 9}], {}, "no outline has the label 9"),
        (["mask"], {"reader": "kspace-resnet"}, "cannot segment"),
        (["mask", "group"], {"outlines": False}, "reference must answer every target"),
        (["group"], {"pooling": "volumes"}, "needs outlines"),
    ],
)
def test_what_cannot_work_is_refused_before_training(targets, arm, message, hearts):
    with pytest.raises(InputError, match=message):
        make_plan(study(targets, full={"sampling": "full"} | arm), hearts)
