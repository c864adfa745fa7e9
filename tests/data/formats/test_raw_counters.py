"""Raw data get the right centre and line count, and different images are never merged."""

import numpy as np
import pytest

from benchmarks.fastmri_files import fft2, header_xml, rss
from benchmarks.raw_files import (
    SIEMENS,
    blob_image,
    blob_spectrum,
    make_readout,
    write_hdf5,
    write_stream,
)
from scantrial import InputError, inspect, read_scan, reconstruct

KSPACE = fft2(blob_image(64) + np.pad(np.full((30, 22), 0.02), [(17, 17), (21, 21)]))
SQUARE = header_xml((64, 64, 1), (64, 64, 1))


def make_lines(kspace, *flags, lines=None, **fields):
    lines = range(kspace.shape[-1]) if lines is None else lines
    return [make_readout(kspace[..., line], *flags, line=line, **fields) for line in lines]


@pytest.fixture
def write(tmp_path):
    return lambda readouts, xml=SQUARE: write_stream(tmp_path / "scan.mrd", xml, readouts)


@pytest.mark.parametrize(
    ("encoded", "stated", "first", "fields"),
    [
        (48, 16, 16, {}),  # The matrix counts only the measured lines.
        (48, 24, 16, {}),  # Its centre is wrong too.
        (64, 32, 16, {}),
        (64, 0, 8, {}),
        (64, 31, 0, {}),
        (64, 32, 2, {"user": [0, 0, 0, 0, 0, 30, 0, 0]}),
    ],
)
def test_dc_lands_in_the_middle_whatever_the_header_says(
    write, encoded, stated, first, fields, assert_close
):
    size = (64, encoded, 1)
    xml = header_xml(size, size, limits=(stated, 63 - first), extra=SIEMENS if fields else "")
    scan = read_scan(write(make_lines(KSPACE[:, first:], **fields), xml))
    assert scan.lines.tolist() == list(range(first - 32, 32))
    assert_close(scan.kspace[..., first:], KSPACE[:, first:])
    assert scan.voxel_mm[1] * scan.image_shape[1] == pytest.approx(2 * encoded)


def test_a_spike_does_not_move_the_centre(write, assert_close):
    spiked = KSPACE.copy()
    spiked[10, 12] = 100 * KSPACE[32, 32]
    assert_close(read_scan(write(make_lines(spiked))).kspace, spiked)


@pytest.mark.parametrize(("encoded", "stated"), [(64, 16), (64, 31), (64, 0), (48, 16)])
def test_a_reversed_partial_echo_covers_the_other_side(write, encoded, stated, assert_close):
    readouts = make_lines(KSPACE[16:], center_sample=16)
    readouts += make_lines(KSPACE[48:0:-1], 22, center_sample=stated, contrast=1)
    kspace = read_scan(write(readouts, header_xml(*[(encoded, 64, 1)] * 2))).kspace[0, :, 0, 0]
    assert_close(kspace[0, 16:], KSPACE[16:])
    assert_close(kspace[1, 1:49], KSPACE[1:49])


def test_a_user_counter_separates_images_only_if_it_repeats_every_line(write, assert_close):
    readouts = [
        make_readout(
            KSPACE[:, line] / (1 + b), line=line, user=[line % 4, 50 * b, 0, 0, 0, 0, 0, 0]
        )
        for line, b in np.ndindex(64, 2)
    ]
    assert_close(read_scan(write(readouts)).kspace, [KSPACE, KSPACE / 2])


def test_labelled_epi_is_corrected_by_its_navigators(write, assert_close):
    def make_echo(line, sign, *flags):
        kx = np.arange(-32, 32)[::sign] - 0.7 * sign
        samples = blob_spectrum(np.stack([kx, 0 * kx + line - 32], axis=1)) * np.exp(0.2j * sign)
        return make_readout(samples, *flags, *([22] if sign < 0 else []), line=line)

    readouts = [make_echo(32, sign, 24) for sign in (1, -1, 1)]
    readouts += [make_echo(line, (-1) ** line) for line in range(64)]
    assert_close(read_scan(write(readouts)).image(), blob_image(64), 1e-3)


def test_lines_are_placed_by_their_stored_coordinates(write, rng, assert_close):
    readouts = []
    for line in rng.permutation(64):
        order = np.arange(64)[:: (-1) ** line]
        k = np.stack([order, 0 * order + line], axis=1) / 64 - 0.5
        readouts.append(make_readout(KSPACE[order, line], trajectory=k))
    assert_close(read_scan(write(readouts)).kspace, KSPACE)


