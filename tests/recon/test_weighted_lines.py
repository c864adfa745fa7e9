"""Weighted lines against a dense matrix, and the gradients that the solvers pass back."""

import pytest
import torch

from scantrial.physics.coils import simulated_sensitivities
from scantrial.physics.encoding import Encoding
from scantrial.recon import solvers
from scantrial.recon.krylov import solve

SHAPE = ROWS, COLUMNS = 6, 9
LINES = torch.tensor([-4, -2, -1, 0, 1, 3])
WEIGHTS = {
    "soft": torch.tensor([[0.3, 0.9, 0.6, 1.0, 0.75, 0.45], [1.7, 0.0, -0.5, 1.0, 0.8, 1.2]]),
    "binary": torch.tensor([[1.0, 0, 1, 1, 0, 1], [0, 1, 1, 1, 1, 0]]),
    "mixed": torch.tensor([[1.0, 0, 1, 1, 0, 1], [0.3, 0.9, 0.6, 1.0, 0.75, 0.45]]),
}
SOLVERS = [solvers.cg_sense, solvers.qpls, solvers.l1_wavelet]


def noise(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.complex64, generator=torch.Generator().manual_seed(seed))


def coil_maps(coils, shape=SHAPE):
    maps = simulated_sensitivities(coils, *shape) if coils > 1 else torch.ones(1, *shape)
    return maps.expand(2, -1, -1, -1)


def dense_operator(maps, weights):
    """Write out diag(w) A as (batch, samples, pixels), in double precision."""

    def dft(frequencies, n):
        position = torch.arange(n).double() - n // 2
        return torch.exp(-2j * torch.pi / n * frequencies[:, None] * position.cdouble()) / n**0.5

    down, across = dft(torch.arange(ROWS).double() - ROWS // 2, ROWS), dft(LINES.double(), COLUMNS)
    matrix = torch.einsum("bl,ki,lj,bcij->bcklij", weights.cdouble(), down, across, maps.cdouble())
    return matrix.flatten(4).flatten(1, 3)


def as_columns(tensor):
    return tensor.cdouble().flatten(1)[:, :, None]


def values_and_gradients(function, *inputs):
    """Return the function's value, and the gradient of a fixed random loss for each input."""
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    output = function(*inputs).flatten(1)
    loss = (output - noise(*output.shape, seed=9)).abs().square().sum()
    return output, *torch.autograd.grad(loss, inputs)


def roughness_matrix():
    pixels = torch.eye(ROWS * COLUMNS).double().view(-1, *SHAPE)
    differences = torch.cat([(pixels - pixels.roll(1, axis)).flatten(1) for axis in (1, 2)], 1)
    return differences @ differences.T


@pytest.mark.parametrize("method", ["forward", "adjoint", "normal"])
def test_the_operator_and_its_gradients_match_a_dense_matrix(method, apart):
    maps, weights = noise(2, 3, *SHAPE), WEIGHTS["soft"]
    argument = noise(2, 3, ROWS, len(LINES)) if method == "adjoint" else noise(2, *SHAPE, seed=1)

    def fast(weights, argument):
        return getattr(Encoding.of(maps, lines=LINES, weights=weights), method)(argument)

    def dense(weights, argument):
        matrix = dense_operator(maps, weights)
        matrices = {"forward": matrix, "adjoint": matrix.mH, "normal": matrix.mH @ matrix}
        return matrices[method] @ as_columns(argument)

    expected = values_and_gradients(dense, weights, argument)
    actual = values_and_gradients(fast, weights, argument)
    assert max(map(apart, actual, expected)) < 1e-5
    assert apart(fast(weights, argument).flatten(1), expected[0]) < 1e-5
    # The weights get their gradient even if the argument needs none.
    _, grad_weights = values_and_gradients(lambda weights: fast(weights, argument), weights)
    assert apart(grad_weights, expected[1]) < 1e-5


@pytest.mark.parametrize("steps", [1, 2, 6])
def test_an_unconverged_solve_has_the_gradient_of_unrolled_cg(steps, apart):
    maps = coil_maps(3)

    def fast(weights, rhs, shift):
        return solve(Encoding.of(maps, lines=LINES, weights=weights), rhs, steps, shift)

    def unrolled(weights, rhs, shift):
        matrix = dense_operator(maps, weights)
        system = matrix.mH @ matrix + shift * torch.eye(ROWS * COLUMNS)
        solution, residual, direction = 0, as_columns(rhs), as_columns(rhs)
        for _ in range(steps):
            energy = residual.mH @ residual
            step = energy / (direction.mH @ system @ direction)
            solution, residual = solution + step * direction, residual - step * system @ direction
            direction = residual + residual.mH @ residual / energy * direction
        return solution

    inputs = WEIGHTS["soft"], noise(2, *SHAPE), torch.tensor(0.02)
    actual, expected = (values_and_gradients(solver, *inputs) for solver in (fast, unrolled))
    assert max(map(apart, actual, expected)) < 1e-4


@pytest.mark.parametrize("solver", [solvers.cg_sense, solvers.qpls])
@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("coils", [1, 3])
def test_a_converged_solver_has_the_gradient_of_the_closed_form(solver, kind, coils, apart):
    """With one coil and binary weights, CG is exact after one step and stops early."""
    maps = coil_maps(coils)
    penalty = roughness_matrix() if solver is solvers.qpls else torch.eye(ROWS * COLUMNS)

    def fast(weights, samples):
        return solver(Encoding.of(maps, lines=LINES, weights=weights), samples, 0.05, 60)

    def closed_form(weights, samples):
        matrix = dense_operator(maps, weights)
        system = matrix.mH @ matrix + 0.05 * penalty
        return torch.linalg.solve(system, matrix.mH @ as_columns(samples))

    inputs = WEIGHTS[kind], noise(2, coils, ROWS, len(LINES))
    actual, expected = (values_and_gradients(method, *inputs) for method in (fast, closed_form))
    assert max(map(apart, actual, expected)) < 1e-3


def test_without_regularisation_the_weight_of_a_measured_line_does_not_matter():
    weights, image = WEIGHTS["binary"].clone().requires_grad_(), noise(2, *SHAPE)
    encoding = Encoding.of(coil_maps(1), lines=LINES, weights=weights)
    reconstruction = solvers.cg_sense(encoding, encoding.forward(image), 0)
    (reconstruction - noise(2, *SHAPE, seed=1)).abs().square().sum().backward()
    assert weights.grad.abs().max() < 1e-3


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_weight_of_zero_removes_its_line(solver, apart):
    maps, image, weights = coil_maps(3), noise(2, *SHAPE), WEIGHTS["binary"][[0, 0]]
    weighted = Encoding.of(maps, lines=LINES, weights=weights)
    subset = Encoding.of(maps, lines=LINES[weights[0] > 0])
    expected = solver(subset, subset.forward(image))
    assert apart(solver(weighted, weighted.forward(image)), expected) < 1e-3


def assert_gradient_predicts_change(loss, start, step=0.02):
    point = start.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(point), point)
    nudge = step * gradient / gradient.norm()
    with torch.no_grad():
        change = (loss(start + nudge) - loss(start - nudge)) / 2
    assert float(change) == pytest.approx(step * float(gradient.norm()), rel=0.03)


