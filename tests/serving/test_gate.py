"""The quality verdict, alone and before a model."""

import shutil
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest

import scantrial
from benchmarks.quality_accuracy.short_scans import MOVED_READOUTS, move
from scantrial.data.formats.writers import write_nifti
from scantrial.quality.model import RULER, SHIPPED, QualityBaseline, QualityModel
from scantrial.quality.ruler import Ruler
from scantrial.quality.scoring import score_quality
from scantrial.report.quality import ReasonToFail
from scantrial.serving.gate import RESCAN_ADVICE, assess_for_model
from scantrial.serving.sending import send
from scantrial.simulation.short_scan import simulate_short_scan

LINES = range(12, 36)


def noisy(scan, noise_fraction):
    draws = np.random.default_rng(0).standard_normal((*scan.kspace.shape, 2), np.float32)
    return replace(
        scan, kspace=scan.kspace + noise_fraction * scan.image().max() * draws.view("c8")[..., 0]
    )


def test_alone_its_verdict_is_that_of_quality_score(serving, patient, tmp_path):
    with serving() as server:
        for noise_fraction, headline in [(0, "Quality: pass"), (0.12, "Rescan: cannot assess")]:
            scan, path = (
                noisy(patient(matrix=96), noise_fraction),
                tmp_path / f"{noise_fraction}.nii",
            )
            write_nifti(path, scan.image(), scan)
            result, (scored,) = send(path, port=server.port).result, score_quality(path).scans
            assert (result.headline, result.quality.verdict) == (headline, scored.verdict)
            ours, theirs = ([scores.score for scores in q.slices] for q in (result.quality, scored))
            np.testing.assert_allclose(ours, theirs, atol=0.01)
    assert result.rescan and "too noisy" in result.reason


def test_a_sites_own_ruler_moves_the_pass_mark(serving, wire, patient, tmp_path):
    folder = shutil.copytree(SHIPPED / RULER, tmp_path / "ruler")
    Ruler.read(folder).model_copy(update={"pass_level": 6}).write(folder)
    with serving(ruler=folder) as server:
        quality = wire.play(server.port, wire.scan(patient())).result.quality
    assert quality.pass_mark > QualityModel.load().assess(patient()).pass_mark + 3


def test_a_short_scan_is_judged_against_its_like_and_if_it_fails_is_never_negative(
    models, serving, wire, patient
):
    model, healthy = scantrial.Model.load(models / "lines"), patient(101, 0)
    with serving(model) as server:
        clean = wire.play(server.port, wire.scan(healthy, LINES)).result
        spoilt = wire.play(server.port, wire.scan(noisy(healthy, 0.1), LINES))
    assert clean.headline == "lesion: negative", clean.reason
    assert clean.quality.pass_mark == model.card.quality.score_limits()[1]
    assert spoilt.result.quality.verdict == "fail" and spoilt.result.rescan
    assert spoilt.summary.meta["ScantrialFindings"] == ["lesion: cannot assess"]
    assert set(spoilt.series) == {1, 100} and "negative" not in spoilt.result.model_dump_json()
    with pytest.raises(scantrial.InputError, match="its own record"):
        serving(model, ruler=SHIPPED / RULER)


def test_every_reason_to_fail_has_advice():
    assert set(RESCAN_ADVICE) == set(get_args(ReasonToFail))


def test_the_operator_is_told_which_artefact_stopped_the_scan(models, serving, wire, patient):
    scan = patient(101, 0)
    kspace = scan.kspace.copy()
    kspace[2, ..., 33, 30] += np.abs(kspace).max()
    for model, lines in [(None, range(48)), (scantrial.Model.load(models / "lines"), LINES)]:
        with serving(model) as server:
            result = wire.play(server.port, wire.scan(replace(scan, kspace=kspace), lines)).result
        assert result.rescan and "spike" in result.reason
        assert result.quality.artefacts == {"spike": [2]}


def test_a_spike_near_the_centre_is_found_in_the_samples_with_no_model(serving, wire, patient):
    scan = patient(101, 0, matrix=96)
    kspace = scan.kspace.copy()
    kspace[2, ..., 51, 50] += 2 * np.abs(kspace).max()
    with serving() as server:
        result = wire.play(server.port, wire.scan(replace(scan, kspace=kspace))).result
    assert result.rescan and result.quality.artefacts == {"spike": [2]}


@pytest.mark.parametrize("arm", ["lines", "spokes"])
def test_a_short_scan_in_which_the_patient_moved_is_stopped(
    models, serving, wire, patient, rng, arm
):
    model = scantrial.Model.load(models / arm)
    scan = simulate_short_scan(patient(101, 0), model.card.protocol)
    moved = move(scan, rng, MOVED_READOUTS["second half"], shift_mm=8)
    with serving(model) as server:
        still, spoilt = (send(one, port=server.port).result for one in (scan, moved))
    assert still.quality.verdict == "pass"
    assert spoilt.rescan and spoilt.quality.checks[2].verdict == "fail"


def test_an_older_record_judges_a_full_scan_and_leaves_a_short_one_not_assessed(models, patient):
    gate, card = QualityModel.load(), scantrial.Model.load(models / "lines").card
    scan = patient(matrix=96)
    images = scan.image()[:, 0, 0]
    aliased = images + np.roll(images, 48, axis=-1)
    record = QualityBaseline(score=20, score_sd=1, motion=0, motion_sd=1)

    short = card.model_copy(update={"quality": record})
    assessment, notes = assess_for_model(gate, short, aliased, scan, scan)
    assert [check.verdict for check in assessment.checks] == ["not assessed"] * 4
    assert assessment.verdict == "not assessed" and "run the study" in notes[0]
    full = short.model_copy(update={"protocol": card.protocol.fully_sampled()})
    assessment, notes = assess_for_model(gate, full, aliased, scan, scan)
    assert (assessment.reason, notes) == ("fold-over", [])
