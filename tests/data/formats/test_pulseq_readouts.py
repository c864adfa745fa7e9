"""Raw data that are read by their Pulseq file. Their samples follow pypulseq's own k-space."""

import time

import numpy as np
import pypulseq as pp
import pytest

from benchmarks.fastmri_files import header_xml
from benchmarks.raw_files import (
    FOV_M,
    SIEMENS,
    blob_image,
    blob_spectrum,
    kspace_by_pypulseq,
    make_readout,
    save_sequence,
    write_hdf5,
)
from scantrial import InputError, import_cohort, inspect, read_scan
from scantrial.data.formats.pulseq import read_played_readouts

SIZE, STEP = 32, 1 / FOV_M
IMAGE = blob_image(SIZE)


def label(**values):
    return [pp.make_label(name, "SET", value) for name, value in values.items()]


def excite(sequence, height_m=0.0):
    pulse, select, rephase = pp.make_sinc_pulse(
        np.pi / 2, duration=1e-3, slice_thickness=0.005, return_gz=True, use="excitation"
    )
    pulse.freq_offset = select.amplitude * height_m
    sequence.add_block(pulse, select)
    sequence.add_block(rephase)


def move(sequence, **areas):
    lobes = [pp.make_trapezoid(axis, area=area, duration=1e-3) for axis, area in areas.items()]
    sequence.add_block(*lobes)


def make_readouts(samples=SIZE, on_ramps=False, axis="x"):
    """Return the forward and the reversed gradient, and the ADC."""
    if on_ramps:
        gradient = pp.make_trapezoid(axis, area=SIZE * STEP, rise_time=2e-4, flat_time=4e-4)
        adc = pp.make_adc(samples, duration=8e-4)
    else:
        gradient = pp.make_trapezoid(axis, flat_area=SIZE * STEP, flat_time=1.28e-3)
        adc = pp.make_adc(samples, duration=1.28e-3, delay=gradient.rise_time)
    return (gradient, pp.scale_grad(gradient, -1)), adc


def gradient_echo(heights_m=(0,), echoes=1, samples=SIZE, axes="xy", partitions=(0,), repeats=1):
    sequence, (gradients, adc) = pp.Sequence(), make_readouts(samples, axis=axes[0])
    lines = np.random.default_rng(0).permutation(SIZE) - SIZE // 2
    for line in np.tile(lines, repeats):
        for height_m in heights_m:
            for kz in partitions:
                excite(sequence, height_m)
                move(sequence, **{axes[0]: -gradients[0].area / 2, axes[1]: line * STEP}, z=kz)
                for echo in range(echoes):
                    sequence.add_block(gradients[echo % 2], adc)
    return sequence


