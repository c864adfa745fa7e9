"""A DICOM series keeps its numbering, its phase encoding and its kinds of image apart."""

import shutil

import numpy as np
import pydicom
import pytest
from pydicom.data import get_testdata_file

from scantrial import InputError, import_cohort, read_scan, reconstruct
from scantrial.data.orientation import Reorientation, axis_codes
from tests.data.dicom_exports import Stack, ball_in, write_series

CENTRE = np.array([25.0, -30, 8])
STACK = Stack.of((3, 12, 10))
GE_SLICES = (0x21, "GEMS_RELA_01", 0x4F, "SS")
PHILIPS_SLICES = (0x2001, "Philips Imaging DD 001", 0x18, "SL")
SIEMENS_PROTOCOL = (0x29, "SIEMENS CSA HEADER", 0x20, "OB")


def write_kinds(folder, kinds):
    """Write one series with a stack for each set of attributes, of brightness 1, 2 and so on."""
    for index, tags in enumerate(kinds):
        volume = np.full(STACK.shape, index + 1)
        write_series(folder, STACK, volume, 3 * index + 1, SeriesInstanceUID="1.2", **tags)
    return folder


def levels(scan):
    """Return the brightness of each contrast's frames."""
    return scan.image()[1].mean(axis=(2, 3)).round().astype(int).tolist()


def image_type(*words):
    return {"ImageType": ["DERIVED", "PRIMARY", *words]}


def private(*element):
    return {"private": [element]}


@pytest.mark.parametrize(
    ("kinds", "names"),
    [
        ([image_type(w, w) for w in ("F", "IP", "OP", "W")], "fat in_phase opposed_phase water"),
        ([{"InversionTime": ti, "AcquisitionNumber": ti} for ti in (100, 900)], "ti100 ti900"),
        ([{"FlipAngle": 3}, {"FlipAngle": 15}], "flip3 flip15"),
        ([{"DiffusionBValue": b} for b in (0, 800, 800)], "b0 b800_1 b800_2"),
        ([private(0x19, "SIEMENS MR HEADER", 0x0C, "IS", b) for b in (0, 50)], "b0 b50"),
        ([private(0x43, "GEMS_PARM_01", 0x39, "IS", [b, 8]) for b in (0, 10**9 + 50)], "b0 b50"),
        ([private(0x2001, "Philips Imaging DD 001", 3, "FL", b) for b in (0, 50)], "b0 b50"),
        ([private(0x65, "Image Private Header", 9, "FD", b) for b in (0, 50)], "b0 b50"),
        ([{"SequenceName": f"*ep_b{b}t"} for b in (0, 50)], "b0 b50"),
        ([{}, {}], ""),
    ],
)
def test_unlike_images_are_contrasts_and_never_frames(tmp_path, kinds, names):
    scan = read_scan(write_kinds(tmp_path, kinds))
    assert scan.contrasts == tuple(names.split())
    assert levels(scan) == [[level + 1] for level in range(len(kinds))]


@pytest.mark.parametrize(
    "other",
    [
        private(0x43, "GEMS_PARM_01", 0x2F, "SS", 1),
        image_type("PHASE MAP", "P"),
        image_type("B0 MAP", "B0"),
        image_type("VELOCITY MAP"),
    ],
)
def test_only_the_magnitude_is_read_and_the_rest_is_listed(tmp_path, other):
    cohort = import_cohort(write_kinds(tmp_path / "in", [other, {}]), tmp_path / "cohort")
    assert levels(cohort.scan(0)) == [[2]]
    assert "3 of its images are phase" in cohort.skipped[0].reason


def test_a_ge_field_map_is_known_by_its_sequence(tmp_path):
    tags = {"private": [(0x19, "GEMS_ACQU_01", 0x9C, "LO", "3db0map"), (*GE_SLICES, 3)]}
    assert levels(read_scan(write_kinds(tmp_path, [tags, tags]))) == [[2]]


def test_frames_keep_their_order_across_midnight(tmp_path):
    times = [{"AcquisitionTime": time} for time in ("000010", "235950", "235920")]
    assert levels(read_scan(write_kinds(tmp_path, times))) == [[3, 2, 1]]


@pytest.mark.parametrize("reverse", [False, True])
def test_slice_labels_count_in_the_order_of_the_instance_numbers(tmp_path, reverse):
    stack = Stack.of((4, 12, 10), reverse=reverse)
    write_series(tmp_path / "in", stack, np.ones(stack.shape) * [[[9]], [[1]], [[2]], [[3]]])
    (tmp_path / "in/labels.csv").write_text("patient,slice,tumour\nin,0,1\nin,3,0\n")
    cohort = import_cohort(tmp_path / "in", tmp_path / "cohort")
    assert cohort.members[0].labels["tumour"] == [1, None, None, 0]
    assert cohort.scan(0).image().mean(axis=(1, 2, 3, 4)).round().tolist() == [9, 1, 2, 3]


