"""Sets, calibration, training and agreement."""

import numpy as np
import pytest
import torch

from scantrial import InputError, import_cohort
from scantrial.quality.agreement import quality_agreement
from scantrial.quality.calibration import calibrate, find_anchors
from scantrial.quality.model import QualityModel
from scantrial.quality.sets import QualityLabels, draw_sets, render_versions
from scantrial.quality.training import train_quality


def labelled(cohort, folder, **raters):
    cases = draw_sets(cohort, len(next(iter(raters.values()))), seed=0)
    for place, case in enumerate(cases):
        case.labels = {rater: labels[place] for rater, labels in raters.items()}
    QualityLabels(of="sets", cases=cases).write(folder)
    return folder


def test_calibration_is_the_papers_equations():
    scores = torch.tensor([[1.0, 2, 4, 6, 9], [10, 12, 14, 16, 19], [0, 1, 2, 3, 4]])
    labels = [[3], [6], [2, 4]]
    assert find_anchors(scores, labels).tolist() == [4, 22, 2]
    shifts = 0.85 * (28 / 3 - torch.tensor([4, 22, 2]))
    torch.testing.assert_close(calibrate(scores, labels), scores + shifts[:, None])


def test_a_set_is_four_noisier_versions_and_then_the_slice(heads, gate):
    (case,) = draw_sets(heads, 1, seed=3)
    (images,) = render_versions([case], heads)
    (index,) = [i for i, own in enumerate(heads.members) if own.scan.fingerprint == case.scan]
    source = heads.scan(index).image()[case.slice, 0, 0]
    np.testing.assert_allclose(images[4], source, atol=1e-4 * source.max())
    assert len(images) == 5 and gate.score(images).diff().min() > 1


def test_with_no_labels_a_model_says_that_it_is_uncalibrated(heads, tmp_path, clean, noisy):
    trained = train_quality(heads, tmp_path, sets=2, steps=3, heuristic="Block_DCT")
    again, images = QualityModel.load(tmp_path), noisy(clean, 20)
    assert not again.card.calibrated and "uncalibrated" in again.card.basis
    assert again.assess(images) == trained.assess(images) != QualityModel.load().assess(images)
    with pytest.raises(InputError, match="--force"):
        train_quality(heads, tmp_path)


def test_a_heuristic_does_not_teach_that_interpolated_noise_is_none(nifti, tmp_path, clean, noisy):
    nifti("smooth.nii", noisy(clean[:3], 20, kept=0.5).T)
    model = train_quality(import_cohort(tmp_path, tmp_path / "cohort"), tmp_path / "m", steps=25)
    assert model.assess(noisy(clean, 20, kept=0.5)).score < 26


def test_labels_move_the_pass_mark_to_the_raters_limit(heads, tmp_path):
    for label in (2, 4):
        folder = labelled(heads, tmp_path / f"labels-{label}", a=[label] * 3)
        model = train_quality(heads, tmp_path / str(label), labels=folder, steps=15)
        mark = model.ruler.min_score(model.ruler.pass_level)
        versions = render_versions(QualityLabels.read(folder).cases, heads)
        scores = torch.stack([model.score(own) for own in versions]).mean(dim=0)
        assert scores[label - 2] < mark < scores[label - 1]
    assert model.card.calibrated and "one rater" in model.card.basis
    with pytest.raises(InputError, match="trained on all its patients"):
        quality_agreement(heads, folder, model=tmp_path / "4")


def test_agreement_is_as_counted_by_hand(heads, tmp_path):
    folder = labelled(heads, tmp_path, a=[1, 3, 6, 3], b=[1, 4, 4, 3])
    raters, *with_model = quality_agreement(heads, folder).comparisons
    assert (raters.accuracy, raters.class_error) == (17 / 20, 3 / 4)
    assert raters.pass_fail == [[7, 2], [1, 10]]
    assert np.argwhere(raters.confusion).tolist() == [[0, 0], [2, 2], [2, 3], [5, 3]]
    assert [(own.first, own.second) for own in with_model] == [
        ("a", "the model"),
        ("b", "the model"),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heuristic": "chem"}, "Did you mean 'chen'"),
        ({"eta": 85}, "eta"),
        ({"labels": "."}, "labels"),
    ],
)
def test_a_wrong_option_is_explained_before_any_work(heads, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train_quality(heads, tmp_path / "model", **options)
    assert not (tmp_path / "model").exists()
