"""The shipped model, on images whose noise and motion are known."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scantrial import InputError, Scan, read_scan
from scantrial.networks.gdn import Gdn
from scantrial.physics.motion import Pose, simulate_motion
from scantrial.quality.heuristics import HEURISTICS
from scantrial.quality.model import QualityBaseline


def outcome(assessment):
    return assessment.verdict, assessment.reason


def test_gdn_starts_as_its_formula():
    x = torch.randn(2, 4, 3, 3, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(Gdn(4)(x), x / (1 + 0.1 * x**2).sqrt(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kept", [1, 0.5])
@pytest.mark.parametrize("snr_db", [13, 19, 25])
def test_the_score_is_the_snr_even_if_the_noise_was_interpolated(gate, clean, noisy, snr_db, kept):
    assert gate.assess(noisy(clean, snr_db, kept)).score == pytest.approx(snr_db, abs=2)


@pytest.mark.parametrize("name", HEURISTICS)
def test_each_heuristic_follows_the_noise_under_a_zeroed_background(name, noisy):
    radius = np.hypot(*np.ogrid[-64:64, -64:64])
    images = np.stack([noisy(radius < 56, snr_db) for snr_db in (16, 22, 28)]) * (radius < 56)
    scores = HEURISTICS[name](torch.from_numpy(images))
    if name != "meon":  # which has learned on anatomy, and is less exact
        np.testing.assert_allclose(scores, (16, 22, 28), atol=2)
    np.testing.assert_allclose(scores.diff(), 6, atol=3 if name == "meon" else 1)


@pytest.mark.parametrize(
    ("snr_db", "verdict"),
    [(13, ("fail", "noise")), (19, ("moderate", "noise")), (27, ("pass", None))],
)
def test_neither_scale_nor_background_changes_a_verdict(gate, clean, noisy, snr_db, verdict):
    images = noisy(clean, snr_db)
    plain = gate.assess(images)
    for factor in (1, 1e-20, 1e20, clean > 0.05):
        found = gate.assess(images * factor)
        assert {outcome(own) for own in [found, *found.slices]} == {verdict}
        assert found.score == pytest.approx(plain.score, abs=0.5)


def test_slices_of_air_are_left_out(gate, clean, noisy):
    images = noisy(np.pad(clean, ((2, 1), (0, 0), (0, 0))), 26)
    images[0] = 0
    found = gate.assess(images)
    assert (found.left_out, found.verdict) == ([0, 1, 8], "pass")
    assert [own.slice for own in found.slices] == list(range(2, 8))
    assert outcome(gate.assess(0 * images)) == ("fail", "no anatomy")
    assert gate.assess(noisy(0 * clean, 26)).verdict == "fail"


def test_a_scan_with_some_bad_slices_or_one_bad_contrast_does_not_pass(gate, clean, noisy):
    good, bad = noisy(clean, 28), noisy(clean, 12)
    assert outcome(gate.assess(np.concatenate([good, bad[:2]]))) == ("moderate", "noise")
    both = Scan.from_image(np.stack([good, bad], axis=1)[:, :, None])
    assert gate.assess(both).verdict == "fail"


def test_motion_between_lines_is_the_shifted_image_in_those_lines(clean, jerked):
    late = Pose(torch.arange(128)[torch.arange(128) - 64 > 12.8], shift=(0, 3))
    found = simulate_motion(torch.from_numpy(clean), [late])
    np.testing.assert_allclose(found, jerked(clean), atol=1e-4)


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_motion_along_either_axis_is_the_reason(gate, clean, noisy, jerked, axes):
    assert outcome(gate.assess(noisy(jerked(clean.transpose(axes)), 27))) == ("fail", "motion")


def test_a_short_scan_is_judged_against_its_like(gate, clean, noisy):
    expected = gate.expect(noisy(clean, snr_db) for snr_db in (14, 15, 15, 16))
    expected = QualityBaseline.model_validate_json(expected.model_dump_json())
    assert gate.assess(noisy(clean, 15)).verdict == "fail"
    assert gate.assess(noisy(clean, 15), expected).verdict == "pass"
    assert outcome(gate.assess(noisy(clean, 8), expected)) == ("fail", "noise")
    with pytest.raises(InputError, match="No image holds anatomy"):
        gate.expect([0 * clean])


def test_the_loss_removes_noise_and_does_not_reward_blur(gate, clean, noisy):
    reference = torch.from_numpy(noisy(clean[:2], 30))
    assert gate.loss(torch.from_numpy(clean[:2]), reference) == 0
    images = torch.from_numpy(noisy(clean[:3], 18))
    images[2] = 0
    images.requires_grad_()
    gate.loss(images, reference[[0, 1, 1]]).backward()
    assert images.grad.isfinite().all()
    noise = images.detach().numpy()[:2] - clean[:2]
    inside = clean[:2] > 0.5
    assert np.corrcoef(images.grad[:2].numpy()[inside], noise[inside])[0, 1] > 0.2


@given(shape=st.tuples(st.integers(1, 3), st.integers(4, 70), st.integers(4, 300)))
def test_any_matrix_gets_finite_scores(gate, shape):
    found = gate.assess(np.random.default_rng(0).uniform(0.5, 1, shape))
    assert len(found.slices) == shape[0] and np.isfinite([found.score, found.motion]).all()


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.ones((8, 8)), "are 8 x 8"),
        (np.ones((2, 3, 9)), "4 x 4"),
        (np.full((1, 8, 8), np.nan), "NaN"),
    ],
)
def test_what_is_no_volume_is_refused(gate, images, message):
    with pytest.raises(InputError, match=message):
        gate.assess(images)


def test_every_real_low_field_scan_scores_below_its_pair(gate, shared):
    files = sorted(shared.glob("ulf_paired/*_55mT_*.nii.gz"))
    assert len(files) == 8
    for low in files:
        high = low.with_name(low.name.replace("55mT", "3T"))
        assert gate.assess(read_scan(low)).score < gate.assess(read_scan(high)).score - 3
