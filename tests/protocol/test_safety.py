import subprocess
import sys

import numpy as np
import pypulseq as pp
import pytest
import torch
from pypulseq.utils.safe_pns_prediction import safe_example_hw

from scantrial import InputError
from scantrial.physics.constants import GAMMA_HZ_T, RASTER_S
from scantrial.protocol.safety import (
    SafetyLimits,
    forbidden_band,
    head_sar_w_kg,
    read_site_limits,
    stimulation_percent,
)
from scantrial.protocol.safety.differentiable import differentiable_stimulation_percent

HZ_M_PER_MT_M = GAMMA_HZ_T / 1000
BANDS = SafetyLimits(forbidden_bands_hz=((590, 100), (1140, 220)))


def smooth_waveforms(points=600, shots=2):
    """Return (points, shots, 3) random sums of sines, which start and end at zero."""
    time = np.linspace(0, np.pi, points)[:, None]
    weights = np.random.default_rng(0).normal(size=(8, shots, 3))
    return np.tensordot(np.sin(time * np.arange(1, 9)), weights, 1) * 6 * HZ_M_PER_MT_M


def pypulseq_percent(hz_m, hardware):
    sequence = pp.Sequence(pp.Opts(max_grad=1e9, max_slew=1e14))
    gradients = [
        pp.make_arbitrary_grad(axis, waveform, 0, 0, system=sequence.system)
        for axis, waveform in zip("xyz", hz_m.T, strict=True)
    ]
    sequence.add_block(*gradients)
    return 100 * sequence.calculate_pns(hardware, do_plots=False)[1]


def epi(spacing_s, echoes=64):
    """Return (points, 1, 3) a 20 mT/m readout with blips, and then a stronger crusher."""
    phase = np.arange(round(echoes * spacing_s / RASTER_S)) * RASTER_S / spacing_s
    readout = 20 * np.clip(2 / np.pi * np.arcsin(np.sin(np.pi * phase)) * 2.5, -1, 1)
    blips = 3 * np.clip(np.abs(phase % 1 - 0.5) * 8 - 3, 0, 1)
    mt_m = np.zeros((len(phase) + 400, 1, 3))
    mt_m[: len(phase), 0, :2] = np.stack([readout, blips], axis=1)
    mt_m[len(phase) :] = 30 * np.hanning(400)[:, None, None]
    return mt_m * HZ_M_PER_MT_M


def asc_lines(is_old_layout=False):
    """Return the lines of a gradient system's file, and those of its SAFE parameters."""
    prefix, tag = ("", "GC") if is_old_layout else ("asGPAParameters[0].sGCParameters.", "")
    system = ["### ASCCONV BEGIN ###", "# Gr\xf6\xdfe", "ulFlags = 0x1f", 'asCOMP[0].tName = "AS"']
    for index, (centre, width) in enumerate([(590, 100), ("1.14e+03", 220), (0, 0)]):
        system.append(f"{prefix}afl{tag}AcousticResonanceFrequency[{index}] = {centre}")
        system.append(f"{prefix}afl{tag}AcousticResonanceBandwidth[{index}] = {width} # Hz")
    safe, safe_prefix = [], "" if is_old_layout else "GradPatSup.Phys.PNS."
    for name in "XYZ":
        axis = vars(getattr(safe_example_hw(), name.lower()))
        system.append(f"{prefix}fl{tag}GScaleFactor{name} = {axis['g_scale']}")
        safe.append(f"{safe_prefix}flGSWDStimulationLimit{name} = {2 * axis['stim_limit']}")
        safe.append(f"{safe_prefix}flGSWDStimulationThreshold{name} = {axis['stim_thresh']}")
        for index in range(3):
            safe.append(f"{safe_prefix}flGSWDTau{name}[{index}] = {axis[f'tau{index + 1}']}")
            safe.append(f"{safe_prefix}flGSWDA{name}[{index}] = {axis[f'a{index + 1}']}")
    return system, safe


def write_asc(path, lines):
    path.write_text("\r\n".join(lines), encoding="latin-1")
    return path


def test_stimulation_is_pypulseqs():
    hz_m = smooth_waveforms()
    percent = stimulation_percent(hz_m, SafetyLimits(), any_orientation=False)
    assert percent.max() > 50
    for shot in range(2):
        expected = pypulseq_percent(hz_m[:, shot], safe_example_hw())
        np.testing.assert_allclose(percent[:, shot], expected, atol=1e-6)


def test_the_default_is_the_worst_of_the_orientations():
    hz_m = smooth_waveforms(shots=1)
    orders = ([0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0])
    each = [pypulseq_percent(hz_m[:, 0, order], safe_example_hw()) for order in orders]
    worst = stimulation_percent(hz_m, SafetyLimits())[:, 0]
    np.testing.assert_allclose(worst, np.max(each, axis=0), atol=1e-6)


