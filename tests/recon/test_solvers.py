import numpy as np
import pytest
import torch

from scantrial.data.measurement import Measurement
from scantrial.device import seeded
from scantrial.physics.coils import simulated_sensitivities
from scantrial.physics.encoding import Encoding
from scantrial.physics.wavelets import from_wavelets, to_wavelets
from scantrial.protocol.trajectories import spokes
from scantrial.recon import solvers
from scantrial.recon.krylov import solve
from scantrial.recon.maps import estimate_maps
from scantrial.recon.modl import ModlSettings
from scantrial.recon.regularised import SOLVERS


def radial(shape, shots=8, samples=96):
    return torch.from_numpy(spokes(np.arange(shots) * np.pi / shots, samples) * shape / 2)


@pytest.fixture
def problem(coil_images):
    def make(shape, batch=1):
        images = torch.from_numpy(coil_images(*shape, slices=batch)[:, 0])
        return simulated_sensitivities(4, *shape).expand(batch, -1, -1, -1), images

    return make


def textbook_cg(operator, right, steps):
    """With every residual orthogonalised, as in exact arithmetic."""

    def dot(a, b):
        return (a.conj() * b).sum((1, 2), keepdim=True)

    x, residual, direction, earlier = 0, right, right, []
    for _ in range(steps):
        size = dot(residual, residual).real
        earlier.append(residual / size.sqrt())
        mapped = operator(direction)
        step = size / dot(direction, mapped).real
        x, residual = x + step * direction, residual - step * mapped
        for unit in earlier:
            residual = residual - dot(unit, residual) * unit
        direction = residual + dot(residual, residual).real / size * direction
    return x


def trained_modl():
    with seeded(0):
        network = ModlSettings(kind="modl", unrolls=2, iterations=3, channels=4).build()
        torch.nn.init.normal_(network.denoiser[-1].weight, std=0.02)
    return network


METHODS = SOLVERS | {"modl": trained_modl().solve}


@pytest.mark.parametrize("precondition", [False, True])
@pytest.mark.parametrize("shape", [(48, 48), (45, 38)])
def test_gradients_through_20_cg_steps_are_within_1e_3(
    shape, precondition, problem, exact_dft, apart
):
    maps, truth = problem(shape, batch=2)
    weights = Encoding.of(maps, trajectory=radial(shape)).preconditioner if precondition else 1

    def ours(trajectory, shift):
        operator = Encoding.of(maps, trajectory=trajectory)
        return solve(operator, operator.normal(truth), 20, shift, precondition=precondition)

    def exact(trajectory, shift):
        forward, adjoint = exact_dft(maps, trajectory)

        def even(images):
            return torch.fft.ifft2(torch.fft.fft2(images) * weights)

        def system(images):
            return even(adjoint(forward(even(images))) + shift * even(images))

        return even(textbook_cg(system, even(adjoint(forward(truth))), 20))

    results = []
    for method in (ours, exact):
        trajectory, shift = radial(shape).requires_grad_(), torch.tensor(4e-3, requires_grad=True)
        images = method(trajectory, shift)
        (images - truth).abs().square().sum().backward()
        results.append((images, trajectory.grad, shift.grad))
    errors = [apart(actual, expected) for actual, expected in zip(*results, strict=True)]
    assert max(errors) < 1e-3, errors


@pytest.mark.parametrize("method", ["cg-sense", "qpls"])
@pytest.mark.parametrize("cartesian", [False, True])
def test_quadratic_solvers_reach_the_closed_form(method, cartesian, problem, apart):
    shape = (11, 14)
    maps, truth = problem(shape)
    sampling = {"lines": torch.arange(-6, 7, 3)} if cartesian else {"trajectory": radial(shape, 4)}
    units = torch.eye(154, dtype=torch.complex64).view(-1, *shape)
    matrix = Encoding.of(maps.expand(154, -1, -1, -1), **sampling).forward(units).flatten(1).T
    penalty = torch.eye(154)
    if method == "qpls":
        differences = torch.cat([(units - units.roll(1, axis)).flatten(1) for axis in (1, 2)], 1)
        penalty = differences @ differences.T
    normal = (matrix.mH @ matrix).cdouble()
    expected = torch.linalg.solve(normal + 0.05 * penalty, normal @ truth.flatten().cdouble())
    operator = Encoding.of(maps, **sampling)
    assert (
        apart(SOLVERS[method](operator, operator.forward(truth), 0.05, 150).flatten(), expected)
        < 2e-3
    )


