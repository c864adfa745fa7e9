import numpy as np
import pytest

from scantrial.data.virtual_hearts import GROUPS, LEFT_VENTRICLE, Heart, virtual_cine


@pytest.mark.parametrize("group", GROUPS)
def test_a_virtual_hearts_segmentation_holds_its_stated_volumes(group, rng):
    heart = Heart.draw(group, rng)
    scan, segmentation = virtual_cine(heart, rng, matrix=128, slices=4, frames=5)
    volumes = (segmentation == LEFT_VENTRICLE).sum(axis=(0, 2, 3)) * np.prod(scan.voxel_mm) / 1000
    stated = heart.labels(4)
    assert volumes.max() == pytest.approx(stated["lv_edv_ml"], rel=0.02)
    ejection = 100 * (1 - volumes.min() / volumes.max())
    assert ejection == pytest.approx(stated["lv_ef_percent"], abs=1.5)
