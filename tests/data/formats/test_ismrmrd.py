from dataclasses import replace

import h5py
import ismrmrd
import nibabel
import numpy as np
import pytest

from benchmarks.fastmri_files import fft2, header_xml, ifft2, middle, rss
from scantrial import InputError, import_cohort, read_scan, reconstruct
from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.formats.ismrmrd import read_content
from scantrial.data.formats.pictures import reconstruct_pictures
from scantrial.data.formats.raw_scan import assemble
from scantrial.data.formats.records import select_readouts


def make_readout(samples, *flags, trajectory=None, **fields):
    acquisition = ismrmrd.Acquisition.from_array(
        np.ascontiguousarray(samples, np.complex64), trajectory
    )
    acquisition.center_sample = samples.shape[1] // 2
    for flag in flags:
        acquisition.set_flag(flag)
    for name, value in fields.items():
        name = {"line": "kspace_encode_step_1", "partition": "kspace_encode_step_2"}.get(name, name)
        setattr(acquisition.idx if hasattr(acquisition.idx, name) else acquisition, name, value)
    return acquisition


def make_lines(kspace, **fields):
    return [
        make_readout(kspace[..., line], line=line, **fields) for line in range(kspace.shape[-1])
    ]


@pytest.fixture
def write(tmp_path):
    def write(readouts, *sizes, **header):
        (tmp_path / "scan.h5").unlink(missing_ok=True)
        with ismrmrd.Dataset(tmp_path / "scan.h5") as dataset:
            dataset.write_xml_header(header_xml(*sizes, **header))
            for acquisition in readouts:
                dataset.append_acquisition(acquisition)
        return tmp_path / "scan.h5"

    return write


@pytest.mark.parametrize(
    "options", ["-m 64", "-m 33 -c 3 -C", "-m 31 -O 1", "-m 21 -O 6 -c 1", "-m 32 -k -r 2"]
)
def test_the_image_is_that_of_ismrmrd_tools(tool, tmp_path, options, assert_close):
    tool(f"ismrmrd_generate_cartesian_shepp_logan {options} -o scan.h5")
    tool("ismrmrd_recon_cartesian_2d scan.h5")
    with h5py.File(tmp_path / "scan.h5") as file:
        theirs = file["dataset/cpp/data"][()].squeeze().T
    ours = reconstruct(tmp_path / "scan.h5")[0, 0, -1]
    assert_close(ours / ours.max(), theirs / theirs.max())  # their FFT is not normalised


def test_calibration_lines_are_not_image_lines(tool, tmp_path):
    tool("ismrmrd_generate_cartesian_shepp_logan -m 32 -a 2 -w 8 -o scan.h5")
    filled = read_scan(tmp_path / "scan.h5").kspace.any(axis=(0, 1, 3, 4))
    assert filled.tolist() == [[True, False] * 16, [False, True] * 16]


@pytest.mark.parametrize("oversampling", [1, 2, 6])
def test_reversed_averaged_and_stray_readouts(write, coil_images, rng, oversampling, assert_close):
    images = coil_images(10 * oversampling, 9)[0]
    kspace, junk = fft2(images), 99 * np.ones(images.shape[:2])
    readouts = [make_readout(junk, flag, line=4) for flag in (20, 23, 24, 26, 27, 28, 29, 30, 31)]
    readouts += [make_readout(kspace[..., n] + 1, 21, line=n) for n in range(9)]
    readouts += [make_readout(kspace[:, ::-1, n] - 1, 22, line=n, average=1) for n in range(9)]
    shuffled = [readouts[index] for index in rng.permutation(len(readouts))]
    path = write(shuffled, (10 * oversampling, 9, 1), (10, 9, 1))
    assert_close(reconstruct(path), middle(rss(images), 10, 9))


def test_partial_fourier_and_a_partial_echo_land_about_dc(write, coil_images, assert_close):
    kspace = fft2(coil_images(16, 12)[0])
    kspace[:, :4], kspace[..., :3] = 0, 0
    readouts = make_lines(kspace[:, 4:, 3:], center_sample=4)
    scan = read_scan(write(readouts, (16, 12, 1), (16, 12, 1), limits=(3, 8)))
    assert_close(scan.kspace, kspace)
    assert scan.lines.tolist() == list(range(-3, 6))


