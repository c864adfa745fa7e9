import io

import numpy as np
import pytest
from nibabel.orientations import apply_orientation, axcodes2ornt, inv_ornt_aff, ornt_transform
from PIL import Image

from scantrial.report.slice_pictures import encode_slice


@pytest.mark.parametrize("codes", ["PLS", "RPS", "LAS", "ARI"])
def test_the_patients_left_front_is_at_the_top_right_however_a_slice_is_stored(codes):
    volume, affine = np.zeros((20, 60, 1), np.float32), np.diag([2.0, 1, 5, 1])  # RAS
    volume[:4, -8:] = 1
    transform = ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(codes))
    stored = apply_orientation(volume, transform)[..., 0]
    content = encode_slice(stored, affine @ inv_ornt_aff(transform, volume.shape))
    with Image.open(io.BytesIO(content)) as picture:
        assert picture.size == (40, 60)  # as in millimetres
        np.testing.assert_allclose(np.argwhere(np.array(picture) > 128).mean(axis=0), (3.5, 35.5))
