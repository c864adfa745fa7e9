from dataclasses import replace

import numpy as np
import pytest

from scantrial import InputError, Scan
from scantrial.data.loader import load_source
from scantrial.protocol.compatibility import check_samples
from scantrial.protocol.protocol import full_protocol
from scantrial.simulation.forward import simulate
from scantrial.simulation.preparation import prepare


def scan_of(rng, readout, width, coils=1, contrasts=1, only=None):
    kspace = rng.standard_normal((2, contrasts, 1, coils, readout, width, 2)) @ [1, 1j]
    if only is not None:
        kspace *= np.isin(np.arange(width) - width // 2, only)
    return Scan.from_kspace(kspace)


def samples_of(scans, index, protocol):
    slices = [(prepare(scan, protocol), index) for scan in scans]
    return simulate(load_source(slices, protocol.matrix), protocol).select(0, 0).samples.numpy()


def test_mixed_widths_and_coil_counts_form_one_batch_with_dc_aligned(rng):
    scans = [scan_of(rng, 12, 10, 4), scan_of(rng, 15, 13, 2), scan_of(rng, 9, 7, 1)]
    protocol = full_protocol(scans)
    samples = samples_of(scans, 1, protocol)
    assert samples.shape == (3, 4, 12, 10)
    for padded, scan in zip(samples, scans, strict=True):
        rows, columns = scan.matrix
        centre = scan.kspace[1, 0, 0, :, rows // 2 - 4 : rows // 2 + 5, columns // 2]
        np.testing.assert_array_equal(padded[: scan.coils, 2:11, 5], centre)
        assert not padded[scan.coils :].any()


def test_zero_padded_columns_are_not_available(rng):
    assert full_protocol([scan_of(rng, 8, 32, only=range(-10, 12))]).available == (-10, 11)


def test_a_short_scan_must_hold_the_models_lines(rng):
    full = full_protocol([scan_of(rng, 8, 32)])
    short = scan_of(rng, 8, 32, only=[-9, -1, 0, 1, 6])
    check_samples(full.with_masks([np.array([-1, 0, 6])]), short, as_acquired=True)
    with pytest.raises(InputError, match="lacks 1 of the 3 lines"):
        check_samples(full.with_masks([np.array([-1, 0, 7])]), short)
    with pytest.raises(InputError, match="lacks 28"):
        check_samples(full, scan_of(rng, 8, 32, only=range(-2, 2)))
    with pytest.raises(InputError, match="lacks 16"):
        check_samples(full, scan_of(rng, 8, 32, only=range(16)))
    check_samples(full, scan_of(rng, 8, 32, only=range(-4, 16)))  # partial Fourier
    check_samples(full, scan_of(rng, 8, 30))
    with pytest.raises(InputError, match="lacks 2"):
        check_samples(full, scan_of(rng, 8, 30), as_acquired=True)


def test_a_contrast_is_chosen_and_never_assumed(rng):
    scan = replace(scan_of(rng, 8, 8, contrasts=2), contrasts=("t1", "flair"))
    protocol = full_protocol([scan])
    with pytest.raises(InputError, match="2 contrasts"):
        check_samples(protocol, scan)
    samples = samples_of([scan], 0, protocol.model_copy(update={"contrasts": ("FLAIR",)}))
    np.testing.assert_array_equal(samples[0], scan.kspace[0, 1, 0])
