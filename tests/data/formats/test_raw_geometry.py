"""An object keeps its side, place and size through every raw format."""

import re

import h5py
import ismrmrd
import numpy as np
import pytest
import twixtools
from scipy.spatial.transform import Rotation

from benchmarks.fastmri_files import fft2, header_xml
from benchmarks.raw_files import (
    SIEMENS,
    blob_image,
    blob_spectrum,
    make_readout,
    write_hdf5,
    write_stream,
)
from scantrial import InputError, read_scan
from scantrial.data.formats import mrd
from scantrial.data.orientation import Reorientation, axis_codes

SAGITTAL = {"read_dir": (0, 0, 1), "phase_dir": (0, -1, 0), "slice_dir": (1, 0, 0)}
AXES = np.array(list(SAGITTAL.values()))
CENTRE, SPOT = np.array([3, 4, 5]), np.array([5, 6, -8])  # LPS mm, the spot from the centre
ANGLES, RADII = np.pi * np.arange(52) / 52, np.arange(-16, 16, 0.5)
SPOKES = np.stack([np.outer(np.cos(ANGLES), RADII), np.outer(np.sin(ANGLES), RADII)], axis=-1)


def find_spot(scan):
    """Return the LPS position of the brightest voxel."""
    image = scan.image()[:, 0, 0]
    index, row, column = np.unravel_index(image.argmax(), image.shape)
    return (scan.affine @ (row, column, index, 1))[:3] * (-1, -1, 1)


@pytest.mark.parametrize("write", [write_hdf5, write_stream])
@pytest.mark.parametrize("vendor", ["", SIEMENS])
@pytest.mark.parametrize("trajectory", ["cartesian", "radial"])
@pytest.mark.parametrize("slab_heights_mm", [(0,), (20, 0), (0, 20)])
def test_a_spot_in_a_sagittal_slab(tmp_path, write, vendor, trajectory, slab_heights_mm):
    grid = np.stack(np.meshgrid(np.arange(-16, 16), np.arange(-16, 16)), axis=-1)
    readouts = []
    for slab, partition in np.ndindex(len(slab_heights_mm), 4):
        position = CENTRE + slab_heights_mm[slab] * AXES[2]
        for line, k in enumerate(SPOKES if trajectory == "radial" else grid):
            phase = np.column_stack([k, 0 * k[:, 0] + partition - 2]) @ (AXES @ SPOT / (64, 64, 20))
            samples = np.exp((2j if vendor else -2j) * np.pi * phase) / (1 + slab_heights_mm[slab])
            fields = {"line": line, "partition": partition, "slice": slab, "position": position}
            stored = k if trajectory == "radial" else None
            readouts.append(make_readout(samples, trajectory=stored, **fields, **SAGITTAL))
    xml = header_xml((32, 32, 4), (32, 32, 4), trajectory=trajectory, extra=vendor)
    scan = read_scan(write(tmp_path / "scan.mrd", xml, readouts))
    assert (scan.slices, scan.plane) == (4 * len(slab_heights_mm), "sagittal")
    np.testing.assert_allclose(find_spot(scan), CENTRE + SPOT, atol=1e-4)


def test_a_spot_in_a_twix_slab_with_extra_counters_and_dummy_lines(shared, tmp_path):
    (scan,) = twixtools.read_twix(str(shared / "raw_kspace/twixtools_gre.dat"), verbose=False)
    header = scan["hdr_str"].tobytes()
    for name in (b"lPartitions", b"lImagesPerSlab"):
        pattern = rb"(sKSpace\." + name + rb"\s*=\s*)(\d+)"
        header = re.sub(pattern, lambda match: match[1] + b"4".rjust(len(match[2])), header)
    scan["hdr_str"] = np.frombuffer(header, scan["hdr_str"].dtype)
    spot = np.array([1, 10, -15])  # in a slab of 200 x 200 x 4 mm
    axes = AXES * [[-1], [1], [1]]
    quaternion = np.roll(Rotation.from_matrix(axes[[1, 0, 2]].T).as_quat(), 1)
    blocks = []
    for b_value, partition, line in np.ndindex(2, 4, 20):
        k = np.stack(np.broadcast_arrays(np.arange(-160, 160), line - 10, partition - 2), axis=1)
        samples = np.exp(2j * np.pi * k @ (axes @ spot / (400, 200, 4))) / (1 + b_value)
        block = scan["mdb"][0].convert_to_local()
        block.data = np.complex64([samples, samples])
        mdh = block.mdh
        mdh.Counter.Lin, mdh.Counter.Par, mdh.Counter.Ida = line + 70, partition, b_value
        mdh.CenterPar, mdh.SliceData.Quaternion[:] = 2, quaternion.tolist()
        mdh.SliceData.SlicePos.Sag, mdh.SliceData.SlicePos.Cor, mdh.SliceData.SlicePos.Tra = CENTRE
        blocks.append(block)
    for flag in ("RETRO_DUMMYSCAN", "SLICE_ACCEL_REFSCAN"):
        blocks.append(scan["mdb"][80].convert_to_local())
        blocks[-1].data = 1e3 * np.ones((2, 320), np.complex64)
        blocks[-1].add_flag(flag)
    twixtools.write_twix([scan | {"mdb": blocks}], str(tmp_path / "slab.dat"))
    slab = read_scan(tmp_path / "slab.dat")
    np.testing.assert_allclose(find_spot(slab), CENTRE + spot, atol=1e-3)
    first, second = slab.image().max(axis=(0, 2, 3, 4))
    assert first == pytest.approx(2 * second, rel=1e-4)


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_spot_in_a_file_of_images(tmp_path, is_stream):
    path, messages = tmp_path / "images.mrd", []
    xml = header_xml((16, 12, 1), (16, 12, 1)).replace(
        b"<encodingLimits>", b"<encodingLimits><slice><maximum>2</maximum></slice>"
    )
    for series, count in [(1, 3), (2, 2)]:
        for index in range(count):
            pixels = np.ones((12, 16), np.int16)
            pixels[6 - 3, 8 - 4] = 9 if index == 1 else 1
            fields = {"position": CENTRE + 5 * index * AXES[2], "field_of_view": (32, 24, 5)}
            fields |= {"slice": index, "image_series_index": series, **SAGITTAL}
            messages.append(mrd.Image.of(pixels, {}, **fields))
    if is_stream:
        write_stream(path, xml, messages)
    else:
        with ismrmrd.Dataset(path) as dataset:
            dataset.write_xml_header(xml)
            for message in messages:
                image = ismrmrd.Image.from_bytes(bytes(message)[2:])
                dataset.append_image(f"image_{image.image_series_index}", image)
    np.testing.assert_allclose(find_spot(read_scan(path, part="image_1")), CENTRE + SPOT, atol=1e-4)
    with pytest.raises(InputError, match=r"image_1, image_2\. Choose one with --part"):
        read_scan(path)
    with pytest.raises(InputError, match="2 of its 3 slices"):
        read_scan(path, part="image_2")
    assert h5py.is_hdf5(path) != is_stream


