from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import scantrial
from benchmarks.fastmri_files import fft2, write_fastmri
from scantrial import InputError, Scan, import_cohort
from scantrial.data.entries import Entry, Listing
from scantrial.data.labels import add_labels

EXAMPLES = Path(__file__).parents[3] / "examples"
QUICK = '\n[reader]\nkind = "image"\nbackbone = "resnet-small"\n[training]\nepochs = 1\n'
LABELS = {
    "knee": ("Meniscus Tear", "Ligament - ACL Low Grade sprain"),
    "brain": ("Enlarged ventricles", "Extra-axial mass"),
}


def write_fastmri_set(folder, anatomy, rng, files=22):
    """Mixed widths and coil counts. Slices 1 and 2 hold a finding near the top left corner."""
    rows = ["file,slice,study_level,x,y,width,height,label"]
    for number in range(files):
        name, width = f"file{number:07d}", (28, 30, 31)[number % 3]
        images = rng.uniform(0.9, 1.1, (4, (2, 5)[number % 2], 48, width))
        left = (width - 24) // 2
        for index, label in enumerate(LABELS[anatomy] if number % 4 else (), start=1):
            images[index, :, 12 + 3 : 12 + 7, left + 5 : left + 8] = 4
            rows += [f"{name},{index},No,5,17,3,4,{label} "] * 2
        path = folder / f"multicoil_{'val' if number > 13 else 'train'}" / f"{name}.h5"
        write_fastmri(path, 1e-4 * fft2(images), (24, 24), padding=1, patient=f"id{max(number, 1)}")
    rows += ["file0000001,0,Yes,,,,,artifact", "file0000001,3,No,5,5,0,0,Joint Effusion "]
    (folder / f"{anatomy}.csv").write_text("\n".join(rows))
    reviewed = ["Knee data", *(f"file{number:07d}" for number in range(files) if number != 4)]
    (folder / f"{anatomy}_file_list.csv").write_text("\n".join(reviewed))
    return folder


def run_example(name, cohort, tmp_path, before=""):
    study = tmp_path / "study.toml"
    example = (EXAMPLES / f"fastmri-{name}.toml").read_text().replace('reader = "image"', "")
    study.write_text(before + example + QUICK)
    return scantrial.run(study, cohort, tmp_path / "run")


def test_fastmri_plus_labels_boxes_splits_and_patients(tmp_path, rng):
    cohort = import_cohort(write_fastmri_set(tmp_path / "knee", "knee", rng, 6), tmp_path / "out")
    clear, torn, *_, unreviewed, _ = cohort.members
    assert torn.labels["meniscus_tear"] == [0, 1, 0, 0]
    assert torn.labels["acl_sprain"] == [0, 0, 1, 0]
    assert torn.labels["joint_effusion"] == [0, 0, 0, 1]
    assert (torn.labels["artifact"], clear.labels["artifact"]) == (1, 0)
    assert clear.labels["meniscus_tear"] == [0] * 4 and "meniscus_tear" not in unreviewed.labels
    assert (clear.patient, torn.patient, torn.visit) == ("file0000000", "file0000000", 1)
    assert torn.labels["split"] == "train"
    box_mask = cohort.outline(1, "meniscus_tear", 1)
    np.testing.assert_array_equal(box_mask, cohort.scan(1).image()[1, 0, 0] > 2.5e-4 * 5**0.5)
    assert torn.largest_lesions_mm2("meniscus_tear") == {1: 48}
    assert "id1" not in (cohort.folder / "cohort.json").read_text()


def test_without_the_file_list_a_scan_with_no_rows_is_unknown(tmp_path, rng):
    folder = write_fastmri_set(tmp_path / "knee", "knee", rng, 2)
    (folder / "knee_file_list.csv").unlink()
    cohort = import_cohort(folder, tmp_path / "out")
    assert "meniscus_tear" not in cohort.members[0].labels and "knee_file_list" in cohort.notes[0]


