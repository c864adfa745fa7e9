"""A hospital's export goes to a report as it comes."""

import json
import shutil

import numpy as np
import openpyxl
import pytest
from typer.testing import CliRunner

from scantrial import Cohort, InputError, import_cohort, list_series, run
from scantrial.cli import app
from scantrial.data.weighting import name_weighting
from tests.data.dicom_exports import (
    Stack,
    ball_in,
    circles,
    dice,
    examination,
    write_itk,
    write_rtstruct,
    write_seg,
    write_series,
)

PATIENTS = 8
FLAIR = {"RepetitionTime": 9000, "EchoTime": 120, "InversionTime": 2500}
T1 = {"RepetitionTime": 550, "EchoTime": 10}
STUDY = """
targets = ["lesion"]
reference = "full"
folds = 2
reader = { backbone = "resnet-small" }
training = { epochs = 1 }
arms.full = { sampling = "full", contrast = ["flair", "t1"] }
"""


def command(*arguments):
    """Run the command line in this process, which has imported torch already."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def centre_of(number):
    return np.array([25.0 - 7 * number, -30 + 6 * number, 12 - 3 * number])


def write_patient(root, number, rng):
    """Write a localiser, a T1, a FLAIR and a mask, each patient's in another way."""
    patient, centre = f"{48213 + number:07d}", centre_of(number)
    folder = root / f"ABARA_CHIDI_{patient}"
    visit = examination(patient, MagneticFieldStrength=1.5)
    side = (24, 28, 32)[number % 3]
    voxel_mm = (12, 168 / side, 168 / side)
    stack = Stack.of((7, side, side), voxel_mm, (3 * number, -4, number), reverse=number % 2)
    t1_stack = Stack.of((10, 24, 22), (11, 7, 7))
    scout = Stack.of((1, 16, 16))
    series = {
        "localizer": (scout, np.ones(scout.shape), {}),
        "t1_se_tra": (t1_stack, t1_stack.head(centre, rng, brightness=-250), T1),
        ("Ax T2 FLAIR", "t2_tirm_tra")[number % 2]: (stack, stack.head(centre, rng), FLAIR),
    }
    for index, (name, (grid, volume, timing)) in enumerate(series.items(), 1):
        tags = visit | timing | {"SeriesNumber": index, "SeriesDescription": name}
        images = write_series(folder / f"SE{index}", grid, volume, **tags)
    ball, fine = stack.ball(centre), Stack.of((30, 40, 40), (4, 4, 4))
    [
        lambda: write_seg(root / "reports/seg.dcm", images, {"tumour": ball}),
        lambda: write_rtstruct(folder / "RS", images[0], {"GTV": circles(stack, centre)}),
        lambda: write_itk(folder / "Segmentation.seg.nrrd", stack, ball, crop=True),
        lambda: write_itk(folder / "SE3/tumour.mha", fine, fine.ball(centre)),
        lambda: write_itk(root / f"masks/{patient}.nii.gz", stack, ball),
        lambda: write_itk(root / f"{patient}_flair-label.nrrd", stack, ball),
        lambda: write_itk(root / f"masks/{folder.name}/roi.mha", stack, ball, crop=True),
        lambda: None,
    ][number]()


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("export"), np.random.default_rng(0)
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("Cases")
    sheet.append(["Glioma audit"])
    sheet.append(["Patient", "Patient ID", "Age", "Lesion"])
    for number in range(PATIENTS):
        write_patient(root, number, rng)
        sheet.append(
            [f"Abara {'ABCDEFGH'[number]}", 48213 + number, 30 + 3 * number, int(number < 7)]
        )
    workbook.save(root / "audit.xlsx")
    (root / "ABARA_CHIDI_0048213/Abara letter.pdf").write_text("Dear colleague")
    return root


