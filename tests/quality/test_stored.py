"""Rulers, labels and quality models must always open. Never regenerate `tests/stored`."""

import shutil
from pathlib import Path

import pytest
import torch

from scantrial import Cohort, InputError
from scantrial.quality.agreement import quality_agreement
from scantrial.quality.model import QualityModel
from scantrial.quality.ruler import Ruler
from scantrial.quality.sets import QualityLabels

STORED = Path(__file__).parents[1] / "stored"


def test_a_version_1_model_gives_the_scores_that_it_stored():
    model, folder = QualityModel.load(STORED / "quality-model"), STORED / "quality-model" / "ruler"
    scores = torch.stack([model.score(model.ruler.images(folder, seed)) for seed in range(4)])
    assert scores.mean(dim=0).tolist() == pytest.approx(Ruler.read(folder).scores, abs=0.01)
    found = model.assess(Cohort(STORED / "cohort").scan(0))
    assert (found.score, found.motion) == pytest.approx((12.463, 0.999), abs=0.01)


def test_a_version_1_ruler_serves_another_model_than_scored_it():
    ruler = QualityModel.load(STORED / "quality-model", STORED / "ruler").ruler
    assert (ruler.pass_level, ruler.chosen) == (5, True)
    assert ruler.scores != Ruler.read(STORED / "ruler").scores


def test_version_1_labels_give_their_agreement():
    raters = quality_agreement(STORED / "cohort", STORED / "quality-labels").comparisons[0]
    assert (raters.first, raters.second, raters.cases, raters.class_error) == ("a", "b", 4, 0.5)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("ruler", Ruler.read),
        ("quality-labels", QualityLabels.read),
        ("quality-model", QualityModel.load),
    ],
)
def test_a_newer_version_is_refused(name, read, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    (file,) = folder.glob("*.json")
    file.write_text(file.read_text().replace('"version": 1', '"version": 99'))
    with pytest.raises(InputError, match=f"{file.name} was written by a newer scantrial"):
        read(folder)