@pytest.mark.parametrize(("anatomy", "split"), [("knee", ""), ("brain", 'split = "split"\n')])
def test_the_fastmri_examples_run_from_a_download(tmp_path, rng, anatomy, split):
    folder = write_fastmri_set(tmp_path / anatomy, anatomy, rng)
    cohort = import_cohort(folder, tmp_path / "cohort", labels=folder / f"{anatomy}.csv")
    run = run_example(anatomy, cohort, tmp_path, split)
    rows = pd.read_csv(run.predictions)
    assert rows["patient"].nunique() == (8 if split else 20)
    assert run.results.cost["full"].lines == 28
    assert any("mixes fitted to each full scan" in limit for limit in run.results.limits)
    # A raw file goes through the same emulated coil as the cohort's copy did.
    arm = list(run.results.arms)[1]
    patient_rows = rows[(rows["arm"] == arm) & (rows["patient"] == "file0000015")]
    model = run.folder / "models" / arm / ("" if split else f"folds/{patient_rows['fold'].iloc[0]}")
    predictions = scantrial.predict(model, folder / "multicoil_val" / "file0000015.h5")
    np.testing.assert_allclose(predictions["score"], patient_rows["score"], atol=1e-6)
    lines = scantrial.Model.load(model).card.protocol.masks[0]
    short = Scan.from_kspace(cohort.scan(0).kspace * np.isin(np.arange(28) - 14, lines))
    with pytest.raises(InputError, match="2 coils and the model was trained for 1"):
        scantrial.Model.load(model).predict(short)


def test_the_prostate_example_keeps_the_official_split(tmp_path, rng):
    rows = [",fastmri_pt_id,slice,PIRADS,fastmri_rawfile,data_split,folder"]
    (tmp_path / "t2").mkdir()
    for number, split in enumerate(["training"] * 4 + ["validation"] * 2 + ["test"] * 3):
        name, kspace = f"file_prostate_AXT2_{number:03d}.h5", fft2(rng.random((3, 2, 24, 17)))
        with h5py.File(tmp_path / "t2" / name, "w") as file:
            file["kspace"] = [kspace * (np.arange(17) % 2 == n % 2) for n in range(3)]
            file["calibration_data"] = kspace[..., 4:13]
        rows += [
            f"0,{number},{n},{score},{name},{split},x" for n, score in ((1, 2), (2, 1), (3, 3))
        ]
    (tmp_path / "t2" / "t2_slice_level_labels.csv").write_text("\n".join(rows))
    cohort = import_cohort(tmp_path / "t2", tmp_path / "cohort")
    assert cohort.members[0].labels["significant_cancer"] == [0, 0, 1]
    tested = pd.read_csv(run_example("prostate", cohort, tmp_path).predictions)["patient"]
    assert set(tested) == {f"file_prostate_AXT2_00{number}" for number in (6, 7, 8)}


def label_entries(table, names):
    listing = Listing([Entry(name, name, name, None, name=name) for name in names])
    return add_labels(table, listing), listing.entries


def count_positives(entries, target):
    labelled = [entry for entry in entries if entry.slice_labels]
    return sum(sum(entry.slice_labels[target].values.values()) for entry in labelled)


def test_the_real_label_tables_give_the_published_counts(shared):
    expected = {
        "knee": {
            "meniscus_tear": 4858,
            "ligament_acl_high_grade_sprain": 674,
            "ligament_acl_low_grade_sprain": 765,
        },
        "brain": {"enlarged_ventricles": 274, "any_mass": 330},
    }
    for anatomy, counts in expected.items():
        table = shared / "fastmri_labels" / "fastmri_plus" / f"{anatomy}.csv"
        listed = table.with_name(f"{anatomy}_file_list.csv").read_text().split()
        names = {name for name in listed if name.startswith("file")}
        reviewed, entries = label_entries(table, [*names, "unlisted"])
        assert reviewed == len(names) > 1000 and not entries[-1].slice_labels
        assert {target: count_positives(entries, target) for target in counts} == counts
    table = shared / "fastmri_labels" / "prostate" / "t2_slice_level_labels.csv"
    names = {name.removesuffix(".h5") for name in pd.read_csv(table)["fastmri_rawfile"]}
    patients, entries = label_entries(table, names)
    slices = sum(len(entry.slice_labels["pirads"].values) for entry in entries)
    assert (patients, slices, count_positives(entries, "significant_cancer")) == (312, 9508, 503)


