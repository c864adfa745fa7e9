"""The exported file, as pypulseq alone reads it."""

from functools import cache

import numpy as np
import pypulseq as pp
import pytest
import torch
from pypulseq.utils.safe_pns_prediction import safe_example_hw

from scantrial import InputError
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.pulseq import write_pulseq
from scantrial.protocol.pulseq_check import verify
from scantrial.protocol.sampling import Console, Radial, Spiral
from scantrial.protocol.scanner import Scanner
from scantrial.protocol.vendor_checks import vendor_problems
from scantrial.protocol.vendors import VENDORS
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
    write_pulseq(path, protocol)
    sequence = pp.Sequence()
    sequence.read(str(path))
    return sequence


def imaging_readouts(sequence, protocol):
    """Return the labels, with `LIN` as an index of the shots, and k (samples, readouts, 3)."""
    labels = sequence.evaluate_labels(evolution="adc")
    played = sequence.calculate_kspace()[0].reshape(3, -1, len(protocol.coordinates())).T
    assert labels["NOISE"].tolist() == [1] + [0] * (played.shape[1] - 1)
    is_imaging = (labels["NOISE"] + labels.get("NAV", 0)) == 0
    labels = {name: values[is_imaging] for name, values in labels.items()}
    if not protocol.trajectory:
        labels["LIN"] = protocol.masks[0].searchsorted(labels["LIN"] - protocol.matrix[1] // 2)
    return labels, played[:, is_imaging]


@pytest.mark.parametrize("name", SEQUENCES)
@pytest.mark.parametrize("sampling", ["lines", "spiral", "learned"])
def test_the_file_plays_the_sampling_within_the_limits_in_the_reported_time(
    sampling, name, tmp_path
):
    protocol = protocol_of(sampling, SEQUENCES[name])
    sequence, expected = written(tmp_path / "a.seq", protocol), protocol.coordinates()
    assert sequence.check_timing()[0]
    assert sequence.duration()[0] == pytest.approx(protocol.timing().scan_time_s, abs=1e-6)

    labels, played = imaging_readouts(sequence, protocol)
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
        if block.adc and block.gx and block.gy is None:  # the central line
            excited = [time for use, _, time in pulses if use == "excitation"][-1]
            echoes.append(1e3 * (now + block.adc.delay + 64.5 * block.adc.dwell) - excited)
        now += block.block_duration
    assert len(echoes) >= 3
    np.testing.assert_allclose(echoes, protocol.timing().te_ms, atol=0.05)
    assert 0 <= stated["te_ms"] - protocol.timing().te_ms < 0.04 * stated.get("echo_train", 1)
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
    labels, played = imaging_readouts(sequence, protocol)
    assert np.abs(played[..., :2] * FOV_M - protocol.coordinates()[:, labels["LIN"]]).max() < 0.01
    assert np.abs(played[..., 2] * 0.016 - (labels["PAR"] - 2)).max() < 0.01
    assert len(set(zip(labels["LIN"], labels["PAR"], strict=True))) == 4 * protocol.readouts
    # Lines share trains, and each shot of a trajectory has its own.
    trains = 3 if sampling == "lines" else protocol.readouts
    assert sequence.duration()[0] == pytest.approx(trains * 0.9) == protocol.timing().scan_time_s


@pytest.mark.parametrize("echo_train", [1, 4])
def test_the_shots_of_a_trajectory_cross_the_centre_around_te(echo_train, tmp_path):
    protocol = protocol_of("spiral", {"kind": "spin-echo", "echo_train": echo_train, "te_ms": 90})
    _, _, excited, _, sampled = written(tmp_path / "a.seq", protocol).calculate_kspace()
    starts = sampled[:: len(protocol.coordinates())][1:].reshape(-1, echo_train)
    echo_times = starts - np.array(excited)[:, None]
    assert len(excited) == 3 * 4 / echo_train
    np.testing.assert_allclose(echo_times[:, (echo_train - 1) // 2], 0.09, atol=3e-4)


@pytest.mark.parametrize(
    ("sampling", "stated", "trains"),
    [
        ({}, {}, 1),
        ({"partial_fourier": "6/8"}, {"echo_train": 40}, 2),
        ({"acceleration": 2}, {}, 2),  # The reference lines in between have a train of their own.
        ({"phase_resolution": 0.25}, {"slab": True}, 3),
    ],
)
def test_epi_reads_its_lines_back_and_forth_with_time_rising_evenly(
    sampling, stated, trains, tmp_path
):
    full = protocol_of("lines", {"kind": "epi", "bandwidth_hz": 1200} | stated, (40, 150))
    protocol = full.with_masks(
        [Console(kind="cartesian", **sampling).draw(full.available_lines, 0)]
    )
    sequence = written(tmp_path / "a.seq", protocol)
    labels, played = imaging_readouts(sequence, protocol)
    played = np.where(labels["REV"][:, None] == 1, played[::-1], played)
    assert np.abs(played[..., :2] * FOV_M - protocol.coordinates()[:, labels["LIN"]]).max() < 0.01
    assert labels["REV"].mean() == pytest.approx(0.5, abs=0.02)
    _, _, excited, _, sampled = sequence.calculate_kspace()
    assert len(excited) == trains * protocol.sequence.excited_slices
    every = sequence.evaluate_labels(evolution="adc")
    middles = sampled.reshape(-1, 128).mean(axis=1)[every["NOISE"] + every["NAV"] == 0]
    echo_times = middles - np.array(excited)[np.searchsorted(excited, middles) - 1]
    lines = protocol.masks[0][labels["LIN"]]
    line = np.polynomial.Polynomial.fit(lines, echo_times, 1)
    np.testing.assert_allclose(echo_times, line(lines), atol=2e-5)
    assert 1000 * line(0) == pytest.approx(protocol.timing().te_ms, abs=0.02)
    assert every["NAV"].sum() == 3 * len(excited)


def test_reference_lines_are_labelled_for_parallel_imaging(tmp_path):
    full = protocol_of("lines", {"slices": 1})
    sampling = Console(kind="cartesian", acceleration=3, reference_lines=12)
    protocol = full.with_masks([sampling.draw(full.available_lines, None)])
    labels, _ = imaging_readouts(written(tmp_path / "a.seq", protocol), protocol)
    lines = protocol.masks[0][labels["LIN"]]
    assert sorted(lines[labels["REF"] == 1]) == list(range(-6, 7))
    assert sorted(lines[labels["IMA"] == 1]) == [-6, -3, 0, 3, 6]


STRONG = {
    "lines": {"echo_train": 4, "bandwidth_hz": 900, "tr_ms": 100},
    "spiral": {"kind": "spin-echo", "fat_saturation": True, "dummy_shots": 1},
    "epi": {"kind": "epi", "bandwidth_hz": 1800},
}


def on_strong_gradients(name, **scanner):
    protocol = protocol_of("lines", STRONG[name] | {"slices": 2}, (80, 200))
    scanner = Scanner(gradient_mt_m=80, slew_t_m_s=200, field_t=3, **scanner)
    protocol = protocol.model_copy(update={"scanner": scanner})
    if name == "spiral":
        arms = Spiral(kind="spiral", shots=2).design(protocol.readout, None)
        return protocol.with_trajectory(arms)
    return protocol.with_masks([np.arange(-16, 16)]) if name == "epi" else protocol


@pytest.mark.parametrize("name", STRONG)
@pytest.mark.parametrize("limit", [80, 50])
def test_pypulseq_finds_the_nerve_stimulation_within_the_limit(name, limit, tmp_path):
    protocol = on_strong_gradients(name, safety={"max_pns_percent": limit})
    stimulation = written(tmp_path / "a.seq", protocol).calculate_pns(
        safe_example_hw(), do_plots=False
    )
    assert 0.4 * limit < 100 * stimulation[1].max() <= limit


def test_epi_moves_its_echo_spacing_out_of_a_forbidden_band():
    def frequency_hz(protocol):
        return 1e5 / (2 * protocol.schedule().trains.spacing)

    band = frequency_hz(on_strong_gradients("epi")), 60
    moved = on_strong_gradients("epi", safety={"forbidden_bands_hz": [band]})
    assert 30 < band[0] - frequency_hz(moved) < 100


@pytest.mark.parametrize("name", STRONG)
@pytest.mark.parametrize("vendor", ["siemens", "ge"])
def test_each_vendor_gets_a_file_by_its_own_rules(name, vendor, tmp_path):
    sequence = written(tmp_path / "a.seq", on_strong_gradients(name, vendor=vendor))
    assert vendor_problems(sequence, VENDORS[vendor]) == []
    assert ("TRID" in sequence.evaluate_labels()) == (vendor == "ge")
    assert {"TE", "TR", "SlicePositions", "SliceGap"} <= sequence.definitions.keys()


def test_scan_time_counts_whole_echo_trains_and_every_pass():
    stated = {"tr_ms": 9000, "echo_train": 4, "averages": 2}
    cost = protocol_of("lines", stated).timing()
    assert (cost.scan_time_s, cost.readout_ms, cost.fraction) == (36, 50, 5 / 96)
    many = protocol_of("lines", stated | {"slices": 600}).timing()
    assert (many.passes, many.scan_time_s) == (3, 108)


@pytest.mark.parametrize("te_ms", [None, 50, 100])
def test_echo_time_varies_smoothly_through_the_centre_of_k_space(te_ms):
    stated = {"echo_train": 8, "tr_ms": 600, "slices": 1, "te_ms": te_ms}
    trains = protocol_of("lines", stated).fully_sampled().schedule().trains
    blocks = [timed for train in range(trains.count) for timed in trains.blocks(train)]
    starts = {block.adc.shot: start for start, block in blocks if block.adc}
    echoes = np.unique([starts[shot] for shot in range(96)], return_inverse=True)[1]
    assert np.abs(np.diff(echoes[42:55])).max() <= 1
    assert (echoes[48] == 0) == (te_ms is None)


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
        verify(tmp_path / "a.seq", protocol.with_trajectory(0.99 * protocol.coordinates()))
    written(tmp_path / "b.seq", protocol_of("lines", {}))
    with pytest.raises(InputError, match="exceeds the gradient limits"):
        verify(tmp_path / "b.seq", protocol_of("lines", {}, limits=(30, 40)))
