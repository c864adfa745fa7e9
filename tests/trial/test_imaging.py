import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import scantrial
from scantrial import InputError, Study
from scantrial.physics.coils import root_sum_of_squares
from scantrial.protocol.protocol import Protocol, full_protocol
from scantrial.protocol.trajectories import spokes
from scantrial.simulation.forward import measure_slices
from scantrial.simulation.preparation import prepare

SPOKES = {"kind": "radial", "shots": 4, "samples": 96}
MODL = {"kind": "modl", "unrolls": 2, "iterations": 3, "channels": 8, "layers": 3, "steps": 30}
SOLVER = {"kind": "cg-sense", "iterations": 8}
TABLES = {
    "targets": ["image"],
    "reference": "radial+cg-sense",
    "test_share": 0.35,
    "image_slices": 2,
    "coils": {"kind": "simulated", "count": 4},
    "scanner": {"snr": 40},
    "arms": {
        "radial": {"sampling": SPOKES, "reconstruction": [SOLVER, MODL]},
        "learned": {
            "sampling": SPOKES,
            "learn": {"kind": "shape", "steps": 60, "reconstruction": SOLVER},
            "reconstruction": [SOLVER, MODL],
        },
        "joint": {"sampling": SPOKES, "learn": "angles", "reconstruction": MODL},
        "centre": {"sampling": {"kind": "centre", "rate": 0.1}, "reconstruction": "l1-wavelet"},
    },
}


@pytest.fixture(scope="module")
def imaged(cohort, tmp_path_factory):
    return scantrial.run(Study(**TABLES), cohort, tmp_path_factory.mktemp("imaged"))


def test_a_learned_shape_and_a_trained_network_each_beat_plain_radial(imaged):
    arms = json.loads((imaged.folder / "results.json").read_text())["arms"]
    assert arms["learned+cg-sense"]["image"]["difference_ci"][0] > 1
    assert arms["learned+cg-sense"]["image"]["ssim"] > arms["radial+cg-sense"]["image"]["ssim"]
    trained = arms["radial+modl"]["image"]
    assert trained["difference"] > 0 and trained["p_value"] < 0.025 / 5
    assert arms["learned+cg-sense"]["image"]["superior"]
    assert imaged.results.answer.startswith("Better: learned+")


def test_arms_share_a_trajectory_learned_for_the_same_reconstruction(imaged):
    first, second, start, turned = (
        imaged.model(arm).card.protocol.coordinates()
        for arm in ("learned+cg-sense", "learned+modl", "radial+modl", "joint")
    )
    assert np.array_equal(first, second) and not np.allclose(turned, start)
    np.testing.assert_allclose(np.hypot(*turned.T), np.hypot(*start.T), atol=0.1)


def test_intervals_are_the_paired_t_tests_and_compare_repeats_them(imaged, cli):
    table = pd.read_csv(imaged.predictions).pivot(index="patient", columns="arm", values="psnr")
    test = stats.ttest_rel(table["centre"], table["radial+cg-sense"])
    found = imaged.results.images["centre"]
    assert found.difference_ci == pytest.approx(tuple(test.confidence_interval()))
    assert found.p_value == pytest.approx(test.pvalue)
    again = cli("compare", imaged.predictions, "--reference", "radial+cg-sense", "--json").stdout
    assert json.loads(again)["arms"]["centre"]["image"]["psnr"] == pytest.approx(found.psnr)


def test_the_report_has_the_transfer_table_and_the_trajectories(imaged):
    page = imaged.report.read_text()
    assert "Each sampling under each reconstruction" in page and "learned for it" in page
    assert page.count("its point-spread function") == 3 and "AUROC" not in page


def test_a_saved_model_gives_the_images_that_were_rated(imaged, cohort):
    row = pd.read_csv(imaged.predictions).query("arm == 'learned+modl'").iloc[0]
    scan = cohort.scan([member.patient for member in cohort.members].index(row["patient"]))
    image = scantrial.reconstruct(scan, method=imaged.folder / "models" / "learned+modl")
    truth, image = scan.image([2, 6]), image[[2, 6]]
    psnr = 10 * np.log10(truth.max() ** 2 / np.mean((image - truth) ** 2))
    assert psnr == pytest.approx(row["psnr"], abs=0.01)


@pytest.mark.parametrize("arm", ["learned+cg-sense", "centre"])
def test_export_writes_a_verified_sequence_of_the_reported_time(imaged, arm, cli, tmp_path):
    model = imaged.folder / "models" / arm
    said = json.loads(cli("export", model, "--out", tmp_path / "a.seq", "--json").stdout)
    assert said["verified"]["duration_s"] == imaged.results.cost[arm].scan_time_s
    assert "not been run on a scanner" in (tmp_path / "a.seq").read_text()
    with pytest.raises(InputError, match="--force"):
        scantrial.export(model, tmp_path / "a.seq")
    scantrial.export(model, tmp_path / "a.csv")
    assert len(pd.read_csv(tmp_path / "a.csv")) == (4 if arm == "centre" else 4 * 96)


