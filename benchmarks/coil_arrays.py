"""Multi-coil scans made from one-coil ones. The tests use it too."""

from dataclasses import replace

import torch

from scantrial.physics.coils import simulated_sensitivities
from scantrial.physics.fourier import to_image, to_kspace


def with_simulated_coils(scan, num_coils):
    """Return a one-coil scan as an array of loop coils would see it. Its RSS image is unchanged."""
    maps = simulated_sensitivities(num_coils, *scan.matrix)
    kspace = to_kspace(maps * to_image(torch.tensor(scan.kspace)))
    return replace(scan, kspace=kspace.numpy(), simulated=True)
