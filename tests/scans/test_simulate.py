import nibabel
import numpy as np
import pytest

import scantrial
from scantrial import InputError, Scanner

COARSE = Scanner(voxel_mm=(3, 2.5, 5))


def centre_mm(path, above):
    image = nibabel.load(path)
    weights = np.clip(image.get_fdata() - above, 0, None)
    return nibabel.affines.apply_affine(
        image.affine, np.average(np.argwhere(weights), 0, weights[weights > 0])
    )


@pytest.fixture
def files(nifti):
    """An off-centre ball in a head, with 1 mm voxels and an oblique, mirrored affine."""
    x, y, z = np.indices((61, 72, 40))
    ball = np.sqrt((x - 20) ** 2 + (y - 45) ** 2 + (z - 27) ** 2) < 7
    head = np.hypot((x - 30) / 28, (y - 36) / 33) < 1
    affine = nibabel.affines.from_matvec(
        nibabel.eulerangles.euler2mat(0.2, 0.1) * [-1, 1, 1], [5, -9, 30]
    )
    mask = ball.astype(np.uint8)
    mask[45, 20, 3] = 2  # a lesion of one voxel
    return nifti("a.nii.gz", (100.0 * head + 100 * ball).astype("f4"), affine), nifti(
        "m.nii.gz", mask, affine
    )


def test_a_lesion_and_its_mask_stay_in_place_and_none_is_lost(files, tmp_path):
    scantrial.simulate(files[0], COARSE, tmp_path / "low.nii.gz", mask=files[1])
    image, mask = (nibabel.load(tmp_path / name) for name in ("low.nii.gz", "low_mask.nii.gz"))
    assert image.header.get_zooms() == pytest.approx((3, 2.5, 5), rel=0.03)
    assert np.median(image.get_fdata()[8:16, 4:10, :3]) == pytest.approx(100, rel=0.03)
    assert set(np.unique(mask.get_fdata())) == {0, 1, 2}
    true_centre = centre_mm(files[0], 150)
    assert np.linalg.norm(centre_mm(tmp_path / "low.nii.gz", 130) - true_centre) < 0.7
    ball = np.argwhere(mask.get_fdata() == 1)
    ball_centre = nibabel.affines.apply_affine(mask.affine, ball.mean(axis=0))
    assert np.linalg.norm(ball_centre - true_centre) < 0.7
    true_mm3 = np.sum(nibabel.load(files[1]).get_fdata() == 1)
    assert len(ball) * np.prod(mask.header.get_zooms()) == pytest.approx(true_mm3, rel=0.02)


def test_the_noise_is_repeatable_and_differs_between_seeds(files):
    for scanner in ("64mT", "64mT-paper"):
        first, again, other = (
            scantrial.simulate(files[0], scanner, seed=n).image() for n in (0, 0, 1)
        )
        assert np.array_equal(first, again) and not np.allclose(first, other, atol=0.5)


def test_a_cohort_keeps_its_patients_labels_and_lesions(cohort, tmp_path):
    simulated = scantrial.simulate(cohort, Scanner(voxel_mm=(8, 8, 21), snr=20), tmp_path / "thick")
    assert simulated.patients == cohort.patients
    assert simulated.scan(0).kspace.shape == (4, 1, 1, 1, 28, 28)
    for before, after in zip(cohort.members, simulated.members, strict=True):
        assert after.labels["disease"] == before.labels["disease"]
        assert after.labels["lesion"] == np.reshape(before.labels["lesion"], (4, 2)).max(1).tolist()
    with pytest.raises(InputError, match="another folder"):
        scantrial.simulate(cohort, "64mT", cohort.folder)
