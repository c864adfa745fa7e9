from dataclasses import replace

import numpy as np
import pytest

from scantrial import InputError, Scan
from scantrial.protocol.protocol import Acquisition


def scan_of(rng, readout, width, coils=1, contrasts=1, only=None):
    kspace = rng.standard_normal((2, contrasts, 1, coils, readout, width, 2)) @ [1, 1j]
    if only is not None:
        kspace *= np.isin(np.arange(width) - width // 2, only)
    return Scan.from_kspace(kspace)


def test_mixed_widths_and_coil_counts_form_one_batch_with_dc_aligned(rng):
    scans = [scan_of(rng, 12, 10, 4), scan_of(rng, 15, 13, 2), scan_of(rng, 9, 7, 1)]
    grid = Acquisition.full_scan(scans)
    samples = grid.measure([(scan, 1) for scan in scans]).samples.numpy()
    assert samples.shape == (3, 4, 12, 10)
    for own, scan in zip(samples, scans, strict=True):
        rows, columns = scan.matrix
        centre = scan.kspace[1, 0, 0, :, rows // 2 - 4 : rows // 2 + 5, columns // 2]
        np.testing.assert_array_equal(own[: scan.coils, 2:11, 5], centre)
        assert not own[scan.coils :].any()


def test_zero_padded_columns_are_not_available(rng):
    assert Acquisition.full_scan([scan_of(rng, 8, 32, only=range(-10, 12))]).available == (-10, 11)


def test_a_short_scan_must_hold_the_models_lines(rng):
    full = Acquisition.full_scan([scan_of(rng, 8, 32)])
    short = scan_of(rng, 8, 32, only=[-9, -1, 0, 1, 6])
    full.with_lines(np.array([-1, 0, 6])).check(short, as_acquired=True)
    with pytest.raises(InputError, match="lacks 1 of the 3 lines"):
        full.with_lines(np.array([-1, 0, 7])).check(short)
    with pytest.raises(InputError, match="lacks 28"):
        full.check(scan_of(rng, 8, 32, only=range(-2, 2)))
    with pytest.raises(InputError, match="lacks 16"):
        full.check(scan_of(rng, 8, 32, only=range(16)))
    full.check(scan_of(rng, 8, 32, only=range(-4, 16)))  # partial Fourier
    full.check(scan_of(rng, 8, 30))
    with pytest.raises(InputError, match="lacks 2"):
        full.check(scan_of(rng, 8, 30), as_acquired=True)


def test_a_contrast_is_chosen_and_never_assumed(rng):
    scan = replace(scan_of(rng, 8, 8, contrasts=2), contrasts=("t1", "flair"))
    grid = Acquisition.full_scan([scan])
    with pytest.raises(InputError, match="2 contrasts"):
        grid.check(scan)
    measured = grid.model_copy(update={"contrast": "FLAIR"}).measure([(scan, 0)])
    np.testing.assert_array_equal(measured.samples[0], scan.kspace[0, 1, 0])
