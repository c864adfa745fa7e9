"""A copy of a scan is known for what it is, and another patient never passes for one."""

from pathlib import Path

import nibabel
import numpy as np
import pytest

from benchmarks.coil_arrays import with_simulated_coils
from scantrial import Cohort, Scan, Scanner, import_cohort, read_scan, simulate
from scantrial.data import signature
from scantrial.data.identity import identities, was_seen
from scantrial.data.signature import Signature
from scantrial.data.virtual import virtual_patient

STORED = Path(__file__).parents[1] / "stored"
LOW_FIELD = Scanner(snr=4, voxel_mm=(9, 9, 21))


def brain(seed, matrix=48):
    """Return an image and its mask, each (slices, rows, columns)."""
    rng = np.random.default_rng(seed)
    scan, mask = virtual_patient(rng, matrix=matrix, slices=8, diameter_mm=(30, 45))
    return scan.image()[:, 0, 0], mask[:, 0]


@pytest.fixture(scope="module")
def original():
    return brain(100)


@pytest.fixture
def save(nifti):
    return lambda name, volume: nifti(name, volume.transpose(1, 2, 0), np.diag([4.7, 4.7, 10.5, 1]))


def conflicts(tmp_path, rows):
    (tmp_path / "manifest.csv").write_text(rows)
    return import_cohort(tmp_path / "manifest.csv", tmp_path / "cohort").conflicts


