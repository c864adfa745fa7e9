import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scantrial.physics.fourier import lines_to_image, resize_centred, to_image, to_kspace

sizes = st.integers(2, 12)


def dft(n):
    index = np.arange(n) - n // 2
    return np.exp(-2j * np.pi * np.outer(index, index) / n) / np.sqrt(n)


def noise(*shape):
    return torch.randn(*shape, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))


def test_a_centred_delta_has_flat_kspace_with_zero_phase():
    image = torch.zeros(7, 5)
    image[3, 2] = 1
    np.testing.assert_allclose(to_kspace(image), np.full((7, 5), 35**-0.5), atol=1e-7)


@given(sizes, sizes)
def test_the_transform_is_the_centred_orthonormal_dft(rows, columns):
    image = noise(rows, columns)
    np.testing.assert_allclose(
        to_kspace(image), dft(rows) @ image.numpy() @ dft(columns), atol=1e-5
    )
    np.testing.assert_allclose(to_image(to_kspace(image)), image, atol=1e-5)


@given(sizes, sizes, st.data())
def test_transforming_the_measured_lines_is_zero_filling(rows, columns, data):
    chosen = torch.tensor(sorted(data.draw(st.sets(st.integers(0, columns - 1), min_size=1))))
    filled = torch.zeros(rows, columns, dtype=torch.complex64)
    filled[:, chosen] = noise(rows, len(chosen))
    image = lines_to_image(filled[:, chosen], chosen - columns // 2, columns)
    np.testing.assert_allclose(image, to_image(filled), atol=1e-5)


@pytest.mark.parametrize(("old", "new"), [(4, 7), (7, 4), (5, 8), (8, 5), (6, 6)])
def test_resizing_keeps_the_centre(old, new):
    assert (
        resize_centred(torch.eye(old)[old // 2], new, 0).tolist() == np.eye(new)[new // 2].tolist()
    )