@pytest.mark.parametrize(
    ("case", "endings", "patient"),
    [
        ("BraTS20_Training_001", "_t1 _t1ce _t2 _flair _seg", "BraTS20_Training_001"),
        ("BraTS-GLI-00002-001", "-t1n -t1c -t2w -t2f -seg", "BraTS-GLI-00002"),
    ],
)
def test_brats(tmp_path, nifti, case, endings, patient):
    (tmp_path / "BraTS_TrainingData" / case).mkdir(parents=True)
    tumour = np.zeros((12, 10, 3), np.int16)
    tumour[2:4, 6:9, 1] = 4
    for level, ending in enumerate(endings.split(), start=1):
        nifti(f"BraTS_TrainingData/{case}/{case}{ending}.nii.gz", tumour * level + (level < 5))
    cohort = import_cohort(tmp_path / "BraTS_TrainingData", tmp_path / "cohort")
    (member,), scan = cohort.members, cohort.scan(0)
    assert (member.patient, member.labels) == (patient, {"split": "train", "lesion": [0, 1, 0]})
    assert scan.contrasts == ("t1", "t1ce", "t2", "flair")
    inside = scan.image()[1, :, 0][:, cohort.outline(0, "lesion", 1)]
    np.testing.assert_allclose(inside.mean(axis=1), [5, 9, 13, 17], rtol=1e-5)


def test_acdc_in_its_own_layout(shared, tmp_path):
    cohort = import_cohort(shared / "acdc_ed_es" / "original_layout", tmp_path)
    (member,), scan = cohort.members, cohort.scan(0)
    known = pd.read_csv(shared / "acdc_ed_es" / "participants.csv", index_col=0).loc["patient090"]
    assert (member.patient, member.labels["group"]) == ("patient090", "RV")
    for name in ("lv_edv_ml", "lv_esv_ml", "lv_ef_percent", "height_cm"):
        assert member.labels[name] == pytest.approx(known[name], abs=0.06)
    assert scan.voxel_mm == pytest.approx((1.78571, 1.78571, 10))
    segmentation, image = cohort.segmentation(0), scan.image()[:, 0]
    assert np.flatnonzero(segmentation.max(axis=(0, 2, 3)) >= 0).tolist() == [3, 10]
    blood, muscle = image[segmentation == 3], image[segmentation == 2]
    assert blood.mean() > 1.5 * muscle.mean()


def test_a_plain_folder_pairs_masks_takes_labels_and_says_what_it_assumed(manifest, tmp_path):
    manifest.unlink()
    (tmp_path / "labels.csv").write_text("File;Grade\n007.nii.gz;2\nx9;3\n")
    cohort = import_cohort(tmp_path, tmp_path / "cohort")
    assert [(m.patient, m.labels.get("grade"), m.labels["lesion"][1]) for m in cohort.members] == [
        ("007", 2, 1),
        ("008", None, 1),
        ("x9", 3, 1),
    ]
    assert "told apart by their paths" in cohort.notes[0]
    assert len(import_cohort(tmp_path, tmp_path / "cohort")) == 3  # not its own output too


@pytest.mark.parametrize(
    "names",
    [
        ["2022061003_T201.h5", "2022061003_T202.h5", "2022061004_FLAIR01.h5"],
        ["sub-01/ses-1/a.h5", "sub-01/ses-2/a.h5", "sub-02/a.h5"],
    ],
)
def test_repeat_scans_are_one_patient_where_their_paths_say_so(tmp_path, rng, names):
    for name in names:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(tmp_path / "in" / name, "w") as file:
            file["kspace"] = fft2(rng.random((2, 4, 8, 8)))
    cohort = import_cohort(tmp_path / "in", tmp_path / "cohort")
    assert [member.visit for member in cohort.members] == [0, 1, 0] and not cohort.notes