def spin_echo_epi(navigators=3, has_labels=True, on_ramps=False):
    sequence = pp.Sequence()
    gradients, adc = make_readouts(2 * SIZE if on_ramps else SIZE, on_ramps)
    if has_labels:
        sequence.add_block(pp.make_adc(64, dwell=1e-5), *label(NOISE=1))
    excite(sequence)
    sign = -1 if navigators % 2 else 1
    move(sequence, x=sign * gradients[0].area / 2)
    sequence.add_block(pp.make_block_pulse(np.pi, duration=1e-3, use="refocusing"))
    for echo in range(-navigators, SIZE):
        if echo >= 0:
            move(sequence, y=STEP if echo else -SIZE // 2 * STEP)
        labels = label(NOISE=0, NAV=int(echo < 0), LIN=max(echo, 0), REV=echo % 2)
        sequence.add_block(gradients[echo % 2], adc, *(labels if has_labels else []))
    return sequence


@pytest.fixture
def play(tmp_path):
    """Write a sequence and the unlabelled raw data that it measures, and return both files."""

    def play(sequence, signal=lambda adc, k: blob_spectrum(k[:, :2]), depth_m=0.005, **fields):
        seq, raw = tmp_path / "scan.seq", tmp_path / "scan.h5"
        kspace = save_sequence(sequence, seq, depth_m)
        xml = header_xml((128, 7, 2), (64, 7, 1), extra=fields.pop("extra", ""))
        raw.unlink(missing_ok=True)
        readouts = [make_readout(signal(adc, k), **fields) for adc, k in enumerate(kspace)]
        return write_hdf5(raw, xml, readouts), seq

    return play


def test_each_adc_has_the_kspace_and_labels_that_pypulseq_finds(tmp_path):
    sequence = spin_echo_epi()
    sequence.add_block(pp.make_label("LIN", "INC", 5), pp.make_label("SLC", "INC", 2))
    wave = pp.make_arbitrary_grad("y", 2e5 * np.sin(np.linspace(0, np.pi, 40)) ** 2, 0, 0)
    ramp = pp.make_extended_trapezoid("x", np.array([0, 3e5, 0.0]), times=np.array([0, 1e-4, 4e-4]))
    sequence.add_block(wave, ramp, pp.make_adc(20, dwell=2e-5), pp.make_label("LIN", "INC", -1))
    expected = save_sequence(sequence, tmp_path / "scan.seq")
    played = read_played_readouts(tmp_path / "scan.seq")
    for adc in range(1, len(expected)):
        np.testing.assert_allclose(played.kspace(adc), expected[adc], atol=0.01)
    for name, values in sequence.evaluate_labels(evolution="adc").items():
        assert played.label(name).tolist() == list(values)


def test_unlabelled_slices_and_bipolar_echoes_are_told_apart(play, assert_close):
    heights_mm = [0, 12, -12]

    def signal(adc, k):
        return (2 + heights_mm[adc // 2 % 3] / 12) * 0.5 ** (adc % 2) * blob_spectrum(k[:, :2])

    raw, seq = play(gradient_echo(np.divide(heights_mm, 1000), echoes=2, samples=2 * SIZE), signal)
    with pytest.raises(InputError, match="--seq"):
        read_scan(raw)
    scan = read_scan(raw, seq=seq)
    assert_close(scan.image(), np.multiply.outer(np.outer([1, 2, 3], [1, 0.5]), IMAGE), 1e-3)
    assert (len(scan.lines), scan.oriented) == (SIZE, False)
    np.testing.assert_allclose(scan.voxel_mm, (7.5, 7.5, 12), rtol=1e-4)


def test_a_repeated_image_becomes_frames_and_the_readout_may_be_along_y(play, assert_close):
    raw, seq = play(gradient_echo(axes="yx", repeats=2))
    assert_close(read_scan(raw, seq=seq).image(), [IMAGE.T, IMAGE.T], 1e-3)


@pytest.mark.parametrize(
    ("navigators", "has_labels", "on_ramps"),
    [(3, True, False), (3, False, True), (0, False, False), (0, True, True)],
)
def test_epi_is_flipped_regridded_and_freed_of_its_ghost(
    play, navigators, has_labels, on_ramps, assert_close
):
    def signal(adc, k):
        direction = np.sign(k[-1, 0] - k[0, 0])  # A delay moves the echo by 0.8 samples either way.
        return blob_spectrum(k[:, :2] - (0.8 * direction, 0)) * np.exp(0.3j * direction)

    raw, seq = play(spin_echo_epi(navigators, has_labels, on_ramps), signal)
    scan = read_scan(raw, seq=seq)
    assert scan.trajectory is None and len(scan.lines) == SIZE
    assert_close(scan.image(), IMAGE, 5e-3)


@pytest.mark.parametrize("vendor", ["", SIEMENS])
@pytest.mark.parametrize("is_3d", [False, True])
def test_a_spot_keeps_its_place_in_the_patient(play, vendor, is_3d):
    """Siemens plays x, y and z against the stated directions, and conjugates its data."""
    directions = {"read_dir": (0, 0, 1), "phase_dir": (0, -1, 0), "slice_dir": (1, 0, 0)}
    centre, spot = np.array([5, 6, 7]), np.array([10, 30, 60])
    logical_mm = np.array(list(directions.values())) @ spot * (-1 if vendor else 1)

    def signal(adc, k):
        samples = np.exp(
            -2j * np.pi * k[:, : 2 + is_3d] @ (logical_mm / (240, 240, 40))[: 2 + is_3d]
        )
        is_in_slice = is_3d or logical_mm[2] == (10, -10)[adc % 2]
        return (samples.conj() if vendor else samples) if is_in_slice else 0 * samples

    plan = {"partitions": np.arange(-2, 2) / 0.04} if is_3d else {"heights_m": (0.01, -0.01)}
    raw, seq = play(
        gradient_echo(**plan), signal, 0.04, extra=vendor, position=centre, **directions
    )
    scan = read_scan(raw, seq=seq)
    index, row, column = np.unravel_index(scan.image().argmax(), (scan.slices, SIZE, SIZE))
    lps = (scan.affine @ (row, column, index, 1))[:3] * (-1, -1, 1)
    np.testing.assert_allclose(lps, centre + spot, atol=0.01)


def test_a_stack_of_stars_is_averaged_ordered_and_resolved_into_slices(play, assert_close):
    sequence, ((gradient, _), adc) = pp.Sequence(), make_readouts(2 * SIZE)
    prephaser = pp.make_trapezoid("x", area=-gradient.area / 2, duration=1e-3)
    spokes = [3, 0, 4, 1, 2]
    for average, partition, spoke in np.ndindex(2, 4, 5):
        angle = np.pi * spokes[spoke] / 5
        excite(sequence)
        move(sequence, z=(partition - 2) / 0.04)
        sequence.add_block(*pp.rotate(prephaser, angle=angle, axis="z"))
        labels = label(LIN=spokes[spoke], PAR=partition, AVG=average)
        sequence.add_block(*pp.rotate(gradient, angle=angle, axis="z"), adc, *labels)

    def signal(adc, k):  # The object lies in the last of four slices.
        return (0.5 + adc // 20) * blob_spectrum(k[:, :2]) * np.exp(-2j * np.pi * k[:, 2] / 4)

    raw, seq = play(sequence, signal, 0.04)
    scan = read_scan(raw, seq=seq)
    x, y = scan.trajectory[3, 0, 0, -1].T
    np.testing.assert_allclose(np.arctan2(y, x), np.pi * np.arange(5) / 5, atol=1e-3)
    expected = np.multiply.outer([0, 0, 0, 2], blob_spectrum(scan.trajectory[3, 0, 0]))
    assert_close(scan.kspace, expected, 1e-3)
    assert scan.image_shape == (SIZE, SIZE)
    np.testing.assert_allclose(scan.voxel_mm, (7.5, 7.5, 10), rtol=1e-5)


def test_reference_lines_and_the_noise_adc_are_kept_apart(play, rng):
    sequence, (gradients, adc) = pp.Sequence(), make_readouts()
    sequence.add_block(pp.make_adc(64, dwell=1e-5), *label(NOISE=1))
    for line in sorted({*range(0, SIZE, 2), *range(13, 19)}):
        excite(sequence)
        move(sequence, x=-gradients[0].area / 2, y=(line - 16) * STEP)
        is_reference = 13 <= line < 19
        flags = {"REF": int(is_reference), "IMA": int(is_reference and line % 2 == 0)}
        sequence.add_block(gradients[0], adc, *label(NOISE=0, LIN=line, **flags))
    raw, seq = play(sequence, lambda adc, k: rng.standard_normal((2, len(k))))
    scan = read_scan(raw, seq=read_played_readouts(seq))
    assert scan.lines.tolist() == list(range(-16, 16, 2))
    assert np.flatnonzero(scan.calibration.any(axis=(0, 1, 2))).tolist() == list(range(13, 19))
    assert scan.noise.shape == (2, 2)


def test_raw_data_of_another_sequence_are_refused(play, tmp_path):
    raw, seq = play(spin_echo_epi(0, False))
    for other, message in [
        (spin_echo_epi(3, False), "32 readouts of 32 samples, and the sequence plays 35 ADCs"),
        (spin_echo_epi(0, False, True), "plays 32 ADCs of 64 samples"),
    ]:
        save_sequence(other, tmp_path / "other.seq")
        with pytest.raises(InputError, match=message):
            read_scan(raw, seq=tmp_path / "other.seq")
    text = seq.read_text()
    for damaged, message in [
        (text.replace("FOV ", "Fov "), "field of view"),
        (text[: len(text) // 2], "cut short"),
        ("hello", "not a Pulseq"),
    ]:
        seq.write_text(damaged)
        with pytest.raises(InputError, match=f"scan.seq.*{message}"):
            read_scan(raw, seq=seq)


def test_an_import_reads_anew_when_the_sequence_changes(play, tmp_path, assert_close):
    raw, seq = play(spin_echo_epi())
    manifest = tmp_path / "manifest.csv"
    manifest.write_text(f"patient,image\np1,{raw.name}\n")
    assert_close(import_cohort(manifest, tmp_path / "a", seq=seq).scan(0).image(), IMAGE, 1e-3)
    seq.write_text(seq.read_text().replace("0.24 0.005", "0.24 0.007"))
    assert import_cohort(manifest, tmp_path / "a", seq=seq, force=True).scan(0).voxel_mm[2] == 7


def test_a_long_sequence_with_rotations_is_read_quickly(tmp_path):
    blocks = ["100 1 0 0 0 0 0", "100 0 1 0 0 1 1", "100 1 0 0 0 0 0", "100 0 1 0 0 1 2"] * 25_000
    lines = [
        *("[VERSION]", "major 1", "minor 5", "revision 1", "[DEFINITIONS]", "FOV 0.2 0.2 0.01"),
        *("[BLOCKS]", *(f"{number + 1} {block}" for number, block in enumerate(blocks))),
        *("[RF]", "1 2500 1 2 0 50 0 0 0 0 0 e", "[TRAP]", "1 100000 100 800 100 0"),
        *("[ADC]", "1 8 100000 100 0 0 0 0 0", "[EXTENSIONS]", "1 1 1 0", "2 2 1 1"),
        *(
            "extension LABELINC 1",
            "1 1 LIN",
            "extension ROTATIONS 2",
            "1 0.70710678 0 0 0.70710678",
        ),
        *("[SHAPES]", "shape_id 1", "num_samples 100", "1", "0", "0", "97"),
        *("shape_id 2", "num_samples 100", "0", "0", "98"),
    ]
    (tmp_path / "long.seq").write_text("\n".join(lines))
    start = time.process_time()
    played = read_played_readouts(tmp_path / "long.seq")
    assert time.process_time() - start < 3
    assert (len(played.paths), played.label("LIN")[-1]) == (2, 50_000)
    along = 2.0 * np.arange(1, 9)
    np.testing.assert_allclose(played.kspace(-2), np.outer(along, (1, 0, 0)), atol=1e-5)
    np.testing.assert_allclose(played.kspace(-1), np.outer(along, (0, 1, 0)), atol=1e-5)


def test_real_ramp_sampled_epi_in_one_adc_gives_its_phantom(shared):
    raw, seq = (shared / f"raw_kspace/pulseq_epi_ramp.{suffix}" for suffix in ("dat", "seq"))
    (expected,) = kspace_by_pypulseq(seq)
    np.testing.assert_allclose(read_played_readouts(seq).kspace(0), expected, atol=0.02)
    contents = inspect(raw, seq=seq)
    assert (contents.matrix, contents.coils, contents.voxel_mm) == ((128, 128), 4, (2, 2, 3))
    image = read_scan(raw, seq=seq).image().squeeze()
    phantom, ghost = image[45:85, 45:85], np.roll(image, 64, axis=1)[45:85, 45:85]
    assert ghost.mean() < 0.06 * phantom.mean()
