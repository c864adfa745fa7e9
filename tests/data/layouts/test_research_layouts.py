"""nnU-Net, the Decathlon, BIDS and folders of contrasts, and that no file vanishes from any."""

import json
import os

import h5py
import numpy as np
import pytest

from benchmarks.fastmri_files import fft2, write_fastmri
from scantrial import import_cohort, read_scan, score_quality

SHAPE = (12, 10, 3)


@pytest.fixture
def write(tmp_path, nifti, rng):
    """Write images under `in`, or with `marked` a mask of that slice."""

    def run(*names, marked=None, shape=SHAPE):
        for name in names:
            (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            volume = rng.uniform(10, 20, shape).astype(np.float32)
            if marked is not None:
                volume = np.zeros(shape, np.uint8)
                volume[2:4, 3:5, marked] = 1
            nifti(f"in/{name}.nii.gz", volume)

    return run


@pytest.fixture
def imported(tmp_path):
    def run(**options):
        cohort = import_cohort(tmp_path / "in", tmp_path / "cohort", force=True, **options)
        members = [(m.patient, m.scan.contrasts, m.labels.get("lesion")) for m in cohort.members]
        return cohort, members, [item.source for item in cohort.skipped]

    return run


def test_nnunet(write, imported, tmp_path):
    write(*(f"imagesTr/a_000{channel}" for channel in (0, 1)), "imagesTr/half_0000")
    write(*(f"imagesTs/b_000{channel}" for channel in (0, 1)))
    write("labelsTr/a", marked=1)
    (tmp_path / "in/dataset.json").write_text('{"channel_names": {"0": "FLAIR", "1": "T1"}}')
    cohort, members, skipped = imported()
    assert members == [("a", ("flair", "t1"), [0, 1, 0]), ("b", ("flair", "t1"), [None] * 3)]
    assert [member.labels["split"] for member in cohort.members] == ["train", "test"]
    assert skipped == ["imagesTr/half_0000.nii.gz"]


def test_decathlon_channels_are_contrasts_and_numbered_cases_are_patients(
    write, imported, tmp_path
):
    write("imagesTr/case_0000", "imagesTr/case_0001", shape=(*SHAPE, 2))
    for number in (0, 1):
        write(f"labelsTr/case_000{number}", marked=number)
    (tmp_path / "in/dataset.json").write_text('{"modality": {"0": "T2", "1": "ADC"}}')
    assert imported()[1:] == (
        [("case_0000", ("t2", "adc"), [1, 0, 0]), ("case_0001", ("t2", "adc"), [0, 1, 0])],
        [],
    )


def test_bids(write, imported, tmp_path):
    for index, visit in enumerate(("sub-1/ses-a", "sub-1/ses-b", "sub-2")):
        stem = f"{visit}/anat/{visit.replace('/', '_')}"
        write(f"{stem}_T1w", f"{stem}_FLAIR")
        write(f"derivatives/manual/{stem}_label-lesion_mask", marked=index)
        sidecar = json.dumps({"RepetitionTime": 9, "MagneticFieldStrength": 3})
        (tmp_path / f"in/{stem}_FLAIR.json").write_text(sidecar)
    write("derivatives/bet/sub-2/anat/sub-2_desc-brain_mask", marked=0)
    write("sub-2/fmap/sub-2_phasediff", "sub-2/dwi/sub-2_dwi")
    (tmp_path / "in/participants.tsv").write_text("participant_id\tage\nsub-1\t30\nsub-2\t41\n")
    cohort, members, skipped = imported()
    assert members == [
        (patient, ("flair", "t1"), np.eye(3)[index].tolist())
        for index, patient in enumerate(("sub-1", "sub-1", "sub-2"))
    ]
    assert [member.labels["age"] for member in cohort.members] == [30, 30, 41] and len(skipped) == 3
    assert cohort.members[0].scan.header_settings == ({"tr_ms": 9000, "field_t": 3}, {})
    assert imported(series="T1w")[1][2] == ("sub-2", ("t1",), [0, 0, 1])


def test_a_folder_of_contrasts_is_one_examination_whatever_its_mask_is_called(write, imported):
    write("p1/T1", "p1/FLAIR", "p2/p2_t1", "p2/p2_flair", "p2/p2_swi")
    write("p1/tumour", "p2/W39_1998.09.19_Segm", marked=2)
    assert imported()[1:] == (
        [("p1", ("t1", "flair"), [0, 0, 1]), ("p2", ("t1", "flair"), [0, 0, 1])],
        ["p2/p2_swi.nii.gz"],
    )


def test_every_file_is_a_scan_or_is_listed(write, imported, nifti, tmp_path):
    write("Vogt", "knee_lesion", os.fsdecode(b"M\xfcller"), shape=(32, 32, 3))
    write("Vogt_mask", marked=0, shape=(32, 32, 3))
    folder = tmp_path / "in"
    (folder / "gone.nii").symlink_to(tmp_path / "nowhere")
    others = ["more.zip", "notes.txt", "sheet.csv"]
    for name in (*others, ".DS_Store"):
        (folder / name).write_text("text")
    _, members, skipped = imported()
    assert [patient for patient, *_ in members] == ["Müller", "Vogt", "knee_lesion"]
    assert skipped == ["gone.nii", *others]
    report = score_quality(folder, out=tmp_path / "quality.html")
    listed = [item.file.removeprefix(f"{folder}/") for item in (*report.scans, *report.unread)]
    scans = ["Müller.nii.gz", "Vogt.nii.gz", "knee_lesion.nii.gz"]
    assert listed == [*scans, "Vogt_mask.nii.gz", "gone.nii", *others]
    assert "it is a mask" in report.unread[0].error


def test_a_box_with_no_area_is_listed(tmp_path, imported, rng):
    write_fastmri(tmp_path / "in/file1.h5", fft2(rng.random((2, 8, 8))), (8, 8))
    (tmp_path / "in/knee_file_list.csv").write_text("file1\n")
    header = "file,slice,study_level,x,y,width,height,label"
    (tmp_path / "in/knee.csv").write_text(f"{header}\nfile1,1,No,2,2,0,3,Mass\n")
    cohort, _, skipped = imported()
    assert (cohort.members[0].labels["mass"], skipped) == ([0, 1], ["knee.csv, row 2"])


def test_cmrxrecon_2025(tmp_path, rng):
    stored = np.zeros((3, 2, 4, 10, 16), [("real", "f4"), ("imag", "f4")])
    kspace = fft2(rng.random(stored.shape))
    stored["real"], stored["imag"] = kspace.real, kspace.imag
    with h5py.File(tmp_path / "lge_lax_2ch.mat", "w", userblock_size=512) as file:
        file["kspace"] = stored
    assert read_scan(tmp_path / "lge_lax_2ch.mat").kspace.shape == (2, 1, 3, 4, 16, 10)
