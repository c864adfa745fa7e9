import numpy as np
import pydicom
import pytest
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid

from scantrial import InputError, import_cohort, read_scan, reconstruct

DOWN, ACROSS = np.array([0, 0.6, -0.8]), np.array([1.0, 0, 0])
NORMAL = np.cross(ACROSS, DOWN)


def write_series(folder, rng, number=1, slices=3, frames=2, patient="secret"):
    """Oblique slices, each with one bright pixel whose value tells its slice and frame."""
    folder.mkdir(parents=True, exist_ok=True)
    series = generate_uid()
    for name, cell in enumerate(rng.permutation(slices * frames)):
        index, frame = divmod(int(cell), frames)
        image = Dataset()
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        image.SOPClassUID, image.SeriesInstanceUID, image.Modality = MRImageStorage, series, "MR"
        image.PatientID = image.PatientName = patient
        image.SeriesNumber, image.InstanceNumber, image.TriggerTime = number, name, 40 * frame
        image.ImagePositionPatient = list(np.round([5, 6, 7] + 4 * index * NORMAL, 4))
        image.ImageOrientationPatient, image.PixelSpacing = [*ACROSS, *DOWN], [2, 1.5]
        pixels = np.zeros((12, 10), np.uint16)
        pixels[3, 7] = 100 * number + 10 * index + frame
        image.set_pixel_data(pixels, "MONOCHROME2", 16)
        image.RescaleSlope, image.RescaleIntercept = 2, 0
        image.save_as(folder / f"IM{number}{name}", enforce_file_format=True)
    return folder


def test_a_series_is_sorted_by_position_and_time_and_keeps_its_geometry(tmp_path, rng):
    scan = read_scan(write_series(tmp_path, rng))
    image = scan.image()[:, 0]
    np.testing.assert_allclose(
        image.max(axis=(2, 3)) / 2, [[100, 101], [110, 111], [120, 121]], 1e-5
    )
    row, column = np.argwhere(image[2, 0] > 1)[0]
    lps = [5, 6, 7] + 8 * NORMAL + 3 * 2 * DOWN + 7 * 1.5 * ACROSS
    np.testing.assert_allclose(
        (scan.affine @ [row, column, 2, 1])[:3], lps * [-1, -1, 1], atol=1e-3
    )


def test_what_recon_writes_reads_back_as_the_same_scan(tmp_path, rng, assert_close):
    folder = write_series(tmp_path / "series", rng)
    reconstruct(folder, out=tmp_path / "image.nii.gz")
    first, again = read_scan(folder), read_scan(tmp_path / "image.nii.gz")
    assert_close(again.image(), first.image())
    assert_close(again.affine, first.affine)


@pytest.mark.parametrize(("frames", "message"), [(1, "evenly spaced"), (2, "numbers of images")])
def test_a_missing_file_is_noticed(tmp_path, rng, frames, message):
    files = list(write_series(tmp_path, rng, slices=4, frames=frames).iterdir())
    next(f for f in files if pydicom.dcmread(f).pixel_array.max() == 110).unlink()
    with pytest.raises(InputError, match=message):
        read_scan(tmp_path)


@pytest.mark.parametrize("length_bytes", [400, -50])
def test_a_truncated_file_is_not_left_out_in_silence(tmp_path, rng, length_bytes):
    file = write_series(tmp_path, rng, frames=1) / "IM10"
    file.write_bytes(file.read_bytes()[:length_bytes])
    with pytest.raises(InputError, match="IM10"):
        read_scan(tmp_path)
    with pytest.raises(InputError, match="No scan could be imported"):
        import_cohort(tmp_path, tmp_path / "cohort")


def test_series_are_chosen_or_imported_and_grouped_without_their_ids(tmp_path, rng):
    for number, patient in ((1, "secret"), (2, "secret"), (3, "secret too")):
        write_series(tmp_path / "export" / f"series{number}", rng, number, patient=patient)
    with pytest.raises(InputError, match=r"series 1, 2, 3.*--part"):
        read_scan(tmp_path / "export")
    assert read_scan(tmp_path / "export", part="2").image().max() == pytest.approx(442)
    cohort = import_cohort(tmp_path / "export", tmp_path / "cohort")
    assert [member.visit for member in cohort.members] == [0, 1, 0]
    assert not any(b"secret" in file.read_bytes() for file in cohort.folder.rglob("*.*[vny]"))
