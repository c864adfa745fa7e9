"""The Bloch simulation that other tests trust, against closed forms and plain integration."""

import numpy as np
import pypulseq as pp
import pytest
from scipy.spatial.transform import Rotation

from tests.protocol.bloch import TISSUES_3T, Tissue, play, receive, write_mrd
from tests.protocol.bloch.mrd import ismrmrd

FOV_M, THICKNESS_M, HZ_PER_PPM = 0.2, 0.005, 42.576 * 3
SYSTEM = pp.Opts(max_grad=1e8, max_slew=1e13, B0=3)
WATER = {"water": Tissue(1, 1e9, 1e9)}
DENSITY, T1_MS, T2_MS = np.array([tissue[:3] for tissue in TISSUES_3T.values()]).T


def hard(flip_deg, use="excitation", phase_deg=0):
    return pp.make_block_pulse(
        np.radians(flip_deg), duration=20e-6, phase_offset=np.radians(phase_deg), use=use
    )


def selective(flip_deg, z_m=0.0):
    """Return the blocks of an excitation of one slice, and of its rephaser."""
    shape = {"duration": 2e-3, "apodization": 0.5, "slice_thickness": THICKNESS_M}
    pulse, gradient, rephaser = pp.make_sinc_pulse(
        np.radians(flip_deg), return_gz=True, system=SYSTEM, use="excitation", **shape
    )
    pulse.freq_offset = gradient.amplitude * z_m
    pulse.phase_offset = -2 * np.pi * pulse.freq_offset * pulse.center
    return [(pulse, gradient), rephaser]


def lobe(axis, cycles, ms=1):
    """Return a gradient of so many cycles across the slice or the field of view."""
    area = cycles / (THICKNESS_M if axis == "z" else FOV_M)
    return pp.make_trapezoid(axis, area=area, duration=ms / 1000, rise_time=1e-4, system=SYSTEM)


def wait(ms):
    return pp.make_delay(round(ms / 1000, 5))


def sample(phase_deg=0):
    """Return an ADC whose one sample is in the middle of a 20 us block."""
    return pp.make_adc(1, dwell=20e-6, phase_offset=np.radians(phase_deg))


@pytest.fixture
def run(tmp_path):
    def write_and_play(blocks, tissues=TISSUES_3T, definitions=None, **options):
        sequence = pp.Sequence(SYSTEM)
        for block in blocks:
            sequence.add_block(*(block if isinstance(block, tuple) else [block]))
        geometry = {"FOV": [FOV_M, FOV_M, THICKNESS_M], "SliceThickness": THICKNESS_M}
        for name, value in (geometry | (definitions or {})).items():
            sequence.set_definition(name, value)
        sequence.write(str(tmp_path / "scan.seq"), check_timing=False)
        return play(tmp_path / "scan.seq", tissues, **options)

    return write_and_play


def signals(playback):
    """Return (readouts, tissues) per slice, for pulses that reach all 7 layers of one slice."""
    return np.array([readout.signal[:, 0] for readout in playback.readouts]) / 7


def test_inversion_recovery_follows_its_closed_form_and_refocuses_fat(run):
    echo = [hard(90), wait(39.98), hard(180, "refocusing", 90), wait(39.98), sample()]
    inversion = [hard(180, "inversion"), lobe("z", 7), wait(2498.98)]
    playback = run([*inversion, *echo])
    expected = DENSITY * (1 - 2 * np.exp(-2500 / T1_MS)) * np.exp(-80 / T2_MS)
    np.testing.assert_allclose(signals(playback)[0].real, expected, atol=5e-3)
    assert playback.readouts[0].from_excitation_s == pytest.approx(0.08)
    assert playback.readouts[0].trajectory.from_echo_s == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("spoiler", ["x", "z"])
def test_a_spoiled_gradient_echo_reaches_ernsts_steady_state(run, spoiler):
    blocks = []
    for index in range(120):
        phase_deg = 117 * index * (index + 1) / 2 % 360
        spoiling = lobe(spoiler, 100 if spoiler == "x" else 4)
        blocks += [hard(20, phase_deg=phase_deg), sample(phase_deg), spoiling, wait(28.96)]
    e1, flip = np.exp(-30 / T1_MS[0]), np.radians(20)
    expected = DENSITY[0] * np.sin(flip) * (1 - e1) / (1 - e1 * np.cos(flip))
    assert abs(signals(run(blocks))[-1, 0]) == pytest.approx(expected, rel=0.01)


