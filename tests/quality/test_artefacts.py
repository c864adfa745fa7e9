"""Gross artefacts fail a scan by name, and what only resembles them does not."""

import json

import numpy as np
import pytest

from benchmarks.quality_accuracy import simulated_artefacts as simulated
from scantrial import Scan, read_scan
from scantrial.quality.model import QualityBaseline

both_axes = pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])


def keep_every_other_line(images, rng=None):
    return images + np.roll(images, images.shape[-1] // 2, axis=-1)


@both_axes
@pytest.mark.parametrize(
    ("simulate", "reason"),
    [
        (simulated.spike, "spike"),
        (simulated.zipper, "zipper"),
        (simulated.nyquist_ghost, "ghost"),
        (simulated.periodic_ghost, "ghost"),
        (keep_every_other_line, "fold-over"),
        (simulated.small_field_of_view, "fold-over"),
        (simulated.random_lines, "aliasing"),
        (simulated.mostly_blank, "blank slices"),
    ],
)
def test_an_artefact_along_either_axis_fails_by_name(gate, clean, noisy, simulate, reason, axes):
    images = noisy(clean, 30).transpose(axes)
    for seed in range(3):
        assessment = gate.assess(simulate(images, np.random.default_rng(seed)).transpose(axes))
        assert (assessment.verdict, assessment.reason) == ("fail", reason)


@pytest.mark.parametrize(
    ("simulate", "reason"),
    [(simulated.spike_in_one_slice, "spike"), (simulated.one_blank_slice, "blank slices")],
)
def test_one_spoilt_slice_fails_the_scan_and_is_listed(gate, clean, noisy, rng, simulate, reason):
    assessment = gate.assess(1e-9 * simulate(noisy(clean, 30), rng))
    assert (assessment.verdict, assessment.artefacts) == ("fail", {reason: [3]})


def test_a_spike_that_swamps_the_anatomy_is_still_a_spike(gate, clean, noisy):
    stripes = 100 * np.exp(2j * np.pi * 20 * np.arange(128) / 128)
    assert gate.assess(np.abs(noisy(clean, 30) + stripes)).reason == "spike"


def test_a_spike_does_not_raise_the_score(gate, clean, noisy):
    images = noisy(clean, 24)
    for seed in range(4):
        striped = simulated.spike(images, np.random.default_rng(seed))
        assert gate.assess(striped).score < gate.assess(images).score


def test_an_artefact_in_one_frame_or_contrast_fails_the_scan(gate, clean, noisy, rng):
    images = noisy(clean, 30)
    both = np.stack([images, simulated.zipper(images, rng)], axis=1)
    assert gate.assess(Scan.from_image(both[:, None])).reason == "zipper"
    assert gate.assess(Scan.from_image(both[:, :, None])).reason == "zipper"


@both_axes
def test_a_tight_crop_is_not_fold_over(gate, clean, noisy, axes):
    assert gate.assess(noisy(clean, 30)[:, 30:100, 40:92].transpose(axes)).artefacts == {}


@pytest.mark.parametrize("stride", [1, 2, 4])
@pytest.mark.parametrize("snr_db", [0, 10])
def test_noise_is_not_taken_for_an_artefact(gate, clean, noisy, snr_db, stride):
    assessment = gate.assess(noisy(clean[:, ::stride, ::stride], snr_db))
    assert (assessment.verdict, assessment.artefacts) == ("fail", {})


def test_a_stack_may_reach_far_past_anatomy_that_tapers(gate, noisy):
    radius = np.linalg.norm(np.meshgrid(*[np.arange(-24, 24)] * 3), axis=0)
    assessment = gate.assess(noisy(radius < 11, 30))
    assert len(assessment.left_out) > 24 and assessment.artefacts == {}


def test_a_short_scans_own_aliasing_is_expected_and_a_spike_is_not(gate, clean, noisy, rng):
    volumes = [keep_every_other_line(noisy(clean, 30)) for _ in range(3)]
    expected = QualityBaseline.model_validate_json(gate.expect(volumes[:2]).model_dump_json())
    assert gate.assess(volumes[2]).reason == "fold-over"
    assert gate.assess(volumes[2], expected).verdict == "pass"
    assert gate.assess(simulated.spike(volumes[2], rng), expected).reason == "spike"
    assert gate.assess(volumes[2], gate.expect([noisy(clean, 30)])).reason == "fold-over"


def test_the_command_and_its_page_say_which_slices(cli, nifti, clean, noisy, rng, tmp_path):
    file = nifti("a.nii", simulated.one_blank_slice(noisy(clean, 30), rng).T)
    (scan,) = json.loads(cli("quality", "score", file, "--json").stdout)
    assert (scan["reason"], scan["artefacts"]) == ("blank slices", {"blank slices": [3]})
    assert (
        "No image in slice 3." in cli("quality", "score", file, "--out", tmp_path / "a.html").stdout
    )
    assert "No image in slice 3." in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize("pattern", ["acdc_ed_es/*_edes.nii.gz", "emidec_lge/images/*.nii.gz"])
def test_real_hearts_that_fill_the_image_have_no_artefact(gate, shared, pattern):
    files = sorted(shared.glob(pattern))[::16]
    assert [gate.assess(read_scan(file)).artefacts for file in files] == [{}] * 5