@pytest.mark.parametrize("cartesian", [False, True])
def test_l1_wavelet_reaches_the_minimum_that_fista_does(cartesian, problem, apart):
    maps, truth = problem((32, 27))
    lines = torch.tensor([-11, -7, -4, -2, -1, 0, 1, 3, 6, 9])
    operator = Encoding.of(
        maps, **{"lines": lines} if cartesian else {"trajectory": radial((32, 27))}
    )
    back = operator.adjoint(samples := operator.forward(truth))
    threshold, step = 0.02 * solvers.image_level(operator, back), 1 if cartesian else 1 / 40
    image = ahead = torch.zeros_like(truth)
    for count in range(2500):
        bands = to_wavelets(ahead - step * (operator.normal(ahead) - back))
        before, image = image, from_wavelets(bands.sgn() * (bands.abs() - step * threshold).relu())
        ahead = image + count / (count + 3) * (image - before)
    assert apart(solvers.l1_wavelet(operator, samples, 0.02, 500, spin=False), image) < 3e-3


@pytest.mark.parametrize("method", METHODS)
def test_every_method_gives_its_trajectory_a_true_gradient(method, problem, monkeypatch):
    shape = (24, 21)
    maps, truth = problem(shape)
    start = radial(shape, 6, 48)
    fixed = Encoding.of(maps, trajectory=start)
    # The preconditioners and the level are constants by design, so hold them still.
    level, dual_step = solvers.image_level(fixed, fixed.normal(truth)), solvers._dual_step(fixed)
    monkeypatch.setattr(type(fixed), "_densities", fixed._densities)
    monkeypatch.setattr(solvers, "_dual_step", lambda _: dual_step)
    for module in ("solvers", "modl"):
        monkeypatch.setattr(f"scantrial.recon.{module}.image_level", lambda *_: level)

    def loss(trajectory):
        operator = Encoding.of(maps, trajectory=trajectory)
        return (METHODS[method](operator, operator.forward(truth)) - truth).abs().square().sum()

    (gradient,) = torch.autograd.grad(
        loss(trajectory := start.clone().requires_grad_()), trajectory
    )
    nudge = 0.02 * gradient / gradient.norm()
    with torch.no_grad():
        change = (loss(start + nudge) - loss(start - nudge)) / 2
    assert float(change) == pytest.approx(float((gradient * nudge).sum()), rel=0.02)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("cartesian", [False, True])
@torch.no_grad()
def test_scale_and_batch_mates_change_nothing_and_an_empty_slice_stays_empty(
    method, cartesian, problem, apart
):
    maps, truth = problem((24, 21), batch=4)
    sampling = {"lines": torch.arange(-4, 5)} if cartesian else {"trajectory": radial((24, 21))}
    scales = torch.tensor([1, 1e-12, 1e12, 0]).view(-1, 1, 1)
    together, alone = Encoding.of(maps, **sampling), Encoding.of(maps[:1], **sampling)
    actual = METHODS[method](together, together.forward(truth[:1] * scales))
    expected = METHODS[method](alone, alone.forward(truth[:1]))[0]
    assert all(apart(actual[index] / scales[index], expected) < 2e-3 for index in range(3))
    assert not actual[3].any()


def test_a_full_scan_ends_cg_early_with_the_exact_image_and_gradient(problem, apart):
    maps, truth = problem((16, 15))
    operator = Encoding.of(maps, lines=torch.arange(-7, 8))
    samples = operator.forward(truth).requires_grad_()
    image = solvers.cg_sense(operator, samples, 0.25)
    image.real.sum().backward()
    assert apart(image, truth / 1.25) < 1e-5
    assert apart(samples.grad, operator.forward(torch.ones_like(truth)) / 1.25) < 1e-4


@pytest.mark.parametrize("sampling", ["spokes", "few central lines", "many central lines"])
def test_estimated_maps_reconstruct_nearly_as_well_as_true_ones(sampling, problem, apart):
    shape = (64, 60)
    maps, truth = problem(shape)
    centre = 3 if sampling.startswith("few") else 10
    lines = torch.tensor(sorted({*range(-30, 30, 2), *range(-centre, centre)}))
    positions = {"trajectory": radial(shape, 20, 128)} if sampling == "spokes" else {"lines": lines}
    measured = Measurement(None, shape, **positions)
    samples = measured.encoding(maps).forward(truth)
    estimated = estimate_maps(Measurement(samples, shape, **positions))
    errors = [
        apart(solvers.cg_sense(measured.encoding(coil_maps), samples, 0.003).abs(), truth.abs())
        for coil_maps in (estimated, maps)
    ]
    assert errors[0] < errors[1] + 0.05