def test_low_refocusing_flips_add_stimulated_echoes(run):
    period = [lobe("z", 4), hard(120, "refocusing", 90), lobe("z", 4), sample()]
    echoes = signals(run([hard(90), *period * 40], WATER))[:, 0]
    np.testing.assert_allclose(echoes[:2], [0.75, 0.75**2 + 0.75 / 2], atol=1e-3)
    assert echoes[-10:].mean() == pytest.approx(np.sin(np.radians(60)), abs=0.005)


def rotate_stepwise(blocks, z_m, shift_hz=0.0):
    """Return Mxy and Mz of relaxed spins after the blocks of `selective` and half a `sample`."""
    (pulse, gradient), rephaser = blocks
    phase_rad = pulse.phase_offset + 2 * np.pi * pulse.freq_offset * pulse.t
    spins, field_hz = np.tile([0.0, 0, 1], (len(z_m), 1)), np.zeros((len(z_m), 3))
    field_hz[:, 2] = gradient.amplitude * z_m + shift_hz
    for b1_hz in (pulse.signal * np.exp(1j * phase_rad)).reshape(-1, 4).mean(axis=1):
        field_hz[:, :2] = b1_hz.real, b1_hz.imag
        spins = Rotation.from_rotvec(2 * np.pi * field_hz * 4e-6).apply(spins)
    area = gradient.amplitude * gradient.fall_time / 2 + rephaser.area
    after_s = gradient.fall_time + pp.calc_duration(rephaser) + 10e-6
    return spins @ [1, 1j, 0] * np.exp(2j * np.pi * (area * z_m + shift_hz * after_s)), spins[:, 2]


def test_a_slice_profile_is_that_of_stepwise_rotations_about_the_field(run):
    tissues = WATER | {"fat": Tissue(1, 1e9, 1e9, -3.45)}
    blocks = selective(90, z_m=0.006)
    geometry = {"SlicePositions": [-0.006, 0, 0.006, 0.012]}
    [readout] = run([*blocks, sample()], tissues, geometry).readouts
    z_m = (np.arange(240) + 0.5) * 1e-4 - 0.009
    transverse = np.array([rotate_stepwise(blocks, z_m, hz)[0] for hz in (0, -3.45 * HZ_PER_PPM)])
    expected = np.conj(1j * transverse).reshape(2, 4, 60).sum(axis=2) * 1e-4 / THICKNESS_M
    np.testing.assert_allclose(readout.signal, expected, atol=3e-3)
    assert np.abs(expected[1, 3]) > 0.1  # Fat's slice is displaced.


def test_a_slice_saturates_its_neighbour_unless_there_is_a_gap(run):
    def second_over_first(pitch_m):
        blocks = [*selective(90), sample(), lobe("z", 30), *selective(90, pitch_m), sample()]
        first, second = run(blocks, WATER, {"SlicePositions": [0, pitch_m]}).readouts
        return abs(second.signal.sum() / first.signal.sum())

    transverse, longitudinal = rotate_stepwise(selective(90), np.arange(-60, 60) * THICKNESS_M / 20)
    expected = abs(transverse @ np.roll(longitudinal, 20) / transverse.sum())
    assert second_over_first(THICKNESS_M) == pytest.approx(expected, abs=0.003)
    assert second_over_first(2 * THICKNESS_M) == pytest.approx(1, abs=0.005)


def test_fat_saturation_spares_water(run):
    saturation = pp.make_gauss_pulse(
        np.pi / 2, duration=8e-3, bandwidth=300, freq_ppm=-3.45, use="saturation"
    )
    white, _, _, fat, _ = abs(signals(run([saturation, lobe("z", 8), hard(90), sample()]))[0])
    assert white == pytest.approx(DENSITY[0], rel=0.01)
    assert fat == pytest.approx(1 - np.exp(-5 / T1_MS[3]), abs=0.003)


