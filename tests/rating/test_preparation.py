import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import scantrial
from scantrial import InputError
from scantrial.physics.noise import tissue_level
from scantrial.rating.questionnaire import Questionnaire, open_stack, picture_path
from scantrial.rating.reader_study.display import draw_stack, frame_alike
from scantrial.rating.reader_study.key import UnblindingKey
from scantrial.rating.reader_study.preparation import prepare_rating
from scantrial.rating.reader_study.slices import ArmVolume

STORED = Path(__file__).parents[1] / "stored"
DIRECTIONS = dict(zip("RASLPI", [*np.eye(3), *-np.eye(3)], strict=True))


def pictures(folder):
    """By patient, arm and level, in the questionnaire's order."""
    origins, by_origin = UnblindingKey.read(folder).origins, {}
    for item in Questionnaire.read(folder).items:
        origin = origins[item.id]
        with Image.open(picture_path(folder, item.pictures[0])) as image:
            by_origin[origin.patient, origin.arm, origin.level] = np.asarray(image)
    return by_origin


def test_unlike_scanners_show_the_same_anatomy_at_one_size_place_and_brightness(
    head, table, tmp_path
):
    fine = head("a.nii", matrix=(80, 96), pixel_mm=2, slices=12, gain=900)
    coarse = head("b.nii", matrix=(64, 64), shift_mm=32, noise=0.02, down=True)
    study = prepare_rating(
        table(("p", "a", fine), ("p", "b", coarse)), out=tmp_path / "s", slices=4
    )
    shown, mm = pictures(study.folder), study.fov_mm / study.pixels
    for (_, _, level), picture in shown.items():
        disc = ndimage.binary_fill_holes(picture > 57)
        centre = np.array(ndimage.center_of_mass(disc))
        dot = np.array(ndimage.center_of_mass(disc & (picture <= 57)))
        assert disc.sum() * mm**2 == pytest.approx(np.pi * 60**2, rel=0.04)
        np.testing.assert_allclose(centre * mm, study.fov_mm / 2, atol=2)
        # The patient's right is on the picture's left.
        np.testing.assert_allclose((dot - centre) * mm, (0, 30 - 20 * level), atol=2)
        assert np.median(picture[disc]) == pytest.approx(255 / 2.25, abs=5)
    assert not shown["p", "b", 0][:, :40].any(), "noise fills what the other arm does not cover"
    slices = {(o.arm, o.level): o.slice for o in UnblindingKey.read(study.folder).origins.values()}
    assert [slices[arm, level] for arm in "ab" for level in range(4)] == [1, 4, 7, 10, 3, 2, 1, 0]
    # Neighbours are paired too, so neither their number nor their spacing tells the arm.
    key = UnblindingKey.read(study.folder)
    stacks = {(o.arm, o.level): key.placements[item].slices for item, o in key.origins.items()}
    assert (stacks["a", 0], stacks["b", 0]) == ([1, 4, 7], [3, 2, 1])


def test_a_bright_lesion_does_not_move_or_darken_its_arm(nifti, table, tmp_path):
    plain = np.zeros((64, 64, 2), np.float32)
    plain[12:52, 12:52] = 1
    bright = plain.copy()
    bright[14:24, 14:24] = 10
    rows = [("p", arm, nifti(f"{arm}.nii", v).name) for arm, v in {"a": plain, "b": bright}.items()]
    shown = pictures(prepare_rating(table(*rows), out=tmp_path / "s").folder)
    a, b = (ndimage.center_of_mass(shown["p", arm, 0] > 12) for arm in "ab")
    np.testing.assert_allclose(a, b, atol=3)
    assert shown["p", "a", 0][300, 300] == shown["p", "b", 0][300, 300] > 100
    # The lesion is white at first, and a wider window still finds its true brightness.
    stacks = [open_stack(tmp_path / "s", i.stack) for i in Questionnaire.read(tmp_path / "s").items]
    ratios = {round(np.percentile(stack, 99) / stack[0, 300, 300]) for stack in stacks}
    assert ratios == {1, 10}


