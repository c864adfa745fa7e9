"""MoDL (Aggarwal, Mani and Jacob): one denoising network D and a CG solve, taking turns.

Each unroll is z = x + D(x), and then x = (A^H A + lambda)^-1 (A^H y + lambda z).
"""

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
    """MoDL's table.

    Attributes:
        kind: a denoiser that alternates with conjugate gradients.
        unrolls, iterations: how often they alternate, and the steps of each conjugate-gradient
            solve.
        channels, layers: the denoiser's width and depth.
    """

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
        layers: list[nn.Module] = []
        for in_channels in [2] + [width] * (settings.layers - 2):
            layers += [nn.Conv2d(in_channels, width, 3, padding=1), nn.ReLU(inplace=True)]
        for convolution in layers[::2]:
            nn.init.kaiming_normal_(convolution.get_parameter("weight"))
        last = nn.Conv2d(width, 2, 3, padding=1, bias=False)
        nn.init.zeros_(last.weight)  # so that it starts as an iterated CG-SENSE
        self.denoiser = nn.Sequential(*layers, last)
        # This is log(lambda) / 10, so that the network's learning rate suits it too.
        self.coupling = nn.Parameter(torch.tensor(math.log(0.1) / 10))

    def solve(self, encoding: Encoding, samples: Tensor) -> Tensor:
        adjoint = encoding.adjoint(samples)
        level = image_level(encoding, adjoint)
        adjoint, shift = adjoint / level, (10 * self.coupling).exp()
        image = solve(encoding, adjoint, 2 * self.iterations, shift)
        for _ in range(self.unrolls):
            correction = self.denoiser(torch.view_as_real(image).permute(0, 3, 1, 2))
            image = image + torch.view_as_complex(
                correction.float().permute(0, 2, 3, 1).contiguous()
            )
            # CG starts from z, and so solves only for the difference from it.
            image = image + solve(
                encoding, adjoint - encoding.normal(image), self.iterations, shift
            )
        has_signal = adjoint.flatten(1).any(dim=1).view(-1, 1, 1)
        return image * level.where(has_signal, 0)
