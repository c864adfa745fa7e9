import mmap
import shutil

import numpy as np
import pytest

from scantrial import Cohort, InputError, Scan, import_cohort, inspect, read_scan, run
from scantrial.data import store


@pytest.fixture
def out(tmp_path):
    return tmp_path / "cohort"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_manifest_gives_scans_slice_targets_and_patient_targets(manifest, out):
    cohort = import_cohort(manifest, out)
    assert cohort.patients == ["007", "008", "x9"]
    first = cohort.members[0]
    assert first.labels == {"age": 61.5, "site": "A", "relapse": 1, "lesion": [0, 1, 0, 0]}
    assert first.scan.lesion_areas_mm2 == [[], [18, 3], [], []]
    assert [member.labels["site"] for member in cohort.members] == ["A", "B", "A"]
    assert {name: (t.kind, t.level, t.known) for name, t in cohort.targets.items()} == {
        "age": ("number", "patient", 2),
        "site": ("class", "patient", 3),
        "relapse": ("binary", "patient", 3),
        "lesion": ("binary", "slice", 12),
    }
    np.testing.assert_array_equal(
        cohort.scan(0).kspace, read_scan(out.parent / "007.nii.gz").kspace
    )
    assert (inspect(out).slices, inspect(out).matrix) == (12, (16, 20))


def test_a_line_of_kspace_is_one_run_of_bytes_on_disk(cohort):
    line = cohort.scan(0).kspace[3, 0, 0, :, :, 7]
    assert line.flags.c_contiguous and not line.flags.owndata and not line.flags.writeable


def test_a_cohort_needs_neither_its_sources_nor_its_place(manifest, out, tmp_path_factory):
    expected = import_cohort(manifest.parent, out).scan(1).image()
    moved = shutil.move(out, tmp_path_factory.mktemp("elsewhere"))
    (manifest.parent / "008.nii.gz").unlink()
    np.testing.assert_array_equal(Cohort(moved).scan(1).image(), expected)


def test_no_mask_means_unknown_unless_the_row_says_healthy(manifest, out):
    manifest.write_text("patient,file,mask,lesion\na,007.nii.gz,,\nb,008.nii.gz,,0\n")
    labels = [member.labels["lesion"] for member in import_cohort(manifest, out).members]
    assert labels == [[None] * 4, [0] * 4]


def test_identifying_columns_are_not_stored(manifest, out):
    manifest.write_text("patient,image,Full name,PatientBirthDate,Record no.\na,007.nii.gz,x,y,z\n")
    assert import_cohort(manifest, out).targets == {}


def test_a_second_table_gives_slice_targets(manifest, out, tmp_path):
    (tmp_path / "slices.csv").write_text("patient,slice,tear\n007,0,1\n007,3,0\nX9,1,1\nz,0,1\n")
    cohort = import_cohort(manifest, out, labels=tmp_path / "slices.csv")
    tears = [member.labels["tear"] for member in cohort.members]
    assert tears == [[1, None, None, 0], [None] * 4, [None, 1, None, None]]
    assert [item.source for item in cohort.skipped] == ["slices.csv, row 5"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("007,4,1", "row 2.*count from 1"),
        ("7,0,1", "row 2: '7' is '007' elsewhere"),
        ("007,0,1\n007,0,0", "row 3 gives a slice a second"),
        ("007,0.5,1", "row 2.*whole number"),
    ],
)
def test_slice_labels_are_checked_against_the_scans(manifest, out, tmp_path, rows, message):
    (tmp_path / "slices.csv").write_text(f"patient,slice,tear\n{rows}\n")
    with pytest.raises(InputError, match=message):
        import_cohort(manifest, out, labels=tmp_path / "slices.csv")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("008,008.nii.gz", "008,008.nii.g", r"row 3: the image .* Did you mean '008.nii.gz'"),
        ("008,008", ",008", "row 3: 'patient' is empty"),
        ("008,008", "X9,008", "row 4.*Spell one patient one way"),
        ("008,008", "NA,008", "row 3: 'patient' is 'NA'"),
        ("relapse", "slice", "one row for each scan"),
        ("008,008.nii.gz", "008,~scans/a.nii", "does not exist"),
        ("image", "picture", "no column 'image' or 'file'"),
    ],
)
def test_a_mistake_in_the_manifest_stops_the_import_at_once(manifest, out, old, new, message):
    edit(manifest, old, new)
    with pytest.raises(InputError, match=message):
        import_cohort(manifest, out)
    assert not out.exists()


@pytest.mark.parametrize("length_bytes", [0, 20, 900])
def test_one_bad_scan_is_listed_and_the_rest_are_kept(manifest, out, length_bytes):
    bad = manifest.parent / "008.nii.gz"
    bad.write_bytes(bad.read_bytes()[:length_bytes])
    cohort = import_cohort(manifest, out)
    assert cohort.patients == ["007", "x9"]
    assert [(s.source, "008.nii.gz" in s.reason) for s in cohort.skipped] == [("row 3", True)]


