import numpy as np
import pytest
import torch

from scantrial import Scan
from scantrial.data.loader import load_source
from scantrial.data.virtual import virtual_patient
from scantrial.physics.coils import matched_combination, root_sum_of_squares
from scantrial.physics.fourier import to_image
from scantrial.physics.motion import move_rigidly
from scantrial.protocol.coils import CoilArray
from scantrial.protocol.imperfections import Imperfections
from scantrial.protocol.protocol import full_protocol, on_scanner, with_shortest_times
from scantrial.protocol.sampling import Spiral
from scantrial.protocol.scanner import Scanner
from scantrial.protocol.sequence import PulseSequence
from scantrial.simulation.imperfections import draw_imperfections
from scantrial.simulation.preparation import prepare

SHAPE, FOV = (48, 41), (240.0, 205.0)


def blob(down_mm, across_mm, sd_mm=12):
    y, x = ((np.arange(n) - n // 2) * 5.0 for n in SHAPE)
    return np.exp(-((y[:, None] - down_mm) ** 2 + (x - across_mm) ** 2) / (2 * sd_mm**2))


def scanning(kind="spin-echo", spiral=False, **stated):
    scan = Scan.from_image((blob(30, -20) + blob(-40, 10, 25))[None], np.diag([5.0, 5, 5, 1]))
    sequence = PulseSequence(kind=kind, fov_mm=FOV, slices=1, slice_mm=5)
    protocol = on_scanner(full_protocol([scan]), Scanner(), sequence)
    if spiral:
        design = Spiral(kind="dense-spiral", shots=2, samples=1000, extent=0.5)
        protocol = protocol.with_trajectory(design.design(protocol.readout, None))
    protocol = protocol.model_copy(update={"imperfections": Imperfections(**stated)})
    return scan, with_shortest_times(protocol, protocol.timing())


@pytest.mark.parametrize("spiral", [False, True])
@pytest.mark.parametrize("kind", ["spin-echo", "gradient-echo"])
def test_samples_match_the_signal_equation_written_out(kind, spiral, apart, measure):
    stated = {"off_resonance_hz": 120, "t2_star_ms": 8, "gradient_delay_us": 6}
    scan, protocol = scanning(kind, spiral, **stated)
    source = load_source(prepare(scan, protocol).slices(), SHAPE)
    field = draw_imperfections(protocol.imperfections, source, 1, None).field_hz(SHAPE)[0].numpy()
    assert np.abs(field).max() == pytest.approx(120, rel=0.01)

    trajectory, dwell = (
        protocol.coordinates(),
        protocol.readout.dwell_s(len(protocol.coordinates())),
    )
    time = (np.arange(len(trajectory)) - (0 if spiral else len(trajectory) // 2)) * dwell
    late = trajectory - np.array([6e-6, -6e-6]) * np.gradient(trajectory, dwell, axis=0)
    decay = np.exp(-(np.abs(time) if kind == "spin-echo" else time) / 8e-3)
    if kind == "gradient-echo":
        time += protocol.sequence.te_ms / 1e3
    y, x = np.meshgrid(*((np.arange(n) - n // 2) / n for n in SHAPE), indexing="ij")
    cycles = (
        late[..., :1] * y.ravel() + late[..., 1:] * x.ravel() + time[:, None, None] * field.ravel()
    )
    image = to_image(torch.from_numpy(scan.kspace[0, 0, 0, 0])).numpy()
    expected = np.exp(-2j * np.pi * cycles) @ image.ravel() * decay[:, None] / image.size**0.5

    assert apart(measure(scan, protocol).select(0, 0).samples[0, 0], expected) < 3e-3
    perfect = protocol.model_copy(update={"imperfections": None})
    assert apart(measure(scan, perfect).select(0, 0).samples[0, 0], expected) > 0.05


def test_a_head_is_rotated_about_the_centre_and_then_shifted(apart):
    image = torch.from_numpy(blob(40, 0)).to(torch.complex64)[None, None]
    moved = move_rigidly(image, torch.tensor([[7.0, -11]]), torch.tensor([0.5]), FOV)
    assert apart(moved[0, 0], blob(40 * np.cos(0.5) + 7, 40 * np.sin(0.5) - 11)) < 1e-3


def test_the_head_moves_in_training_and_in_testing_only_if_asked(apart, rng, measure):
    scan, protocol = scanning(shift_mm=10, turn_deg=10)
    still = scan.kspace[0, 0, 0, 0]
    assert apart(measure(scan, protocol).select(0, 0).samples[0, 0], still) < 1e-5
    first, second = measure(scan, protocol, [0, 0], rng).select(0, 0).samples[:, 0]
    assert min(apart(first, still), apart(first, second)) > 0.05
    torch.testing.assert_close(*measure(scan, protocol, [0, 0], rng, slices_per_example=2).samples)
    scan, protocol = scanning(shift_mm=10, move_in_testing=True)
    assert apart(measure(scan, protocol).select(0, 0).samples[0, 0], still) > 0.05


def test_training_on_a_cropped_grid_gives_the_same_samples(rng, apart, measure):
    scan, protocol = scanning(spiral=True, gradient_delay_us=1e-9)
    protocol = protocol.with_trajectory(protocol.coordinates() / 2)
    assert (
        apart(
            measure(scan, protocol, rng=rng).select(0, 0).samples,
            measure(scan, protocol).select(0, 0).samples,
        )
        < 2e-3
    )


def test_a_dense_spiral_grids_to_the_image_on_any_grid(apart, measure):
    scan, protocol = scanning(spiral=True, gradient_delay_us=1e-9)
    measured, (y, x) = measure(scan, protocol).select(0, 0), np.indices(SHAPE)
    inside = np.hypot(y - 24, x - 20) < 15
    assert apart(measured.coil_images()[0, 0].abs()[inside], scan.image()[0, 0, 0][inside]) < 0.05
    assert measured.coil_images(2).abs().max() == pytest.approx(scan.image().max(), rel=0.1)


def test_a_quick_trajectory_gets_the_noise_of_its_short_dwell(rng, measure):
    scan, protocol = scanning(spiral=True)
    protocol = protocol.model_copy(update={"scanner": Scanner(snr=2)})
    first, second = measure(scan, protocol, [0, 0], rng).select(0, 0).samples
    expected = prepare(scan, protocol).noise.level[0, 0] / 2 * (1000 / 48) ** 0.5
    assert torch.view_as_real(first - second).std() / 2**0.5 == pytest.approx(expected, rel=0.05)


def test_in_a_noisy_head_the_matched_filter_beats_the_rss_and_the_emulated_coil(rng, measure):
    scan = virtual_patient(rng, slices=4)[0]

    def likeness(kind, combine=lambda images: images):
        update = {"scanner": Scanner(snr=3), "coils": CoilArray(kind=kind, count=8)}
        protocol = full_protocol([scan]).model_copy(update=update)
        images = measure(scan, protocol).select(0, 0).zero_filled()
        return np.corrcoef(root_sum_of_squares(combine(images)).ravel(), scan.image().ravel())[0, 1]

    others = likeness("simulated"), likeness("simulated-single")
    assert likeness("simulated", matched_combination) > max(others) + 0.03
