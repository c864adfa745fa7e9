import h5py
import nibabel
import numpy as np
import pytest
from scipy import io

from benchmarks.fastmri_files import fft2, rss
from scantrial import InputError, inspect, read_scan, reconstruct
from scantrial.data.formats import SUFFIXES, read_segmentation


@pytest.fixture
def npy(tmp_path):
    def save(array):
        np.save(tmp_path / "scan.npy", array)
        return tmp_path / "scan.npy"

    return save


@pytest.mark.parametrize(
    ("commands", "axes"),
    [
        ("phantom -k -s 4 -x 64 k", 3),
        ("phantom -k -s 3 -x 45 j; resize -c 1 31 j k", 3),
        ("phantom -k -x 33 j; transpose 0 2 j k", 6),
        ("phantom -3 -k -s 2 -x 15 k", 7),
    ],
)
def test_the_image_is_barts(tool, read_cfl, tmp_path, commands, axes, assert_close):
    for command in [*commands.split("; "), f"fft -iu {axes} k coils", "rss 8 coils image"]:
        tool(f"bart {command}")
    for name in ("k", "k.cfl", "k.hdr"):
        assert_close(np.moveaxis(reconstruct(tmp_path / name), 0, -1), np.abs(read_cfl("image")))


def test_coils_are_told_from_slices_where_the_data_show_it(npy, coil_images, cohort, assert_close):
    images = coil_images(48, 40)
    for stored in (fft2(images[0]), fft2(images[0]).transpose(1, 2, 0)):
        assert_close(reconstruct(npy(stored)), rss(images))
    slices = read_scan(npy(fft2(cohort.scan(0).image()[:, 0, 0])))
    assert (slices.slices, slices.coils, slices.simulated) == (8, 1, False)


def test_ambiguous_axes_are_asked_for_and_then_obeyed(npy, rng, assert_close):
    kspace = rng.standard_normal((30, 3, 26, 2, 2)) @ [1, 1j]
    for ambiguous in (kspace[..., 0].swapaxes(0, 1), kspace):
        with pytest.raises(InputError, match="--axes"):
            read_scan(npy(ambiguous))
    scan = read_scan(npy(kspace), axes="Readout, coils, phase, time")
    assert_close(scan.kspace, kspace.transpose(3, 1, 0, 2))
    with pytest.raises(InputError, match="Did you mean 'coil'"):
        read_scan(npy(kspace), axes="readout,col,phase,frame")


def test_an_image_is_not_taken_for_kspace(npy, coil_images, assert_close):
    image = coil_images(48, 40)[0, 0]
    assert_close(reconstruct(npy(np.abs(image))), np.abs(image))
    with pytest.raises(InputError, match="--domain"):
        read_scan(npy(image))
    assert_close(read_scan(npy(image), domain="image").kspace, fft2(image))
    with pytest.raises(InputError, match="DC in the corners"):
        read_scan(npy(np.fft.fft2(image)))


def test_a_matlab_file_with_several_arrays(tmp_path, coil_images, assert_close):
    kspace = fft2(coil_images(20, 16)[0])
    io.savemat(tmp_path / "a.mat", {"one": kspace[0], "two": kspace[1], "te": 3, "note": "text"})
    with pytest.raises(InputError, match=r"one .* two .*--part"):
        read_scan(tmp_path / "a.mat")
    assert_close(read_scan(tmp_path / "a.mat", part="two").kspace, kspace[1])


@pytest.mark.parametrize("slices", [1, 2])
def test_cmrxrecon(tmp_path, rng, slices, assert_close):
    stored = rng.standard_normal((3, slices, 4, 10, 12, 2))  # time, slice, coil, ky, kx
    with h5py.File(tmp_path / "cine_sax.mat", "w", userblock_size=512) as file:
        file["kspace_full"] = stored.view([("real", "f8"), ("imag", "f8")])[..., 0]
    scan = read_scan(tmp_path / "cine_sax.mat")
    assert (scan.format, scan.kspace.shape) == ("cmrxrecon", (slices, 1, 3, 4, 12, 10))
    assert_close(scan.kspace, (stored @ [1, 1j]).transpose(1, 0, 2, 4, 3))


def test_a_pickled_array_is_never_loaded(npy):
    with pytest.raises(InputError, match="Python objects"):
        read_scan(npy(np.array([{}, {}])))


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".txt"])
@pytest.mark.parametrize("content", [b"", b"patient,image\n" * 40, bytes(5000), b"\xff" * 5000])
def test_an_empty_or_mislabelled_file_is_refused_by_name(tmp_path, suffix, content):
    (tmp_path / f"wrong{suffix}").write_bytes(content)
    with pytest.raises(InputError, match=f"wrong{suffix}"):
        inspect(tmp_path / f"wrong{suffix}")


def test_barts_spokes_are_not_taken_for_lines(tool, tmp_path):
    tool("bart traj -r -x 64 -y 64 t")
    tool("bart phantom -k -s 4 -t t radial")
    with pytest.raises(InputError, match="spokes"):
        read_scan(tmp_path / "radial")


def test_a_mask_drawn_on_an_unoriented_image_survives_reorientation(npy, coil_images, tmp_path):
    path = npy(fft2(coil_images(48, 40)[0, 0]))
    reconstruct(path, out=tmp_path / "image.nii")
    image = nibabel.load(tmp_path / "image.nii")
    drawn = np.zeros(image.shape, np.uint8)
    drawn[2:5, 7] = 1
    reoriented = nibabel.as_closest_canonical(nibabel.Nifti1Image(drawn, image.affine))
    for mask in (reoriented, nibabel.Nifti1Image(drawn, np.eye(4))):
        nibabel.save(mask, tmp_path / "mask.nii")
        segmentation = read_segmentation(tmp_path / "mask.nii", read_scan(path))
        np.testing.assert_array_equal(segmentation.squeeze(), drawn.squeeze())
