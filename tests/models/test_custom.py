"""A network and a mask of the user's own."""

import numpy as np
import pytest
import torch
from torch import nn

import scantrial
from scantrial import InputError, Study
from scantrial.models.readers import custom
from scantrial.protocol.sampling import Lines


class Brightest(nn.Module):
    def __init__(self, channels, logits):
        super().__init__()
        self.filter, self.head = nn.Conv2d(channels, 6, 3), nn.Linear(6, logits)

    def forward(self, images):
        return self.head(self.filter(images).amax(dim=(2, 3)))


class OfSamples(Brightest):
    def forward(self, measurement):
        return super().forward(measurement.zero_filled().abs())


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    monkeypatch.setattr(custom, "_REGISTERED", {})


def study(targets=("lesion",), **keys):
    arm = {"sampling": "full", "reader": {"kind": "custom", "network": "mine"} | keys}
    tables = {"test_share": 0.4, "training": {"epochs": 5, "batch_size": 8, "learning_rate": 0.05}}
    return Study(targets=list(targets), reference="a", arms={"a": arm}, **tables)


@pytest.mark.parametrize(("network", "given"), [(Brightest, "images"), (OfSamples, "measurement")])
def test_it_learns_and_its_model_opens_only_where_it_is_known(network, given, cohort, tmp_path):
    scantrial.register_network("mine", network)
    run = scantrial.run(study(input=given), cohort, tmp_path)
    assert run.results.arms["a"]["lesion"].auc > 0.75
    assert {"positive", "negative"} <= set(scantrial.predict(run.model("a"), cohort)["call"])
    custom._REGISTERED.clear()
    with pytest.raises(InputError, match="register_network"):
        run.model("a")


def test_a_network_that_gives_maps_learns_to_segment(cohort, tmp_path):
    def build(channels, outputs):
        layers = nn.Conv2d(channels, 8, 5, padding=2), nn.BatchNorm2d(8), nn.ReLU()
        return nn.Sequential(*layers, nn.Conv2d(8, outputs, 5, padding=2))

    scantrial.register_network("mine", build)
    run = scantrial.run(study(["mask"]), cohort, tmp_path)
    assert run.results.arms["a"]["mask"].dice > 0.5


def test_logits_of_the_wrong_shape_are_explained(cohort, tmp_path):
    scantrial.register_network("mine", lambda channels, logits: Brightest(channels, 5))
    with pytest.raises(InputError, match=r"gave \(2, 5\).*logits of \(2, 1\)"):
        scantrial.run(study(), cohort, tmp_path)


FLAGS = np.isin(np.arange(9) - 4, [-3, 0, 1])


@pytest.mark.parametrize(
    "mask",
    [FLAGS, FLAGS.astype(int).tolist(), torch.tensor(FLAGS).float(), np.tile(FLAGS, (5, 1))],
)
def test_a_mask_of_flags_gives_the_same_lines_as_their_offsets(mask):
    assert Lines(kind="lines", lines=mask) == Lines(kind="lines", lines=np.array([-3, 0, 1]))
