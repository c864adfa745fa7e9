"""`recon --regularisation auto`, against the known truth."""

import numpy as np
import pytest

from scantrial import InputError, Scan, reconstruct
from scantrial.physics.coils import simulated_sensitivities


def measured(truth, snr_db, rng, coils=1, gain=1):
    """Several coils skip every other outer line."""
    images = truth * (
        simulated_sensitivities(coils, 128, 128).numpy() if coils > 1 else np.ones((1, 1, 1))
    )
    images = images + 10 ** (-snr_db / 20) * rng.standard_normal((*images.shape, 2)) @ [1, 1j]
    kspace = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(images, (1, 2)), norm="ortho"), (1, 2))
    if coils > 1:
        kspace[..., 1:52:2] = kspace[..., 77::2] = 0
    return Scan.from_kspace(gain * kspace[None, None, None])


@pytest.mark.parametrize(("method", "coils"), [("qpls", 1), ("l1-wavelet", 1), ("cg-sense", 4)])
def test_the_chosen_weight_follows_the_noise_and_is_near_the_best(clean, rng, method, coils):
    weights = []
    for snr_db in (12, 26):
        scan, options = measured(clean[2], snr_db, rng, coils), {"method": method, "iterations": 8}
        tried = [reconstruct(scan, regularisation="auto", chosen=weights.append, **options)]
        tried += [
            reconstruct(scan, regularisation=k * weights[-1], **options)
            for k in (0.25, 0.6, 1.7, 4)
        ]
        errors = [10 * np.log10(np.mean((own[0, 0, 0] - clean[2]) ** 2)) for own in tried]
        assert errors[0] < min(errors) + 0.5
    assert weights[0] > 2 * weights[1]


def test_the_choice_does_not_depend_on_the_scale_of_the_data(clean):
    weights = []
    for gain in (1e-8, 1e8, 0):
        scan = measured(clean[2], 18, np.random.default_rng(0), gain=gain)
        reconstruct(scan, method="qpls", regularisation="Auto", chosen=weights.append)
    assert weights[0] == weights[1] != weights[2] == 0.01


@pytest.mark.parametrize(
    ("method", "weight", "message"), [("rss", "auto", "Only cg-sense"), ("qpls", "best", "or auto")]
)
def test_a_wrong_weight_is_explained(method, weight, message):
    with pytest.raises(InputError, match=message):
        reconstruct("any.npy", method=method, regularisation=weight)
