import shutil

import numpy as np
import pytest

from scantrial import Cohort, InputError, import_cohort, inspect, read_scan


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
    manifest.write_text("patient,image,Name,Date of birth\na,007.nii.gz,Secret,1950-01-02\n")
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
        ("image", "picture", "no column 'image' or 'file'"),
    ],
)
def test_a_mistake_in_the_manifest_stops_the_import_at_once(manifest, out, old, new, message):
    edit(manifest, old, new)
    with pytest.raises(InputError, match=message):
        import_cohort(manifest, out)
    assert not out.exists()


@pytest.mark.parametrize("keep", [0, 20, 900])
def test_one_bad_scan_is_listed_and_the_rest_are_kept(manifest, out, keep):
    bad = manifest.parent / "008.nii.gz"
    bad.write_bytes(bad.read_bytes()[:keep])
    cohort = import_cohort(manifest, out)
    assert cohort.patients == ["007", "x9"]
    assert [(s.source, "008.nii.gz" in s.reason) for s in cohort.skipped] == [("row 3", True)]


def test_one_scan_under_two_patients_cannot_leak_across_folds(manifest, out):
    shutil.copy(manifest.parent / "007.nii.gz", manifest.parent / "x9.nii.gz")
    cohort = import_cohort(manifest, out)
    assert cohort.patients == ["007", "008"]
    assert "same scan as row 2" in cohort.skipped[0].reason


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