@pytest.fixture
def constant_level(monkeypatch):
    """The L1 penalty's level is a constant in the gradient, so finite differences must fix it."""
    monkeypatch.setattr(solvers, "image_level", lambda *_: torch.ones(2, 1, 1))


@pytest.mark.usefixtures("constant_level")
def test_l1_wavelet_is_stable_with_large_weights_and_passes_them_a_gradient(monkeypatch):
    maps, image, start = coil_maps(3), noise(2, *SHAPE), 2 * WEIGHTS["soft"]

    def loss(weights):
        encoding = Encoding.of(maps, lines=LINES, weights=weights)
        return (solvers.l1_wavelet(encoding, encoding.forward(image)) - image).abs().square().sum()

    assert loss(start) < 0.5 * image.abs().square().sum()
    # The step size is a constant in the gradient too.
    bound = solvers._lipschitz_bound(Encoding.of(maps, lines=LINES, weights=start))
    monkeypatch.setattr(solvers, "_lipschitz_bound", lambda _: bound)
    assert_gradient_predicts_change(loss, start)


def samplings():
    uniform = torch.rand(12, 3, 2, generator=torch.Generator().manual_seed(1))
    return {
        "lines": {"lines": LINES},
        "weighted lines": {"lines": LINES, "weights": WEIGHTS["soft"]},
        "mask": {"mask": noise(*SHAPE).real > -0.3},
        "trajectory": {"trajectory": (uniform - 0.5) * torch.tensor(SHAPE)},
    }


@pytest.mark.usefixtures("constant_level")
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", samplings())
def test_every_solver_passes_a_true_gradient_to_the_samples(solver, kind):
    encoding, image = Encoding.of(coil_maps(3), **samplings()[kind]), noise(2, *SHAPE)

    def loss(samples):
        return (solver(encoding, samples, iterations=8) - image).abs().square().sum()

    assert_gradient_predicts_change(loss, encoding.forward(image))


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_step_down_the_trajectorys_gradient_lowers_the_error(solver):
    """The samples are held fixed, so the whole gradient comes from the solver."""
    maps, image, start = coil_maps(3), noise(2, *SHAPE), samplings()["trajectory"]["trajectory"]
    samples = Encoding.of(maps, trajectory=start + 0.1).forward(image).requires_grad_()

    def loss(trajectory):
        encoding = Encoding.of(maps, trajectory=trajectory)
        return (solver(encoding, samples, iterations=8) - image).abs().square().sum()

    trajectory = start.clone().requires_grad_()
    before = loss(trajectory)
    before.backward()
    assert samples.grad.isfinite().all() and samples.grad.any()
    assert loss(start - 0.02 * trajectory.grad / trajectory.grad.norm()) < before


@pytest.mark.parametrize(
    ("sampling", "message"),
    [
        ({"lines": LINES, "weights": torch.ones(6)}, r"must be real and \(2, 6\)"),
        ({"lines": LINES, "weights": noise(2, 6)}, "must be real"),
        ({"mask": torch.ones(SHAPE), "weights": torch.ones(2, 6)}, "only to Cartesian lines"),
    ],
)
def test_unusable_weights_are_refused_with_the_reason(sampling, message):
    with pytest.raises(ValueError, match=message):
        Encoding.of(coil_maps(3), **sampling)