def test_a_larger_recon_matrix_interpolates(write, coil_images, assert_close):
    kspace = fft2(coil_images(16, 8)[0])
    scan = read_scan(write(make_lines(kspace), (16, 8, 1), (16, 16, 1), shown_mm=(16, 16, 5)))
    expected = rss(ifft2(np.pad(kspace, [(0, 0), (8, 8), (4, 4)])))
    assert_close(scan.image(), middle(expected, 16, 16))
    assert (len(scan.lines), scan.voxel_mm) == (8, (1, 1, 5))


def test_partitions_become_slices(write, coil_images, assert_close):
    images = coil_images(8, 6, slices=5)
    kspace = np.fft.fftshift(np.fft.fft(np.fft.ifftshift(fft2(images), 0), axis=0, norm="ortho"), 0)
    readouts = [acquisition for z in range(5) for acquisition in make_lines(kspace[z], partition=z)]
    assert_close(reconstruct(write(readouts, (8, 6, 5), (8, 6, 3))), rss(images)[1:4])


def test_interleaved_slices_are_sorted_and_placed_in_the_patient(write, tmp_path):
    readouts = []
    for counter, height in enumerate([0, 12, 6]):
        image = np.zeros((1, 16, 10))
        image[0, 8 + 2, 5 - 3] = 1 + height  # 4 mm along the readout, 6 mm against the phase
        directions = {"read_dir": (0, 1, 0), "phase_dir": (1, 0, 0), "slice_dir": (0, 0, 1)}
        readouts += make_lines(fft2(image), slice=counter, position=(10, 20, height), **directions)
    reconstruct(write(readouts, (16, 10, 1), (7, 8, 1)), out=tmp_path / "image.nii.gz")
    image = nibabel.load(tmp_path / "image.nii.gz")
    spots = np.argwhere(image.get_fdata() > 0.5)
    np.testing.assert_allclose(image.get_fdata()[tuple(spots.T)], [1, 7, 13], rtol=1e-5)
    expected = [[-4, -24, height] for height in (0, 6, 12)]
    np.testing.assert_allclose(
        nibabel.affines.apply_affine(image.affine, spots), expected, atol=1e-4
    )


def test_import_whitens_by_the_noise_scan_and_keeps_no_identifier(write, rng, tmp_path):
    def noise(*shape):
        white = rng.standard_normal((3, *shape, 2)) @ [1, 1j]
        return np.tensordot([[1, 0, 0], [0.9j, 0.5, 0], [0, 1, 3]], white, 1)

    readouts = [make_readout(noise(4000), 19), *make_lines(noise(64, 64))]
    subject = "<subjectInformation><patientID>secret</patientID></subjectInformation>"
    write(readouts, (64, 64, 1), (64, 64, 1), extra=subject)
    cohort = import_cohort(tmp_path, tmp_path / "cohort")
    covariance = np.cov(cohort.scan(0).kspace.reshape(3, -1))
    np.testing.assert_allclose(covariance / covariance.trace(), np.eye(3) / 3, atol=0.025)
    assert not any(b"secret" in file.read_bytes() for file in cohort.folder.rglob("*.*[vny]"))


