from itertools import permutations

import nibabel
import numpy as np
import pytest
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform

from scantrial import InputError, read_scan
from scantrial.data.formats import read_segmentation


@pytest.fixture
def pair(nifti, rng):
    mask = np.zeros((20, 16, 4), np.uint8)
    mask[3:5, 11:14, 1] = 1
    volume = rng.uniform(10, 20, mask.shape).astype(np.float32) + 100 * mask
    return nifti("image.nii.gz", volume), nifti("mask.nii.gz", mask)


def save_reoriented(path, codes):
    image = nibabel.load(path)
    reoriented = image.as_reoriented(
        ornt_transform(io_orientation(image.affine), axcodes2ornt(codes))
    )
    nibabel.save(reoriented, path.with_name(f"reoriented-{path.name}"))
    return path.with_name(f"reoriented-{path.name}")


@pytest.mark.parametrize("codes", [*permutations("LAS"), *permutations("RPS")])
def test_any_orientation_gives_one_scan_with_the_lesion_inside_its_mask(pair, codes):
    image, mask = pair
    scan = read_scan(save_reoriented(image, codes))
    np.testing.assert_array_equal(scan.kspace, read_scan(image).kspace)
    for mask_file in (mask, save_reoriented(mask, codes[::-1])):
        np.testing.assert_array_equal(
            read_segmentation(mask_file, scan) > 0, scan.image()[:, 0] > 50
        )
    slices, rows, columns = np.nonzero(scan.image()[:, 0, 0] > 50)
    centre = scan.affine @ [rows.mean(), columns.mean(), slices.mean(), 1]
    np.testing.assert_allclose(centre[:3], [3.5 * 1.5, 12 * 2, 5])


def test_slices_keep_the_files_order_but_know_their_height(pair):
    upward, downward = read_scan(pair[0]), read_scan(save_reoriented(pair[0], "RAI"))
    np.testing.assert_array_equal(downward.kspace, upward.kspace[::-1])
    np.testing.assert_array_equal(downward.slice_positions, upward.slice_positions[::-1])


def test_a_nearly_equal_affine_is_one_grid_and_a_shifted_one_is_not(pair, nifti):
    scan, mask = read_scan(pair[0]), nibabel.load(pair[1])
    volume, shift = np.asarray(mask.dataobj), np.outer(np.eye(4)[0], np.eye(4)[3])
    assert read_segmentation(nifti("near.nii", volume, mask.affine + 1e-3 * shift), scan).sum() == 6
    with pytest.raises(InputError, match=r"far.nii: it lies up to 2.0 voxels"):
        read_segmentation(nifti("far.nii", volume, mask.affine + 3 * shift), scan)


def test_a_frame_that_was_not_segmented_is_unknown(nifti, rng):
    mask = np.zeros((20, 16, 2, 3), np.uint8)
    mask[5, 5, 0, 1] = 2
    scan = read_scan(nifti("cine.nii", rng.random(mask.shape)))
    segmentation = read_segmentation(nifti("mask.nii", mask), scan)
    assert scan.kspace.shape == (2, 1, 3, 1, 16, 20)
    assert segmentation.max(axis=(2, 3)).tolist() == [[-1, 2, -1], [-1, 0, -1]]


def test_an_image_given_as_the_mask_is_refused(pair):
    with pytest.raises(InputError, match="looks like an image"):
        read_segmentation(pair[0], read_scan(pair[0]))


def test_an_absurd_header_is_refused_before_reading(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    header.set_data_offset(352)
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(100))
    with pytest.raises(InputError, match="over the limit"):
        read_scan(tmp_path / "huge.nii")
