"""A mask marks the same tissue in every format, and on any grid."""

import nrrd
import numpy as np
import pytest

from scantrial import InputError, read_scan
from scantrial.data.formats import read_segmentation
from tests.data.dicom_exports import (
    Stack,
    ball_in,
    circles,
    dice,
    examination,
    write_itk,
    write_rtstruct,
    write_seg,
    write_series,
)

CENTRE, OTHER_CENTRE = np.array([25.0, -30, 8]), np.array([-30.0, 35, -10])
STACK = Stack.of((8, 36, 30), (8, 5, 5), degrees=(15, -10, 20), reverse=True)
SAGITTAL = Stack.of((40, 44, 48), (3, 3, 3), degrees=(90, 0, 90))


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    """A scan with phase encoding down its rows, its images, and a second series of that visit."""
    folder, visit = tmp_path_factory.mktemp("series"), examination()
    head = STACK.head(CENTRE, np.random.default_rng(0))
    images = write_series(folder / "a", STACK, head, InPlanePhaseEncodingDirection="COL", **visit)
    others = write_series(folder / "b", SAGITTAL, np.ones(SAGITTAL.shape), **visit)
    return read_scan(folder / "a"), images, others


def read(path, scan, *names):
    return read_segmentation(path, scan, names)[:, 0]


@pytest.mark.parametrize("suffix", [".nii.gz", ".seg.nrrd", ".mha"])
def test_a_mask_cropped_to_its_box_or_on_another_grid(series, tmp_path, suffix):
    scan = series[0]
    cropped = write_itk(tmp_path / f"a{suffix}", STACK, STACK.ball(CENTRE), crop=True)
    np.testing.assert_array_equal(read(cropped, scan), ball_in(scan, CENTRE))
    finer = write_itk(tmp_path / f"b{suffix}", SAGITTAL, SAGITTAL.ball(CENTRE))
    assert dice(read(finer, scan) > 0, ball_in(scan, CENTRE)) > 0.9


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_a_dicom_segmentation(series, tmp_path, kind):
    scan, images, _ = series
    segments = {"core": STACK.ball(CENTRE), "satellite": STACK.ball(OTHER_CENTRE)}
    path = write_seg(tmp_path / "seg.dcm", images, segments, kind)
    first, second = ball_in(scan, CENTRE), ball_in(scan, OTHER_CENTRE)
    np.testing.assert_array_equal(read(path, scan), first + 2 * second)
    np.testing.assert_array_equal(read(path, scan, "Satellite"), second)
    with pytest.raises(InputError, match="It has: core, satellite"):
        read(path, scan, "liver")


def test_dicom_masks_that_were_drawn_on_another_series_of_the_visit(series, tmp_path):
    scan, _, others = series
    for path in (
        write_seg(tmp_path / "seg.dcm", others, {"tumour": SAGITTAL.ball(CENTRE)}),
        write_rtstruct(tmp_path / "rt.dcm", others[0], {"tumour": circles(SAGITTAL, CENTRE)}),
    ):
        assert dice(read(path, scan) > 0, ball_in(scan, CENTRE)) > 0.9


def test_a_structure_set_has_holes_and_its_body_and_margins_are_no_lesion(series, tmp_path):
    scan, images, _ = series
    structures = {
        "BODY": circles(STACK, np.zeros(3), 70),
        "GTV_1": circles(STACK, CENTRE),
        "PTV": circles(STACK, CENTRE, 30),
        "rim": [],
        "Eye_L": circles(STACK, OTHER_CENTRE),
    }
    path = write_rtstruct(tmp_path / "rt.dcm", images[0], structures)
    np.testing.assert_array_equal(read(path, scan), ball_in(scan, CENTRE))
    shell = {"rim": structures["PTV"] + structures["GTV_1"]}
    rim = read(write_rtstruct(tmp_path / "rim.dcm", images[0], shell), scan) > 0
    assert dice(rim, (read(path, scan, "PTV") > 0) & ~ball_in(scan, CENTRE)) > 0.99


@pytest.mark.parametrize("margin", [0, 0.5])
def test_contours_through_the_outer_pixels_or_around_them_fill_alike(series, tmp_path, margin):
    scan, images, _ = series
    corners = np.array([[0, -1, -1], [0, -1, 1], [0, 1, 1], [0, 1, -1]]) * [
        0,
        1 + margin,
        2 + margin,
    ]
    contour = STACK.points[3, 10, 10] + corners @ STACK.steps
    path = write_rtstruct(tmp_path / "rt.dcm", images[0], {"box": [contour]})
    assert read(path, scan).sum(axis=(1, 2)).tolist() == [0, 0, 0, 15, 0, 0, 0, 0]


def test_anatomy_in_a_segmentation_is_no_lesion(series, tmp_path):
    scan, images, _ = series
    segments = {"brain": np.ones(STACK.shape, bool), "tumour": STACK.ball(CENTRE)}
    path = write_seg(tmp_path / "seg.dcm", images, segments)
    np.testing.assert_array_equal(read(path, scan), ball_in(scan, CENTRE))


def test_slicers_layers_are_segments_and_not_frames(series, tmp_path):
    scan = series[0]
    header = {
        "space": "right-anterior-superior",
        "kinds": ["list", "domain", "domain", "domain"],
        "space directions": [[np.nan] * 3, *(STACK.steps * [-1, -1, 1])],
        "space origin": STACK.points[0, 0, 0] * [-1, -1, 1],
    }
    for index, name in enumerate(["core", "satellite"]):
        fields = {"ID": name, "Name": name, "Layer": index, "LabelValue": 1}
        header |= {f"Segment{index}_{key}": value for key, value in fields.items()}
    layers = np.uint8([STACK.ball(CENTRE), STACK.ball(OTHER_CENTRE)])
    nrrd.write(str(tmp_path / "a.seg.nrrd"), layers, header)
    expected = ball_in(scan, CENTRE) + 2 * ball_in(scan, OTHER_CENTRE)
    np.testing.assert_array_equal(read(tmp_path / "a.seg.nrrd", scan), expected)


def test_a_lesion_thinner_than_a_slice_survives_resampling(series, tmp_path):
    for index in range(18, 22):
        dot = np.zeros(SAGITTAL.shape, bool)
        dot[index, index, index] = True
        assert read(write_itk(tmp_path / "dot.nrrd", SAGITTAL, dot), series[0]).sum() == 1


def test_a_mask_of_another_scan_is_refused(series, tmp_path):
    tall = Stack.of((40, 10, 10), (10, 10, 10))
    above = write_itk(tmp_path / "above.mha", tall, tall.ball([0, 0, 150]))
    with pytest.raises(InputError, match="outside its image"):
        read(above, series[0])
    images = write_series(tmp_path / "other", STACK, np.ones(STACK.shape), **examination())
    path = write_seg(tmp_path / "seg.dcm", images, {"tumour": STACK.ball(CENTRE)})
    with pytest.raises(InputError, match="drawn on another scan"):
        read(path, series[0])
