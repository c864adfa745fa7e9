from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from scantrial.data.source import Labels, SliceInfo, Source
from scantrial.simulation.augmentation import Augmentation

AXES = (-2, -1)


def numpy_kspace(images):
    return np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(images, AXES), norm="ortho"), AXES)


def source_of(images, lines=None, is_magnitude=False, **keys):
    """Images are (slices, contrasts, frames, coils, rows, columns)."""
    coils, rows, columns = images.shape[3:]
    lines = np.arange(columns) - columns // 2 if lines is None else lines
    kspace = torch.from_numpy(numpy_kspace(images)[..., lines + columns // 2]).to(torch.complex64)
    infos = (SliceInfo(coils, is_magnitude, 0, 0.0, None),) * len(images)
    return Source(kspace, lines, (rows, columns), infos, **keys)


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("shape", [(16, 32), (17, 33), (32, 17), (33, 16)])
def test_moving_some_lines_in_kspace_is_mirroring_and_rolling_the_images(shape, flip, rng):
    images = rng.standard_normal((16, 2, 1, 2, *shape, 2)) @ [1, 1j]
    lines, columns = np.array([-8, -3, 0, 1, 6]), shape[1]
    source = source_of(images, lines, slices_per_example=2)
    augmented = Augmentation(flip=flip)(source, rng).kspace.numpy()
    mirrored_columns = (2 * (columns // 2) - np.arange(columns)) % columns
    shifts = [range(-(length // 16), length // 16 + 1) for length in shape]

    def find_move(example, actual):
        for is_mirrored, down, across in product([False, True], *shifts):
            moved = example[..., mirrored_columns].conj() if is_mirrored else example
            expected = numpy_kspace(np.roll(moved, (down, across), AXES))[..., lines + columns // 2]
            phase = np.exp(1j * np.angle(np.vdot(expected, actual)))
            if np.abs(actual - phase * expected).max() < 1e-4:
                return is_mirrored, down, across
        pytest.fail("No one mirror, shift and phase explains all of an example's samples.")

    moves = np.array([find_move(images[n : n + 2], augmented[n : n + 2]) for n in range(0, 16, 2)])
    assert set(moves[:, 0]) == ({0, 1} if flip else {0})
    assert moves[:, 1:].any(axis=0).all()


@pytest.mark.parametrize(("coils", "is_magnitude"), [(1, True), (1, False), (3, False)])
def test_a_warp_moves_the_image_its_neighbours_and_its_label_map_alike(coils, is_magnitude, rng):
    rows, columns = np.indices((64, 49))
    centres = [(24, 17), (38, 29)]  # in each frame
    discs = np.array([np.hypot(rows - row, columns - column) < 7 for row, column in centres])
    images = np.broadcast_to(discs[:, None], (18, 1, 2, coils, 64, 49))
    labels = Labels(torch.zeros(6, 1), torch.from_numpy(np.tile(discs, (6, 1, 1, 1))).short())
    source = source_of(images, is_magnitude=is_magnitude, slices_per_example=3, labels=labels)
    warped = Augmentation(flip=True, warp=True)(source, rng)
    magnitudes = warped.magnitudes()[:, 0].unflatten(0, (6, 3))
    is_bright = magnitudes > magnitudes.amax(dim=AXES, keepdim=True) / 2
    is_labelled = warped.labels.label_maps[:, None] == 1

    def dice(first, second):
        return 2 * (first & second).sum(AXES) / (first.sum(AXES) + second.sum(AXES))

    assert dice(is_bright, is_labelled).min() > 0.9
    assert dice(is_bright, torch.from_numpy(discs)).mean() < 0.7
    assert warped.labels.label_maps.unique().tolist() == [-1, 0, 1]


def test_a_warp_without_zoom_keeps_a_disc_round_and_padded_coils_empty(rng):
    rows, columns = np.indices((72, 48))
    images = np.zeros((8, 1, 1, 2, 72, 48))
    images[:, :, :, 0] = np.hypot(rows - 36, columns - 24) < 10
    source = source_of(images)
    source = replace(source, slices=tuple(info._replace(coils=1) for info in source.slices))
    warped = Augmentation(warp=True, zoom=False)(source, rng)
    assert not warped.kspace[:, :, :, 1].any()
    for image in warped.magnitudes()[:, 0, 0].numpy():
        variances = np.linalg.eigvalsh(np.cov(np.nonzero(image > image.max() / 2)))
        np.testing.assert_allclose(variances, 10**2 / 4, rtol=0.07)
