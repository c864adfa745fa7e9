"""MoDL (Aggarwal, Mani and Jacob): one denoising network and a CG solve, taking turns."""

import math
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from scantrial.physics.encoding import Encoding
from scantrial.recon.base import NetworkMethod, Reconstruction
from scantrial.recon.krylov import solve
from scantrial.recon.solvers import image_level


class ModlSettings(NetworkMethod):
    """`iterations` are those of each CG solve."""

    kind: Literal["modl"]
    unrolls: int = Field(4, ge=1, le=30)
    iterations: int = Field(5, ge=1, le=100)
    channels: int = Field(32, ge=2, le=512)
    layers: int = Field(5, ge=2, le=30)

    def build(self) -> Reconstruction:
        return Modl(self)


class Modl(Reconstruction):
    def __init__(self, settings: ModlSettings) -> None:
        super().__init__()
        self.unrolls, self.iterations = settings.unrolls, settings.iterations
        width = settings.channels
        first = [nn.Conv2d(n, width, 3, padding=1) for n in [2] + [width] * (settings.layers - 2)]
        for layer in first:
            nn.init.kaiming_normal_(layer.weight)
        last = nn.Conv2d(width, 2, 3, padding=1, bias=False)
        nn.init.zeros_(last.weight)  # so that it starts as an iterated CG-SENSE
        self.denoiser = nn.Sequential(*(part for c in first for part in (c, nn.ReLU(True))), last)
        # A tenth of the logarithm, so that the network's learning rate suits it too.
        self.coupling = nn.Parameter(torch.tensor(math.log(0.1) / 10))

    def solve(self, encoding: Encoding, samples: Tensor) -> Tensor:
        back = encoding.adjoint(samples)
        level = image_level(encoding, back)
        back, shift = back / level, (10 * self.coupling).exp()
        image = solve(encoding, back, 2 * self.iterations, shift)
        for _ in range(self.unrolls):
            change = self.denoiser(torch.view_as_real(image).permute(0, 3, 1, 2))
            image = image + torch.view_as_complex(change.float().permute(0, 2, 3, 1).contiguous())
            # This is (A^H A + shift)^-1 (A^H y + shift z), with CG starting from z.
            image = image + solve(encoding, back - encoding.normal(image), self.iterations, shift)
        return image * (level * back.flatten(1).any(dim=1).view(-1, 1, 1))  # empty stays empty
