import numpy as np
import pytest
from scipy import ndimage

from scantrial.stats.observer import (
    channel_reach_mm,
    fit_template,
    laguerre_gauss,
    measure_detectability,
)

RADIUS = np.hypot(*(np.indices((33, 33)) - 16))


def test_the_channels_are_orthonormal_within_their_reach():
    radius_mm = np.hypot(*(np.indices((201, 201)) - 100)) * 0.25
    channels = laguerre_gauss(radius_mm, 6, 10) * (radius_mm <= channel_reach_mm(6, 10))
    products = np.einsum("aij,bij->ab", channels, channels) * 0.25**2
    np.testing.assert_allclose(products, np.eye(10), atol=2e-3)


def observe(signal, draw_noise, count=1500):
    """Fit a template on some images, and return its detectability on others."""
    channels = laguerre_gauss(RADIUS, 7, 6).reshape(6, -1).T
    absent, present = draw_noise((2, 2, count, 33, 33)).reshape(2, 2, count, -1) @ channels
    present += signal.ravel() @ channels
    template = fit_template(present[0], absent[0])
    scores = np.concatenate([present[1], absent[1]]) @ template.weights + template.bias
    assert abs(scores.mean()) < 0.15  # A log likelihood ratio is symmetric about zero.
    return measure_detectability(np.arange(2 * count) < count, scores, np.arange(2 * count) % 50)


def test_in_white_noise_d_prime_is_the_signals_norm_over_the_noises_sd(rng):
    signal = np.exp(-(RADIUS**2) / 8)
    result = observe(signal, lambda shape: 2 * rng.standard_normal(shape, np.float32))
    closed_form = np.linalg.norm(signal) / 2
    assert result.d_prime == pytest.approx(closed_form, rel=0.05)
    assert result.d_prime_ci[0] < closed_form < result.d_prime_ci[1]


def test_in_a_lumpy_background_it_prewhitens_as_the_ideal_observer_does(rng):
    def draw_noise(shape):
        white, lumps = rng.standard_normal((2, *shape), np.float32)
        return white + 30 * ndimage.gaussian_filter(lumps, 3, mode="wrap", axes=(-2, -1))

    signal = np.exp(-(RADIUS**2) / 4) * 2
    blur = np.fft.fft2(ndimage.gaussian_filter((RADIUS == 0) * 30.0, 3, mode="wrap"))
    spectrum = np.abs(np.fft.fft2(signal, norm="ortho")) ** 2
    closed_form = np.sqrt((spectrum / (1 + np.abs(blur) ** 2)).sum())
    assert observe(signal, draw_noise, 1000).d_prime == pytest.approx(closed_form, rel=0.07)


def test_one_lesion_gives_no_detectability():
    assert measure_detectability([1, 0, 0], [3, 1, 2], ["a", "b", "c"]) is None
