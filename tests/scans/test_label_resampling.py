"""Labels follow a scan onto thicker slices and coarser pixels."""

from types import SimpleNamespace

import numpy as np
import pytest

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


def test_a_box_is_scaled_along_each_axis_and_never_vanishes():
    boxes = {"tear": [Box(slice=4, top=8, left=8, height=6, width=1)]}
    member = SimpleNamespace(scan=SimpleNamespace(image_shape=(16, 16)), boxes=boxes)
    assert resample_boxes(member, THREE_INTO_ONE, (8, 4)) == {"tear": [Box(1, 4, 2, 3, 1)]}
