"""A trajectory follows whichever loss it is given, to where that task's signal lies."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from scantrial import Scan
from scantrial.data.cohort_builder import build_cohort
from scantrial.data.entries import Entry, Listing
from scantrial.device import seeded
from scantrial.protocol.protocol import full_protocol, on_scanner
from scantrial.protocol.scanner import Scanner
from scantrial.protocol.sequence import PulseSequence
from scantrial.protocol.trajectories import spokes
from scantrial.simulation.preparation import PreparedCohort
from scantrial.training.batches import SliceDataset
from scantrial.training.learned_trajectories import LearnedTrajectory, TrajectoryLearning
from scantrial.training.loop import Monitor, Training
from scantrial.training.simulated_scans import train_on_simulated_scans

SIZE, COUNT = 24, 512


@pytest.mark.parametrize("task", ["regression", "segmentation"])
def test_a_spoke_turns_towards_the_stripes_that_the_task_depends_on(task, rng, tmp_path):
    y, x = np.indices((SIZE, SIZE)) - SIZE // 2
    amounts = rng.uniform(0, 1, (COUNT, 1, 1))
    bands = np.exp(-((x - rng.uniform(-6, 6, (COUNT, 1, 1))) ** 2) / 18 - y**2 / 18)
    noise = 0.3 * rng.standard_normal((COUNT, SIZE, SIZE, 2)).view(complex)[..., 0]
    background = 3 * np.exp(-(x**2 + y**2) / 60)
    scan = Scan.from_image(background + amounts * bands * 2 * np.exp(2j * np.pi * x / 3) + noise)
    cohort = build_cohort(Listing([Entry("a", "a", 0, lambda: (scan, None))]), tmp_path / "cohort")
    sequence = PulseSequence(fov_mm=240, slices=1, slice_mm=5)
    full = on_scanner(full_protocol([scan]), Scanner(), sequence)
    start = full.with_trajectory(11 * spokes(np.array([np.pi / 2 - 0.3]), 48))
    settings = TrajectoryLearning(kind="angles", goal="diagnosis", learning_rate=0.02)
    sampling = LearnedTrajectory(start, settings)
    truth = amounts[:, 0] if task == "regression" else amounts[:, 0] * bands[:, SIZE // 2] > 0.3
    with seeded(0):
        network = torch.nn.Linear(48 if task == "regression" else 96, truth.shape[1])

    def loss(measurement, source, rng):
        is_outer = measurement.trajectory.detach().norm(dim=2).T > 4
        samples, labels = measurement.samples.flatten(1) * is_outer, source.labels.values
        if task == "regression":
            return functional.mse_loss(network(samples.abs()).float(), labels)
        logits = network(torch.view_as_real(samples).flatten(1)).float()
        return functional.binary_cross_entropy_with_logits(logits, labels)

    train_on_simulated_scans(
        network,
        loss,
        sampling,
        SliceDataset(PreparedCohort(cohort, full, tmp_path), {0: np.float32(truth)}),
        rng.integers(COUNT, size=(250, 16)),
        augmentation=None,
        needs_every_line=True,
        settings=Training(learning_rate=0.02),
        seed=0,
        max_grad_norm=None,
        monitor=Monitor(),
    )
    down, across = sampling.final_protocol.coordinates()[-1, 0]
    assert np.arctan2(across, down) == pytest.approx(np.pi / 2, abs=0.15)  # from 0.3
