"""Parts of a study that are seldom used together, from the plan to the report."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import scantrial
from scantrial import InputError, Study
from scantrial.models.readers import custom
from scantrial.trial.fit import plan_fit
from scantrial.trial.plan import make_plan

STORED = Path(__file__).parents[1] / "stored"
BACKBONE = {"backbone": "resnet-small"}
SIX_LINES = {"kind": "centre", "rate": 0.25}


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return scantrial.virtual_cohort(
        tmp_path_factory.mktemp("few"), patients=12, matrix=24, slices=4
    )


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    monkeypatch.setattr(custom, "_REGISTERED", {})


def study(arms, targets=("lesion",)):
    tables = {"test_share": 0.4, "training": {"epochs": 1}}
    return Study(targets=list(targets), reference=next(iter(arms)), arms=arms, **tables)


def study_of_samples(sampling, **keys):
    reader = {"kind": "custom", "network": "mine", "input": "measurement"}
    return study({"a": {"sampling": sampling, "reader": reader} | keys})


class OfSixLines(nn.Module):
    def __init__(self, channels, logits):
        super().__init__()
        self.head = nn.Linear(24 * 6, logits)

    def combine_coils(self, samples):
        return samples.abs().sum(dim=1)

    def forward(self, measurement):
        return self.head(self.combine_coils(measurement.samples).flatten(1).log1p())


class OfSpokes(OfSixLines):
    def forward(self, measurement):
        weighted = self.combine_coils(measurement.samples) * measurement.trajectory.norm(dim=2)
        return self.head(nn.functional.adaptive_avg_pool2d(weighted, (24, 6)).flatten(1).float())


@pytest.mark.parametrize(
    ("network", "sampling"), [(OfSixLines, SIX_LINES), (OfSpokes, {"kind": "radial", "shots": 3})]
)
def test_a_network_may_rely_on_its_arms_sampling(network, sampling, few, compute):
    scantrial.register_network("mine", network)
    evaluation = compute(plan_fit(make_plan(study_of_samples(sampling), few), "a").evaluation)
    assert evaluation.table("predictions")["score"].between(0, 1).any()


def test_another_way_to_combine_coils_is_another_fit(few, monkeypatch):
    def key():
        coils = {"kind": "simulated", "count": 2}
        return plan_fit(make_plan(study_of_samples(SIX_LINES, coils=coils), few), "a").model.key

    scantrial.register_network("mine", OfSixLines)
    first = key()
    assert key() == first
    monkeypatch.setattr(OfSixLines, "combine_coils", lambda _, samples: samples.abs().mean(dim=1))
    assert key() != first


def test_a_network_that_cannot_take_its_arms_samples_is_refused_before_training(few):
    scantrial.register_network("mine", OfSixLines)
    with pytest.raises(InputError, match=r"arms\.a.*'mine' failed.*RuntimeError"):
        make_plan(study_of_samples("full"), few)


def test_an_arm_without_outlines_learns_its_pooling_in_a_study_with_them(few, compute):
    arms = {
        "full": {"sampling": "full", "reader": BACKBONE},
        "a": {"sampling": SIX_LINES, "reader": BACKBONE, "outlines": False, "pooling": "learned"},
    }
    model = compute(plan_fit(make_plan(study(arms, ["lesion", "mask"]), few), "a").model)
    (target,) = model.card.targets
    assert torch.tensor(target.pooling_weights).isfinite().all()


def test_a_dry_run_refuses_a_folder_that_the_run_would(few, tmp_path):
    (tmp_path / "predictions.csv").write_text("mine")
    plain = study({"a": {"sampling": "full", "reader": BACKBONE}})
    with pytest.raises(InputError, match=r"predictions\.csv, which scantrial did not write"):
        scantrial.dry_run(plain, few, tmp_path, force=True)


def test_an_earlier_releases_run_is_refused_for_its_version_and_not_its_cohort(tmp_path):
    folder = shutil.copytree(STORED / "run", tmp_path / "run")
    (folder / ".scantrial-run").mkdir()
    plain = study({"full": {"sampling": "full", "reader": BACKBONE}})
    with pytest.raises(InputError, match=r"the version of scantrial.*--force") as refusal:
        scantrial.run(plain, STORED / "cohort", folder)
    assert "the cohort" not in str(refusal.value)
