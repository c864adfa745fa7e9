"""Blur is measured and fails a scan, and what cannot be judged does not pass."""

import json

import numpy as np
import pytest
import torch
from scipy import ndimage

from scantrial import read_scan
from scantrial.quality.baseline import fit_baseline
from scantrial.quality.resolution import measure_edge_contrast


def outcome(assessment):
    return assessment.verdict, assessment.reason


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("sd", [2.5, 4])
def test_a_gaussian_blur_has_its_width_on_its_axis_and_fails(gate, clean, noisy, axis, sd):
    assessment = gate.assess(noisy(ndimage.gaussian_filter1d(clean, sd, axis), 36))
    assert outcome(assessment) == ("fail", "resolution")
    assert assessment.resolution[axis - 1] == pytest.approx(2.355 * sd, rel=0.25)
    assert ("down", "across")[axis - 1] in assessment.explanation


def test_few_lines_fail_unless_the_protocol_has_no_more(gate, clean, noisy):
    def keep(fraction):
        is_measured = np.abs(np.fft.fftfreq(128)) < fraction / 2
        return np.abs(np.fft.ifft(np.fft.fft(noisy(clean, 28)) * is_measured))

    assert outcome(gate.assess(keep(1 / 6))) == ("fail", "resolution")
    expected = gate.expect([keep(1 / 6), keep(1 / 6)])
    assert gate.assess(keep(1 / 6), expected).verdict == "pass"
    blurred = ndimage.gaussian_filter1d(keep(1 / 6), 3, axis=1)
    assert outcome(gate.assess(blurred, expected)) == ("fail", "resolution")


def test_edge_contrast_is_what_a_filter_leaves_of_a_grating():
    grating = 2 + np.sin(2 * np.pi * np.indices((2, 64, 64))[1:].sum(axis=0) / 8)
    blurred = 7 * ndimage.gaussian_filter1d(grating, 1, axis=2, mode="wrap")
    edge_contrast = measure_edge_contrast(torch.tensor(blurred), torch.tensor(grating))
    assert edge_contrast == pytest.approx(np.exp(-2 * (np.pi / 8) ** 2), abs=0.01)


@pytest.mark.parametrize("snr_db", [14, 26])
def test_blur_raises_the_noise_score_but_never_a_baselines_score(gate, clean, noisy, snr_db):
    images, baselines = noisy(clean, snr_db), []
    for sd in (0, 0.5, 1, 2):
        blurred = torch.tensor(ndimage.gaussian_filter(images, (0, sd, sd)))
        edge_contrast = measure_edge_contrast(blurred, torch.tensor(clean))
        baselines.append(fit_baseline([gate.measure(blurred)], edge_contrast))
    sharp, *others = baselines
    assert all(other.noise_score > sharp.noise_score for other in others)
    assert all(other.score < sharp.score for other in others)


def test_a_matrix_too_small_to_examine_is_not_assessed(gate, clean, noisy, cli, nifti):
    file = nifti("small.nii", noisy(clean[:, 4::6, 4::6], 35).T)
    (scan,) = json.loads(cli("quality", "score", file, "--json").stdout)
    verdicts = {check["name"]: check["verdict"] for check in scan["checks"]}
    assert verdicts["artefacts"] == verdicts["resolution"] == "not assessed"
    assert scan["verdict"] != "pass" and scan["resolution"] == [None, None]


def test_interpolated_slices_leave_motion_not_assessed_unless_it_is_gross(
    gate, clean, noisy, jerked
):
    def interpolate(images):
        return ndimage.zoom(noisy(images, 27), (2, 1, 1), order=1)

    assessment = gate.assess(interpolate(clean))
    assert outcome(assessment) == ("not assessed", "overlapping slices")
    assert assessment.explanation.startswith("Motion could not be assessed.")
    assert outcome(gate.assess(interpolate(jerked(clean)))) == ("fail", "motion")


def test_no_real_low_field_scan_is_flagged_for_motion(gate, shared):
    files = sorted(shared.glob("ulf_paired/*_55mT_*.nii.gz"))
    assert [gate.assess(read_scan(file)).checks[2].verdict for file in files] == [
        "not assessed"
    ] * 8