@pytest.mark.parametrize(("scale", "units"), [(1, None), (1 / 32, None), (7, "refused")])
def test_a_radial_file_keeps_its_trajectory(write, tmp_path, scale, units, assert_close):
    angle, radius = np.pi * np.arange(60) / 60, np.arange(-16, 16, 0.25)
    spokes = np.stack([np.outer(np.cos(angle), radius), np.outer(np.sin(angle), radius)], -1)
    # A Gaussian of 3 pixels at (4, -6) has a Gaussian spectrum.
    spectrum = np.exp(-2 * (np.pi * 3 / 32) ** 2 * (spokes**2).sum(-1))
    samples = 2 * np.pi * 9 / 32 * spectrum * np.exp(-2j * np.pi * spokes @ [4, -6] / 32)
    readouts = [
        make_readout(values[None], trajectory=np.float32(scale * spoke))
        for values, spoke in zip(samples, spokes, strict=True)
    ]
    path = write(
        readouts, (32, 32, 1), (32, 32, 1), trajectory="radial" if scale < 1 else "cartesian"
    )
    if units:
        with pytest.raises(InputError, match="--trajectory-units"):
            read_scan(path)
        return
    scan = import_cohort(tmp_path, tmp_path / "cohort").scan(0)
    assert_close(scan.trajectory, spokes.swapaxes(0, 1))
    y, x = np.mgrid[-16:16, -16:16]
    assert_close(scan.image(), np.exp(-((y - 4) ** 2 + (x + 6) ** 2) / 18), within=0.02)


def test_files_that_cannot_give_an_image_say_why(write):
    size, ones = (8, 8, 1), np.ones((1, 8, 8))
    far_apart = [make_readout(ones[0, :1], line=65535, slice=n, phase=n, set=n) for n in range(30)]
    for readouts, header, message in [
        ([make_readout(ones[0], 19)], {}, "no image readouts"),
        (make_lines(ones), {"trajectory": "spiral"}, "'spiral', and the file does not hold it"),
        (make_lines(ones * np.nan), {}, "NaN"),
        (far_apart + make_lines(ones), {}, "over the limit"),
    ]:
        with pytest.raises(InputError, match=message):
            read_scan(write(readouts, size, size, **header))


@pytest.mark.parametrize(
    ("encoded", "recon", "gain"),
    [
        ((16, 10), (7, 7), 1),
        ((15, 9), (15, 9), 1e-6),
        ((21, 8), (10, 5), 1e25),
        ((8, 6), (12, 9), 1e-25),
    ],
)
def test_pictures_made_without_kspace_are_the_scans_images(
    write, coil_images, encoded, recon, gain, assert_close
):
    kspace = gain * fft2(coil_images(*encoded, slices=2))
    readouts = [
        acquisition
        for index, average, phase in np.ndindex(2, 2, 2)
        for acquisition in make_lines(
            kspace[index] * (1 + average + 3j * phase), slice=index, average=average, phase=phase
        )[1:]
    ]
    size_mm = {"shown_mm": (16, 12, 5)} if recon > encoded else {}
    path = write(readouts, (*encoded, 1), (*recon, 1), **size_mm)
    xml, records, _ = read_content(path)
    encoding = EncodingSpace.from_xml(xml)
    pictures = reconstruct_pictures(
        select_readouts(records, np.ones(len(readouts), bool)), encoding
    )
    scan = read_scan(path)
    assert pictures.images.shape == (2, 1, 2, *recon)
    assert_close(pictures.images, scan.image())
    assert np.array_equal(pictures.acquired, scan.acquired)
    assert np.array_equal(pictures.affine, scan.affine)


def test_pictures_along_a_trajectory_are_the_scans_images(tool, tmp_path, assert_close):
    tool("ismrmrd_generate_cartesian_shepp_logan -m 24 -c 2 -r 2 -k -o scan.h5")
    xml, records, _ = read_content(tmp_path / "scan.h5")
    stated = EncodingSpace.from_xml(xml)
    encoding = replace(stated, trajectory="other", trajectory_units="cycles/pixel")
    readouts = select_readouts(records, np.ones(len(records.head), bool))
    scan = assemble(readouts, encoding)
    assert scan.trajectory is not None and scan.frames == 2
    assert_close(reconstruct_pictures(readouts, encoding).images, scan.image())


@pytest.mark.parametrize("codec", ["utf-8", "utf-16"])
def test_a_header_may_declare_no_entities(codec):
    header = '<!DOCTYPE a [<!ENTITY b "8">]><a><encoding>&b;</encoding></a>'
    with pytest.raises(InputError, match="DOCTYPE"):
        EncodingSpace.from_xml(header.encode(codec))