@pytest.mark.parametrize(
    ("encoded", "shown", "scale", "size"),
    [
        ((32, 32), (64, 64), 1 / 32, 64),  # interpolated, in cycles/pixel
        ((64, 64), (32, 32), 2, 32),  # oversampled, in steps of the encoded grid
        ((64, 64), (48, 48), 2 * np.pi / 32, 48),  # both, in rad/pixel
        ((64, 32), (32, 32), 1, 32),  # an oversampled readout, in cycles/FOV
        ((64, 52), (32, 32), 1 / 32, 32),  # a header that counts samples and spokes
    ],
)
def test_a_radial_object_keeps_its_size(tmp_path, encoded, shown, scale, size, assert_close):
    xml = header_xml((*encoded, 2), (*shown, 1), shown_mm=(64, 64, 5), trajectory="radial")
    readouts = [make_readout(blob_spectrum(k), trajectory=scale * k) for k in SPOKES]
    scan = read_scan(write_stream(tmp_path / "scan.h5", xml, readouts))
    assert_close(scan.trajectory, SPOKES.swapaxes(0, 1))
    assert_close(scan.image(), blob_image(size), 0.06)
    np.testing.assert_allclose(scan.voxel_mm, (64 / size, 64 / size, 5))


@pytest.mark.parametrize(("unit_mm", "directions"), [(1, {}), (1000, SAGITTAL), (1000, {})])
def test_slices_are_spaced_by_their_positions_in_any_unit(tmp_path, unit_mm, directions):
    xml = header_xml((8, 8, 1), (8, 8, 1), pixel_mm=2 / unit_mm)
    xml = xml.replace(b"<z>5</z>", f"<z>{5 / unit_mm}</z>".encode())
    readouts = [
        make_readout(samples, line=line, slice=index, position=(mm / unit_mm, 0, 0), **directions)
        for index, mm in enumerate([0, 13, 6.5])
        for line, samples in enumerate(fft2(np.full((8, 8), 1 + mm)).T)
    ]
    scan = read_scan(write_stream(tmp_path / "scan.mrd", xml, readouts))
    np.testing.assert_allclose(scan.voxel_mm, (2, 2, 6.5), rtol=1e-5)
    np.testing.assert_allclose(scan.image().mean(axis=(1, 2, 3, 4)), [1, 7.5, 14], rtol=1e-5)


@pytest.mark.parametrize("target", ["PIR", "AIL", "PSL", "IPL", "SPL", "IAR"])
def test_a_trajectory_turns_with_its_image(tmp_path, target, assert_close):
    xml = header_xml((32, 32, 1), (32, 32, 1), trajectory="radial")
    readouts = [make_readout(blob_spectrum(k), trajectory=k, **SAGITTAL) for k in SPOKES]
    scan = read_scan(write_stream(tmp_path / "scan.mrd", xml, readouts))
    reorientation = Reorientation.to_match(scan, [target])
    turned = reorientation.apply(scan, keep_lines=True)
    assert axis_codes(turned) == target
    assert_close(reorientation.restore_images(turned.image()), scan.image(), 5e-3)
    assert np.array_equal(turned.trajectory, scan.trajectory) == (target == "IPL")
