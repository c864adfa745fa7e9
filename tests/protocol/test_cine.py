"""Sampling that changes from frame to frame."""

import numpy as np
import pytest
from hypothesis import given, strategies
from pydantic import TypeAdapter

from scantrial import InputError
from scantrial.protocol.sampling import SamplingSettings

LINES = np.arange(-32, 32)


def sampling(**keys):
    return TypeAdapter(SamplingSettings).validate_python(keys)


def grid_of(masks):
    return np.array([np.isin(LINES, mask) for mask in masks])


@given(
    kind=strategies.sampled_from(["gaussian", "vista"]),
    acceleration=strategies.floats(1, 20),
    frames=strategies.integers(1, 9),
)
def test_every_frame_gets_its_budget_of_distinct_lines(kind, acceleration, frames):
    settings = sampling(kind=kind, acceleration=acceleration)
    masks = settings.draw_cine(LINES, frames, np.random.default_rng(0))
    assert [len(mask) for mask in masks] == grid_of(masks).sum(axis=1).tolist()
    np.testing.assert_allclose([len(mask) for mask in masks], 64 / acceleration, atol=0.51)
    assert grid_of(masks)[:, 32].any()


def test_gaussian_masks_keep_four_central_lines_and_thin_out_from_them(rng):
    chance = grid_of(sampling(kind="gaussian", acceleration=8).draw_cine(LINES, 2000, rng)).mean(0)
    weight = np.exp(-(LINES**2) / (2 * (64 / 5) ** 2)) + 1 / 16
    outer = chance < 1
    assert LINES[~outer].tolist() == [-2, -1, 0, 1]
    np.testing.assert_allclose(chance[outer], 4 * weight[outer] / weight[outer].sum(), atol=0.025)


def test_vista_spreads_lines_further_apart_than_chance_and_leaves_no_central_hole(rng):
    def nearest(is_sampled):
        points = np.argwhere(is_sampled)
        apart = np.abs(points[:, None] - points)
        distances = np.linalg.norm(np.minimum(apart, is_sampled.shape - apart), axis=2)
        return np.sort(distances, axis=1)[:, 1]

    is_sampled = grid_of(sampling(kind="vista", acceleration=8).draw_cine(LINES, 16, rng))
    assert nearest(is_sampled).mean() > 1.4 * nearest(rng.permuted(is_sampled, axis=1)).mean()
    assert is_sampled[:, 16:48].any(axis=0).all()
    assert is_sampled[:, 24:40].mean() > is_sampled[:, np.abs(LINES) > 24].mean()


def test_frames_take_the_users_lists_of_lines_in_turn(rng):
    settings = sampling(kind="lines", lines=[[0, 2], [-1, 0]])
    assert [m.tolist() for m in settings.draw_cine(LINES, 3, rng)] == [[0, 2], [-1, 0], [0, 2]]
    with pytest.raises(InputError, match="2 lists of lines for 1 frames"):
        settings.draw(LINES, rng)