@pytest.fixture(scope="module")
def imported(export, tmp_path_factory):
    out = tmp_path_factory.mktemp("cohort")
    command("import", export, "--labels", export / "audit.xlsx", "--out", out)
    return Cohort(out)


def test_each_patient_is_one_scan_with_aligned_contrasts_mask_and_labels(imported):
    assert len(imported.patients) == len(imported) == PATIENTS
    for index, member in enumerate(imported.members):
        scan, number = imported.scan(index), int(member.labels["age"] - 30) // 3
        ball, (flair, t1) = ball_in(scan, centre_of(number)), scan.image()[:, :, 0].swapaxes(0, 1)
        assert scan.contrasts == ("flair", "t1")
        np.testing.assert_array_equal(flair > 600, ball)
        assert t1[ball].mean() < 0.5 * np.median(t1[(flair > 250) & ~ball])
        if number < 7:
            assert dice(imported.segmentation(index)[:, 0] > 0, ball) > (
                0.9 if number == 3 else 0.99
            )
        else:  # no mask, and the sheet says that there is no lesion
            assert member.labels["lesion"] == [0] * 7
        assert member.scan.header_settings == (
            {"tr_ms": 9000, "te_ms": 120, "ti_ms": 2500, "field_t": 1.5},
            {"tr_ms": 550, "te_ms": 10, "field_t": 1.5},
        )
    reasons = [item.reason for item in imported.skipped]
    assert reasons == [
        *["it is a localiser."] * PATIENTS,
        "it is in no format that scantrial reads.",
    ]


