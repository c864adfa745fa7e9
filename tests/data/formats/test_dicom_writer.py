import shutil
import subprocess

import nibabel
import numpy as np
import pydicom
import pytest
from scipy.spatial.transform import Rotation

from scantrial import read_scan
from scantrial.data.formats.dicom_writer import write_dicom_series


@pytest.fixture(params=[5, -5], ids=["ascending", "descending"])
def written(request, tmp_path, rng):
    """An oblique series with tiny intensities, as a NIfTI image in the closest RAS order."""
    affine = np.eye(4)
    rotation = Rotation.from_euler("xyz", [20, -10, 100], degrees=True).as_matrix()
    affine[:3] = np.column_stack([rotation * [1.5, 2, request.param], [30, -20, 10]])
    volume = 1e-6 * rng.random((12, 10, 4, 2))
    write_dicom_series(tmp_path / "series", volume, affine, "Zürich\\short\nscan " + "x" * 80)
    return nibabel.as_closest_canonical(nibabel.Nifti1Image(volume, affine))


def assert_same_image(image, expected):
    image = nibabel.as_closest_canonical(image)
    np.testing.assert_allclose(image.affine, expected.affine, atol=1e-3)
    np.testing.assert_allclose(image.get_fdata(), expected.get_fdata(), atol=2e-11)


def test_a_written_series_reads_back(written, tmp_path):
    scan = read_scan(tmp_path / "series")
    volume = scan.image()[:, 0].transpose(2, 3, 0, 1)
    assert_same_image(nibabel.Nifti1Image(volume, scan.affine), written)
    header = pydicom.dcmread(tmp_path / "series/00001.dcm")
    assert header.SeriesDescription.startswith("Zürich/short scan")


@pytest.mark.skipif(not shutil.which("dcm2niix"), reason="needs dcm2niix")
def test_dcm2niix_reads_a_written_series_alike(written, tmp_path):
    subprocess.run(["dcm2niix", "-f", "out", "-o", tmp_path, tmp_path / "series"], check=True)
    assert_same_image(nibabel.load(tmp_path / "out.nii"), written)
