"""NRRD, MetaImage, Analyze and unoriented NIfTI images, against ITK's and nibabel's writers."""

import nibabel
import numpy as np
import pytest
import SimpleITK

from scantrial import InputError, import_cohort, read_scan, reconstruct
from scantrial.data.formats import read_segmentation
from scantrial.data.formats.writers import write_segmentation
from tests.data.dicom_exports import Stack, ball_in, write_itk

CENTRE = np.array([25.0, -30, 8])


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd", ".hdr"])
def test_an_oblique_image_keeps_its_place_and_its_parts_are_one_scan(tmp_path, rng, suffix):
    stack = Stack.of(degrees=(20, -10, 70), reverse=True)
    path = write_itk(tmp_path / f"in/a{suffix}", stack, stack.head(CENTRE, rng))
    scan = read_scan(path)
    np.testing.assert_array_equal(scan.image()[:, 0, 0] > 600, ball_in(scan, CENTRE))
    cohort = import_cohort(tmp_path / "in", tmp_path / "cohort")
    assert (cohort.patients, cohort.skipped) == (["a"], [])


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
@pytest.mark.parametrize("is_vector", [False, True])
def test_a_fourth_axis_is_frames_and_a_cut_file_is_refused(tmp_path, rng, suffix, is_vector):
    frames = rng.random((2, 3, 12, 10), np.float32)
    array = np.moveaxis(frames, 0, -1) if is_vector else frames
    path = tmp_path / f"a{suffix}"
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(array, isVector=is_vector), str(path))
    np.testing.assert_allclose(read_scan(path).image()[:, 0], frames.swapaxes(0, 1), atol=1e-5)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="cut short"):
        read_scan(path)


@pytest.mark.parametrize(("suffix", "key"), [(".mhd", "File = "), (".nhdr", "file: ")])
def test_a_header_cannot_point_out_of_its_folder(tmp_path, suffix, key):
    stack = Stack.of()
    path = write_itk(tmp_path / f"a{suffix}", stack, np.ones(stack.shape))
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / path.name).write_text(path.read_text().replace(key, f"{key}../"))
    with pytest.raises(InputError, match="another folder"):
        read_scan(tmp_path / "sub" / path.name)


@pytest.mark.parametrize(
    ("kind", "name"), [(nibabel.Nifti1Image, "a.nii"), (nibabel.AnalyzeImage, "a.img")]
)
def test_no_orientation_is_invented(tmp_path, rng, kind, name):
    volume = rng.random((12, 10, 3), np.float32)
    nibabel.save(kind(volume, None), tmp_path / name)
    scan = read_scan(tmp_path / name)
    assert scan.plane is None
    np.testing.assert_allclose(scan.image()[:, 0, 0], volume.transpose(2, 0, 1), atol=1e-5)
    nibabel.save(
        nibabel.Nifti1Image(np.uint8(volume > 0.5), np.eye(4)[:, [1, 0, 2, 3]]), tmp_path / "m.nii"
    )
    mask = read_segmentation(tmp_path / "m.nii", scan)
    np.testing.assert_array_equal(mask > 0, scan.image()[:, 0] > 0.5)
    reconstruct(tmp_path / name, out=tmp_path / "image.nii")
    write_segmentation(tmp_path / "mask.nii", mask, scan)
    for file in ("image.nii", "mask.nii"):
        assert nibabel.load(tmp_path / file).header["sform_code"] == 0


@pytest.mark.parametrize(
    ("shape", "voxel_mm", "stated_axis", "slices"),
    [
        ((24, 16, 6), (1, 3, 2), None, 6),  # coarse phase encoding
        ((24, 16, 12), (1, 2, 1.2), None, 12),
        ((9, 16, 12), (5, 1, 1), None, 9),
        ((9, 16, 12), (5, 1, 1), 2, 9),  # a header that was not reoriented with its voxels
        ((10, 16, 12), (1, 1, 1), 0, 10),
        ((10, 16, 12), (1, 1, 1), None, 12),
    ],
)
def test_a_volume_is_sliced_as_it_was_acquired(tmp_path, rng, shape, voxel_mm, stated_axis, slices):
    image = nibabel.Nifti1Image(rng.random(shape, np.float32), np.diag([*voxel_mm, 1.0]))
    image.header.set_dim_info(slice=stated_axis)
    nibabel.save(image, tmp_path / "a.nii")
    assert read_scan(tmp_path / "a.nii").slices == slices


def test_a_mask_saved_without_geometry_follows_its_images_voxels(tmp_path, rng):
    stack = Stack.of(degrees=(20, -10, 70), reverse=True)
    scan = read_scan(write_itk(tmp_path / "a.nii.gz", stack, stack.head(CENTRE, rng)))
    for name, mask in {"whole": stack.ball(CENTRE), "part": stack.ball(CENTRE)[1:]}.items():
        image = SimpleITK.GetImageFromArray(np.uint8(mask))
        SimpleITK.WriteImage(image, str(tmp_path / f"{name}.nrrd"))
    labels = read_segmentation(tmp_path / "whole.nrrd", scan)
    np.testing.assert_array_equal(labels[:, 0], ball_in(scan, CENTRE))
    with pytest.raises(InputError, match="do not say how they overlap"):
        read_segmentation(tmp_path / "part.nrrd", scan)