def test_the_export_reaches_a_report_and_no_identifier_does(imported, tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    run(tmp_path / "study.toml", imported, tmp_path / "run")
    assert "<html" in (tmp_path / "run/report.html").read_text()
    for file in (*imported.folder.rglob("*.*"), *(tmp_path / "run").glob("*.*")):
        if file.suffix in (".json", ".csv", ".html"):
            text = file.read_text().lower()
            assert not any(word in text for word in ("abara_", "abara ", "chidi", "004821")), file


def test_series_are_listed_and_pseudonyms_can_be_looked_up(export, imported):
    contents = json.loads(command("series", export, "--pseudonyms", "--json"))
    assert {
        kind["description"]: (kind["contrast"], kind["studies"]) for kind in contents["series"]
    } == {
        "localizer": ("localiser", 8),
        "t1_se_tra": ("t1", 8),
        "Ax T2 FLAIR": ("flair", 4),
        "t2_tirm_tra": ("flair", 4),
    }
    assert contents["pseudonyms"]["0048213"] == imported.members[0].patient


def test_series_are_chosen_by_contrast_or_description(export, tmp_path):
    cohort = import_cohort(export, tmp_path / "a", series=["T1", "tirm"])
    assert {(member.scan.contrasts, member.scan.shape[0]) for member in cohort.members} == {
        (("t1", "flair"), 10)
    }
    assert len(cohort) == sum("no flair series" in item.reason for item in cohort.skipped) == 4
    assert "audit.xlsx" in [item.source for item in cohort.skipped]
    with pytest.raises(InputError, match=r"no series matches 'dwi'\. There are: flair, t1"):
        import_cohort(export, tmp_path / "b", series="dwi")


@pytest.fixture
def add_series(tmp_path, rng):
    def write(folder, visit, description, number, stack=None, **tags):
        stack = stack or Stack.of((3, 12, 10))
        tags |= visit | {"SeriesDescription": description, "SeriesNumber": number}
        write_series(tmp_path / "in" / folder, stack, rng.uniform(1, 900, stack.shape), **tags)

    return write


def test_other_series_are_alternatives_and_other_studies_are_visits(add_series, tmp_path):
    late, early = examination(StudyDate="20240601"), examination(StudyDate="20230101")
    add_series("a", late, "FLAIR", 2)
    add_series("a", late, "FLAIR repeat", 5)
    add_series("a", late, "Sag T1", 3, Stack.of((3, 12, 10), degrees=(90, 0, 90)))
    add_series("b", early, "FLAIR", 7)
    add_series("c", examination(StudyDate="20250101"), "T1", 1)
    add_series("d", examination("MRN-2"), "FLAIR", 1)
    cohort = import_cohort(tmp_path / "in", tmp_path / "cohort")
    assert [(member.visit, member.source.split(", ", 1)[1]) for member in cohort.members] == [
        (0, "b, series 7"),
        (1, "a, series 5"),
        (0, "d, series 1"),
    ]
    assert len(cohort.skipped) == 3 and list_series(tmp_path / "in").pseudonyms is None
    (tmp_path / "slices.csv").write_text("patient_id,scan,slice,tear\nMRN-00417,1,0,1\n")
    with pytest.raises(InputError, match="whose slices the table counts"):
        import_cohort(tmp_path / "in", tmp_path / "cohort", labels=tmp_path / "slices.csv")


def test_a_cine_with_a_series_for_each_slice_is_one_stack(tmp_path, rng):
    visit, stack = examination(), Stack.of((3, 12, 10))
    for frame in range(2):
        volume = rng.uniform(1, 900, stack.shape)
        for index, image in enumerate(write_series(tmp_path / "x", stack, volume, **visit)):
            image.SeriesInstanceUID, image.SeriesNumber = f"1.2.{index}", index + 1
            image.InstanceNumber, image.TriggerTime = frame + 1, 400 * frame
            image.save_as(tmp_path / f"{index}-{frame}.dcm", enforce_file_format=True)
    shutil.rmtree(tmp_path / "x")
    (member,) = import_cohort(tmp_path, tmp_path / "cohort").members
    assert member.scan.shape[:3] == (3, 1, 2)


def test_a_folder_in_the_name_of_a_patient_with_no_id_is_not_stored(add_series, tmp_path):
    add_series("Abara", examination(""), "FLAIR", 1)
    (tmp_path / "in/labels.csv").write_text("patient,grade\nAbara,3\n")
    cohort = import_cohort(tmp_path / "in", tmp_path / "cohort")
    assert cohort.members[0].labels == {"grade": 3}
    assert "Abara" not in (cohort.folder / "cohort.json").read_text()


def test_the_key_to_a_pseudonym_is_not_stored_as_a_folders_name(add_series, tmp_path):
    visit = examination()
    add_series(visit["StudyInstanceUID"], visit, "FLAIR", 1)
    cohort = import_cohort(tmp_path / "in", tmp_path / "cohort")
    assert visit["StudyInstanceUID"][-12:] not in (cohort.folder / "cohort.json").read_text()


def test_a_damaged_file_in_a_flat_export_costs_only_its_series(add_series, tmp_path):
    for number in (1, 2, 3):
        add_series(".", examination(f"MRN-{number}"), "FLAIR", number)
    (tmp_path / "in/IM3_003").write_bytes((tmp_path / "in/IM3_003").read_bytes()[:140])
    cohort = import_cohort(tmp_path / "in", tmp_path / "cohort")
    assert len(cohort) == 2 and "IM3_003 is damaged" in cohort.skipped[0].reason


@pytest.mark.parametrize(
    ("description", "weighting"),
    {
        "t2_tse_dark-fluid_tra": "flair",
        "Ax T1 FLAIR": "t1",
        "AX T1 +C": "t1ce",
        "t1_mprage_sag_KM": "t1ce",
        "T1 pre-contrast": "t1",
        "T1W_3D_TFE post Gd": "t1ce",
        "Ax T2* GRE": "t2star",
        "ep2d_diff_3scan_trace_ADC": "adc",
        "3-Plane Loc": "localiser",
        "t2_tse_tra_local": "t2",
        "research 7": "",
    }.items(),
)
def test_a_description_names_its_contrast(description, weighting):
    assert name_weighting(description, {}) == weighting
