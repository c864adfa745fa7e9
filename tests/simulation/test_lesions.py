import numpy as np
import pytest

from scantrial import Scan
from scantrial.protocol.protocol import Protocol
from scantrial.simulation.lesions import Fading, SegmentedVolume, fade_lesions


def test_a_control_gets_sham_edits_too(lesioned):
    images, labels, _ = lesioned
    edited = SegmentedVolume(images[1:], labels[1:], (2, 2, 5)).fade(0, sham=True)
    assert (np.abs(edited - images[1:]).max(axis=(1, 2)) > 5).all()
    assert edited.mean() == pytest.approx(images[1:].mean(), rel=0.005)


@pytest.fixture
def lesioned(rng):
    radius = np.hypot(*(np.indices((64, 64)) - 32))
    images = np.tile(100.0 * (radius < 28), (3, 1, 1)) * rng.normal(1, 0.05, (3, 64, 64))
    labels = np.zeros((3, 64, 64), np.int16)
    labels[0] = radius < 12
    return (images + 100 * labels).astype(np.float32), labels, radius < 8


@pytest.mark.parametrize("contrast", [0, 0.4, 1])
def test_fading_leaves_the_stated_fraction_of_contrast(lesioned, contrast):
    images, labels, core = lesioned
    faded = SegmentedVolume(images, labels, (2, 2, 5)).fade(contrast, sham=False)
    assert faded[0][core].mean() == pytest.approx(100 + 100 * contrast, rel=0.01)
    assert np.array_equal(faded[1:], images[1:])


def test_a_sham_edit_leaves_the_same_traces_as_a_lesion_faded_to_nothing(lesioned):
    images, labels, core = lesioned
    real, sham, _ = SegmentedVolume(images, labels, (2, 2, 5)).fade(0, sham=True)
    assert sham[core].mean() == pytest.approx(100, rel=0.01)
    assert sham[core].std() == pytest.approx(real[core].std(), rel=0.2)
    rim = (labels[0] > 0) & ~core
    assert sham[rim].mean() == pytest.approx(real[rim].mean(), rel=0.01) and real[rim].mean() > 104


def test_every_contrast_and_frame_of_a_scan_is_faded_to_its_own_tissue(lesioned):
    images, labels, core = lesioned
    levels = np.array([[1.0, 2], [3, 4]])
    scan = Scan.from_image(images[:, None, None] * levels[..., None, None], np.diag([2, 2, 5, 1]))
    lines = [[(0,)] * 2] * 2
    protocol = Protocol(matrix=(64, 64), available=(-32, 31), lines=lines, contrasts=(0, 1))
    faded = fade_lesions(scan, labels[:, None], protocol, Fading(0.4, sham=False)).image()
    np.testing.assert_allclose(faded[0][..., core].mean(axis=-1), 140 * levels, rtol=0.01)
