"""An import misreads no mask, splits no patient, leaks nothing and destroys nothing."""

import shutil

import numpy as np
import pytest

from scantrial import InputError, import_cohort, reconstruct, simulate, virtual_cohort


@pytest.fixture
def out(tmp_path):
    return tmp_path / "cohort"


@pytest.fixture
def with_mask(manifest, nifti, out):
    """Import one scan whose mask has these values on slices 1 and 3."""

    def run(first, second, dtype=np.float32):
        mask = np.zeros((20, 16, 4), dtype)
        mask[2:6, 3:6, 1], mask[10:14, 9:12, 3] = first, second
        nifti("soft.nii", mask)
        manifest.write_text("patient,image,mask\na,007.nii.gz,soft.nii\n")
        return import_cohort(manifest, out)

    return run


@pytest.mark.parametrize("value", [0.5, 0.3, 1 / 255, 0.9, 255])
def test_a_binary_mask_marks_its_lesions_whatever_its_value(with_mask, value):
    cohort = with_mask(value, value)
    assert cohort.members[0].labels["lesion"] == [0, 1, 0, 1]
    assert np.count_nonzero(cohort.segmentation(0)) == 24


def test_a_probability_map_is_cut_at_one_half(with_mask):
    lesion = np.array([[0.2], [0.9], [0.7], [0.4]])
    assert np.count_nonzero(with_mask(lesion, lesion).segmentation(0)) == 12


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (1 / 255, 2 / 255, "0.5 or less"),
        (1, 0.5, "0.5 or less"),
        (1, 1 / 255, "0.5 or less"),
        (np.linspace(0.01, 0.4, 12).reshape(4, 3), 0.3, "0.5 or less"),
        (-1, -1, "negative"),
        (1, -1, "negative"),
        (-0.2, -0.2, "negative"),
    ],
)
def test_a_mask_that_rounding_would_empty_is_refused(with_mask, first, second, cause):
    with pytest.raises(InputError, match=f"soft.nii.*{cause}"):
        with_mask(first, second)


@pytest.mark.parametrize(
    ("first", "second"),
    [("p7", "P7"), ("p007", "p7"), ("7", "7.0"), ("AB 12", "ab-12"), ("12-345", "12345")],
)
def test_two_spellings_of_an_id_never_make_two_patients(tmp_path, nifti, rng, out, first, second):
    for folder, patient in (("a", first), ("b", second)):
        (tmp_path / folder).mkdir()
        nifti(f"{folder}/{patient}.nii", rng.random((12, 10, 3)))
    cohort = import_cohort(tmp_path, out)
    assert (cohort.patients, len(cohort)) == ([first], 2)
    table = tmp_path / "table.csv"
    table.write_text(f"patient,image\n{first},a/{first}.nii\n{second},b/{second}.nii\n")
    with pytest.raises(InputError, match=r"row 3.*Spell one patient one way"):
        import_cohort(table, out)


def test_a_label_table_with_another_spelling_is_refused(manifest, out, tmp_path):
    (tmp_path / "more.csv").write_text("patient,cancer\n007,1\nX-09,0\n")
    with pytest.raises(InputError, match="row 3: 'X-09' is 'x9' elsewhere"):
        import_cohort(manifest, out, labels=tmp_path / "more.csv")


TARGETS = {
    "age": "61 47 80",
    "sex": "F M F",
    "tumour": "glioma meningioma glioma",
    "idh": "+ - -",
    "no_reflow": "0 1 0",
    "volume_mm3": "14379 7112 22000",
    "split": "train val test",
}
IDENTIFIERS = {
    "who": "Abara Brandt Chen",
    "family_name": "Abara Abara Chen",
    "nr": "17 230 41",
    "ref": "4839201 5521 77",
    "contact": "0171234 0171235 0171299",
    "born": "19650312 19710101 19800704",
    "seen_on": "2021-03-04 2021-03-04 2021-05-06",
    "plz": "10115 10115 80331",
    "remark": "call@home.org call@home.org none",
}


@pytest.fixture
def hospital_table(manifest):
    columns = {"patient": "a b c", "image": "007.nii.gz 008.nii.gz x9.nii.gz"}
    columns |= TARGETS | IDENTIFIERS
    rows = zip(*(cells.split() for cells in columns.values()), strict=True)
    manifest.write_text("\n".join(",".join(row) for row in (columns, *rows)))
    return manifest


def test_only_columns_that_are_plainly_targets_are_stored(hospital_table, out):
    cohort = import_cohort(hospital_table, out)
    assert list(cohort.targets) == list(TARGETS)
    (note,) = cohort.notes
    assert all(f"'{name}'" in note for name in IDENTIFIERS) and "--keep-column" in note


