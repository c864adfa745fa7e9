import json

import nibabel
import numpy as np
import pytest
from playwright.sync_api import expect
from scipy import ndimage

import scantrial
from scantrial import InputError
from scantrial.data.identity import was_seen
from scantrial.data.orientation import Reorientation
from scantrial.data.virtual import virtual_patient
from scantrial.report.scanner_page import PAGE_MARK
from scantrial.scanner_fit.pairs import PairFiles, list_pairs, read_pair

PIXEL_MM = 224 / 144


def brain(seed, slices=3):
    """(x, y, z), with white matter at about 1."""
    scan = virtual_patient(np.random.default_rng(seed), matrix=144, slices=12)[0]
    images = scan.image()[:, 0, 0]
    images = images / np.median(images[np.asarray(scan.tissues["white"]) > 0.9])
    return images[6 - slices // 2 :][:slices].T.astype(np.float32)


def write_pairs(folder, degrade, patients=2, slices=3):
    affine, rows = np.diag([-PIXEL_MM, -PIXEL_MM, 7, 1]), ["patient,high_field,low_field"]
    for number in range(patients):
        high = brain(number, slices)
        for name, volume in (("high", high), ("low", 37 * degrade(high))):
            nibabel.save(
                nibabel.Nifti1Image(volume.astype("f4"), affine), folder / f"{name}{number}.nii"
            )
        rows.append(f"p{number},high{number}.nii,low{number}.nii")
    (folder / "pairs.csv").write_text("\n".join(rows))
    return folder / "pairs.csv"


def noise_of(scanner, path):
    """The SD of the noise that it adds within the brain, over the brain's level."""
    first, second = (scantrial.simulate(path, scanner, seed=n).image() for n in (0, 1))
    middle = (..., slice(50, 94), slice(50, 94))
    return (first - second)[middle].std() / np.sqrt(2)


@pytest.mark.parametrize(
    ("kind", "blur_mm", "sd", "smooth", "shift"),
    [
        ("empirical", 2.5, 0.08, 0, 0),
        ("empirical", 1.6, 0.05, 0.7, 4),
        ("physical", 2.5, 0.08, 0, 4),
    ],
)
def test_blur_and_total_noise_are_recovered_within_a_tenth(
    kind, blur_mm, sd, smooth, shift, tmp_path, rng
):
    def degrade(high):
        noise = ndimage.gaussian_filter(rng.standard_normal(high.shape), (smooth, smooth, 0))
        soft = ndimage.gaussian_filter(high, (blur_mm / PIXEL_MM, blur_mm / PIXEL_MM, 0))
        moved = ndimage.rotate(np.roll(soft, shift, 0), shift, reshape=False)
        return np.abs(moved + sd * noise / noise.std())

    fit = scantrial.fit_scanner(write_pairs(tmp_path, degrade), kind=kind)
    assert fit.scanner.blur_mm[0] == pytest.approx(blur_mm, rel=0.1)
    assert noise_of(fit.scanner, tmp_path / "high0.nii") == pytest.approx(sd, rel=0.1)
    assert [fit.verdict, *(pair.verdict for pair in fit.pairs)] == 3 * ["good"]
    assert fit.scanner.contrast[2:6] == pytest.approx((0.5, 0.75, 1, 1.25), abs=0.08)


def test_a_loss_of_contrast_and_a_shift_across_slices_are_found_in_a_volume(tmp_path, rng, cli):
    def degrade(high):
        flatter = np.minimum(high, 1 + 0.3 * (high - 1))
        moved = ndimage.shift(
            ndimage.gaussian_filter(flatter, (1, 1, 0)), (3, -2, 1), mode="nearest"
        )
        return np.abs(moved + rng.normal(0, 0.04, high.shape))

    pairs = write_pairs(tmp_path, degrade, patients=1, slices=10)
    printed = json.loads(
        cli("scanner", "fit", pairs, "--out", tmp_path / "s.toml", "--json").stdout
    )
    curve = printed["scanner"]["contrast"]
    assert (curve[6] - curve[4]) / 0.5 < 0.6 < (curve[4] - curve[2]) / 0.5
    assert printed["agreement"]["correlation"] > max(
        printed["agreement"]["correlation_of_blur"], 0.9
    )
    assert (printed["verdict"], printed["saved"]) == ("doubtful", True)
    assert "judged doubtful" in (tmp_path / "s.toml").read_text()
    assert "That flatters the fit" in (tmp_path / "s.html").read_text()
    cli(
        "simulate",
        tmp_path / "high0.nii",
        "--scanner",
        tmp_path / "s.toml",
        "--out",
        tmp_path / "x.nii.gz",
    )
    assert nibabel.load(tmp_path / "x.nii.gz").shape == (144, 144, 10)


def test_the_papers_fit_matches_the_histogram(tmp_path, rng):
    def degrade(high):
        return np.abs(ndimage.gaussian_filter(high, 0.6) + rng.normal(0, 0.12, high.shape))

    fit = scantrial.fit_scanner(write_pairs(tmp_path, degrade), kind="paper")
    assert not fit.scanner.contrast and fit.scanner.empirical.brain_only
    assert fit.agreement.entropy_gap_closed > 0.75


def test_on_real_patients_left_out_the_simulation_is_near_the_55_mt_scans(shared):
    fit = scantrial.fit_scanner(shared / "ulf_paired" / "pairs_flair.csv")
    agreement = fit.agreement
    assert (
        fit.left_out and agreement.entropy_gap_closed > 0.9 and agreement.spectrum_db_simulated < 2
    )
    assert agreement.correlation > agreement.correlation_of_blur and fit.verdict == "good"
    assert fit.scanner.empirical.resolution_mm == pytest.approx((250 / 128, 250 / 126), rel=0.1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("low0.nii", "gone.nii", "row 2: the low_field 'gone.nii' does not exist"),
        ("low0.nii", "high0.nii", "row 2: its two scans are the same"),
        ("low_field", "other", "low_field"),
    ],
)
def test_a_wrong_table_is_explained(old, new, message, tmp_path):
    pairs = write_pairs(tmp_path, np.sqrt, patients=1)
    pairs.write_text(pairs.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        scantrial.fit_scanner(pairs)


def test_a_fitted_scanner_knows_copies_of_its_scans_and_names_no_folder(tmp_path, rng):
    def degrade(high):
        soft = ndimage.gaussian_filter(high, (1.5, 1.5, 0))
        return np.abs(soft + 0.05 * rng.standard_normal(high.shape))

    pairs, out = write_pairs(tmp_path, degrade, patients=1), tmp_path / "ours.toml"
    page = out.with_suffix(".html")
    page.write_text("mine")
    with pytest.raises(InputError, match="not written by scantrial"):
        scantrial.fit_scanner(pairs, out, force=True)
    page.unlink()
    scantrial.fit_scanner(pairs, out)
    assert all(tmp_path.name not in file.read_text() for file in (out, page))
    assert PAGE_MARK in page.read_text()[:1000]
    with pytest.raises(InputError, match="this command's input"):
        scantrial.fit_scanner(pairs, out, base=str(out), force=True)
    copy = scantrial.Scan.from_image(2 * scantrial.read_scan(tmp_path / "high0.nii").image())
    assert was_seen(copy, scantrial.Scanner(preset=str(out)).resolved().seen)
    pairs.write_text(f"{pairs.read_text()}\nother,high0.nii,low0.nii")
    with pytest.raises(InputError, match="row 3 has a scan of 'p0'"):
        scantrial.fit_scanner(pairs)


def soften(high, rng):
    soft = ndimage.gaussian_filter(high, (1.2, 1.2, 0))
    return np.abs(soft + 0.05 * rng.standard_normal(high.shape))


def test_a_fit_to_another_patients_scan_is_poor_and_saved_only_on_request(page, tmp_path, rng):
    pairs = write_pairs(tmp_path, lambda _: soften(brain(7, 1), rng), patients=1, slices=1)
    out = tmp_path / "mine.toml"
    with pytest.raises(scantrial.PoorFit, match=r"was not written.*row 2.*--keep-poor") as refusal:
        scantrial.fit_scanner(pairs, out, kind="physical")
    assert not out.exists() and not refusal.value.fit.saved

    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(refusal.value.fit.page.as_uri())
    expect(page.locator("#verdict")).to_contain_text("This fit is poor and was not saved")
    expect(page.locator("#pairs tr", has_text="Row 2")).to_contain_text("poor")
    expect(page.locator("#row-2")).to_contain_text("Check that they are of one patient")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    assert scantrial.fit_scanner(pairs, out, kind="paper", keep_poor=True).verdict == "poor"
    assert "judged poor" in scantrial.Scanner(preset=str(out)).resolved().sources


def test_a_low_field_scan_that_is_stored_turned_matches_its_pair(tmp_path, rng, monkeypatch):
    (files,) = list_pairs(write_pairs(tmp_path, lambda high: soften(high, rng), 1, slices=1))
    upright = read_pair(files)

    def read_turned(path):
        scan = scantrial.read_scan(path)
        is_low = path == files.low_field
        return Reorientation.to_match(scan, ["RPS"]).apply(scan) if is_low else scan

    monkeypatch.setattr("scantrial.scanner_fit.pairs.read_scan", read_turned)
    turned = read_pair(files)
    assert turned.low_field.shape[1] < turned.low_field.shape[2]
    assert turned.detail_match == pytest.approx(upright.detail_match, abs=0.03)
    assert turned.mirror_match == pytest.approx(upright.mirror_match, abs=0.06)


def test_a_coarse_volume_and_a_padded_scan_are_registered(tmp_path, nifti, rng):
    scan = virtual_patient(rng, matrix=64, slices=8)[0]
    coarse = nifti("coarse.nii", scan.image()[:, 0, 0].T, np.diag([*scan.voxel_mm, 1]))
    scantrial.simulate(coarse, "64mT", tmp_path / "coarse-low.nii")

    head, affine = np.pad(brain(0, 1), ((30, 30), (30, 30), (0, 0))), np.diag([1.5, 1.5, 7, 1])
    nifti("padded-low.nii", soften(head, rng), affine)
    high = np.maximum(head, rng.rayleigh(0.05, head.shape))
    high[:25] = high[-25:] = 0
    nifti("padded.nii", high, affine)
    for name in ("coarse", "padded"):
        files = (tmp_path / f"{name}{ending}.nii" for ending in ("", "-low"))
        assert read_pair(PairFiles(name, 2, name, *files, mask=None)).detail_match > 0.7
