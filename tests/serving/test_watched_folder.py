"""The watched folder, on a clock that the tests set."""

import os
import threading
from contextlib import closing

import numpy as np
import pytest
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage

import scantrial
from scantrial.quality.model import QualityModel
from scantrial.serving.assessment import Assessor
from scantrial.serving.limits import ServerLimits
from scantrial.serving.store import ResultStore
from scantrial.serving.watched_folder import FolderWatcher


def write_dicom(folder, scan, slices, series="1.2.826.99173", **more):
    folder.mkdir(parents=True, exist_ok=True)
    images, (*pixel, thick) = scan.image()[:, 0, 0], np.round(scan.voxel_mm, 4).tolist()
    for index in slices:
        image = Dataset()
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        image.SOPClassUID, image.SeriesInstanceUID = MRImageStorage, series
        image.PatientName, image.ProtocolName = "Quillfeather^Zed", "FLAIR quillfeather"
        image.ImagePositionPatient, image.PixelSpacing = [0, 0, round(index * thick, 4)], pixel
        image.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        image.update({"RepetitionTime": 9000, "EchoTime": 100, "InversionTime": 2500} | more)
        image.set_pixel_data(
            (images[index] * (4000 / images.max())).astype("u2"), "MONOCHROME2", 16
        )
        image.save_as(folder / f"Quillfeather{series[-1]}{index}", enforce_file_format=True)


@pytest.fixture
def watching(tmp_path):
    """A watcher of tmp_path / "in", and a function that gives its results by a time."""
    (tmp_path / "in").mkdir()
    with closing(ResultStore(tmp_path)) as store:

        def start(model=None):
            watcher = FolderWatcher(
                tmp_path / "in", Assessor(model, QualityModel.load(), ServerLimits()), store
            )
            return lambda *times: [watcher.poll(now) for now in times] and store.list_recent(9)

        yield start
        assert "quillfeather" not in str(store.list_recent(9)).lower()


def test_a_series_is_read_once_it_stops_growing_and_only_once(watching, models, patient, tmp_path):
    model, folder = scantrial.Model.load(models / "lines"), tmp_path / "in" / "Quillfeather"
    by = watching(model)
    write_dicom(folder, patient(), range(3))
    assert by(0, 4) == []
    write_dicom(folder, patient(), range(3, 6))
    assert by(5, 9) == []
    (result,) = by(10, 100)
    expected = scantrial.predict(model, folder, as_acquired=True)
    np.testing.assert_allclose([row["score"] for row in result.rows], expected["score"], atol=1e-6)
    assert (result.source, result.protocol, result.notes) == ("folder", "FLAIR …", [])
    write_dicom(folder, patient(), range(6), series="1.2.3", EchoTime=10)
    again = watching(model)(0, 5)
    assert len(again) == 2 and "TE is 10 ms" in again[0].reason


@pytest.mark.parametrize(
    ("size", "more", "cause"),
    [
        (400, {}, "cut short or damaged"),
        (3000, {}, "cut short"),
        (None, {"ImagesInAcquisition": 7}, "6 of its 7"),
    ],
)
def test_a_series_that_stays_half_written_cannot_be_assessed(
    watching, patient, tmp_path, size, more, cause
):
    by = watching()
    series = {"SeriesNumber": 12, "SeriesDescription": "Ax Zed", "SeriesTime": "093005.25"}
    write_dicom(tmp_path / "in", patient(), range(6), **series | more)
    if size:
        os.truncate(tmp_path / "in" / "Quillfeather35", size)
    assert by(0, 5, 29) == []
    (result,) = by(30, 100)
    assert result.status == "cannot assess" and cause in result.reason
    assert (result.outcome, result.label) == ("resend", "Series 12 · Ax … · Scan 1")
    assert result.series_time == "09:30:05"


def test_a_raw_file_whose_copy_pauses_is_waited_for(watching, tool, tmp_path):
    tool("ismrmrd_generate_cartesian_shepp_logan -m 48 -c 2 -o whole.h5")
    by, whole = watching(), (tmp_path / "whole.h5").read_bytes()
    for name in ("Quillfeather.h5", "Quillfeather.nii"):
        (tmp_path / "in" / name).write_bytes(whole[: len(whole) // 2])
    for name in (".scan.h5", "scan.h5.part", "notes.txt"):
        (tmp_path / "in" / name).write_bytes(whole)
    assert by(0, 5, 10) == []
    (tmp_path / "in" / "Quillfeather.h5").write_bytes(whole)
    assert [result.slices for result in by(11, 16)] == [1]
    unreadable, _ = by(100)
    assert "cannot be read" in unreadable.reason


def test_the_server_watches_while_it_serves(serving, patient, tmp_path, monkeypatch):
    logged = threading.Event()
    monkeypatch.setattr("scantrial.serving.watched_folder.log_result", lambda _: logged.set())
    write_dicom(tmp_path / "in", patient(), range(6))
    with serving(watch=tmp_path / "in", settle_s=0.05) as server:
        assert logged.wait(120) and server.results()[0].slices == 6
