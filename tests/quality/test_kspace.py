"""The samples show what a short scan's image hides."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.quality_accuracy.short_scans import MOVED_READOUTS, add_noise, move
from scantrial import Scan
from scantrial.data.virtual import virtual_patient
from scantrial.quality.kspace import survey_scan
from scantrial.quality.kspace_artefacts import find_kspace_artefacts
from scantrial.quality.model import Assessment, QualityBaseline

SIZE, NOISE_SD = 64, 0.03
OFFSETS = np.arange(SIZE) - SIZE // 2
AFFINE = np.diag([240 / SIZE, 240 / SIZE, 5, 1])


def spiral(shots):
    """Return (samples, shots, 2), with a turn of one shot or another every 2 cycles."""
    radius = 30 * np.linspace(0, 1, 256)[:, None] ** 1.5
    points = radius * np.exp(2j * np.pi * (radius / 2 + np.arange(shots)) / shots)
    return np.stack([points.real, points.imag], axis=-1).astype(np.float32)


def acquire(images, sampling, rng):
    """Measure some lines or a trajectory by a plain DFT, with noise."""
    if sampling.ndim == 1:
        dft = np.exp(-2j * np.pi * np.outer(OFFSETS, OFFSETS) / SIZE)
        kspace = (dft @ images @ dft / SIZE) * np.isin(OFFSETS, sampling)
        scan = Scan.from_kspace(kspace[:, None, None, None])
    else:
        down, across = np.exp(-2j * np.pi * sampling.reshape(-1, 2).T[..., None] * OFFSETS / SIZE)
        samples = ((down @ images) * across).sum(axis=-1) / SIZE
        scan = Scan(
            samples.reshape(len(images), 1, 1, 1, *sampling.shape[:2]).astype(np.complex64),
            np.zeros(sampling.shape[1], bool),
            image_matrix=(SIZE, SIZE),
            trajectory=np.tile(sampling, (len(images), 1, 1, 1, 1, 1)),
        )
    return add_noise(replace(scan, affine=AFFINE), rng, NOISE_SD)


@pytest.fixture(scope="module")
def patients():
    """Seven heads (slices, rows, columns) with a smooth phase, whose tissue is about 1."""
    heads = []
    for rng in map(np.random.default_rng, range(7)):
        images = virtual_patient(rng, matrix=SIZE, slices=6)[0].image([1, 2, 3, 4])[:, 0, 0]
        down, across = rng.uniform(-1, 1, 2)[:, None] * OFFSETS / SIZE
        heads.append(images / np.quantile(images, 0.75) * np.exp(1j * (down[:, None] + across)))
    return heads


@pytest.fixture(scope="module", params=[np.arange(-12, 12), spiral(5)], ids=["lines", "spiral"])
def short(request, gate, patients):
    """A sound short scan, and the baseline of six others."""
    rng = np.random.default_rng(0)
    *others, scan = (acquire(images, request.param, rng) for images in patients)
    return scan, QualityBaseline.model_validate_json(gate.expect(others).model_dump_json())


def outcome(assessment):
    return assessment.verdict, assessment.reason


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_a_sound_short_scan_passes_every_check_on_any_scale(gate, short, scale):
    scan, expected = short
    assessment = gate.assess(replace(scan, kspace=scan.kspace * np.float32(scale)), expected)
    assert [check.verdict for check in assessment.checks] == ["pass"] * 4, assessment.explanation


def test_a_quarter_of_the_snr_fails_a_short_scan(gate, short, rng):
    scan, expected = short
    assessment = gate.assess(add_noise(scan, rng, np.sqrt(15) * NOISE_SD), expected)
    assert outcome(assessment) == ("fail", "noise")
    assert "The SNR of its samples" in assessment.explanation


@pytest.mark.parametrize("select", MOVED_READOUTS.values(), ids=MOVED_READOUTS)
def test_motion_of_8_mm_fails_a_short_scan_in_any_order_of_readouts(gate, short, rng, select):
    scan, expected = short
    assessment = gate.assess(move(scan, rng, select, shift_mm=8), expected)
    assert {check.name: check.verdict for check in assessment.checks}["motion"] == "fail"


def test_a_spike_or_a_tone_is_named_on_any_trajectory(gate, short):
    scan, expected = short
    line = scan.kspace.shape[-1] // 2 + 1
    spiked, readout = scan.kspace.copy(), np.arange(scan.kspace.shape[-2])[:, None]
    spiked[2, ..., 44, line] += np.abs(spiked).max()
    assert gate.assess(replace(scan, kspace=spiked), expected).artefacts == {"spike": [2]}
    phases = np.random.default_rng(0).uniform(0, 7, scan.kspace.shape[-1])
    tone = np.complex64(2 * np.exp(1j * (2.9 * readout + phases))) * (scan.kspace != 0)
    assert gate.assess(replace(scan, kspace=scan.kspace + tone), expected).reason == "zipper"


def test_the_samples_snr_follows_the_noise_and_not_the_number_of_coils(patients, rng):
    scan = acquire(patients[0], OFFSETS, rng)
    noisy, noisier = (add_noise(scan, rng, sd) for sd in (0.15, 0.3))
    assert survey_scan(noisy).snr_db - survey_scan(noisier).snr_db == pytest.approx(6, abs=1)
    coils = add_noise(replace(scan, kspace=scan.kspace.repeat(4, axis=3) / 2), rng, 0.15)
    assert survey_scan(coils).snr_db == pytest.approx(survey_scan(noisy).snr_db, abs=1)


@pytest.mark.parametrize("angle", [0, 1, 2, 4])
def test_the_halves_of_k_space_give_the_size_of_a_shift(patients, rng, angle):
    scan = acquire(patients[0], OFFSETS, rng)
    phases = 0.04 * (np.cos(angle) * OFFSETS[:, None] + np.sin(angle) * OFFSETS) * (OFFSETS > 0)
    moved = replace(scan, kspace=scan.kspace * np.complex64(np.exp(-2j * np.pi * phases)))
    assert survey_scan(moved).motion["half_shift"] == pytest.approx(0.04, abs=0.006)


def test_gaps_are_aliasing_but_partial_fourier_and_a_shutter_are_not(gate, patients, rng):
    full = acquire(patients[0], OFFSETS, rng)
    is_inside = (np.hypot(OFFSETS[:, None], OFFSETS) < SIZE / 2) & (OFFSETS > -16)
    gaps = partial(find_kspace_artefacts, contrasts=[0])
    assert gaps(replace(full, kspace=full.kspace * is_inside)).gaps.max() < 1
    assert gaps(replace(full, kspace=full.kspace * (rng.random((SIZE, SIZE)) < 0.7))).gaps.min() > 1
    for sampling in (OFFSETS[(rng.random(SIZE) < 0.5) | (abs(OFFSETS) < 4)], spiral(5)[:, ::2]):
        assert outcome(gate.assess(acquire(patients[0], sampling, rng))) == ("fail", "aliasing")


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(4, 140), st.integers(4, 140))
)
def test_raw_data_of_any_shape_with_an_empty_slice_get_a_verdict_that_can_be_stored(gate, shape):
    kspace = np.random.default_rng(0).standard_normal((*shape, 2)) @ [1, 1j]
    kspace[1:2] = 0
    scan = Scan.from_kspace(kspace[:, None, None])
    assessment = gate.assess(scan, gate.expect([scan]))
    assert Assessment.model_validate_json(assessment.model_dump_json()) == assessment


def test_motion_between_shots_that_never_meet_is_not_assessed(gate, patients, rng):
    rings = np.arange(0.5, 30, 1.5) * np.exp(2j * np.pi * np.arange(200) / 200)[:, None]
    trajectory = np.stack([rings.real, rings.imag], axis=-1).astype(np.float32)[
        :, [0, *range(3, 20)]
    ]
    *others, scan = (acquire(images, trajectory, rng) for images in patients[:4])
    assert gate.assess(scan, gate.expect(others)).checks[2].reason == "sparse centre"
