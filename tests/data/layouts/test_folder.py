import numpy as np
import pytest

from benchmarks.fastmri_files import fft2, write_fastmri
from scantrial import import_cohort


@pytest.fixture
def import_folder(tmp_path, nifti, rng):
    def run(names):
        for name in names.split():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            is_mask = any(word in name for word in ("mask", "roi", "labels"))
            volume = rng.random((12, 10, 3))
            nifti(f"{name}.nii.gz", np.uint8(volume > 0.5) if is_mask else volume)
        return import_cohort(tmp_path, tmp_path / "cohort")

    return run


@pytest.mark.parametrize(
    ("names", "patients", "has_masks"),
    [
        ("p1/flair p1/mask p2/flair p2/roi", "p1 p2", True),
        ("p1_flair p1_mask p10_flair p10_mask", "p10_flair p1_flair", True),
        ("imagesTr/c1_0000 imagesTr/c2_0000 labelsTr/c1 labelsTr/c2", "c1 c2", True),
        ("p1/p1_t1 p1/p1_flair p1/p1_mask", "p1", True),
        ("p1_t1 p1_flair p2", "p1_flair p1_t1 p2", False),
        ("train/1 train/2 val/1 val/2", "train/1 train/2 val/1 val/2", False),
        ("cases/P001/a controls/P001/a", "cases/P001 controls/P001", False),
    ],
)
def test_patients_and_masks_are_found_as_people_lay_them_out(
    import_folder, names, patients, has_masks
):
    cohort = import_folder(names)
    assert [member.patient for member in cohort.members] == patients.split()
    assert {member.scan.lesion is not None for member in cohort.members} == {has_masks}
    assert not cohort.skipped


def test_every_nearby_table_is_used_or_listed(import_folder, tmp_path):
    for folder, rows in {"train": "a,2", "val": "b,3", "old": "z,1"}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "labels.csv").write_text(f"patient,grade\n{rows}\n")
    cohort = import_folder("train/a val/b")
    assert [member.labels["grade"] for member in cohort.members] == [2, 3]
    assert [item.source for item in cohort.skipped] == ["labels.csv"]


def test_header_ids_decide_where_file_names_repeat(tmp_path, rng):
    for folder in ("multicoil_train", "singlecoil_train"):
        for number in range(3):
            kspace = fft2(rng.random((1, 8, 8)))
            write_fastmri(tmp_path / folder / f"f{number}.h5", kspace, (8, 8), patient=f"i{number}")
    cohort = import_cohort(tmp_path, tmp_path / "cohort")
    assert len(cohort.patients) == 3
    assert [member.visit for member in cohort.members] == [0, 0, 0, 1, 1, 1]
