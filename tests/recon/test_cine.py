import numpy as np
import torch

from scantrial import Scan
from scantrial.protocol.protocol import full_protocol
from scantrial.protocol.sampling import Gaussian
from scantrial.recon.cine import CineLines, Interpolation
from scantrial.simulation.forward import measure_slices
from scantrial.simulation.preparation import prepare


def test_interpolation_is_numpys_periodic_one_along_each_line(rng, assert_close):
    scan = Scan.from_image(rng.uniform(1, 2, (1, 1, 7, 10, 64)))
    full, lines = full_protocol([scan]), np.arange(-32, 32)
    masks = Gaussian(kind="gaussian", acceleration=4).draw_cine(lines, 7, rng)
    protocol = full.model_copy(update={"lines": (full.lines[0] * 7,)}).with_masks(masks)
    is_sampled = np.array([np.isin(lines, mask) for mask in masks])
    kspace = np.array(scan.kspace[0, 0, :, 0])
    for row, line in np.ndindex(10, 64):
        known = np.flatnonzero(is_sampled[:, line])
        values = kspace[known, row, line]
        kspace[:, row, line] = np.interp(range(7), known, values, period=7) if len(known) else 0
    expected = np.abs(np.fft.fftshift(np.fft.ifft2(kspace, norm="ortho"), axes=(1, 2)))
    measurement, _ = measure_slices(prepare(scan, protocol).slices(), protocol)
    assert_close(Interpolation().images(measurement).cpu().numpy(), expected)
    assert torch.equal(CineLines.of(measurement.split()).taken.cpu(), torch.from_numpy(is_sampled))
