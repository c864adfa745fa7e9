"""The exported file, as pypulseq alone reads it."""

from functools import cache

import numpy as np
import pypulseq as pp
import pytest
import torch

from scantrial import InputError
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.pulseq import verify, write_pulseq
from scantrial.protocol.sampling import Radial, Spiral
from scantrial.training.splines import Splines

FOV_M = np.array([0.24, 0.2])
SEQUENCES = {
    "gradient echo": {"te_ms": 8, "tr_ms": 45, "averages": 2, "dummy_shots": 1},
    "shortest": {},
    "spin echo": {"kind": "SE", "te_ms": 30, "tr_ms": 500},
    "echo train": {"echo_train": 3, "te_ms": 50, "tr_ms": 400},
    "flair": {"ti_ms": 150, "te_ms": 50, "tr_ms": 600, "echo_train": 2},
}


@cache
def roughened_spokes(readout):
    splines = Splines(Radial(kind="radial", shots=4).design(readout, None), readout)
    with torch.no_grad():
        splines.values += torch.from_numpy(np.random.default_rng(0).normal(0, 15, (40, 8)))
    return splines.playable()


def protocol_of(sampling, sequence, limits=(30, 60)):
    protocol = Protocol(
        matrix=(128, 96),
        available=(-48, 47),
        lines=[[(-48, -20, -1, 0, 31)]],
        scanner=dict(zip(("gradient_mt_m", "slew_t_m_s"), limits, strict=True)),
        sequence={"fov_mm": tuple(1e3 * FOV_M), "slices": 3, "slice_mm": 4} | sequence,
    )
    if sampling == "spiral":
        return protocol.with_trajectory(
            Spiral(kind="spiral", shots=4).design(protocol.readout, None)
        )
    if sampling == "learned":
        protocol = protocol.with_trajectory(
            Radial(kind="radial", shots=4).design(protocol.readout, None)
        )
        return protocol.with_trajectory(roughened_spokes(protocol.readout))
    return protocol


def written(path, protocol):
    write_pulseq(path, protocol.schedule(), list(range(protocol.readouts)), 0)
    sequence = pp.Sequence()
    sequence.read(str(path))
    return sequence


@pytest.mark.parametrize("name", SEQUENCES)
@pytest.mark.parametrize("sampling", ["lines", "spiral", "learned"])
def test_the_file_plays_the_sampling_within_the_limits_in_the_reported_time(
    sampling, name, tmp_path
):
    protocol = protocol_of(sampling, SEQUENCES[name])
    sequence, expected = written(tmp_path / "a.seq", protocol), protocol.coordinates()
    assert sequence.check_timing()[0]
    assert sequence.duration()[0] == pytest.approx(protocol.timing().scan_time_s, abs=1e-6)

    labels = sequence.evaluate_labels(evolution="adc")
    played = sequence.calculate_kspace()[0].reshape(3, -1, len(expected)).T
    assert np.abs(played[..., :2] * FOV_M - expected[:, labels["LIN"]]).max() < 0.01
    assert np.abs(played[..., 2]).max() * 0.004 < 0.01  # the slice is rephased
    counted = set(zip(labels["LIN"], labels["SLC"], labels["AVG"], strict=True))
    assert len(counted) == played.shape[1] == protocol.readouts * 3 * protocol.sequence.averages

    corners = sequence.waveforms()
    times = np.unique(np.concatenate([axis[0] for axis in corners]).round(9))
    tesla = np.array([np.interp(times, *axis, left=0, right=0) for axis in corners]) / 42.576e6
    assert np.linalg.norm(tesla, axis=0).max() <= 30e-3
    assert np.linalg.norm(np.diff(tesla) / np.diff(times), axis=0).max() <= 60


@pytest.mark.parametrize("name", ["gradient echo", "spin echo", "echo train", "flair"])
def test_te_ti_tr_and_slice_positions_are_as_stated(name, tmp_path):
    stated = SEQUENCES[name]
    protocol = protocol_of("lines", stated)
    sequence = written(tmp_path / "a.seq", protocol)
    pulses, now, echoes = [], 0, []
    for index in sequence.block_events:
        block = sequence.get_block(index)
        if block.rf:
            height_mm = round(1e3 * block.rf.freq_offset / block.gz.amplitude, 2)
            pulses.append((block.rf.use, height_mm, 1e3 * (now + block.rf.delay + block.rf.center)))
        if block.adc and block.gy is None:  # the central line
            excited = [time for use, _, time in pulses if use == "excitation"][-1]
            echoes.append(1e3 * (now + block.adc.delay + 64.5 * block.adc.dwell) - excited)
        now += block.block_duration
    assert len(echoes) >= 3
    np.testing.assert_allclose(echoes, stated["te_ms"], atol=0.05)
    assert {height for _, height, _ in pulses} == {-4, 0, 4}
    for height in (-4, 0, 4):
        excited, inverted = (
            np.array([time for use, at, time in pulses if (use, at) == (pulse, height)])
            for pulse in ("excitation", "inversion")
        )
        np.testing.assert_allclose(np.diff(excited), stated["tr_ms"], atol=1e-3)
        if "ti_ms" in stated:
            np.testing.assert_allclose(excited - inverted, stated["ti_ms"], atol=0.02)


