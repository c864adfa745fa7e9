import numpy as np
import pytest
import torch
from scipy import ndimage

from scantrial.physics.coils import (
    covariance,
    emulated_sensitivity,
    mix_coils,
    simulated_sensitivities,
    whitening_matrix,
)
from scantrial.physics.espirit import espirit
from scantrial.physics.fourier import to_image

DOWN, ACROSS = np.ogrid[-0.5:0.5:60j, -0.5:0.5:48j]
HEAD = np.hypot(DOWN, ACROSS) < 0.44


def mean_g_factor(maps, head, acceleration, axis):
    """Return SENSE's mean noise amplification in the head, for maps (coils, rows, columns)."""
    inside = np.moveaxis(head, axis, 0).reshape(acceleration, -1).T
    aliased = np.moveaxis(np.asarray(maps, complex) * head, axis + 1, 1)
    aliased = aliased.reshape(len(maps), acceleration, -1).transpose(2, 0, 1)
    gram = aliased.conj().mT @ aliased + np.eye(acceleration) * ~inside[..., None]
    variances = np.linalg.inv(gram).diagonal(0, 1, 2) * gram.diagonal(0, 1, 2)
    return np.sqrt(variances.real[inside]).mean()


def test_eight_loops_amplify_noise_as_a_real_head_array_does(shared):
    kspace = torch.from_numpy(np.load(shared / "raw_kspace" / "brain_8coil_poisson.npy"))
    radius = np.hypot(*np.ogrid[-1:1:230j, -1:1:180j])
    noise = kspace[:, (kspace[0] != 0) & torch.from_numpy(radius > 0.85)]
    centre = torch.zeros(8, 60, 48, dtype=kspace.dtype)
    centre[:, 18:42, 12:36] = kspace[:, 103:127, 78:102]
    image = to_image(centre).abs().square().sum(0).sqrt().numpy()
    head = ndimage.binary_fill_holes(image > 0.25 * image.max())
    real_maps = espirit(mix_coils(whitening_matrix(covariance(noise)), centre))
    for acceleration in (2, 3, 4):
        real, simulated = (
            np.mean([mean_g_factor(maps, head, acceleration, axis) for axis in (0, 1)])
            for maps in (real_maps, simulated_sensitivities(8, 60, 48))
        )
        assert simulated == pytest.approx(real, rel=0.1)


def test_more_channels_amplify_noise_less_and_none_is_free():
    maps = [simulated_sensitivities(count, 60, 48) for count in (8, 20, 32, 64)]
    g_factors = np.array([[mean_g_factor(each, HEAD, r, 1) for r in (2, 3, 4)] for each in maps])
    assert (np.diff(g_factors, axis=0) < 0).all() and (np.diff(g_factors, axis=1) > 0).all()
    assert g_factors[0, 0] < 1.1 and g_factors[0, 2] < 2.5 and 1.2 < g_factors[2, 2] < 1.6


def test_several_rings_encode_along_the_bore_and_one_ring_hardly_does():
    def g_factor(count):
        slab = torch.stack([simulated_sensitivities(count, 60, 48, z) for z in (-0.1, 0.2)], dim=1)
        return mean_g_factor(slab, np.stack([HEAD, HEAD]), 2, 0)

    assert g_factor(32) < 1.2 and g_factor(8) > 2


@pytest.mark.parametrize("count", [2, 3, 8, 13, 32])
def test_maps_have_an_rss_of_one_and_do_not_depend_on_the_matrix(count):
    fine = simulated_sensitivities(count, 96, 80)
    assert fine.shape == (count, 96, 80) and fine.dtype == torch.complex64
    np.testing.assert_allclose(fine.abs().square().sum(0), 1, atol=1e-5)
    np.testing.assert_allclose(simulated_sensitivities(count, 48, 20), fine[:, ::2, ::4], atol=1e-5)


@pytest.mark.parametrize("count", [8, 32])
def test_the_emulated_single_coil_has_no_hole_in_the_head(count):
    magnitude = emulated_sensitivity(count, 60, 48)[0].abs()[HEAD]
    assert magnitude.min() > 0.5 * magnitude.max()
