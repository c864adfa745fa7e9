"""The quality score in a study: beside each arm's accuracy, and as a loss."""

import pytest

import scantrial
from scantrial import Study


@pytest.fixture(scope="module")
def graded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graded")
    cohort = scantrial.virtual_cohort(folder / "cohort", patients=8, matrix=48, slices=3)
    network = {
        "kind": "modl",
        "unrolls": 1,
        "iterations": 2,
        "channels": 8,
        "layers": 3,
        "steps": 40,
    }
    noisy = {"sampling": "full", "scanner": {"snr": 4}}
    arms = {
        "clean": noisy | {"scanner": {"snr": 16}, "reconstruction": "rss"},
        "noisy": noisy | {"reconstruction": "rss"},
        "blurred": noisy | {"sampling": {"kind": "centre", "rate": 0.25}, "reconstruction": "rss"},
        "plain": noisy | {"reconstruction": network},
        "rewarded": noisy | {"reconstruction": network | {"quality_weight": 0.5}},
    }
    study = Study(targets=["image"], reference="clean", test_share=0.3, arms=arms)
    return scantrial.run(study, cohort, folder / "run")


def test_a_quarter_of_the_snr_shows_in_the_arms_quality_and_in_its_model(graded):
    quality = {arm: own.quality for arm, own in graded.results.protocols.items()}
    assert quality["clean"] - quality["noisy"] > 6
    assert graded.model("noisy").card.quality.score == quality["noisy"]
    assert f"<td>{quality['noisy']:.0f}</td>" in graded.report.read_text()


def test_an_arm_that_hides_its_noise_by_blur_does_not_score_better(graded):
    blurred, noisy = (graded.model(arm).card.quality for arm in ("blurred", "noisy"))
    assert blurred.noise_score > noisy.noise_score + 3
    assert graded.results.protocols["blurred"].quality < graded.results.protocols["noisy"].quality


def test_a_network_that_is_rewarded_for_the_score_scores_higher(graded):
    rewarded, plain = (graded.model(arm).card.quality for arm in ("rewarded", "plain"))
    assert rewarded.noise_score > plain.noise_score + 1
