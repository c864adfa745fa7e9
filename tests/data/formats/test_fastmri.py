import h5py
import numpy as np
import pytest

from benchmarks.fastmri_files import fft2, header_xml, middle, rss, write_fastmri
from scantrial import InputError, inspect, read_scan


@pytest.mark.parametrize(("coils", "width"), [(4, 23), (1, 26), (None, 24)])
def test_the_image_is_the_files_own_target(tmp_path, coil_images, coils, width, assert_close):
    kspace = 1e-4 * fft2(coil_images(40, width, coils or 1, slices=3))
    path = write_fastmri(tmp_path / "a.h5", kspace if coils else kspace[:, 0], (20, 20), padding=2)
    scan = read_scan(path)
    with h5py.File(path) as file:
        assert_close(scan.image(), file["reconstruction_rss" if coils else "reconstruction_esc"])
    assert (scan.matrix, len(scan.lines), scan.voxel_mm) == ((20, width), width - 4, (2, 2, 5))


def test_the_header_says_what_is_padding_under_any_prefix(tmp_path, rng):
    xml = header_xml((16, 12, 1), (8, 8, 1), limits=(4, 8)).decode()[21:]
    xml = xml.replace("<", "<ns0:").replace("<ns0:/", "</ns0:").replace("xmlns", "xmlns:ns0")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["kspace"], file["ismrmrd_header"] = rng.random((1, 2, 16, 12)) + 0j, xml
    assert read_scan(tmp_path / "a.h5").lines.tolist() == list(range(-4, 5))


def test_a_masked_test_file_with_a_crop_wider_than_its_image(tmp_path, coil_images):
    mask = np.arange(16) % 4 == 0
    path = write_fastmri(tmp_path / "a.h5", fft2(coil_images(40, 16)), (20, 20), mask=mask)
    assert read_scan(path).acquired.tolist() == mask.tolist()
    assert inspect(path).image_matrix == (16, 16)
    assert inspect(path).sampling == "cartesian, undersampled to 25.0%"


def test_prostate_averages_are_filled_by_grappa_and_turned_upright(tmp_path, coil_images):
    kspace = fft2(coil_images(64, 45, coils=8, slices=2))
    averages = np.stack([kspace, -kspace, 1j * kspace])  # their phase may drift
    averages[::2, ..., 1::2] = averages[1, ..., ::2] = 0
    full = np.pad(kspace, [(0, 0)] * 3 + [(10, 9)])
    expected = middle(rss(fft2(full.conj()))[:, ::-1], 32, 32)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["kspace"], file["calibration_data"] = np.complex64(averages), kspace[..., 14:31]
        file["reconstruction_rss"] = np.zeros_like(expected)
    scan = read_scan(tmp_path / "a.h5")
    assert np.linalg.norm(scan.image()[:, 0, 0] - expected) < 0.03 * np.linalg.norm(expected)
    assert len(scan.lines) == 45


def test_a_huge_declared_array_is_refused_unread(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("kspace", (9000, 64, 4000, 4000), "c8", chunks=True)
    with pytest.raises(InputError, match="over the limit"):
        read_scan(tmp_path / "a.h5")
