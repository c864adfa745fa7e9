from dataclasses import replace

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import ndimage

import scantrial
from scantrial import Scan
from scantrial.data.cohort_builder import build_cohort
from scantrial.data.entries import Entry, Listing, SliceLabels
from scantrial.data.identity import identities, was_seen
from scantrial.data.virtual import virtual_patient
from scantrial.physics.fourier import to_kspace
from scantrial.simulation.inserted_cohort import insert_lesions
from scantrial.simulation.insertion import Lesion, insert_into_scan
from scantrial.simulation.lesion_sites import HostTissue, generate_shape, render

SPACING_MM = np.array([5, 1.0, 1.25])


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    return scantrial.virtual_cohort(folder, patients=4, healthy_share=1, matrix=64, slices=6)


@pytest.mark.parametrize("diameter_mm", [2, 5, 9])
def test_the_added_signal_is_contrast_times_volume_in_any_coils(coil_images, rng, diameter_mm):
    coils = coil_images(96, 64, slices=9)
    coils *= 80 / np.linalg.norm(coils, axis=1, keepdims=True).clip(min=1e-9)
    scan = Scan.from_kspace(to_kspace(torch.from_numpy(coils))[:, None, None])
    scan = replace(scan, image_matrix=(48, 64))  # The readout is oversampled.
    site = render(generate_shape(rng), diameter_mm, [4.3, 30, 28], SPACING_MM, (9, 48, 64), rng)
    added = insert_into_scan(scan, [Lesion(site, 0.5, False)]).image() - scan.image()
    volume_mm3 = added.sum() / (0.5 * 80) * SPACING_MM.prod()
    assert volume_mm3 == pytest.approx(np.pi / 6 * diameter_mm**3, rel=0.02)
    np.testing.assert_allclose(added[:, 0, 0][site.box], 40 * site.fraction, atol=0.2)
    assert (added.max() < 20) == (diameter_mm == 2)  # A thick slice dilutes a small lesion.


def test_without_tissue_maps_lesions_still_lie_in_white_matter(rng):
    scan, _ = virtual_patient(rng, lesions=0, matrix=128, slices=6)
    host = HostTissue.find(scan.image()[:, 0, 0], np.roll(scan.voxel_mm, 1))
    assert host.has_room.sum() >= 4
    assert scan.tissues["white"][host.centres].mean(dtype=float) > 0.8
    assert scan.tissues["scalp"][host.centres].max() < 0.01


def test_a_cohort_gets_masks_tissue_maps_and_shams_and_keeps_its_patients(healthy, tmp_path):
    cohort = insert_lesions(healthy, tmp_path, diameter_mm=(6, 9), contrast=0.7, copies=2)
    table = pd.read_csv(tmp_path / "insertions.csv")
    assert len(cohort) == 8 and cohort.patients == healthy.patients
    assert cohort.targets["disease"].positives == 6 and table["diameter_mm"].between(6, 9).all()
    for index, member in enumerate(cohort.members):
        scan, source = cohort.scan(index), healthy.scan(index // 2)
        rows = table[(table["patient"] == member.patient) & (table["scan"] == member.visit)]
        mask, lesions = cohort.segmentation(index)[:, 0] > 0, rows[rows["sham"] == 0]
        assert ndimage.label(mask, np.ones((3, 3, 3)))[1] == len(lesions)
        assert len(member.boxes["sham"]) == rows["sham"].sum() > 0
        fraction = scan.tissues["lesion"].astype(float)
        volume_mm3 = (np.pi / 6 * lesions["diameter_mm"] ** 3).sum()
        assert fraction.sum() * np.prod(scan.voxel_mm) == pytest.approx(volume_mm3, rel=0.1)
        np.testing.assert_allclose(
            sum(scan.tissues.values()), sum(source.tissues.values()), atol=0.02
        )
        # Nothing else changes, so a sham leaves no trace.
        added = (scan.image() - source.image())[:, 0, 0]
        assert np.abs(added[fraction == 0]).max() < 0.01 and (added[mask] > 1).all()
        assert was_seen(member, identities(source))


def test_real_lesions_and_their_neighbours_are_left_out(healthy, tmp_path):
    def entry(index, mask):
        load = lambda: (healthy.scan(index), mask)  # noqa: E731
        return Entry(f"p{index}", f"row {index}", index, load, {}, {"lesion": SliceLabels()})

    tumour = np.zeros((6, 1, 64, 64), np.int16)
    tumour[1, 0, 30:33, 30:34] = 1
    source = build_cohort(Listing([entry(0, tumour), entry(1, None)]), tmp_path / "source")
    cohort = insert_lesions(source, tmp_path / "out", healthy_share=0)
    assert [member.source for member in cohort.members] == ["row 0, slices 3 to 5"]
    assert "known to be free" in cohort.skipped[0].reason
    np.testing.assert_allclose(cohort.scan(0).affine[:, 3], source.scan(0).affine @ [0, 0, 3, 1])


def test_real_shapes_are_scaled_to_the_stated_size(healthy, tmp_path):
    rod = np.zeros((30, 12, 12), np.uint8)
    rod[3:27, 4:8, 4:8] = 1
    (tmp_path / "masks").mkdir()
    nibabel.save(nibabel.Nifti1Image(rod, np.eye(4)), tmp_path / "masks/rod.nii.gz")
    shapes = tmp_path / "masks"
    cohort = insert_lesions(
        healthy, tmp_path / "out", diameter_mm=8, shapes=shapes, lesions_per_cm=0.01
    )
    fraction = cohort.scan(0).tissues["lesion"].astype(float).sum(axis=0)
    covariance = np.cov(np.argwhere(fraction).T * 3.5, aweights=fraction[fraction > 0], bias=True)
    length_mm = np.sqrt(12 * np.linalg.eigvalsh(covariance)[1])
    assert length_mm == pytest.approx(24 * 8 / np.cbrt(6 / np.pi * rod.sum()), rel=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"diameter_mm": (9, 3)}, "smaller number first"),
        ({"diamter_mm": 3}, "diameter_mm"),
        ({"contrast_scales": (1, -1)}, "1 contrasts"),
        ({"within": 2}, "no mask with the label 2"),
    ],
)
def test_mistakes_are_explained(healthy, tmp_path, settings, message):
    with pytest.raises(scantrial.InputError, match=message):
        insert_lesions(healthy, tmp_path, **settings)