@pytest.mark.parametrize("codes", ["PLS", "RPS", "ARI", "LAS", "ILA", "RIP", "AIL"])
def test_a_scan_is_upright_however_it_is_stored_and_marks_lead_back_to_it(codes):
    """The spot lies to the patient's left, front and top."""
    affine = np.eye(4)
    affine[:3, :3] = np.transpose([DIRECTIONS[code] for code in codes]) * (3, 2, 5)
    affine[:3, 3] = -affine[:3, :3] @ (15, 22, 2)
    voxel = np.rint(np.linalg.solve(affine, (-6, 6, 6, 1))[:3]).astype(int)
    image = np.pad(np.ones((5, 27, 41), np.float32), [(0, 0), (2, 2), (2, 2)])
    image[voxel[2], voxel[0], voxel[1]] = 9
    volume = ArmVolume.on_grid_of("", image, scantrial.Scan.from_image(image, affine))
    (framing,) = frame_alike([volume], np.array([[2]]))
    stack, to_scan = draw_stack(volume.image, framing, fov_mm=120, pixels=360)
    spot = np.add(ndimage.center_of_mass(stack[voxel[2]] > stack.max() / 2), 0.5)
    sides = {"S": "ALPR", "I": "ALPR", "A": "SLIR", "P": "SLIR", "L": "SPIA"}[codes[2]]
    assert framing.sides == sides
    np.testing.assert_allclose((spot - 180) / 3, (-6, 6 if sides[1] == "L" else -6), atol=0.3)
    np.testing.assert_allclose(to_scan @ (*spot, 1), voxel[:2], atol=0.1)


def test_sides_are_marked_only_if_every_arm_of_the_patient_says_how_it_lies(head, table, tmp_path):
    np.save(tmp_path / "bare.npy", np.pad(np.ones((4, 20, 20)), [(0, 0), (9, 9), (9, 9)]))
    rows = [("p", "a", head("a.nii")), ("p", "b", "a.nii"), ("q", "a", "a.nii")]
    folder = prepare_rating(table(*rows, ("q", "b", "bare.npy")), out=tmp_path / "s").folder
    origins = UnblindingKey.read(folder).origins
    sides = {(origins[item.id].patient, item.sides) for item in Questionnaire.read(folder).items}
    assert sides == {("p", "ALPR"), ("q", None)}


def test_the_seed_decides_the_pictures_and_the_order_of_rows_does_not(head, table, tmp_path):
    rows = [(p, arm, head(f"{p}{arm}.nii", slices=20, noise=0.02)) for p in "pqr" for arm in "ab"]

    def drawn(name, rows, seed):
        study = prepare_rating(table(*rows), out=tmp_path / name, seed=seed, patients=2)
        return [(origin, picture.tobytes()) for origin, picture in pictures(study.folder).items()]

    assert drawn("1", rows, 0) == drawn("2", rows[::-1], 0) != drawn("3", rows, 1)


def test_slices_without_anatomy_are_not_shown(nifti, table, tmp_path, rng):
    volume = rng.rayleigh(0.05, (40, 40, 9)).astype(np.float32)
    volume[10:30, 10:30, 3:5] += 1
    study = prepare_rating(table(("p", "a", nifti("a.nii", volume).name)), out=tmp_path / "s")
    assert {origin.slice for origin in UnblindingKey.read(study.folder).origins.values()} == {3, 4}
    assert study.notes == ["Fewer than 3 slices hold anatomy in every arm: p."]
    assert UnblindingKey.read(study.folder).notes[0].endswith("in every arm: 1 of 1 patients.")


def test_doubtful_pairs_are_noted(head, nifti, table, tmp_path):
    block = np.pad(np.ones((20, 20, 4), np.float32), [(10, 10), (10, 10), (0, 0)])
    np.save(tmp_path / "bare.npy", block.T)
    rows = [(patient, "a", head("a.nii")) for patient in ("bare", "thin", "alone")]
    rows += [("bare", "b", "bare.npy"), ("thin", "b", nifti("thin.nii", block).name)]
    notes = sorted(prepare_rating(table(*rows), out=tmp_path / "s").notes)
    assert [(note[:16], note.split()[-1]) for note in notes] == [
        ("A scan has no vo", "bare."),
        ("Not in every arm", "alone."),
        ("The arms' stacks", "thin."),
    ]


