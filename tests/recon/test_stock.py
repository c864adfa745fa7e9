"""A stock scanner's reconstructions, against the full scan."""

import numpy as np
import pytest
import torch

from scantrial import InputError
from scantrial.data.measurement import Measurement
from scantrial.data.virtual import virtual_patient
from scantrial.physics.coils import simulated_sensitivities
from scantrial.physics.fourier import to_kspace
from scantrial.protocol.sampling import Console
from scantrial.recon.slabs import reconstruct_slab
from scantrial.recon.stock import StockReconstruction
from scantrial.recon.zero_filled import ZeroFilled

LINES = np.arange(-32, 32)


@pytest.fixture(scope="module")
def head():
    """Complex coil images (slices, coils, 64, 64), with one smooth phase for all slices."""
    scan, _ = virtual_patient(np.random.default_rng(1), matrix=64, slices=16)
    phase = scan.coil_images(8)[0, 0].sgn()
    return torch.from_numpy(scan.image()[:, 0]) * phase * simulated_sensitivities(8, 64, 64)


def measured(images, lines):
    return Measurement(to_kspace(images)[..., lines + 32], (64, 64), torch.from_numpy(lines))


@pytest.mark.parametrize(
    "settings",
    [
        {"acceleration": 2, "reference_lines": 16},
        {"acceleration": 3, "reference_lines": 16},
        {"partial_fourier": "5/8"},
        {"acceleration": 2, "reference_lines": 16, "partial_fourier": "6/8"},
    ],
)
def test_it_restores_most_of_what_zero_filling_loses(settings, head, apart):
    short = measured(head[7:9], Console(kind="cartesian", **settings).draw(LINES, None))
    full = head[7:9].norm(dim=1)
    assert apart(StockReconstruction()(short), full) < 0.5 * apart(ZeroFilled()(short), full)


@pytest.mark.parametrize("kept", [0, 2, 4])
def test_a_blank_slice_with_noise_in_a_few_lines_is_left_zero_filled(kept, head):
    short = measured(head[7:8], Console(kind="cartesian", acceleration=3).draw(LINES, None))
    short.samples[..., short.lines < 12 - kept] = 0
    expected = ZeroFilled()(short).abs()
    torch.testing.assert_close(StockReconstruction()(short), expected, rtol=1e-3, atol=1e-3)


def test_grappa_needs_reference_lines(head):
    with pytest.raises(InputError, match="adjacent lines"):
        StockReconstruction()(measured(head[:1], LINES[::2]))


def test_a_slab_with_a_poisson_disc_is_unfolded_across_its_partitions(head, apart, rng):
    sampling = Console(
        kind="cartesian", acceleration=3, compressed_sensing=True, reference_lines=16
    )
    mask = sampling.draw_slab(LINES, 16, rng)
    assert mask.mean() == pytest.approx(1 / 3, abs=0.01)
    kspace, full = to_kspace(head, (0, 2, 3)), head.norm(dim=1)
    solved = reconstruct_slab(kspace, LINES, mask, (64, 64))
    zero_filled = torch.fft.ifftn(
        kspace * torch.from_numpy(mask.T)[:, None, None], dim=(0, 2, 3), norm="ortho"
    )
    zero_filled = torch.fft.fftshift(zero_filled, (0, 2, 3)).norm(dim=1)
    assert apart(solved, full) < 0.75 * apart(zero_filled, full)