def test_test_patients_change_no_trajectory_weight_or_regularisation(imaged, cohort, tmp_path):
    tested = set(pd.read_csv(imaged.predictions)["patient"])
    other = scantrial.Cohort(cohort.folder)
    first = next(member for member in other.members if member.patient in tested)
    for member in other.members:
        if member.patient in tested:
            member.folder, member.scan = first.folder, first.scan
    tables = TABLES | {"arms": {name: TABLES["arms"][name] for name in ("radial", "joint")}}
    again = scantrial.run(Study(**tables), other, tmp_path)
    for arm in again.results.arms:
        for name in ("model.json", "model.safetensors"):
            paths = (run.folder / "models" / arm / name for run in (again, imaged))
            assert len({path.read_bytes() for path in paths}) == 1


def test_a_reader_can_read_a_trajectory_directly_or_reconstructed(cohort, tmp_path):
    spokes = SPOKES | {"shots": 12}
    study = Study(
        targets=["lesion", "image"],
        reference="gridded",
        test_share=0.35,
        scanner={"snr": 30},
        reader={"backbone": "resnet-small"},
        training={"epochs": 10, "batch_size": 16, "learning_rate": 0.005},
        arms={
            "gridded": {"sampling": spokes},
            "solved": {"sampling": spokes, "reconstruction": SOLVER},
        },
    )
    run = scantrial.run(study, cohort, tmp_path)
    assert all(outcomes["lesion"].auc > 0.8 for outcomes in run.results.arms.values())
    assert (
        run.results.images["solved"].difference > 0 and run.results.images["solved"].p_value < 0.025
    )
    rows = pd.read_csv(run.predictions).query("arm == 'solved' and target == 'lesion'")
    both = rows.merge(scantrial.predict(run.model("solved"), cohort), on=["patient", "slice"])
    np.testing.assert_allclose(both["score_x"], both["score_y"], atol=1e-4)

    model, full = run.model("solved"), cohort.scan(0)
    protocol = model.card.protocol
    measured, _ = measure_slices(prepare(full, protocol).slices(), protocol)
    short = scantrial.Scan(
        measured.samples.numpy(),
        np.zeros(12, bool),
        image_matrix=(40, 40),
        trajectory=np.broadcast_to(protocol.coordinates(), (8, 1, 1, 96, 12, 2)),
    )
    np.testing.assert_allclose(
        model.predict(short)["score"], model.predict(full)["score"], atol=1e-4
    )
    with pytest.raises(InputError, match="not acquired along"):
        model.predict(replace(short, trajectory=0.9 * short.trajectory))


@pytest.mark.parametrize(("averages", "coils"), [(1, None), (4, {"kind": "simulated", "count": 4})])
def test_noise_gives_the_stated_snr_and_follows_the_dwell(averages, coils):
    disc = np.hypot(*(np.indices((64, 64)) - 32)) < 24
    scan = scantrial.Scan.from_image(np.tile(500.0 * disc, (8, 1, 1)))
    noisy = Protocol(
        **full_protocol([scan]).model_dump()
        | {"scanner": {"snr": 20}, "sequence": {"averages": averages}, "coils": coils}
    )
    slices = prepare(scan, noisy).slices()
    image = root_sum_of_squares(measure_slices(slices, noisy)[0].select(0, 0).coil_images())[
        :, disc
    ]
    assert 500 / float(image.std()) == pytest.approx(20 * averages**0.5, rel=0.03)
    far = measure_slices(slices, noisy.with_trajectory(np.full((256, 8, 2), 31.0)))[0].samples
    assert float(far.diff(dim=-2).real.std()) / 2**0.5 == pytest.approx(
        2 * float(image.std()), rel=0.03
    )


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ({"sampling": {"kind": "equispaced", "rate": 0.25}}, "too few samples at the centre"),
        ({"sampling": "radial", "sequence": {"te_ms": 1}}, "te_ms is 1"),
        ({"sampling": "radial", "scanner": {"gradient_mt_m": 0.5}}, "its readout needs"),
        ({"sampling": {"kind": "coordinates", "file": "no.csv"}}, "no.csv does not exist"),
        ({"sampling": SPOKES, "learn": {"kind": "shape", "kernels": 90}}, "need 180 samples"),
    ],
)
def test_an_arm_that_cannot_work_is_refused_before_any_training(arm, message, cohort, tmp_path):
    study = Study(**TABLES | {"reference": "a", "arms": {"a": arm}})
    with pytest.raises(InputError, match=rf"arms\.a: .*{message}"):
        scantrial.dry_run(study, cohort, tmp_path)


def test_a_model_without_a_reader_says_so(imaged, cohort):
    with pytest.raises(InputError, match="has no reader"):
        scantrial.predict(imaged.model("centre"), cohort)


def test_an_edited_file_of_coordinates_does_not_replace_a_finished_run(cohort, tmp_path):
    def run(shots):
        np.save(tmp_path / "k.npy", 19 * spokes(np.arange(shots), 64).swapaxes(0, 1))
        own = {"sampling": {"kind": "coordinates", "file": str(tmp_path / "k.npy")}}
        arms = {"a": own | {"reconstruction": "rss"}}
        scantrial.run(Study(**TABLES | {"reference": "a", "arms": arms}), cohort, tmp_path / "run")

    run(3)
    with pytest.raises(InputError, match=r"file that arms\.a names"):
        run(4)
