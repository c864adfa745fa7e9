"""A trajectory follows whichever loss it is given, to where that task's signal lies."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from scantrial import Scan
from scantrial.protocol.protocol import Acquisition
from scantrial.protocol.scanner import Scanner
from scantrial.protocol.sequence import PulseSequence
from scantrial.protocol.trajectories import spokes
from scantrial.device import best_device, seeded
from scantrial.learning.examples import Examples
from scantrial.learning.imaging import Learning
from scantrial.training.loop import Training
from scantrial.learning.samplers import train_for_task

SIZE, COUNT = 24, 512


@pytest.mark.parametrize("task", ["regression", "segmentation"])
def test_a_spoke_turns_towards_the_stripes_that_the_task_depends_on(task, rng):
    y, x = np.indices((SIZE, SIZE)) - SIZE // 2
    amounts = rng.uniform(0, 1, (COUNT, 1, 1))
    bands = np.exp(-((x - rng.uniform(-6, 6, (COUNT, 1, 1))) ** 2) / 18 - y**2 / 18)
    noise = 0.3 * rng.standard_normal((COUNT, SIZE, SIZE, 2)).view(complex)[..., 0]
    background = 3 * np.exp(-(x**2 + y**2) / 60)
    scan = Scan.from_image(background + amounts * bands * 2 * np.exp(2j * np.pi * x / 3) + noise)
    examples = Examples.of(SimpleNamespace(scan=lambda _: scan), {0: np.zeros((COUNT, 1), "f4")})
    sequence = PulseSequence(fov_mm=240, slices=1, slice_mm=5)
    grid = Acquisition.full_scan([scan]).on_scanner(Scanner(), sequence)
    start = grid.with_trajectory(11 * spokes(np.array([np.pi / 2 - 0.3]), 48))
    learner = Learning(kind="angles", goal="diagnosis", learning_rate=0.02).learner(start)
    truth = amounts[:, 0] if task == "regression" else amounts[:, 0] * bands[:, SIZE // 2] > 0.3
    truth = torch.from_numpy(truth).float().to(best_device())
    with seeded(0):
        network = torch.nn.Linear(48 if task == "regression" else 96, truth.shape[1])

    def loss(measured, batch, rng):
        rows = batch.rows
        samples = measured.samples.flatten(1) * (measured.sampling.detach().norm(dim=2).T > 4)
        if task == "regression":
            return functional.mse_loss(network(samples.abs()).float(), truth[rows])
        logits = network(torch.view_as_real(samples).flatten(1)).float()
        return functional.binary_cross_entropy_with_logits(logits, truth[rows])

    batches, settings = rng.integers(COUNT, size=(250, 16)), Training(learning_rate=0.02)
    train_for_task(network, learner, examples, batches, loss, settings=settings, seed=0)
    down, across = learner.settled.coordinates[-1, 0]
    assert np.arctan2(across, down) == pytest.approx(np.pi / 2, abs=0.15)  # from 0.3