def test_partitions_encode_a_slab(run):
    blocks = []
    for step in range(-2, 2):
        blocks += [hard(90), lobe("z", step / 4), sample(), wait(1000)]
    positions_m = np.arange(-2, 2) * THICKNESS_M
    tissue = {"quick": Tissue(1, 50, 50)}
    for point_partitions in (True, False):
        playback = run(
            blocks, tissue, None, slice_positions_m=positions_m, point_partitions=point_partitions
        )
        steps = np.arange(-2, 2) / 4
        expected = np.exp(2j * np.pi * steps - 1.02 / 50)  # for the partition at -1
        expected *= 1 if point_partitions else np.sinc(steps)
        measured = [readout.signal[0, 1] for readout in playback.readouts]
        np.testing.assert_allclose(measured, expected, atol=1e-3)


def spiral_blocks():
    time_s = (np.arange(400) + 0.5) * 1e-5
    k = 40 * np.sin(np.pi * time_s / 8e-3) ** 2 * np.exp(2j * np.pi * time_s * 1500)
    hz_m = np.gradient(k, 1e-5)
    gradients = [
        pp.make_arbitrary_grad(axis, part, 0, 0, system=SYSTEM)
        for axis, part in zip("xy", (hz_m.real, hz_m.imag), strict=True)
    ]
    return [hard(90), wait(3), (*gradients, pp.make_adc(200, dwell=20e-6))]


def test_samples_are_the_sum_over_pixels_with_b0_coils_shift_and_decay(run, tmp_path):
    tissues = {"water": Tissue(0.8, 900, 60, 0, 25), "fat": Tissue(1, 300, 100, -3.45)}
    playback = run(spiral_blocks(), tissues)
    sequence = pp.Sequence()
    sequence.read(str(tmp_path / "scan.seq"))
    k, *_, times_s = sequence.calculate_kspace()
    times_s = times_s - 10e-6
    rng = np.random.default_rng(0)
    maps, b0_hz = rng.random((2, 1, 16, 15)), rng.uniform(-100, 300, (16, 15))
    coil_maps = rng.normal(size=(3, 16, 15, 2)) @ [1, 1j]
    x_m, y_m = np.meshgrid(*((np.arange(n) - n // 2) * FOV_M / n for n in (16, 15)), indexing="ij")
    turns = np.tensordot(np.c_[k[0], k[1], times_s], [x_m, y_m, b0_hz], 1)
    water, fat = (
        0.8 * np.exp(-times_s / 0.025),
        np.exp(times_s * (2j * np.pi * 3.45 * HZ_PER_PPM - 10)),
    )
    images = np.tensordot(np.c_[water, fat], maps[:, 0], 1) * np.exp(-2j * np.pi * turns)
    expected = 7 * np.einsum("txy,cxy->ct", images, coil_maps) / np.sqrt(16 * 15)
    [samples] = receive(playback, maps, coil_maps=coil_maps, b0_hz=b0_hz)
    assert np.linalg.norm(samples - expected) < 0.01 * np.linalg.norm(expected)


def test_the_raw_file_has_every_readout_and_no_hint_of_where_it_belongs(run, tmp_path):
    noise_scan = (pp.make_adc(4000, dwell=5e-6), pp.make_label("LIN", "SET", 3))
    playback = run([noise_scan, pp.make_label("LIN", "INC", 2), *spiral_blocks()], WATER)
    assert [readout.labels["LIN"] for readout in playback.readouts] == [3, 5]
    options = {"coil_maps": np.ones((2, 8, 8)), "noise_sd": 0.1, "rng": np.random.default_rng(0)}
    samples = receive(playback, np.ones((1, 1, 8, 8)), **options)
    assert samples[0].std() == pytest.approx(0.2, rel=0.05)
    write_mrd(tmp_path / "scan.mrd", playback, samples, (8, 8))
    with ismrmrd.Dataset(tmp_path / "scan.mrd", create_if_needed=False) as dataset:
        header = ismrmrd.xsd.CreateFromDocument(dataset.read_xml_header())
        acquisitions = [dataset.read_acquisition(index) for index in range(2)]
    assert header.encoding[0].encodedSpace.fieldOfView_mm.x == 200
    for acquisition, values in zip(acquisitions, samples, strict=True):
        np.testing.assert_array_equal(acquisition.data, values)
        assert not any(bytes(acquisition.idx)) and acquisition.traj.size == 0