def test_a_runs_arms_stand_beside_a_tables(head, table, tmp_path):
    run, cohort = shutil.copytree(STORED / "run", tmp_path / "run"), STORED / "cohort"
    for arm in (run / "models").iterdir():
        shutil.copytree(arm / "folds" / "0", arm, dirs_exist_ok=True)
    options = {"run": run, "cohort": cohort, "out": tmp_path / "s", "patients": 1, "slices": 1}
    with pytest.raises(InputError, match="Did you mean 'short'"):
        prepare_rating(arms=["shrot"], **options)
    with pytest.raises(InputError, match="the run also has an arm 'Full'"):
        prepare_rating(table(("p", "Full", head("a.nii"))), **options)
    both = prepare_rating(table(("virtual-0003", "real", "a.nii")), **options)
    assert (both.patients, both.arms) == (1, {"full": 1, "short": 1, "real": 1})

    shown = pictures(prepare_rating(force=True, **options).folder)
    members = scantrial.Cohort(cohort)
    for origin in UnblindingKey.read(tmp_path / "s").origins.values():
        scan = members.scan(members.patients.index(origin.patient))
        expected = scantrial.Run(run).model(origin.arm).image(scan)[origin.slice]
        picture = shown[origin.patient, origin.arm, 0]
        zoom = np.divide(picture.shape, expected.shape)
        expected = ndimage.zoom(expected, zoom, grid_mode=True, mode="nearest")
        expected = expected.clip(max=2.25 * tissue_level(expected))
        assert np.corrcoef(picture.ravel(), expected.ravel())[0, 1] > 0.995


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("p", "b", "gone.nii"), r"scans.csv: row 3: the image 'gone.nii' does not exist"),
        (("7", "b", "a.nii"), r"row 3.*differs only in its zeros"),
        (("007", "A", "a.nii"), r"row 3.*has this patient in this arm"),
        (("q", "", "a.nii"), r"row 3: 'arm' is empty"),
        (("007", "b", "scans.csv"), r"scans.csv: its format is not known"),
        (("007", "b", "blank.nii"), r"blank.nii is blank"),
        (("007", "b", "side.nii"), r"side.nii has sagittal slices and .*a.nii has axial"),
    ],
)
def test_a_bad_row_is_named(row, message, head, nifti, table, tmp_path):
    nifti("blank.nii", np.zeros((20, 20, 4), np.float32))
    nifti("side.nii", np.ones((4, 20, 20), np.float32), np.diag([5, 1, 1, 1]))
    with pytest.raises(InputError, match=message):
        prepare_rating(table(("007", "a", head("a.nii")), row), out=tmp_path / "s")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give a table"),
        ({"run": "run"}, "--run and --cohort go together"),
        ({"table": "t.csv", "slices": 0}, "1 or more"),
        ({"table": "t.csv", "arms": ["a"]}, "--arm chooses among a run's arms"),
    ],
)
def test_bad_options_write_nothing(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        prepare_rating(out=tmp_path / "s", **options)
    assert not (tmp_path / "s").exists()


def test_a_study_is_replaced_only_by_force_and_never_once_answered(prepared, rate, tmp_path):
    folder, scans = prepared(), tmp_path / "scans.csv"
    (folder / "pictures" / "mine.png").touch()
    with pytest.raises(InputError, match="--force"):
        prepare_rating(scans, out=folder)
    prepare_rating(scans, out=folder, slices=1, force=True)
    assert len(list((folder / "pictures").iterdir())) == 2 * 4 + 1
    rate(folder, "r1", lambda _: [1])
    with pytest.raises(InputError, match="holds raters' answers"):
        prepare_rating(scans, out=folder, force=True)


def test_real_pairs_with_nominal_headers_line_up(shared, table, tmp_path):
    files = {arm: shared / "ulf_paired" / f"fig7b_{arm}_flair.nii.gz" for arm in ("3T", "55mT")}
    rows = [("p", arm, str(file)) for arm, file in files.items()]
    study = prepare_rating(table(*rows), out=tmp_path / "s")
    shown = pictures(study.folder)

    def lesion(picture):
        patches, _ = ndimage.label(ndimage.binary_opening(picture > 140, iterations=4))
        return np.argwhere(patches == 1 + np.bincount(patches.ravel())[1:].argmax()).mean(axis=0)

    high, low = (lesion(shown["p", arm, 1]) for arm in files)
    assert np.hypot(*(high - low)) * study.fov_mm / study.pixels < 10
