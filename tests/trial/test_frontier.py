"""The shortest scan, from the study file to the exported sequence."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pypulseq as pp
import pytest
import torch

import scantrial
from scantrial import InputError, Study
from scantrial.physics.fourier import to_image
from scantrial.simulation.forward import measure_slices
from scantrial.simulation.preparation import prepare
from scantrial.training import loop
from scantrial.trial.fit import plan_fit
from scantrial.trial.plan import make_plan
from scantrial.trial.step import StepContext

TABLES = {
    "targets": ["lesion"],
    "reference": "full",
    "margin": 0.15,
    "test_share": 0.4,
    "small_lesion_mm2": 600,
    "robustness_slices": 4,
    "scanner": {"snr": 30, "slew_t_m_s": 40},
    "sequence": {
        "tr_ms": 9000,
        "ti_ms": 2480,
        "te_ms": 100,
        "dummy_shots": 1,
        "readout_ms": 3,
        "fat_saturation": True,
    },
    "imperfections": {"off_resonance_hz": 150, "t2_star_ms": 50, "gradient_delay_us": 2},
    "reader": {"backbone": "resnet-small"},
    "training": {"epochs": 8, "batch_size": 16, "learning_rate": 0.005},
    "arms": {"full": {"sampling": "full"}},
    "frontier": {"readouts": [1, 3]},
}


@pytest.fixture(scope="module")
def trial(cohort, tmp_path_factory):
    return scantrial.run(Study(**TABLES), cohort, tmp_path_factory.mktemp("frontier"))


def test_budgets_are_tested_longest_first_and_the_report_leads_with_the_shortest(trial, cli):
    (frontier,) = trial.results.frontiers.values()
    assert frontier.order == ["learned-3", "learned-1"] and frontier.shortest
    assert frontier.prospective_patients >= 30
    assert f"is {frontier.shortest}: " in trial.results.answer
    page = trial.report.read_text()
    assert page.index("Accuracy against scan time") < page.index("Forest plot")
    options = "--reference", "full", "--margin", 0.15, "--in-order", "learned-3, learned-1"
    again = cli("compare", trial.predictions, *options, "--json").stdout
    assert f'"shortest": "{frontier.shortest}"' in again


def test_the_diagnosis_moves_the_trajectory_and_it_stays_playable(trial, cohort):
    start = make_plan(Study(**TABLES), cohort).arms["learned-3"].cards[0].protocol
    learned = trial.model("learned-3").card.protocol
    assert np.abs(learned.coordinates() - start.coordinates()).max() > 0.02
    assert learned.readout.load(learned.coordinates()).max() <= 1
    assert trial.results.cost["learned-3"].readout_ms == 9


def test_a_shorter_budget_starts_from_the_reader_of_the_longer(trial):
    first, second, other = (
        trial.model(arm).weights["reader.backbone.layer3.0.conv2.weight"]
        for arm in ("learned-3", "learned-1", "full")
    )
    assert (first - second).norm() < (first - other).norm()
    assert trial.results.study["arms"]["learned-1"]["training"]["epochs"] == 4


def test_a_spiral_is_seen_to_fail_in_a_bad_magnet(trial):
    curves = trial.results.robustness["learned-3"]["lesion"]
    assert list(curves) == ["off-resonance", "decay", "gradient delay"]
    areas = {point.times: point.auc for point in curves["off-resonance"]}
    assert areas[6] < areas[0] - 0.02 and areas[1] == curves["decay"][1].auc


def test_the_exported_sequence_samples_test_patients_to_the_models_own_predictions(
    trial, cohort, tmp_path, exact_dft
):
    scantrial.export(trial.folder, tmp_path / "a.seq")
    sequence = pp.Sequence()
    sequence.read(str(tmp_path / "a.seq"))
    name = next(iter(trial.results.frontiers.values())).shortest
    model = trial.model(name)
    own = model.card.protocol
    per_m = sequence.calculate_kspace()[0][:2].T.reshape(-1, own.trajectory.samples, 2)
    labels = sequence.evaluate_labels(evolution="adc")
    first_slice = (labels["SLC"] == 0) & (labels["NOISE"] == 0)
    played = per_m[first_slice].swapaxes(0, 1) * np.divide(own.sequence.fov_mm, 1000)
    stored = pd.read_csv(trial.predictions).query("arm == @name")
    clean = own.model_copy(
        update={
            "imperfections": None,
            "signal_model": None,
            "relative_snr": None,
            "scanner": scantrial.Scanner(),
        }
    )
    perfect = scantrial.Model(model.card.model_copy(update={"protocol": clean}))
    perfect.load_weights(model.weights)

    def acquired(scan, samples):
        path = np.broadcast_to(played.astype("f4"), (scan.slices, 1, 1, *played.shape))
        kspace = samples[:, None, None].to(torch.complex64).numpy()
        none = np.zeros(played.shape[1], bool)
        return replace(scan, kspace=kspace, acquired=none, trajectory=path, image_matrix=own.matrix)

    for index, member in enumerate(cohort.members):
        if len(expected := stored["score"][stored["patient"] == member.patient]):
            scan = cohort.scan(index)
            slices = prepare(scan, own).slices()
            samples = measure_slices(slices, own.with_trajectory(played))[0].select(0, 0).samples
            found = model.predict(acquired(scan, samples))["score"]
            np.testing.assert_allclose(found, expected, atol=0.01)
    # And with no part of the simulator: an exact transform, against the model in a perfect scanner.
    images = to_image(torch.tensor(scan.kspace[:, 0, 0]))
    exact = exact_dft(images, torch.from_numpy(played))[0](torch.ones_like(images[:, 0]))
    found = model.predict(acquired(scan, exact))["score"]
    np.testing.assert_allclose(found, perfect.predict(scan)["score"], atol=0.01)


def test_a_finished_frontier_resumes_and_a_changed_one_is_refused(trial, cohort):
    assert scantrial.dry_run(Study(**TABLES), cohort, trial.folder).stages_left == 0
    with pytest.raises(InputError, match="frontier"):
        scantrial.run(Study(**TABLES | {"frontier": {"readouts": [1, 2, 3]}}), cohort, trial.folder)


def test_scanners_and_averages_multiply_the_budgets(cohort):
    table = {
        "readouts": [2, 8],
        "averages": [1, 2],
        "scanners": ["3T", "64mT"],
        "sampling": "centre",
    }
    plan = make_plan(Study(**TABLES | {"frontier": table | {"name": "c"}, "sequence": {}}), cohort)
    assert plan.orders["64mT"] == ["c-8x2+64mT", "c-8+64mT", "c-2x2+64mT", "c-2+64mT"]
    assert plan.study.arms["c-8+64mT"].start_from == "c-8x2+64mT"
    assert plan.study.arms[plan.orders["3T"][0]].start_from is None


def test_the_frontier_keeps_the_studys_changes_to_its_scanner_and_learns_for_the_diagnosis(cohort):
    table = {"readouts": 2, "scanners": ["3t", "64mT"], "learn": {"learning_rate": 0.001}}
    tables = {"scanner": {"preset": "3T", "snr": 30}, "sequence": {}, "frontier": table}
    plan = make_plan(Study(**TABLES | tables), cohort)
    snr = {name: arm.cards[0].protocol.snr for name, arm in plan.arms.items()}
    # The spiral's dwell time is rounded down, which costs it a little.
    assert snr["full"] == 30 and 29.9 < snr["learned-2+3t"] <= 30 and snr["learned-2+64mT"] > 31
    assert plan.study.arms["learned-2+3t"].learn.goal == "diagnosis"


def test_a_moving_head_does_not_spoil_what_is_learned_for_the_image(cohort, compute):
    def learned(**moves):
        arm = {"sampling": {"kind": "radial", "shots": 2}, "learn": {"kind": "shape", "steps": 3}}
        tables = {
            "frontier": None,
            "arms": {"full": arm},
            "imperfections": {"t2_star_ms": 50} | moves,
        }
        fit = plan_fit(make_plan(Study(**TABLES | tables), cohort), "full")
        return compute(fit.steps[0]).card.protocol

    assert learned(shift_mm=20, turn_deg=20).trajectory == learned().trajectory


def test_imperfections_need_no_noise(cohort, tmp_path):
    tables = {"scanner": {}, "frontier": None, "training": {"epochs": 1}, "robustness_slices": 1}
    run = scantrial.run(Study(**TABLES | tables), cohort, tmp_path)
    assert not any("noisier" in limit for limit in run.results.limits)


@pytest.mark.parametrize("stop_after", [0.4, 0.9])
@pytest.mark.parametrize("sampling", [None, "learned"])
def test_learning_a_sampling_resumes_exactly(sampling, stop_after, cohort, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_EVERY_S", 0)
    frontier = {"readouts": 3} | ({"sampling": sampling} if sampling else {})
    tables = {"frontier": frontier, "training": {"epochs": 1, "batch_size": 12}}
    step = plan_fit(make_plan(Study(**TABLES | tables), cohort), "learned-3").steps[0]

    def interrupt(fraction):
        if fraction >= stop_after:
            raise KeyboardInterrupt

    def trained(**options):
        return step.compute(StepContext(tmp_path, loop.Monitor(**options)))

    with pytest.raises(KeyboardInterrupt):
        trained(report=interrupt, checkpoint=tmp_path / "checkpoint")
    resumed, unbroken = trained(checkpoint=tmp_path / "checkpoint"), trained()
    torch.testing.assert_close(resumed.weights, unbroken.weights, atol=0, rtol=0)
    assert resumed.card.protocol == unbroken.card.protocol
