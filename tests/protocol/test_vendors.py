import numpy as np
import pypulseq as pp
import pytest

from scantrial.protocol.vendor_checks import vendor_problems
from scantrial.protocol.vendors import VENDORS

SIEMENS, GE = VENDORS["siemens"], VENDORS["ge"]
LOBE = np.sin(np.linspace(0, np.pi, 52)[1:-1])


def read(path):
    sequence = pp.Sequence()
    sequence.read(str(path))
    return sequence


def check(tmp_path, vendor, change=None, written_for=None, definitions=None):
    """Return the problems of a gradient echo of three lines, whose last `change` alters."""
    options = (written_for or vendor).pulseq_options()
    # With no guard times of its own, pypulseq lets the faults below be written.
    options |= {"rf_dead_time": 0, "rf_ringdown_time": 0, "adc_dead_time": 0}
    system = pp.Opts(max_grad=1e9, max_slew=1e14, **options)
    sequence = pp.Sequence(system)
    for line, scale in enumerate((-1, 1e-6, 0.7)):
        parts = {
            "trid": 1,
            "rf_delay": 100e-6,
            "rf_duration": 400e-6,
            "rf_block": 560e-6,
            "wait": (line + 1) * 1e-3,
            "encoding": scale * 1e4 * LOBE,
            "last": 0,
            "ramp": 100e-6,
            "samples": 64,
            "dwell": 4e-6,
            "adc_delay": 100e-6,
            "adc_block": 0.2,
        } | (change if change and line == 2 else {})
        pulse = pp.make_sinc_pulse(
            0.1 * (line + 1),
            duration=parts["rf_duration"],
            delay=parts["rf_delay"],
            phase_offset=line,
            system=system,
            use="excitation",
        )
        labels = [pp.make_label("TRID", "SET", parts["trid"]), pp.make_label("LIN", "SET", line)]
        sequence.add_block(pulse, pp.make_delay(parts["rf_block"]), *labels)
        if parts["wait"]:
            sequence.add_block(pp.make_delay(parts["wait"]))
        events = [pp.make_delay(parts["adc_block"])]
        timing = {"rise_time": parts["ramp"], "flat_time": 400e-6}
        events.append(pp.make_trapezoid("x", amplitude=1e5, system=system, **timing))
        if parts["samples"]:
            timing = {"dwell": parts["dwell"], "delay": parts["adc_delay"]}
            events.append(pp.make_adc(parts["samples"], system=system, **timing))
        sequence.add_block(*events)
        sequence.add_block(
            pp.make_arbitrary_grad("y", parts["encoding"], 0, parts["last"], system=system)
        )
    for name, value in (definitions or {}).items():
        sequence.set_definition(name, value)
    sequence.write(str(tmp_path / "scan.seq"), check_timing=False)
    return vendor_problems(read(tmp_path / "scan.seq"), vendor)


@pytest.mark.parametrize("vendor", [SIEMENS, GE], ids=["siemens", "ge"])
def test_amplitudes_phases_and_delays_may_change_from_line_to_line(tmp_path, vendor):
    assert check(tmp_path, vendor) == []


@pytest.mark.filterwarnings("ignore:Loading older Pulseq")
def test_a_file_that_a_siemens_scanner_played_passes_for_siemens_alone(shared):
    sequence = read(shared / "raw_kspace" / "pulseq_epi_ramp.seq")
    assert vendor_problems(sequence, SIEMENS) == []
    assert "TRID" in " ".join(vendor_problems(sequence, GE))


def test_one_vendors_rasters_do_not_suit_the_other(tmp_path):
    problems = " ".join(check(tmp_path, GE, {"wait": 1010e-6}, SIEMENS))
    assert "must be a multiple of 4 us, and it is 10 us" in problems
    assert "RF pulse's delay or sample spacing is not a multiple of 2 us" in problems
    assert "block's duration is not a multiple of 4 us (first in block 10)" in problems
    assert "must be 10 us, and it is 4 us" in check(tmp_path, SIEMENS, None, GE)[0]


@pytest.mark.parametrize(
    ("vendor", "change", "problem", "block"),
    [
        (SIEMENS, {"samples": 66}, "not a multiple of 4", 11),
        (SIEMENS, {"samples": 8196}, "needs MaxAdcSegmentLength", 11),
        (SIEMENS, {"dwell": 4.05e-6}, "dwell time is not a multiple of 0.1 us", 11),
        (SIEMENS, {"ramp": 104e-6}, "ramp, top or sample spacing", 11),
        (SIEMENS, {"rf_delay": 90e-6}, "RF pulse is too near", 9),
        (SIEMENS, {"rf_block": 510e-6}, "RF pulse is too near", 9),
        (SIEMENS, {"adc_delay": 0}, "ADC is too near", 11),
        (SIEMENS, {"samples": 200, "adc_block": 900e-6}, "ADC is too near", 11),
        (GE, {"trid": 2, "dwell": 5e-6}, "dwell time is not a multiple of 2 us", 11),
        (GE, {"trid": 2, "ramp": 110e-6}, "not a multiple of 4 us", 11),
        (GE, {"trid": 2, "rf_delay": 60e-6}, "RF pulse is too near", 9),
        (GE, {"trid": 2, "wait": 0, "adc_delay": 20e-6}, "overlap", 10),
        (GE, {"trid": 2, "last": 500}, "not zero at a segment's edge", 12),
        (GE, {"wait": 0}, "number of blocks", 9),
        (GE, {"adc_block": 0.1}, "duration of a block", 11),
        (GE, {"samples": 0}, "timing of adc", 11),
        (GE, {"samples": 32}, "timing of adc", 11),
        (GE, {"ramp": 120e-6}, "timing of gx", 11),
        (GE, {"encoding": 1e4 * LOBE**2}, "timing of gy", 12),
        (GE, {"rf_duration": 380e-6}, "timing of rf", 9),
    ],
)
def test_each_broken_rule_is_named_with_its_block(tmp_path, vendor, change, problem, block):
    [sentence] = check(tmp_path, vendor, change)
    assert problem in sentence
    assert f"block {block})" in sentence


def test_ge_takes_another_structure_under_another_trid(tmp_path):
    assert check(tmp_path, GE, {"trid": 2, "samples": 0, "wait": 0, "encoding": LOBE**2}) == []
    assert check(tmp_path, GE, {"trid": 2, "rf_block": 500e-6}) == []  # Ringdown may cross blocks.


@pytest.mark.parametrize(
    ("segment_samples", "problem"),
    [
        (6000, None),
        (7000, "equal segments"),
        (80, "128 at most"),
        (96, "gradient raster"),
        (750, "multiple of 4"),
        (12_000, "over 8,192"),
    ],
)
def test_siemens_splits_a_long_adc_into_equal_segments(tmp_path, segment_samples, problem):
    definitions = {"MaxAdcSegmentLength": segment_samples}
    problems = check(tmp_path, SIEMENS, {"samples": 12_000}, definitions=definitions)
    assert [problem in sentence for sentence in problems] == ([True] if problem else [])