EXPORTS = {
    "rescaled": lambda image: image * 1e-6,
    "eight bits": lambda image: np.uint8(image / image.max() * 255),
    "windowed": lambda image: image.clip(max=np.percentile(image, 99)),
    "trimmed": lambda image: image[3:6],
    "one slice": lambda image: image[4:5],
    "reversed": lambda image: image[::-1],
    "flipped": lambda image: image[:, :, ::-1],
    "transposed": lambda image: image.swapaxes(1, 2),
    "rotated and trimmed": lambda image: np.rot90(image, axes=(1, 2))[:0:-2],
    "doubled in size": lambda image: image.repeat(2, axis=1).repeat(2, axis=2),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_a_re_exported_scan_is_recognised_either_way_round(original, export):
    scan, copy = Scan.from_image(original[0]), Scan.from_image(EXPORTS[export](original[0]))
    assert was_seen(copy, identities(scan)) and was_seen(scan, identities(copy))


def test_raw_data_is_recognised_in_the_image_reconstructed_from_it():
    raw = with_simulated_coils(Scan.from_image(brain(1, matrix=144)[0]), 4)
    assert was_seen(Scan.from_image(raw.image()), identities(raw))


def test_virtual_patients_are_not_taken_for_each_other(cohort):
    everyone = [identities(member) for member in cohort.members]
    for index, member in enumerate(cohort.members):
        others = [name for names in everyone[:index] + everyone[index + 1 :] for name in names]
        assert was_seen(member, everyone[index]) and not was_seen(member, others)


def test_reordering_a_codes_words_equals_reorienting_its_slice(original):
    scan = Signature.of(Scan.from_image(original[0]))
    for image in signature.orientations(original[0]):
        reoriented = Signature.of(Scan.from_image(image))
        distances = signature.distances(reoriented.slices, scan.slices).diagonal(axis1=1, axis2=2)
        assert distances.max(axis=1).min() < 0.01


def test_a_signature_is_too_short_to_hold_a_picture(original):
    _, text = identities(Scan.from_image(np.tile(original[0], (20, 1, 1))))
    assert Signature.from_text(text).slices.nbytes == 48 * 32


def test_featureless_scans_match_only_themselves():
    flat, brighter = (Scan.from_image(np.full((3, 16, 16), level)) for level in (1.0, 2.0))
    assert identities(flat) == [flat.fingerprint()] and not was_seen(brighter, identities(flat))


def test_a_version_1_cohort_and_bare_fingerprints_know_simulated_copies(tmp_path):
    old = Cohort(STORED / "cohort")
    once = simulate(old, LOW_FIELD, tmp_path / "once")
    twice = simulate(once, Scanner(snr=2), tmp_path / "twice")
    seen = [member.scan.fingerprint for member in old.members[:3]]
    expected = [True] * 3 + [False] * 5
    for cohort in (old, once, twice):
        assert [was_seen(member, seen) for member in cohort.members] == expected
    assert was_seen(old.members[0], identities(twice.members[0]))
    assert was_seen(Scan.from_image(2 * old.scan(0).image()), identities(old.members[0]))


def test_a_version_2_cohort_opens_and_its_signatures_are_those_of_today():
    stored, old = Cohort(STORED / "cohort-2"), Cohort(STORED / "cohort")
    (member,) = stored.members
    assert stored.scan(0).fingerprint() == member.scan.fingerprint
    assert was_seen(Scan.from_image(stored.scan(0).image()), [member.scan.signature])
    assert was_seen(member, [old.members[0].scan.fingerprint])


@pytest.mark.parametrize("name", ["low.nii.gz", "low.npy"])
def test_a_simulated_file_says_which_scan_it_came_from(original, save, tmp_path, name):
    source = save("a.nii", original[0])
    simulated = simulate(source, LOW_FIELD, tmp_path / name)
    path = tmp_path / name
    pixels = np.load(path) if name.endswith("npy") else nibabel.load(path).get_fdata()
    assert pixels.sum() == pytest.approx(simulated.image().sum(), rel=1e-4)
    assert was_seen(read_scan(path), [read_scan(source).fingerprint()])
    assert conflicts(tmp_path, f"patient,image\na,a.nii\nb,{name}\n") == [
        "row 3 has the same scan as row 2, re-exported or simulated."
    ]


def test_a_copy_is_a_conflict_only_between_patients(original, save, tmp_path):
    save("a.nii", original[0])
    save("other.nii", brain(101)[0])
    np.save(tmp_path / "copy.npy", 3 * original[0][1:, ::-1])
    save("visit.nii", 2 * original[0])
    rows = "patient,image\na,a.nii\na,visit.nii\nb,other.nii\nc,copy.npy\n"
    assert conflicts(tmp_path, rows) == [
        "row 5 has the same scan as row 2, re-exported or simulated."
    ]


def test_a_copied_mask_is_a_conflict_but_a_blank_or_a_box_is_not(original, save, tmp_path, rng):
    mask = original[1]
    box = np.zeros_like(mask)
    box[2:4, 10:20, 10:20] = 1
    masks = [mask, 255 * mask[::-1, :, ::-1], 0 * mask, 0 * mask, box, box]
    for index, patient_mask in enumerate(masks):
        save(f"{index}.nii", rng.random(mask.shape))
        save(f"m{index}.nii", patient_mask)
    rows = "".join(f"p{index},{index}.nii,m{index}.nii\n" for index in range(len(masks)))
    assert conflicts(tmp_path, f"patient,image,mask\n{rows}") == [
        "row 3 has the same mask as row 2."
    ]


def test_small_masks_that_mirror_each_other_are_no_conflict(save, tmp_path, rng):
    mask = np.zeros((4, 32, 32))
    mask[:3, 15:17, 15:17] = mask[0, 3, 5] = 1
    for index, patient_mask in enumerate([mask, mask[:, ::-1], mask]):
        save(f"{index}.nii", rng.random(mask.shape))
        save(f"m{index}.nii", patient_mask)
    rows = "".join(f"p{index},{index}.nii,m{index}.nii\n" for index in range(3))
    assert conflicts(tmp_path, f"patient,image,mask\n{rows}") == [
        "row 4 has the same mask as row 2."
    ]


def test_a_real_scan_is_recognised_on_a_noisy_coarse_scanner_by_its_content(shared):
    first, second = (
        read_scan(shared / "lgg_flair" / f"TCGA_CS_{number}_flair.nii.gz")
        for number in (4941, 4942)
    )
    pixels = simulate(first, Scanner(snr=10, voxel_mm=(1.6, 1.6, 5))).image()
    copy = Scan.from_image(pixels)
    assert was_seen(copy, identities(first)) and not was_seen(copy, identities(second))
