from dataclasses import replace

import numpy as np
import pytest
import torch

from scantrial import Measurement

SHAPE, LINES = (6, 9), np.arange(-4, 5)
MASKS = [[[0], [-4, -1, 3], [1, 2]], [list(LINES), [-2, 0], [4]]]


@pytest.fixture
def kspace(rng):
    return torch.from_numpy(rng.standard_normal((3, 2, 3, 2, *SHAPE, 2)) @ [1, 1j]).cfloat()


def test_masks_of_different_lengths_give_each_image_just_its_lines(kspace, assert_close):
    measurement = Measurement.of_lines(kspace, LINES, MASKS, SHAPE)
    assert (measurement.contrasts, measurement.frames) == (2, 3)
    for (contrast, frame), image in zip(np.ndindex(2, 3), measurement.split(), strict=True):
        mask = MASKS[contrast][frame]
        assert image.lines.tolist() == mask
        assert not measurement.samples[:, contrast, frame, ..., len(mask) :].any()
        masked = np.where(np.isin(LINES, mask), kspace[:, contrast, frame], 0)
        expected = np.fft.ifft2(np.fft.ifftshift(masked, (2, 3)), norm="ortho")
        assert_close(image.coil_images().numpy(), np.fft.fftshift(expected, (2, 3)))


def test_restricting_keeps_each_lines_samples_and_weight_together(kspace):
    weights = torch.arange(3 * 2 * 3 * 9.0).view(3, 2, 3, 9)
    full = replace(Measurement.of_lines(kspace, LINES, [[LINES] * 3] * 2, SHAPE), weights=weights)
    image = full.restricted_to(LINES, MASKS).of_slices(torch.tensor([2, 2, 0])).select(0, 1)
    assert torch.equal(image.samples, kspace[[2, 2, 0], 0, 1][..., [0, 3, 7]])
    assert torch.equal(image.weights, weights[[2, 2, 0], 0, 1][:, [0, 3, 7]])


@pytest.mark.parametrize("mask", [[0, 1], [-1, 0, 1]])
def test_a_line_that_was_not_loaded_is_never_replaced_by_its_neighbour(mask, kspace):
    with pytest.raises(ValueError, match="does not hold"):
        Measurement.of_lines(kspace[:, :1, :1, ..., :3], np.array([-2, 0, 2]), [[mask]], SHAPE)
