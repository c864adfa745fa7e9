import numpy as np
import pytest
import torch

from scantrial import Scan
from scantrial.protocol.coils import CoilArray
from scantrial.protocol.imperfections import Imperfections
from scantrial.protocol.protocol import Acquisition
from scantrial.protocol.sampling import Spiral
from scantrial.protocol.scanner import Scanner
from scantrial.protocol.sequence import PulseSequence
from scantrial.data.virtual import virtual_patient
from scantrial.physics.coils import matched_combination, root_sum_of_squares
from scantrial.physics.fourier import to_image
from scantrial.physics.motion import move_rigidly

SHAPE, FOV = (48, 41), (240.0, 205.0)


def blob(down_mm, across_mm, sd_mm=12):
    y, x = ((np.arange(n) - n // 2) * 5.0 for n in SHAPE)
    return np.exp(-((y[:, None] - down_mm) ** 2 + (x - across_mm) ** 2) / (2 * sd_mm**2))


def scanning(kind="spin-echo", spiral=False, **stated):
    scan = Scan.from_image((blob(30, -20) + blob(-40, 10, 25))[None], np.diag([5.0, 5, 5, 1]))
    sequence = PulseSequence(kind=kind, fov_mm=FOV, slices=1, slice_mm=5)
    grid = Acquisition.full_scan([scan]).on_scanner(Scanner(), sequence)
    if spiral:
        design = Spiral(kind="dense-spiral", shots=2, samples=1000, extent=0.5)
        grid = grid.with_trajectory(design.design(grid.readout, None))
    grid = grid.model_copy(update={"imperfections": Imperfections(**stated)}).timed()
    return grid.prepare(scan), grid


@pytest.mark.parametrize("spiral", [False, True])
@pytest.mark.parametrize("kind", ["spin-echo", "gradient-echo"])
def test_samples_match_the_signal_equation_written_out(kind, spiral, apart):
    stated = {"off_resonance_hz": 120, "t2_star_ms": 8, "gradient_delay_us": 6}
    scan, grid = scanning(kind, spiral, **stated)
    field = grid.imperfections.in_testing([scan.added_noise.seed]).field_hz(SHAPE)[0].numpy()
    assert np.abs(field).max() == pytest.approx(120, rel=0.01)

    path, dwell = grid.coordinates, grid.readout.dwell_s(len(grid.coordinates))
    time = (np.arange(len(path)) - (0 if spiral else len(path) // 2)) * dwell
    late = path - np.array([6e-6, -6e-6]) * np.gradient(path, dwell, axis=0)
    decay = np.exp(-(np.abs(time) if kind == "spin-echo" else time) / 8e-3)
    time += grid.sequence.te_ms / 1e3 * (kind == "gradient-echo")
    y, x = np.meshgrid(*((np.arange(n) - n // 2) / n for n in SHAPE), indexing="ij")
    cycles = (
        late[..., :1] * y.ravel() + late[..., 1:] * x.ravel() + time[:, None, None] * field.ravel()
    )
    image = to_image(torch.from_numpy(scan.kspace[0, 0, 0, 0])).numpy()
    expected = np.exp(-2j * np.pi * cycles) @ image.ravel() * decay[:, None] / image.size**0.5

    assert apart(grid.measure([(scan, 0)]).samples[0, 0], expected) < 3e-3
    perfect = grid.model_copy(update={"imperfections": None})
    assert apart(perfect.measure([(scan, 0)]).samples[0, 0], expected) > 0.05


def test_a_head_is_turned_about_the_centre_and_then_shifted(apart):
    image = torch.from_numpy(blob(40, 0)).to(torch.complex64)[None, None]
    found = move_rigidly(image, torch.tensor([[7.0, -11]]), torch.tensor([0.5]), FOV)
    assert apart(found[0, 0], blob(40 * np.cos(0.5) + 7, 40 * np.sin(0.5) - 11)) < 1e-3


def test_the_head_moves_in_training_and_in_testing_only_if_asked(apart, rng):
    scan, grid = scanning(shift_mm=10, turn_deg=10)
    still = scan.kspace[0, 0, 0, 0]
    assert apart(grid.measure([(scan, 0)]).samples[0, 0], still) < 1e-5
    first, second = grid.measure([(scan, 0)] * 2, rng).samples[:, 0]
    assert min(apart(first, still), apart(first, second)) > 0.05
    torch.testing.assert_close(*grid.measure([(scan, 0)] * 2, rng, group=2).samples)
    scan, grid = scanning(shift_mm=10, move_in_testing=True)
    assert apart(grid.measure([(scan, 0)]).samples[0, 0], still) > 0.05


def test_training_on_a_cropped_grid_gives_the_same_samples(rng, apart):
    scan, grid = scanning(spiral=True, gradient_delay_us=1e-9)
    grid = grid.with_trajectory(grid.coordinates / 2)
    assert apart(grid.measure([(scan, 0)], rng).samples, grid.measure([(scan, 0)]).samples) < 2e-3


def test_a_dense_spiral_grids_to_the_image_on_any_grid(apart):
    scan, grid = scanning(spiral=True, gradient_delay_us=1e-9)
    measured, (y, x) = grid.measure([(scan, 0)]), np.indices(SHAPE)
    inside = np.hypot(y - 24, x - 20) < 15
    assert apart(measured.coil_images()[0, 0].abs()[inside], scan.image()[0, 0, 0][inside]) < 0.05
    assert measured.coil_images(2).abs().max() == pytest.approx(scan.image().max(), rel=0.1)


def test_a_quick_path_gets_the_noise_of_its_short_dwell(rng):
    scan, grid = scanning(spiral=True)
    grid = grid.model_copy(update={"scanner": Scanner(snr=2)})
    scan = grid.prepare(scan)
    first, second = grid.measure([(scan, 0)] * 2, rng).samples
    expected = scan.added_noise.whole[0] * (1000 / 48) ** 0.5
    assert torch.view_as_real(first - second).std() / 2**0.5 == pytest.approx(expected, rel=0.05)


def test_in_a_noisy_head_the_matched_filter_beats_the_rss_and_the_emulated_coil(rng):
    scan = virtual_patient(rng, slices=4)[0]

    def likeness(kind, combine=lambda images: images):
        own = {"scanner": Scanner(snr=3), "coils": CoilArray(kind=kind, count=8)}
        grid = Acquisition.full_scan([scan]).model_copy(update=own)
        images = grid.measure([(grid.prepare(scan), index) for index in range(4)]).zero_filled()
        return np.corrcoef(root_sum_of_squares(combine(images)).ravel(), scan.image().ravel())[0, 1]

    others = likeness("simulated"), likeness("simulated-single")
    assert likeness("simulated", matched_combination) > max(others) + 0.03