def test_data_that_would_open_as_nonsense_are_refused(write):
    angles = np.pi * np.arange(64) / 64
    spokes = np.multiply.outer(np.arange(-32, 32), np.stack([np.cos(angles), np.sin(angles)], 1))
    interleaved = np.arange(63).reshape(3, 21).T.ravel()
    siemens = header_xml((64, 64, 1), (64, 64, 1), extra=SIEMENS)
    bands = b"<parallelImaging><multiband><multiband_factor>2</multiband_factor></multiband>"
    three = SQUARE.replace(
        b"<encodingLimits>", b"<encodingLimits><slice><maximum>2</maximum></slice>"
    )
    two_slices = make_lines(KSPACE) + make_lines(KSPACE, slice=1)
    for readouts, xml, message in [
        (make_lines(blob_spectrum(spokes)), SQUARE, "--seq"),
        (make_lines(blob_spectrum(spokes[32:].repeat(2, axis=0))), SQUARE, "--seq"),
        (make_lines(KSPACE[:, interleaved]), siemens, "--seq"),
        (make_lines(KSPACE.repeat(3, axis=1)), siemens, "--seq"),
        (
            two_slices,
            SQUARE.replace(b"</encoding>", bands + b"</parallelImaging></encoding>"),
            "multiband",
        ),
        (two_slices, three, "2 of its 3 slices"),
        (two_slices[:-9], SQUARE, "slices lack lines"),
    ]:
        with pytest.raises(InputError, match=message):
            read_scan(write(readouts, xml))


def test_a_stream_that_is_cut_short_is_refused(write):
    path = write(make_lines(KSPACE))
    content = path.read_bytes()
    for length in (len(content) - 2, len(content) - 100):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"cut short|incomplete"):
            read_scan(path)


def test_adjustments_are_passed_over_and_one_of_several_scans_must_be_named(tmp_path):
    path = write_hdf5(tmp_path / "scan.h5", SQUARE, make_lines(KSPACE), "dataset_2")
    write_hdf5(path, SQUARE, [make_readout(np.ones(64), 19)], "dataset_3")
    assert len(read_scan(path).lines) == 64
    write_hdf5(path, SQUARE, make_lines(KSPACE, lines=range(16, 48)), "dataset_10")
    with pytest.raises(InputError, match="dataset_2, dataset_10"):
        read_scan(path)
    assert len(read_scan(path, part="dataset_10").lines) == 32


def test_an_elliptical_scan_has_all_its_lines(write):
    kspace = fft2(np.ones((8, 12, 20)))
    xml = header_xml((8, 20, 12), (8, 20, 12))
    for radius, is_whole in [(1, True), (0.5, False)]:
        readouts = [
            make_readout(kspace[:, z, y], line=y, partition=z)
            for z, y in np.ndindex(12, 20)
            if np.hypot((z - 5.5) / 6, (y - 9.5) / 10) < radius or (not is_whole and (y + z) % 2)
        ]
        contents = inspect(write(readouts, xml))
        assert (contents.lines_acquired == 20) == (contents.sampling == "cartesian") == is_whole


@pytest.mark.parametrize("space", [0, 1])
def test_recon_unfolds_an_accelerated_scan_by_default(write, coil_images, space, apart):
    images = coil_images(40, 40)[0]
    kspace, xml = fft2(images), header_xml((40, 40, 1), (40, 40, 1))
    reference = make_lines(kspace, 20, lines=range(10, 30))
    if space:  # a separate scan of low resolution, which numbers its lines from zero
        other = header_xml((24, 20, 1), (24, 20, 1), pixel_mm=0)
        other = other[other.index(b"<encoding>") :].replace(b">0<", b">80<")
        xml = xml.replace(b"</ismrmrdHeader>", other)
        reference = make_lines(kspace[:, 8:32, 10:30], 20, encoding_space_ref=1)
    path, notes = write(reference + make_lines(kspace, lines=range(0, 40, 2)), xml), []
    assert apart(reconstruct(path, notify=notes.append).squeeze(), rss(images)) < 0.1
    assert apart(reconstruct(path, method="rss").squeeze(), rss(images)) > 0.4
    reconstruct(write(make_lines(kspace[:1], lines=range(0, 40, 2)), xml), notify=notes.append)
    reconstruct(write(make_lines(kspace, lines=range(0, 40, 2)), xml), notify=notes.append)
    assert ["may be folded" in note for note in notes] == [False, True, True]


def test_recon_unfolds_across_a_slab(write, coil_images, apart):
    images = coil_images(24, 24, coils=6, slices=2)  # Its slices lie along the readout.
    kspace = fft2(images)
    kspace = np.stack([kspace[1] - kspace[0], kspace[1] + kspace[0]], axis=1) / np.sqrt(2)
    readouts = [
        make_readout(kspace[:, :, z, y], *flags, line=y, partition=z)
        for z, y in np.ndindex(24, 24)
        for flags, is_read in [((), z % 2 == 0), ((20,), max(abs(z - 11.5), abs(y - 11.5)) < 9)]
        if is_read
    ]
    path = write(readouts, header_xml((2, 24, 24), (2, 24, 24)))
    assert apart(reconstruct(path).squeeze(), rss(images).swapaxes(0, 1)) < 0.1
