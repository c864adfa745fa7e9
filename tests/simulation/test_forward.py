"""Parts of a protocol combine, and gradients pass through all of them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from scantrial import Scan, Scanner
from scantrial.data.loader import load_source
from scantrial.protocol.coils import CoilArray
from scantrial.protocol.imperfections import Imperfections
from scantrial.protocol.protocol import full_protocol, on_scanner, with_shortest_times
from scantrial.protocol.sampling import Spiral
from scantrial.protocol.sequence import PulseSequence
from scantrial.simulation.forward import simulate
from scantrial.simulation.noise import noise_sds
from scantrial.simulation.preparation import prepare

SEQUENCE = PulseSequence(kind="spin-echo", fov_mm=(240, 210), slices=4, slice_mm=20)
IMPERFECT = Imperfections(
    off_resonance_hz=80, t2_star_ms=10, gradient_delay_us=5, shift_mm=6, move_in_testing=True
)
MASKS = [np.array(mask) for mask in ([0], [-3, 0, 5], [-1, 2], [-6, -2, 0, 1])]


@pytest.fixture(scope="module")
def scan():
    """Two contrasts of two frames. A lesion moves, and has another brightness in each contrast."""
    rows, columns = np.indices((24, 21))
    images = np.zeros((4, 2, 2, 24, 21))
    for index, contrast, frame in np.ndindex(4, 2, 2):
        head = np.hypot(rows - 12, columns - 10) < 9
        lesion = np.hypot(rows - 9 - 5 * frame, columns - 8 - index) < 2
        images[index, contrast, frame] = (1 + 2 * contrast) * head + lesion
    return Scan.from_image(images, np.diag([10.0, 10, 20, 1]))


def protocol_of(scan, scanner, is_spiral, **update):
    full = full_protocol([scan])
    images = {"contrasts": (0, 1), "lines": (full.lines[0] * 2,) * 2}
    protocol = on_scanner(full.model_copy(update=images | update), scanner, SEQUENCE)
    protocol = protocol.with_masks(MASKS)
    if is_spiral:
        spiral = Spiral(kind="spiral", shots=2, samples=120, extent=0.8)
        protocol = protocol.with_trajectory(spiral.design(protocol.readout, None))
    return with_shortest_times(protocol, protocol.timing())


def one_image(protocol, contrast, frame):
    lines = ((protocol.lines[contrast][frame],),)
    return protocol.model_copy(update={"contrasts": (contrast,), "frame": frame, "lines": lines})


@pytest.mark.parametrize("is_spiral", [False, True])
@pytest.mark.parametrize(
    "update",
    [{}, {"imperfections": IMPERFECT, "coils": CoilArray(kind="simulated", count=3)}],
    ids=["ideal", "imperfect"],
)
def test_images_measured_together_are_as_each_measured_alone(scan, is_spiral, update, apart):
    protocol = protocol_of(scan, Scanner(inhomogeneity_hz=60 if update else 0), is_spiral, **update)
    prepared = prepare(scan, protocol)
    together = simulate(load_source(prepared.slices(), protocol.matrix), protocol)
    for contrast, frame in np.ndindex(2, 2):
        single = one_image(protocol, contrast, frame)
        alone = prepare(scan, single)
        if alone.noise:  # The imperfections come from this seed, and so from the first image.
            alone = replace(alone, noise=alone.noise._replace(seed=prepared.noise.seed))
        expected = simulate(load_source(alone.slices(), protocol.matrix), single).select(0, 0)
        assert apart(together.select(contrast, frame).samples, expected.samples) < 1e-4


def added_sds(prepared, protocol):
    total_sd, present_sd = noise_sds(prepared.noise, protocol)
    return np.sqrt(total_sd**2 - present_sd**2)


def test_at_low_field_each_image_is_as_it_is_alone(scan, apart):
    protocol = protocol_of(scan, Scanner(field_t=0.064, voxel_mm=(15, 15, 40), snr=10), False)
    together = prepare(scan, protocol)
    for contrast, frame in np.ndindex(2, 2):
        alone = prepare(scan, one_image(protocol, contrast, frame))
        assert alone.scan.matrix == (16, 14)
        assert apart(together.scan.image()[:, contrast, frame], alone.scan.image()[:, 0, 0]) < 1e-4
        np.testing.assert_allclose(added_sds(together, protocol)[contrast, frame], 0.1, rtol=1e-3)
        np.testing.assert_array_equal(together.heights_mm, [-20, -20, 20, 20])


@pytest.mark.parametrize("is_training", [False, True])
def test_each_image_gets_noise_of_its_own_and_padding_gets_none(scan, is_training, measure, rng):
    protocol = protocol_of(scan, Scanner(snr=2), False)
    noisy = measure(scan, protocol, rng=rng if is_training else None)
    clean = measure(scan, protocol_of(scan, Scanner(), False))
    noise = noisy.samples - clean.samples
    added_sd = added_sds(prepare(scan, protocol), protocol)
    assert added_sd[1, 0] == pytest.approx(3 * added_sd[0, 0], rel=0.1)
    for (contrast, frame), mask in zip(np.ndindex(2, 2), MASKS, strict=True):
        assert not noisy.samples[:, contrast, frame, ..., len(mask) :].any()
        parts = torch.view_as_real(noise[:, contrast, frame, ..., : len(mask)])
        assert parts.std() == pytest.approx(added_sd[contrast, frame], rel=0.15)
    first_lines = noise[..., 0].real.movedim(0, 2).reshape(4, -1)
    assert (torch.corrcoef(first_lines) - torch.eye(4)).abs().max() < 0.4


@pytest.mark.parametrize("is_spiral", [False, True])
def test_a_trajectory_passed_in_acts_as_the_protocols_own_would(scan, is_spiral, apart):
    scanner = Scanner(field_t=0.002, snr=5)  # Its concomitant fields depend on the trajectory.
    spiral = protocol_of(scan, scanner, True)
    coordinates = spiral.coordinates() / 2
    source = load_source(prepare(scan, spiral).slices(), spiral.matrix)
    expected = simulate(source, spiral.with_trajectory(coordinates))
    other = spiral if is_spiral else spiral.fully_sampled()
    actual = simulate(source, other, trajectory=torch.from_numpy(coordinates))
    assert apart(actual.samples, expected.samples) < 1e-5


def test_gradients_to_the_trajectory_and_the_source_are_those_of_an_exact_dft(
    scan, exact_dft, apart, rng
):
    protocol = protocol_of(scan, Scanner(), True)
    source = load_source(prepare(scan, protocol).slices([1]), protocol.matrix)
    target = torch.from_numpy(rng.standard_normal((4, 120, 2)))

    def simulated(kspace, trajectory):
        return simulate(replace(source, kspace=kspace), protocol, trajectory=trajectory).samples

    def exact(kspace, trajectory):
        images = replace(source, kspace=kspace).coil_images().reshape(4, 24, 21)
        return exact_dft(torch.ones(4, 1, 24, 21), trajectory)[0](images)

    def gradients(forward):
        inputs = source.kspace.clone(), torch.from_numpy(protocol.coordinates())
        samples = forward(*(tensor.requires_grad_() for tensor in inputs)).reshape(target.shape)
        return torch.autograd.grad((samples - target).abs().square().sum(), inputs)

    assert max(map(apart, gradients(simulated), gradients(exact))) < 1e-3


@pytest.mark.parametrize("is_spiral", [False, True])
def test_under_imperfections_and_noise_the_gradient_predicts_a_change(scan, is_spiral):
    protocol = protocol_of(scan, Scanner(snr=20), is_spiral, imperfections=IMPERFECT)
    source = load_source(prepare(scan, protocol).slices([1]), protocol.matrix)
    start = [source.kspace, *([torch.from_numpy(protocol.coordinates())] if is_spiral else [])]

    def loss(kspace, trajectory=None):
        rng = np.random.default_rng(0)
        samples = simulate(replace(source, kspace=kspace), protocol, rng, trajectory).samples
        return (samples.cdouble() - 1).abs().square().sum()

    inputs = [tensor.clone().requires_grad_() for tensor in start]
    for index, gradient in enumerate(torch.autograd.grad(loss(*inputs), inputs)):
        nudge = 0.02 * gradient / gradient.norm()
        above, below = (
            loss(*start[:index], start[index] + step, *start[index + 1 :])
            for step in (nudge, -nudge)
        )
        assert float(above - below) / 2 == pytest.approx(0.02 * float(gradient.norm()), rel=0.02)
