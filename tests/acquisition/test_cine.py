"""Sampling that changes from frame to frame."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from pydantic import TypeAdapter

from scantrial import InputError, Scan
from scantrial.protocol.protocol import Acquisition
from scantrial.protocol.sampling import Sampling
from scantrial.data.virtual_hearts import GROUPS, LEFT_VENTRICLE, Heart, virtual_cine
from scantrial.recon.cine import CineLines, Interpolation

LINES = np.arange(-32, 32)


def sampling(**keys):
    return TypeAdapter(Sampling).validate_python(keys)


def grid_of(masks):
    return np.array([np.isin(LINES, own) for own in masks])


@given(
    kind=strategies.sampled_from(["gaussian", "vista"]),
    acceleration=strategies.floats(1, 20),
    frames=strategies.integers(1, 9),
)
def test_every_frame_gets_its_budget_of_distinct_lines(kind, acceleration, frames):
    own = sampling(kind=kind, acceleration=acceleration)
    masks = own.draw_cine(LINES, frames, np.random.default_rng(0))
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
    def nearest(taken):
        points = np.argwhere(taken)
        apart = np.abs(points[:, None] - points)
        distances = np.linalg.norm(np.minimum(apart, taken.shape - apart), axis=2)
        return np.sort(distances, axis=1)[:, 1]

    taken = grid_of(sampling(kind="vista", acceleration=8).draw_cine(LINES, 16, rng))
    assert nearest(taken).mean() > 1.4 * nearest(rng.permuted(taken, axis=1)).mean()
    assert taken[:, 16:48].any(axis=0).all()
    assert taken[:, 24:40].mean() > taken[:, np.abs(LINES) > 24].mean()


def test_frames_take_the_users_lists_of_lines_in_turn(rng):
    own = sampling(kind="lines", lines=[[0, 2], [-1, 0]])
    assert [m.tolist() for m in own.draw_cine(LINES, 3, rng)] == [[0, 2], [-1, 0], [0, 2]]
    with pytest.raises(InputError, match="2 lists of lines for 1 frames"):
        own.draw(LINES, rng)


def test_interpolation_is_numpys_periodic_one_along_each_line(rng, assert_close):
    scan = Scan.from_image(rng.uniform(1, 2, (1, 1, 7, 10, 64)))
    acquisition = Acquisition.full_scan([scan]).as_cine(7)
    acquisition = acquisition.drawn(sampling(kind="gaussian", acceleration=4), rng)
    taken = grid_of([part.lines for part in acquisition.parts])
    kspace = np.array(scan.kspace[0, 0, :, 0])
    for row, line in np.ndindex(10, 64):
        known = np.flatnonzero(taken[:, line])
        own = kspace[known, row, line]
        kspace[:, row, line] = np.interp(range(7), known, own, period=7) if len(known) else 0
    expected = np.abs(np.fft.fftshift(np.fft.ifft2(kspace, norm="ortho"), axes=(1, 2)))
    measured = acquisition.measure([(scan, 0)])
    assert_close(Interpolation().frames(measured).numpy(), expected)
    assert torch.equal(CineLines.of(measured).taken, torch.from_numpy(taken))


@pytest.mark.parametrize("group", GROUPS)
def test_a_virtual_hearts_outlines_hold_its_stated_volumes(group, rng):
    heart = Heart.draw(group, rng)
    scan, outlines = virtual_cine(heart, rng, matrix=128, slices=4, frames=5)
    volumes = (outlines == LEFT_VENTRICLE).sum(axis=(0, 2, 3)) * np.prod(scan.voxel_mm) / 1000
    stated = heart.labels(4)
    assert volumes.max() == pytest.approx(stated["lv_edv_ml"], rel=0.02)
    ejection = 100 * (1 - volumes.min() / volumes.max())
    assert ejection == pytest.approx(stated["lv_ef_percent"], abs=1.5)