@pytest.mark.parametrize("any_orientation", [False, True])
def test_the_differentiable_twin_agrees_and_has_the_right_gradient(any_orientation):
    hz_m, limits = np.pad(smooth_waveforms(), ((20, 20), (0, 1), (0, 0))), SafetyLimits()

    def percent(waveforms):
        return stimulation_percent(waveforms, limits, any_orientation=any_orientation)

    tensor = torch.tensor(hz_m, dtype=torch.float32, requires_grad=True)
    twin = differentiable_stimulation_percent(tensor, limits, any_orientation=any_orientation)
    np.testing.assert_allclose(twin.detach(), percent(hz_m), atol=1e-2)
    twin.max().backward()
    change = np.roll(hz_m, 1, axis=2) * 1e-6
    expected = percent(hz_m + change).max() - percent(hz_m).max()
    assert np.sum(tensor.grad.numpy() * change) == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("echoes", [24, 64, 128])
def test_epi_is_forbidden_at_the_echo_spacings_that_a_vendor_forbids(echoes):
    for centre, width in BANDS.forbidden_bands_hz:
        for fundamental_hz in np.linspace(centre - width / 2, centre + width / 2, 5):
            assert forbidden_band(epi(0.5 / fundamental_hz, echoes), BANDS) == (centre, width)
    # At 380 Hz the third harmonic is in a band, and at 295 Hz the blips are.
    for fundamental_hz in (295, 380, 480, 700, 900, 1350):
        assert forbidden_band(epi(0.5 / fundamental_hz, echoes), BANDS) is None


def test_a_resonant_readout_is_found_in_any_shot_and_at_any_time():
    hz_m = np.zeros((60_000, 2, 3))
    hz_m[:20_000] = 30 * HZ_M_PER_MT_M * np.hanning(20_000)[:, None, None]
    assert forbidden_band(hz_m, BANDS) is None
    readout = epi(0.5 / 590, 32)
    hz_m[-len(readout) :, 1:] = readout
    assert forbidden_band(hz_m, BANDS) == (590, 100)
    assert forbidden_band(hz_m, SafetyLimits()) is None


def test_a_sweep_through_a_band_passes_and_one_that_lingers_does_not():
    time_s = np.arange(2000) * RASTER_S

    def spiral(first_hz, last_hz):
        turns = time_s * (first_hz + (last_hz - first_hz) * time_s / time_s[-1] / 2)
        gradient = 25 * HZ_M_PER_MT_M * np.exp(2j * np.pi * turns)
        return np.stack([gradient.real, gradient.imag], axis=1)[:, None]

    assert forbidden_band(spiral(2500, 700), BANDS) is None
    assert forbidden_band(spiral(1300, 1000), BANDS) == (1140, 220)


@pytest.mark.parametrize("field_t", [1.5, 3])
def test_head_sar_is_near_that_of_a_conducting_sphere(field_t):
    siemens_m, radius_m, kg_m3, b1_t = 0.5, 0.09, 1000, 2e-6
    omega = 2 * np.pi * GAMMA_HZ_T * field_t
    sphere_w_kg = siemens_m * (omega * b1_t * radius_m) ** 2 / (10 * kg_m3)
    assert head_sar_w_kg(2, field_t) == pytest.approx(sphere_w_kg, rel=0.1)


@pytest.mark.parametrize("layout", ["old", "one file", "two files"])
def test_a_sites_file_gives_its_stimulation_model_and_bands(tmp_path, capsys, layout):
    system, safe = asc_lines(is_old_layout=layout == "old")
    if layout == "two files":
        write_asc(tmp_path / "MP_GPA_GSWD_SAFETY.asc", safe)
        safe = ["$INCLUDE MP_GPA_GSWD_SAFETY.asc"]
    limits = read_site_limits(write_asc(tmp_path / "MP_GPA.asc", system + safe))
    assert limits.forbidden_bands_hz == BANDS.forbidden_bands_hz
    hz_m = smooth_waveforms()
    halved = stimulation_percent(hz_m, SafetyLimits()) / 2
    np.testing.assert_allclose(stimulation_percent(hz_m, limits), halved, atol=1e-9)
    assert {SafetyLimits.model_validate_json(limits.model_dump_json())} == {limits}
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("flGSWDTauY[1]", "#", "lacks some"),
        ("GScaleFactorZ", "Other", "lacks some"),
        ("AcousticResonance", "Other", "lacks some"),
        ("Bandwidth[1]", "Other", "has no bandwidth"),
        ("= 590", "= 590,5", "should be a number"),
        ("= 590", "= nan", "lacks some"),
        ("flGSWDAX[0] = 0.4", "flGSWDAX[0] = 0.9", "add up to 1.5"),
        ("LimitX = 60", "LimitX = 0", "greater than 0"),
    ],
)
def test_a_damaged_site_file_is_refused(tmp_path, old, new, message):
    system, safe = asc_lines()
    path = write_asc(tmp_path / "site.asc", [line.replace(old, new) for line in system + safe])
    with pytest.raises(InputError, match=f"site.asc.*{message}"):
        read_site_limits(path)


def test_what_is_no_site_file_is_refused(tmp_path):
    (tmp_path / "noise.asc").write_bytes(np.random.default_rng(0).bytes(5000))
    for name in ("noise.asc", "missing.asc", "."):
        with pytest.raises(InputError, match="MP_GPA"):
            read_site_limits(tmp_path / name)


def test_the_limits_load_without_torch_or_pypulseq():
    code = "import sys, scantrial.protocol.safety; print({'torch', 'pypulseq'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
