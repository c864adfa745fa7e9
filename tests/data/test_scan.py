import numpy as np
import pytest
import torch

from scantrial import InputError, Scan
from scantrial.data.virtual import virtual_patient
from scantrial.physics.fourier import resize_centred, to_image


@pytest.fixture(scope="module")
def brain():
    return virtual_patient(np.random.default_rng(0), matrix=64, slices=4)[0].image()[:, 0, 0]


def test_simulated_kspace_keeps_the_magnitude_and_loses_the_symmetry(brain):
    scan = Scan.from_image(brain)
    np.testing.assert_allclose(scan.image()[:, 0, 0], brain, atol=1e-5 * brain.max())
    size = np.abs(scan.kspace[..., 1:, 1:])
    assert np.linalg.norm(size - size[..., ::-1, ::-1]) > 0.2 * np.linalg.norm(size)


def test_the_phase_is_smooth(brain):
    image = to_image(torch.from_numpy(Scan.from_image(brain + 10).kspace)).numpy()
    assert np.abs(np.angle(image[..., 1:] / image[..., :-1])).max() < 0.5


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_phase_depends_on_neither_units_nor_other_slices(brain, scale):
    expected = Scan.from_image(brain).kspace[2:]
    kspace = Scan.from_image(brain[2:] * scale).kspace / scale
    np.testing.assert_allclose(kspace, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("padded", [64, 96, 128])
def test_lines_that_were_zero_padding_do_not_count(brain, padded):
    kspace = torch.from_numpy(Scan.from_image(brain).kspace[:, 0, 0, 0])
    interpolated = to_image(resize_centred(resize_centred(kspace, padded, 1), padded, 2)).abs()
    assert len(Scan.from_image(interpolated).lines) == pytest.approx(64, abs=3)


def test_a_z_scored_image_is_not_taken_for_a_magnitude(brain):
    with pytest.raises(InputError, match="not a magnitude image"):
        Scan.from_image(brain - brain.mean())


def test_virtual_lesions_are_bright_varied_and_in_the_brain():
    sizes = []
    for seed in range(12):
        scan, segmentation = virtual_patient(np.random.default_rng(seed), lesions=1, matrix=64)
        tissues = {name: fraction.astype(float) for name, fraction in scan.tissues.items()}
        assert 0.99 < sum(tissues.values()).max() < 1.01
        lesion, image = segmentation[:, 0] > 0, scan.image()[:, 0, 0]
        assert tissues["scalp"][lesion].max() < 0.01
        assert image[lesion].mean() > image[tissues["white"] > 0.9].mean()
        assert image[tissues["white"] > 0.9].mean() > 2 * image[tissues["csf"] > 0.9].mean()
        sizes.append(lesion.sum())
    assert max(sizes) > 20 * min(sizes)


def test_a_virtual_cohort_has_healthy_controls_and_keeps_its_tissue_maps(cohort):
    healthy = [member for member in cohort.members if member.labels["disease"] == 0]
    assert len(healthy) == 8
    assert not any(any(member.labels["lesion"]) for member in healthy)
    stored = cohort.scan(0).tissues["lesion"]
    np.testing.assert_array_equal(stored > 0.5, cohort.segmentation(0)[:, 0] > 0)
