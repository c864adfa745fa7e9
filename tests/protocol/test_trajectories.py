import numpy as np
import pytest
import torch
from pydantic import TypeAdapter

from scantrial import InputError
from scantrial.protocol.gradients import GradientLimits, Readout
from scantrial.protocol.sampling import SamplingSettings, Spiral
from scantrial.protocol.trajectory_files import coordinates_table
from scantrial.training.splines import Rotations, Splines

PAPER = Readout((320, 320), (220.0, 220.0), 5.0, GradientLimits(50, 150))
WEAK = Readout((128, 100), (220.0, 180.0), 5.0, GradientLimits(25, 22))


def designed(readout, folder=None, **table):
    return TypeAdapter(SamplingSettings).validate_python(table).design(readout, folder)


def peaks(coordinates, readout):
    """mT/m and T/m/s by plain differences of the samples."""
    dwell = readout.dwell_s(len(coordinates))
    gradient = np.diff(coordinates / readout.fov_mm * 1e3, axis=0) / dwell / 42.576e6
    slew = np.diff(gradient, axis=0) / dwell
    return 1e3 * np.linalg.norm(gradient, axis=2).max(), np.linalg.norm(slew, axis=2).max()


def test_the_papers_preset_is_16_spokes_of_1280_samples_on_40_kernels():
    start = designed(PAPER, kind="radial-paper")
    splines = Splines(start, PAPER)
    assert start.shape == (1280, 16, 2) and len(splines.values) == 40
    np.testing.assert_allclose(splines().detach(), start, atol=1e-4)
    assert not start[640].any() and start[0, 0].tolist() == [-160, 0]
    np.testing.assert_allclose(np.diff(np.angle(start[-1] @ [1, 1j])), np.pi / 16)


def test_golden_angle_spokes_are_111_25_degrees_apart():
    ends = designed(PAPER, kind="golden-angle", shots=5)[-1] @ [1, 1j]
    np.testing.assert_allclose(np.angle(ends[1:] / ends[:-1], deg=True), 111.246, atol=1e-3)


def test_a_spiral_that_is_feasible_in_full_has_nyquists_pitch():
    arms = designed(PAPER, kind="spiral", shots=8, extent=0.25) @ [1, 1j]
    assert np.abs(arms[-1]) == pytest.approx(40)
    assert np.ptp(np.unwrap(np.angle(arms[1:, 0]))) / (2 * np.pi) == pytest.approx(5, rel=0.01)


@pytest.mark.parametrize("readout", [PAPER, WEAK])
def test_a_spiral_that_is_not_uses_the_gradients_up_to_their_limits(readout):
    arms = designed(readout, kind="spiral", shots=2)
    assert max(np.divide(peaks(arms, readout), readout.limits)) <= 1
    assert 0.9 < readout.load(arms).max() <= 1  # Nerve stimulation may be the limit that binds.
    assert np.abs(Splines(arms, readout)().detach().numpy() - arms).max() < 0.25


@pytest.mark.parametrize("readout", [PAPER, WEAK])
@pytest.mark.parametrize("roughness", [3, 60])
def test_any_learned_shape_is_brought_strictly_within_the_limits(readout, roughness, rng):
    splines = Splines(designed(readout, kind="radial", shots=3), readout, kernels=40)
    with torch.no_grad():
        splines.values += torch.from_numpy(rng.normal(0, roughness, splines.values.shape))
    before = splines().detach()
    trajectory = splines.playable()
    assert (np.abs(trajectory) <= readout.edge).all() and readout.load(trajectory).max() <= 1
    assert (np.divide(peaks(trajectory, readout), readout.limits) < 1.005).all()
    assert (
        np.abs(trajectory - before.numpy()).mean() < 1.1 * roughness
    )  # it bends; it does not shrink


def test_the_penalty_is_zero_within_the_limits_and_grows_past_them():
    start = 0.9 * designed(PAPER, kind="radial", shots=2)
    needed = peaks(start, PAPER)[0]
    for limit, expected in ((1.1 * needed, 0), (needed / 2, 1)):
        readout = Readout(PAPER.matrix, PAPER.fov_mm, 5.0, GradientLimits(limit, 150))
        excess = Splines(start, readout).excess(torch.from_numpy(start), fraction=1)
        assert float(excess) == pytest.approx(expected, abs=1e-6)


def test_learning_angles_only_rotates_each_shot():
    start = designed(PAPER, kind="radial", shots=2)
    rotations = Rotations(start, PAPER)
    with torch.no_grad():
        rotations.values[0] = 160 * np.pi / 2
    np.testing.assert_allclose(rotations().detach(), start[:, [1, 1]], atol=1e-4)


def test_a_trajectory_too_fast_for_the_scanner_is_refused_with_what_it_needs():
    with pytest.raises(InputError, match=r"needs [\d.]+ mT/m .* gives 25 and 22"):
        WEAK.waveforms(designed(PAPER, kind="spiral", shots=1) * 1.5, cartesian=False)


def test_coordinates_read_the_same_from_an_array_and_a_shuffled_table(tmp_path):
    trajectory = designed(WEAK, kind="spiral", shots=3)
    np.save(tmp_path / "k.npy", trajectory.swapaxes(0, 1))
    table = coordinates_table(trajectory).sample(frac=1, random_state=0).rename(columns=str.upper)
    table.to_csv(tmp_path / "k.csv", sep=";", index=False, float_format="%.6f")
    for name in ("k.npy", "k.csv"):
        np.testing.assert_allclose(
            designed(WEAK, tmp_path, kind="coordinates", file=name), trajectory, atol=1e-5
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda k: k / 128, "cycles/FOV"),
        (lambda k: k * 3, "ends at 64 and 50"),
        (lambda k: k[..., 0], "shape"),
        (lambda k: k * np.nan, "not finite"),
        (lambda k: k.swapaxes(0, 1), "Swap its first two axes"),
        (lambda k: k[:, ::100], "16 samples or more"),
    ],
)
def test_unusable_coordinates_are_refused(tmp_path, change, message):
    np.save(tmp_path / "k.npy", change(designed(WEAK, kind="radial", shots=16).swapaxes(0, 1)))
    with pytest.raises(InputError, match=rf"k\.npy.*{message}"):
        designed(WEAK, tmp_path, kind="coordinates", file="k.npy")


def test_a_zoomed_spiral_reaches_further_at_the_same_slew():
    readout = Readout((128, 128), (240.0, 240.0), 5.0, GradientLimits(80, 100))
    start = Spiral(kind="dense-spiral", shots=2).design(readout, None)
    splines = Splines(start, readout)
    before = splines().detach().numpy()
    splines.zoom.fill_(np.log(1.5))
    after = splines().detach().numpy()
    assert np.abs(before - start).max() < 0.25
    assert readout.load(after) == pytest.approx(readout.load(before), rel=0.03)
    reach = np.linalg.norm(after[-1, 0]) / np.linalg.norm(before[-1, 0])
    assert reach == pytest.approx(1.5 ** (2 / 3), rel=0.03)  # as the angle grows as time to the 2/3