def test_a_column_is_stored_when_asked_for(hospital_table, out):
    cohort = import_cohort(hospital_table, out, keep_columns=["PLZ"])
    assert [member.labels["plz"] for member in cohort.members] == [10115, 10115, 80331]
    with pytest.raises(InputError, match="Did you mean 'born'"):
        import_cohort(hospital_table, out, keep_columns="borne")


def test_a_column_of_numbers_that_is_left_out_for_one_word_names_its_row(manifest, out):
    manifest.write_text(manifest.read_text().replace(",,B", ",about 50,B"))
    assert "'age' (row 3 is not a number)" in import_cohort(manifest, out).notes[0]


def test_comments_and_code_fences_are_no_rows_of_a_label_table(manifest, out, tmp_path):
    (tmp_path / "more.csv").write_text("```csv\npatient,slice,tear\n# checked\n007,1,1\n```\n")
    cohort = import_cohort(manifest, out, labels=tmp_path / "more.csv")
    assert cohort.members[0].labels["tear"] == [None, 1, None, None] and not cohort.skipped


def test_a_name_repeated_on_every_slice_is_no_category(manifest, out, tmp_path):
    names = {"007": "Abara", "008": "Brandt"}
    rows = [f"{p},{n},{names[p]},{'tear' if n else 'clear'}" for p in names for n in range(4)]
    (tmp_path / "slices.csv").write_text("\n".join(["patient,slice,who,finding", *rows]))
    targets = import_cohort(manifest, out, labels=tmp_path / "slices.csv").targets
    assert "finding" in targets and "who" not in targets


def test_a_cohort_holds_no_absolute_path(tmp_path, nifti, rng, out):
    folder = tmp_path / "Dr Abara's scans"
    (folder / "dicom").mkdir(parents=True)
    good = nifti(f"{folder.name}/good.nii", rng.random((12, 10, 3)))
    (folder / "cut.nii").write_bytes(good.read_bytes()[:500])
    (folder / "junk.h5").write_text("not HDF5")
    (folder / "empty.nii.gz").touch()
    names = ("good.nii", "cut.nii", "junk.h5", "empty.nii.gz", "dicom")
    rows = "".join(f"p{index},{folder / name}\n" for index, name in enumerate(names))
    (tmp_path / "table.csv").write_text(f"patient,image\n{rows}")
    cohort = import_cohort(tmp_path / "table.csv", out)
    assert all(name in item.reason for name, item in zip(names[1:], cohort.skipped, strict=True))
    for file in (*out.rglob("*.json"), out / "scans.csv"):
        assert "Abara" not in file.read_text() and tmp_path.name not in file.read_text()


@pytest.mark.parametrize("name", ["scans.csv", "cohort.json"])
def test_no_cohort_replaces_a_manifest_or_a_file_of_the_users(manifest, tmp_path, name):
    table = shutil.copy(manifest, tmp_path / name)
    with pytest.raises(InputError, match="this command's input"):
        import_cohort(table, tmp_path, force=True)
    with pytest.raises(InputError, match="not written by scantrial"):
        virtual_cohort(tmp_path, patients=1, matrix=16, slices=2, force=True)
    assert table.read_text() == manifest.read_text()


def test_a_users_own_scans_folder_survives_and_imports_again(tmp_path, nifti, rng):
    folder = tmp_path / "scans" / "p1"
    folder.mkdir(parents=True)
    files = [nifti("scans/p1/scan.nii", rng.random((12, 10, 3)))]
    for name in ("scan.json", ".partial-download"):
        files.append(folder / name)
        files[-1].write_text("{}")
    assert [len(import_cohort(tmp_path, tmp_path, force=True)) for _ in range(2)] == [1, 1]
    assert all(file.exists() for file in files)


def test_no_image_is_written_over_the_scan_or_mask_that_it_came_from(manifest, tmp_path):
    scan, mask, link = (tmp_path / f"{name}.nii.gz" for name in ("007", "008_mask", "link"))
    link.symlink_to(scan)
    before = scan.read_bytes(), mask.read_bytes()
    for command in (
        lambda: reconstruct(scan, out=scan, force=True),
        lambda: reconstruct(link, out=scan, force=True),
        lambda: simulate(scan, "64mT", scan, force=True),
        lambda: simulate(scan, "64mT", mask, mask=mask, force=True),
        lambda: simulate(scan, "64mT", tmp_path / "008.nii.gz", mask=mask, force=True),
    ):
        with pytest.raises(InputError, match="this command's input"):
            command()
    assert (scan.read_bytes(), mask.read_bytes()) == before
    with pytest.raises(InputError, match="two names"):
        reconstruct(scan, out=tmp_path / "a.npy", maps=tmp_path / "a.npy")
