import numpy as np
import pydicom
import pytest
import twixtools

from benchmarks.fastmri_files import ifft2, middle, rss
from scantrial import InputError, inspect, read_scan, reconstruct

FILES = {
    "raw_kspace/brain_8coil_poisson.npy": ("npy", 1, 1, 8, (230, 180)),
    "raw_kspace/se_t1_sag_data.mat": ("mat", 1, 1, 1, (256, 256)),
    "raw_kspace/twixtools_gre.dat": ("twix", 1, 1, 2, (160, 160)),
    "raw_kspace/simulated_jemris_spiral.h5": ("ismrmrd", 1, 1, 1, (220, 220)),
    "ulf_paired/fig6a_55mT_t2_kspace.npy": ("npy", 4, 1, 1, (128, 126)),
    "dicom/classic_ge_cine": ("dicom", 1, 20, 1, (256, 256)),
    "dicom/enhanced_siemens_xa10": ("dicom", 6, 4, 1, (64, 64)),
}


@pytest.mark.parametrize("name", FILES)
def test_each_opens_from_its_path_alone(shared, name, tmp_path):
    report = inspect(shared / name, picture=tmp_path / "picture.png")
    assert (report.format, report.slices, report.frames, report.coils, report.matrix) == FILES[name]
    assert (tmp_path / "picture.png").stat().st_size > 20_000


@pytest.mark.parametrize("name", [*list(FILES)[:4], "raw_kspace/pulseq_epi_ramp.dat"])
def test_a_truncated_copy_is_refused(shared, name, tmp_path, capsys):
    content, copy = (shared / name).read_bytes(), tmp_path / name.split("/")[1]
    copy.write_bytes(content[: int(0.9 * len(content))])
    with pytest.raises(InputError, match="cut short"):
        read_scan(copy)
    assert capsys.readouterr().out == ""


def test_the_epi_file_needs_its_sequence(shared):
    with pytest.raises(InputError, match="known only to its sequence"):
        read_scan(shared / "raw_kspace/pulseq_epi_ramp.dat")


def test_twix_agrees_with_twixtools_and_skips_an_adjustment_scan(shared, tmp_path, assert_close):
    path = shared / "raw_kspace/twixtools_gre.dat"
    (image,), (adjustment,) = (twixtools.read_twix(str(path), verbose=False) for _ in range(2))
    kspace = np.stack([block.data for block in image["mdb"]], axis=-1)
    adjustment["mdb"] = adjustment["mdb"][:20]
    for block in adjustment["mdb"]:
        block.add_flag("NOISEADJSCAN")
    twixtools.write_twix([adjustment, image], str(tmp_path / "two.dat"))
    for file in (path, tmp_path / "two.dat"):
        assert_close(reconstruct(file), middle(rss(ifft2(kspace)), 160, 160))
    scan, geometry = read_scan(tmp_path / "two.dat"), image["geometry"][0]
    assert scan.noise.shape == (2, 2)
    lps = np.diag([-1, -1, 1]) @ scan.affine[:3]
    assert_close(lps[:, [1, 0, 2]] / [1.25, 1.25, 4], geometry.prs_to_pcs())
    assert_close(lps @ [80, 80, 0, 1], geometry.offset)


def test_enhanced_dicom_has_each_frames_own_position(shared):
    path = shared / "dicom/enhanced_siemens_xa10/6_3.dcm"
    scan, dataset = read_scan(path.parent), pydicom.dcmread(path)
    for group, pixels in zip(
        dataset.PerFrameFunctionalGroupsSequence, dataset.pixel_array, strict=True
    ):
        corner = np.array(group.PlanePositionSequence[0].ImagePositionPatient) * [-1, -1, 1]
        voxel = np.linalg.solve(scan.affine, [*corner, 1])
        # Phase encoding runs down these images, so they are turned by a quarter.
        np.testing.assert_allclose(voxel[:3], [63, 0, round(voxel[2])], atol=1e-3)
        np.testing.assert_allclose(scan.image()[round(voxel[2]), 0, 2], np.rot90(pixels), atol=0.01)