@pytest.mark.parametrize(("what", "ending"), [("scan", ".nii.gz"), ("mask", "_mask.nii.gz")])
def test_no_study_runs_while_two_patients_share_a_file(manifest, out, study, what, ending):
    edit(manifest, f"x9{ending}", f"007{ending}")
    with pytest.raises(InputError, match=f"row 4 has the same {what} as row 2"):
        run(study, import_cohort(manifest, out), out.with_name("run"))


def test_a_patients_copy_of_their_own_scan_counts_once(manifest, out):
    shutil.copy(manifest.parent / "007.nii.gz", manifest.parent / "copy.nii.gz")
    manifest.write_text("patient,image\na,007.nii.gz\na,copy.nii.gz\n")
    assert [item.reason for item in import_cohort(manifest, out).skipped] == [
        "it is a copy of row 2."
    ]


def test_import_resumes_and_grows_but_drops_nothing_unasked(manifest, out):
    whole = manifest.read_text()
    manifest.write_text(whole[: whole.index("x9,")])
    import_cohort(manifest, out)
    written = {file: file.stat().st_mtime_ns for file in out.rglob("*.npy")}
    manifest.write_text(whole)
    assert len(import_cohort(manifest, out)) == 3
    assert written == {file: file.stat().st_mtime_ns for file in written}
    edit(manifest, "61.5", "16.5")
    with pytest.raises(InputError, match="--force"):
        import_cohort(manifest, out)
    assert Cohort(out).members[0].labels["age"] == 61.5
    assert import_cohort(manifest, out, force=True).members[0].labels["age"] == 16.5


def test_real_masks_give_the_published_slice_labels(shared, out, tmp_path):
    folder = shared / "lgg_flair"
    stem = folder / "TCGA_CS_4941"
    rows = f"patient,image,mask\nTCGA_CS_4941,{stem}_flair.nii.gz,{stem}_mask.nii.gz\n"
    (tmp_path / "one.csv").write_text(rows)
    member = import_cohort(tmp_path / "one.csv", out, labels=folder / "slices.csv").members[0]
    assert member.labels["lesion"] == member.labels["label"]
    pixels = [sum(areas) / 0.9375**2 for areas in member.scan.lesion_areas_mm2]
    assert pixels == pytest.approx(member.labels["lesion_pixels"], rel=0.01)


def test_a_mask_is_checked_against_its_row(manifest, out):
    edit(manifest, "relapse", "lesion")
    with pytest.raises(InputError, match="row 3 says lesion = 0, and its mask disagrees"):
        import_cohort(manifest, out)


def test_a_redrawn_mask_needs_force(manifest, out, nifti):
    import_cohort(manifest, out)
    nifti("007_mask.nii.gz", np.ones((20, 16, 4), np.uint8) * np.uint8([0, 1, 0, 0]))
    with pytest.raises(InputError, match="--force"):
        import_cohort(manifest, out)


def test_labels_follow_the_patient_and_not_a_file_of_that_name(manifest, out, tmp_path):
    manifest.write_text("patient,image\n008,007.nii.gz\n007,008.nii.gz\n007,x9.nii.gz\n")
    (tmp_path / "more.csv").write_text("patient,cancer\n007,1\n008,0\n")
    cohort = import_cohort(manifest, out, labels=tmp_path / "more.csv")
    assert [member.labels["cancer"] for member in cohort.members] == [0, 1, 1]


def test_slice_numbers_are_refused_for_a_volume_that_was_resliced(out, tmp_path, nifti, rng):
    nifti("a.nii", rng.random((12, 12, 10)), np.eye(4)[[2, 0, 1, 3]])
    (tmp_path / "labels.csv").write_text("patient,slice,tear\na,3,1\n")
    with pytest.raises(InputError, match="not the file's own"):
        import_cohort(tmp_path, out)


@pytest.mark.skipif(not hasattr(mmap.mmap, "madvise"), reason="this system takes no such advice")
def test_the_disk_is_asked_for_the_lines_that_will_be_read_and_little_else(tmp_path, monkeypatch):
    requests = []

    class Recording(mmap.mmap):
        def madvise(self, _, start, length):
            requests.append(self[start : start + length])

    kspace = np.random.default_rng(0).random((2, 1, 1, 4, 256, 64)).astype(np.complex64)
    stored = store.store_scan(tmp_path / "scan", Scan(kspace, np.ones(64, bool)), None)
    monkeypatch.setattr(mmap, "mmap", Recording)
    by_line = store.open_scan(tmp_path / "scan", stored).kspace[1, 0, 0].transpose(2, 0, 1)
    store.fetch_lines(by_line, np.array([3, 30, 31, 63]))
    fetched = [n for n in range(64) if any(by_line[n].tobytes() in request for request in requests)]
    assert {3, 30, 31, 63} <= set(fetched) and len(fetched) <= 8 and len(requests) == 3