def test_slice_labels_are_refused_for_interleaved_numbers(tmp_path):
    images = write_series(tmp_path / "in", STACK, np.ones(STACK.shape))
    images[0].InstanceNumber, images[1].InstanceNumber = 2, 1
    for image, name in zip(images, ("IM1_001", "IM1_002"), strict=False):
        image.save_as(tmp_path / "in" / name, enforce_file_format=True)
    (tmp_path / "in/labels.csv").write_text("patient,slice,tumour\nin,0,1\n")
    with pytest.raises(InputError, match="slice's number is unclear"):
        import_cohort(tmp_path / "in", tmp_path / "cohort")


@pytest.mark.parametrize(
    ("lost", "tags"),
    [
        (1, {}),
        (5, {"ImagesInAcquisition": 5}),
        (5, private(*GE_SLICES, 5)),
        (5, private(*PHILIPS_SLICES, 5)),
        (5, private(*SIEMENS_PROTOCOL, b"\nsSliceArray.lSize\t = \t5\n")),
    ],
)
def test_a_series_without_an_end_slice_is_refused(tmp_path, lost, tags):
    stack = Stack.of((5, 12, 10))
    write_series(tmp_path, stack, np.ones(stack.shape), **tags)
    assert read_scan(tmp_path).slices == 5
    (tmp_path / f"IM1_{lost:03d}").unlink()
    with pytest.raises(InputError, match="Is a file missing"):
        read_scan(tmp_path)


@pytest.mark.parametrize(
    ("tags", "codes", "lines"),
    [
        ({}, "PLS", 20),
        ({"AcquisitionMatrix": [0, 24, 13, 0], "InPlanePhaseEncodingDirection": "ROW"}, "PLS", 13),
        ({"AcquisitionMatrix": [20, 0, 0, 12], "InPlanePhaseEncodingDirection": "COL"}, "RPS", 12),
        # Half of the image's width is padding, so 5 lines resolve what 10 would over all of it.
        ({"AcquisitionMatrix": [0, 24, 5, 0], "PercentPhaseFieldOfView": 41.67}, "PLS", 10),
    ],
)
def test_lines_run_as_the_scanner_encoded_them(tmp_path, rng, assert_close, tags, codes, lines):
    stack = Stack.of(degrees=(10, 5, 15))
    write_series(tmp_path / "in", stack, stack.head(CENTRE, rng), **tags)
    scan = read_scan(tmp_path / "in")
    assert (axis_codes(scan), len(scan.lines)) == (codes, lines)
    np.testing.assert_array_equal(scan.image()[:, 0, 0] > 600, ball_in(scan, CENTRE))
    reconstruct(tmp_path / "in", out=tmp_path / "image.nii")
    assert_close(read_scan(tmp_path / "image.nii").image(), scan.image())
    # A model that records no orientation was trained on the radiological view.
    assert axis_codes(Reorientation.to_match(scan, []).apply(scan)) == "PLS"


@pytest.mark.parametrize("name", ["RLE", "jpeg_ls_lossless", "jp2klossless", "bigendian"])
def test_compressed_pixels_equal_the_plain_ones(name):
    plain, packed = (
        get_testdata_file(f"MR_small{end}.dcm", download=False) for end in ("", f"_{name}")
    )
    np.testing.assert_array_equal(read_scan(packed).kspace, read_scan(plain).kspace)


def test_files_with_no_preamble_open_and_keep_their_private_tags(tmp_path):
    write_kinds(tmp_path, [private(0x65, "Image Private Header", 9, "FD", b) for b in (0, 50)])
    for file in list(tmp_path.iterdir()):
        image = pydicom.dcmread(file)
        image.preamble = None
        del image.file_meta
        image.save_as(file, implicit_vr=True, little_endian=True, force_encoding=True)
    assert read_scan(tmp_path).contrasts == ("b0", "b50")


def test_other_objects_and_copies_beside_a_series_do_not_spoil_it(tmp_path):
    image = write_series(tmp_path / "in", STACK, np.ones(STACK.shape))[0]
    shutil.copy(tmp_path / "in/IM1_002", tmp_path / "in/copy")
    image.SOPClassUID = "1.3.46.670589.11.0.0.12.2"
    del image.PixelData
    image.save_as(tmp_path / "in/XX_0001", enforce_file_format=True)
    cohort = import_cohort(tmp_path / "in", tmp_path / "cohort")
    assert cohort.scan(0).kspace.shape[:3] == (3, 1, 1)
    assert [(item.source, "private" in item.reason) for item in cohort.skipped] == [
        ("XX_0001", True)
    ]


def test_series_that_share_a_number_can_still_be_chosen(tmp_path):
    for level, description in enumerate(["Ax T2", "Ax T2 FLAIR"], 1):
        tags = {"SeriesInstanceUID": f"1.2.{level}", "SeriesDescription": description}
        write_series(tmp_path / str(level), STACK, np.full(STACK.shape, level), **tags)
    with pytest.raises(InputError, match=r"series 1\.2\.1, 1\.2\.2\."):
        read_scan(tmp_path)
    for part, level in {"1.2.2": 2, "t2": 1, "FLAIR": 2, "ax t2": 1}.items():
        assert levels(read_scan(tmp_path, part=part)) == [[level]]