@pytest.mark.parametrize("sampling", ["lines", "spiral"])
def test_a_slab_plays_each_shot_at_each_partition(sampling, tmp_path):
    stated = {"slab": True, "slices": 4, "echo_train": 7, "te_ms": 60, "tr_ms": 900}
    protocol = protocol_of(sampling, stated)
    sequence = written(tmp_path / "a.seq", protocol)
    labels = sequence.evaluate_labels(evolution="adc")
    played = sequence.calculate_kspace()[0].reshape(3, -1, len(protocol.coordinates())).T
    assert np.abs(played[..., :2] * FOV_M - protocol.coordinates()[:, labels["LIN"]]).max() < 0.01
    assert np.abs(played[..., 2] * 0.016 - (labels["PAR"] - 2)).max() < 0.01
    assert len(set(zip(labels["LIN"], labels["PAR"], strict=True))) == 4 * protocol.readouts
    # Lines share trains, and each shot of a trajectory has its own.
    trains = 3 if sampling == "lines" else protocol.readouts
    assert sequence.duration()[0] == pytest.approx(trains * 0.9) == protocol.timing().scan_time_s


def test_every_shot_of_a_trajectory_crosses_the_centre_at_te(tmp_path):
    protocol = protocol_of("spiral", {"kind": "spin-echo", "echo_train": 8, "te_ms": 60})
    _, _, excited, _, sampled = written(tmp_path / "a.seq", protocol).calculate_kspace()
    starts = sampled[:: len(protocol.coordinates())]
    np.testing.assert_allclose(starts - np.array(excited), 0.06, atol=1e-4)


def test_scan_time_counts_whole_echo_trains_and_every_pass():
    stated = {"tr_ms": 9000, "echo_train": 4, "averages": 2}
    cost = protocol_of("lines", stated).timing()
    assert (cost.scan_time_s, cost.readout_ms, cost.fraction) == (36, 50, 5 / 96)
    many = protocol_of("lines", stated | {"slices": 200}).timing()
    assert (many.passes, many.scan_time_s) == (2, 72)


@pytest.mark.parametrize("te_ms", [None, 50, 100])
def test_echo_time_varies_smoothly_through_the_centre_of_k_space(te_ms):
    stated = {"echo_train": 8, "tr_ms": 600, "slices": 1, "te_ms": te_ms}
    schedule = protocol_of("lines", stated).fully_sampled().schedule()
    starts = {e.block: e.start % schedule.tr for e in schedule.events() if isinstance(e.block, int)}
    echoes = np.unique([starts[shot] for shot in range(96)], return_inverse=True)[1]
    assert np.abs(np.diff(echoes[42:55])).max() <= 1
    assert (echoes[48] == 0) == (te_ms is None)


@pytest.mark.parametrize("stated", [*SEQUENCES.values(), {"slab": True, "echo_train": 4}])
def test_timing_one_line_gives_the_timing_of_all(stated):
    for protocol in (protocol_of("lines", stated), protocol_of("lines", stated).fully_sampled()):
        schedule = protocol.schedule()
        assert schedule.shot_length == len(schedule.waveforms.hz_m)
        assert schedule.adc_start == schedule.waveforms.adc_start


def test_learning_changes_no_timing():
    learned = protocol_of("learned", {})
    start = Radial(kind="radial", shots=4).design(learned.readout, None)
    assert learned.with_trajectory(start).timing() == learned.timing()


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"tr_ms": 6}, "tr_ms is 6, .* at least"),
        ({"kind": "spin echo", "te_ms": 6}, "te_ms is 6, .* at least"),
        ({"kind": "flair", "tr_ms": 900}, "needs sequence.ti_ms"),
        ({"readout_ms": 0.2}, "Lengthen sequence.readout_ms"),
    ],
)
def test_a_sequence_that_cannot_be_played_is_refused(stated, message):
    with pytest.raises(InputError, match=message):
        protocol_of("lines", stated).timing()


def test_verification_notices_another_trajectory_and_weaker_gradients(tmp_path):
    protocol = protocol_of("learned", {})
    written(tmp_path / "a.seq", protocol)
    with pytest.raises(InputError, match="strays"):
        verify(
            tmp_path / "a.seq", protocol.with_trajectory(0.99 * protocol.coordinates()).schedule()
        )
    written(tmp_path / "b.seq", protocol_of("lines", {}))
    with pytest.raises(InputError, match="exceeds the gradient limits"):
        verify(tmp_path / "b.seq", protocol_of("lines", {}, limits=(30, 40)).schedule())
