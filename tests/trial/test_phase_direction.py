"""A protocol's phase direction decides along which axis of the patient its lines run."""

import numpy as np
import pandas as pd
import pytest
import torch

import scantrial
from scantrial import InputError, Study
from scantrial.data.phase_direction import needs_transposing
from scantrial.data.scan import Scan
from scantrial.physics.fourier import to_image
from scantrial.trial.source_sequence import SourceSequence

FEW_LINES = {"kind": "centre", "readouts": 7}


@pytest.fixture(scope="module")
def trial(cohort, tmp_path_factory):
    arms = {
        name: {"sampling": FEW_LINES, "sequence": {"phase_direction": direction}}
        for name, direction in {"across": "R>>L", "down": "A>>P"}.items()
    }
    study = Study(
        targets=["lesion"],
        reference="across",
        test_share=0.4,
        reader={"kind": "dense", "backbone": "resnet-small"},
        training={"epochs": 1},
        arms=arms,
    )
    return scantrial.run(study, cohort, tmp_path_factory.mktemp("phase"), jobs=1)


def test_few_lines_blur_the_stated_axis_of_the_patient(trial, cohort, tmp_path, assert_close):
    scan = cohort.scan(0)  # Its rows run from front to back.
    for arm, axis in {"across": 2, "down": 1}.items():
        kspace = np.fft.fft(to_image(torch.tensor(scan.kspace[:, 0, 0, 0])).numpy(), axis=axis)
        is_measured = np.abs(np.fft.fftfreq(40, 1 / 40)) <= 3
        expected = np.fft.ifft(kspace * np.expand_dims(is_measured, 2 - axis), axis=axis)
        assert_close(trial.model(arm).image(scan), np.abs(expected))
    exported = scantrial.export(trial.folder / "models/down", tmp_path / "down.seq")
    assert "phase encoding (y) towards the back" in exported.orientation


def test_both_directions_give_each_lesion_the_same_place(trial):
    lesions = pd.read_csv(trial.folder / "lesions.csv").query("kind == 'lesion'")
    places = [
        sorted(rows[["patient", "slice", "row", "column"]].itertuples(index=False))
        for _, rows in lesions.groupby("arm")
    ]
    assert places[0] == places[1] and places[0]


def test_a_direction_that_cannot_be_simulated_is_refused(cohort):
    scan = cohort.scan(0)
    measured = Scan(scan.kspace, scan.acquired, scan.affine)
    assert not needs_transposing(measured, "right-left")
    for one, direction, words in [
        (scan, "head-feet", "axial slices have no head-feet axis"),
        (measured, "anterior-posterior", "measured with right-left"),
        (Scan.from_kspace(scan.kspace), "right-left", "does not say how"),
    ]:
        with pytest.raises(InputError, match=words):
            needs_transposing(one, direction)


def test_the_sources_sequence_is_the_median_of_what_most_headers_state():
    headers = [[{"tr_ms": tr, "te_ms": 90}] for tr in (8000, 9000, 11000)]
    headers[0][0]["ti_ms"] = 2000
    assert SourceSequence.usual([*headers, []]) == SourceSequence(tr_ms=9000, te_ms=90)
    assert SourceSequence.usual([*headers, [], [], []]) is None
