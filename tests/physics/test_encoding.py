import doctest

import numpy as np
import pytest
import pywt
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage import metrics

from scantrial.physics import encoding, nufft
from scantrial.physics.encoding import Encoding
from scantrial.physics.fourier import to_kspace
from scantrial.physics.similarity import similarity
from scantrial.physics.wavelets import from_wavelets, to_wavelets
from scantrial.recon import solvers

SHAPES = [(32, 32), (31, 45), (48, 21), (7, 5)]


def noise(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.complex64, generator=torch.Generator().manual_seed(seed))


def random_trajectory(shape, samples=40, shots=5):
    unit = torch.rand(samples, shots, 2, generator=torch.Generator().manual_seed(1))
    return (unit - 0.5) * torch.tensor(shape)


def samplings(shape):
    lines = torch.tensor([-(shape[1] // 2), -1, 0, (shape[1] - 1) // 2])
    return {
        "lines": {"lines": lines},
        "mask": {"mask": noise(*shape).real > 0},
        "mask of lines": {"mask": noise(shape[1]).real > 0},
        "sparse trajectory": {"trajectory": random_trajectory(shape, 4, 2)},
        "dense trajectory": {"trajectory": random_trajectory(shape, 300, 9)},
    }


@pytest.mark.parametrize("shape", SHAPES)
def test_the_nufft_is_within_1e_4_of_the_exact_dft(shape, exact_dft, apart):
    maps, images, trajectory = (
        noise(2, 3, *shape),
        noise(2, *shape, seed=2),
        random_trajectory(shape),
    )
    operator, (forward, adjoint) = (
        Encoding.of(maps, trajectory=trajectory),
        exact_dft(maps, trajectory),
    )
    samples = noise(2, 3, 40, 5, seed=3)
    assert apart(operator.forward(images), forward(images)) < 1e-4
    assert apart(operator.adjoint(samples), adjoint(samples)) < 1e-4


@pytest.mark.parametrize("shape", SHAPES)
def test_on_grid_points_every_sampling_is_the_fft_with_its_scale(shape, apart):
    maps, images = noise(1, 2, *shape), noise(1, *shape, seed=2)
    down, lines = (torch.arange(n) - n // 2 for n in shape)
    grid = torch.stack(torch.meshgrid(down, lines, indexing="ij"), 2).float()
    for sampling in ({"trajectory": grid}, {"lines": lines}, {"mask": torch.ones(shape)}):
        samples = Encoding.of(maps, **sampling).forward(images)
        assert apart(samples, to_kspace(maps * images)) < 1e-4


@pytest.mark.parametrize("kind", samplings((8, 8)))
@pytest.mark.parametrize("shape", SHAPES)
def test_adjoint_and_normal_forms_agree_with_the_forward_one(shape, kind, apart):
    operator = Encoding.of(noise(2, 4, *shape), **samplings(shape)[kind])
    images = noise(2, *shape, seed=2)
    sampled = operator.forward(images)
    other = noise(*sampled.shape, seed=3)
    gap = (sampled.conj() * other).sum() - (images.conj() * operator.adjoint(other)).sum()
    assert abs(gap) < 1e-5 * sampled.norm() * other.norm()
    assert apart(operator.normal(images), operator.adjoint(sampled)) < 2e-4


@pytest.mark.parametrize("shape", SHAPES[:3])
def test_gradients_for_image_samples_and_positions_match_the_exact_dft(shape, exact_dft, apart):
    maps = noise(2, 3, *shape)

    def gradients(make):
        inputs = [noise(2, *shape, seed=2), noise(2, 3, 40, 5, seed=3), random_trajectory(shape)]
        images, samples, trajectory = (x.requires_grad_() for x in inputs)
        forward, adjoint = make(trajectory)
        (adjoint(forward(images) + samples) - 1).abs().square().sum().backward()
        return [x.grad for x in inputs]

    def make_nufft(trajectory):
        operator = Encoding.of(maps, trajectory=trajectory)
        return operator.forward, operator.adjoint

    for fast, exact in zip(
        gradients(make_nufft), gradients(lambda k: exact_dft(maps, k)), strict=True
    ):
        assert apart(fast, exact) < 1e-3


def test_working_through_coils_in_groups_changes_nothing(monkeypatch, apart):
    maps, images, trajectory = (
        noise(3, 5, 20, 24),
        noise(3, 20, 24),
        random_trajectory((20, 24), 300),
    )

    def results():
        operator = Encoding.of(maps, trajectory=trajectory)
        return operator.adjoint(operator.forward(images)), operator.normal(images)

    ungrouped = results()
    monkeypatch.setattr(nufft, "_CPU_GROUP_BYTES", 2 * 8 * 28 * 30)
    assert all(error < 1e-6 for error in map(apart, results(), ungrouped))


def test_a_wrong_shape_is_named():
    operator = Encoding.of(noise(1, 2, 8, 8), trajectory=random_trajectory((8, 8)))
    with pytest.raises(ValueError, match=r"images must be \(1, 8, 8\)"):
        operator.forward(noise(8, 8))
    with pytest.raises(ValueError, match="samples must be"):
        operator.adjoint(noise(1, 2, 5, 40))


@pytest.mark.parametrize("module", [encoding, solvers])
def test_the_examples_in_the_docstrings_run(module):
    results = doctest.testmod(module)
    assert results.attempted > 0 and results.failed == 0


def test_the_wavelets_are_pywavelets_db2(apart):
    image = noise(1, 64, 64)
    bands = pywt.wavedec2(image[0].numpy(), "db2", "periodization", level=4)
    assert apart(to_wavelets(image)[0], pywt.coeffs_to_array(bands)[0]) < 1e-6


@given(st.integers(1, 40), st.integers(1, 40))
def test_the_wavelet_transform_is_orthonormal_at_any_size(apart, rows, columns):
    images = noise(2, rows, columns).requires_grad_()
    coefficients = to_wavelets(images)
    assert apart(from_wavelets(coefficients), images) < 1e-5
    coefficients.abs().square().sum().backward()
    assert apart(images.grad, 2 * images) < 1e-5


def test_psnr_ssim_and_nmse_match_scikit_image(rng):
    reference = rng.uniform(0, 3e-6, (3, 30, 25))
    noisy = reference + rng.normal(0, 4e-7, reference.shape)
    psnr, ssim, nmse = similarity(torch.from_numpy(noisy), torch.from_numpy(reference))
    peak = {"data_range": reference.max()}
    by_slice = [
        metrics.structural_similarity(*pair, **peak) for pair in zip(reference, noisy, strict=True)
    ]
    assert psnr == pytest.approx(metrics.peak_signal_noise_ratio(reference, noisy, **peak))
    assert ssim == pytest.approx(np.mean(by_slice))
    assert nmse == pytest.approx(metrics.normalized_root_mse(reference, noisy) ** 2)


@pytest.mark.parametrize("kind", ["lines", "weights", "mask", "few points", "many points"])
def test_one_set_of_maps_serves_a_batch_of_frames(kind):
    generator = torch.Generator().manual_seed(0)
    maps = torch.randn(1, 3, 8, 8, dtype=torch.complex64, generator=generator)
    images = torch.randn(5, 8, 8, dtype=torch.complex64, generator=generator)
    lines, points = torch.arange(-4, 4, 2), 8 * torch.rand(40, 4, 2, generator=generator) - 4
    sampling = {
        "lines": {"lines": lines},
        "weights": {"lines": lines, "weights": torch.rand(5, 4, generator=generator)},
        "mask": {"mask": images[0].real > 0},
        "few points": {"trajectory": points[:2]},
        "many points": {"trajectory": points},
    }[kind]
    shared, repeated = (Encoding.of(m, **sampling) for m in (maps, maps.repeat(5, 1, 1, 1)))
    samples = repeated.forward(images)
    for method, argument in (("forward", images), ("adjoint", samples), ("normal", images)):
        actual, expected = (getattr(operator, method)(argument) for operator in (shared, repeated))
        torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.01)
