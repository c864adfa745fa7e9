"""Labels follow a scan onto thicker slices and coarser pixels."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

from scantrial import Scanner
from scantrial.data.targets import Box
from scantrial.scans.label_resampling import (
    resample_boxes,
    resample_segmentation,
    resample_slice_labels,
)
from scantrial.simulation.image_formation import SliceStack

THREE_INTO_ONE = SliceStack.of(Scanner(voxel_mm=(1, 1, 6)), 6, 2.0)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([0, 1, 0, 0, 0, 0], [1, 0]),
        ([None, 1, 0, 0, None, 0], [1, None]),
        (["a", "b", "c", "c", "a", "c"], ["b", "a"]),
    ],
)
def test_a_thick_slice_is_positive_if_any_part_is_and_clear_only_if_all_are(labels, expected):
    assert resample_slice_labels(labels, THREE_INTO_ONE) == dict(enumerate(expected))


def test_a_partly_unsegmented_thick_slice_is_unknown_unless_it_has_a_lesion():
    segmentation = np.zeros((6, 1, 16, 16), np.int16)
    segmentation[[0, 3]] = -1
    segmentation[1, 0, 5, 9] = 2  # It lies between the coarse pixels.
    first, second = resample_segmentation(segmentation, THREE_INTO_ONE, (4, 4))[:, 0]
    assert first[1, 2] == first.sum() == 2 and (second == -1).all()


@pytest.mark.parametrize("seed", range(5))
def test_small_lesions_keep_their_load_and_each_keeps_a_voxel(seed):
    rng, positions = np.random.default_rng(seed), np.indices((30, 64, 64))
    segmentation = np.zeros((30, 1, 64, 64), np.int16)
    centres = np.array(list(np.ndindex(2, 4, 4))) * [15, 16, 16] + rng.uniform(5, 10, (32, 3))
    for centre in centres:
        distance = np.linalg.norm(positions - centre[:, None, None, None], axis=0)
        segmentation[distance[:, None] < rng.uniform(0.9, 3)] = 1
    stack = SliceStack.of(Scanner(voxel_mm=(1.6, 1.6, 5)), 30, 1.0)
    resampled, voxel_mm3 = resample_segmentation(segmentation, stack, (40, 40)), 1.6 * 1.6 * 5
    assert resampled.sum() * voxel_mm3 == pytest.approx(segmentation.sum(), abs=voxel_mm3 / 2)
    assert resampled.reshape(2, 3, 4, 10, 4, 10).any(axis=(1, 3, 5)).all()


def test_a_ventricle_and_its_wall_each_keep_their_volume_with_no_hole_between_them():
    radius = np.hypot(*np.ogrid[-30.3:33, -33.6:30]) + np.arange(6)[:, None, None, None]
    segmentation = np.select([radius < 18, radius < 25], [1, 3]).astype(np.int16)
    resampled = resample_segmentation(segmentation, THREE_INTO_ONE, (32, 32))
    for label in (1, 3):
        assert 12 * np.sum(resampled == label) == pytest.approx(
            np.sum(segmentation == label), abs=6
        )
    for plane in resampled[:, 0] > 0:
        assert np.array_equal(ndimage.binary_fill_holes(plane), plane)


def test_the_same_voxels_give_the_same_labels(rng):
    segmentation = rng.integers(0, 4, (3, 2, 7, 8)).astype(np.int16)
    stack = SliceStack.of(Scanner(), 3, 2.0)
    assert np.array_equal(resample_segmentation(segmentation, stack, (7, 8)), segmentation)


def test_a_box_is_scaled_along_each_axis_and_never_vanishes():
    boxes = {"tear": [Box(slice=4, top=8, left=8, height=6, width=1)]}
    member = SimpleNamespace(scan=SimpleNamespace(image_shape=(16, 16)), boxes=boxes)
    assert resample_boxes(member, THREE_INTO_ONE, (8, 4)) == {"tear": [Box(1, 4, 2, 3, 1)]}
