"""The end-to-end variational network (Sriram and others): U-Nets and data consistency in turn.

With coil maps S, measured samples y and a U-Net U, a cascade has one of two forms:

    kspace, as published:  k <- k - eta (M k - y) - F S U(S^H F^-1 k)
    image:                 x <- S^H F^-1 k,  k <- F S (x - U(x)),  k <- k - eta (M k - y)

The second unfolds aliasing by the coils before it has learned anything, so it suits short training.
"""

import math
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from scantrial.data.measurement import Measurement
from scantrial.networks.unet import UNet
from scantrial.physics.encoding import TrajectoryEncoding
from scantrial.physics.fourier import lines_to_image
from scantrial.physics.similarity import structural_similarity
from scantrial.recon.base import NetworkMethod, Reconstruction
from scantrial.recon.maps import measured_maps

SMALL = {
    "form": "image",
    "cascades": 5,
    "channels": 16,
    "levels": 1,
    "patch": 2,
    "map_levels": 2,
    "steps": 500,
    "learning_rate": 2.5e-3,
}
_COARSE = 4  # the image form corrects its maps on a grid this many times coarser
_LEAST_REACH = 16  # cycles/FOV along the readout, for the image form's maps
_TINY = 1e-12  # beside squares of about 1


class VarNetSettings(NetworkMethod):
    """The defaults are the published network's. `map_` keys are for the coil maps' U-Net."""

    kind: Literal["varnet", "varnet-small"]
    form: Literal["kspace", "image"] = "kspace"
    cascades: int = Field(12, ge=1, le=50)
    channels: int = Field(18, ge=2, le=256)
    levels: int = Field(4, ge=1, le=6)
    patch: int = Field(1, ge=1, le=8)
    map_channels: int = Field(8, ge=2, le=256)
    map_levels: int = Field(4, ge=1, le=6)
    learning_rate: float = Field(3e-4, gt=0, le=1)

    def build(self) -> Reconstruction:
        return VarNet(self)


class VarNet(Reconstruction):
    """A Measurement to magnitudes (batch, rows, columns), in the units of its samples."""

    def __init__(self, settings: VarNetSettings) -> None:
        super().__init__()
        self.published = settings.form == "kspace"
        self.map_net = UNet(2, 2, channels=settings.map_channels, levels=settings.map_levels)
        size = {"channels": settings.channels, "levels": settings.levels, "patch": settings.patch}
        nets = [UNet(2, 2, **size) for _ in range(settings.cascades)]
        self.nets = nn.ModuleList(nets)
        self.step_sizes = nn.Parameter(torch.ones(settings.cascades))
        # Corrections start at zero. The published maps are not a correction, but the whole output.
        for net in nets if self.published else [*nets, self.map_net]:
            for parameter in net.head.parameters():
                nn.init.zeros_(parameter)

    def loss(self, images: Tensor, reference: Tensor) -> Tensor:
        """1 - SSIM, with each slice's own peak as its range."""
        peak = reference.amax(dim=(1, 2), keepdim=True)
        peak = peak.where(peak > 0, 1)
        return 1 - structural_similarity(images.abs() / peak, reference / peak).mean()

    def forward(self, measurement: Measurement) -> Tensor:
        level = _level(measurement)
        samples = measurement.samples / level.where(level > 0, 1)[:, None]
        cascades = self._on_trajectory if measurement.lines is None else self._on_lines
        return cascades(measurement, samples) * level

    def _on_lines(self, measurement: Measurement, samples: Tensor) -> Tensor:
        lines, width = measurement.lines, measurement.shape[1]
        assert lines is not None
        weights = measurement.weights
        weights = samples.real.new_ones(1, len(lines)) if weights is None else weights.float()
        # Masking lines is a circular convolution across the image. So the cascades need no
        # transform along the readout, and no shift: their spectra have DC at index 0.
        mask = weights.new_zeros(len(weights), width).index_add(1, lines % width, weights)
        mask = mask[:, None, None]
        coil_images = lines_to_image(samples, lines, width)
        spectra = measured = torch.fft.fft(coil_images)
        maps = self._maps(samples, lines, (mask > 0.5).all(dim=0).flatten())
        conjugates = None if maps is None else maps.conj().resolve_conj()
        for net, step in zip(self.nets, self.step_sizes, strict=True):
            image = coil_images if conjugates is None else (coil_images * conjugates).sum(1, True)
            change = self._applied(net, image)
            if self.published:
                spectra = _consistent(spectra, measured, mask, step) - _spectra(change, maps)
            else:
                spectra = _consistent(_spectra(image - change, maps), measured, mask, step)
            coil_images = torch.fft.ifft(spectra)
        return _root_sum_of_squares(coil_images)

    def _on_trajectory(self, measurement: Measurement, samples: Tensor) -> Tensor:
        """The image form, under estimated maps, with each sample weighted by its density."""
        assert measurement.trajectory is not None
        encoding = TrajectoryEncoding(measured_maps(measurement), measurement.trajectory)
        image = _descent(encoding, samples)
        for net, step in zip(self.nets, self.step_sizes, strict=True):
            image = image - self._applied(net, image[:, None])[:, 0]
            image = image + step * _descent(encoding, samples - encoding.forward(image))
        return image.abs()

    def _applied(self, net: nn.Module, images: Tensor) -> Tensor:
        """A U-Net's output for complex (batch, 1, rows, columns), in their units."""
        parts = torch.view_as_real(images[:, 0]).permute(0, 3, 1, 2)
        if self.published:  # real and imaginary parts are standardised separately
            parts = parts.contiguous()
            mean = parts.mean(dim=(2, 3), keepdim=True)
            parts = parts - mean
            variance = parts.square().sum(dim=(2, 3), keepdim=True) / (parts[0, 0].numel() - 1)
            spread = (variance + _TINY).sqrt()
            parts = net(parts / spread) * spread + mean
        else:  # images are already near 1, and what is left to correct is far less
            parts = 0.1 * net(parts)
        return torch.view_as_complex(parts.permute(0, 2, 3, 1).contiguous())[:, None]

    def _maps(self, samples: Tensor, lines: Tensor, held: Tensor) -> Tensor | None:
        """(batch, coils, rows, columns) of unit RSS, or None where one coil needs no map.

        `held` is (columns,) with DC at index 0: whether every example has that line.
        """
        if samples.shape[1] == 1 and not self.published:
            return None
        live = samples.detach().flatten(2).any(dim=2)
        images = self._central_images(samples, lines, held)
        own = images[live][:, None]  # padding must not become a coil
        if self.published and len(own):
            own = self._applied(self.map_net, own)
        elif len(own):
            own = own + self._map_correction(own)
        maps = torch.zeros_like(images).index_put((live,), own[:, 0])
        maps = maps * (_power(maps) + _TINY).rsqrt()[:, None]
        if self.published:
            return maps
        alone = (live.sum(dim=1) == 1).view(-1, 1, 1, 1)  # as if it had not been padded
        return torch.where(alone, live[..., None, None].to(maps.dtype), maps)

    def _map_correction(self, images: Tensor) -> Tensor:
        """A smooth change to complex (coils, 1, rows, columns)."""
        parts = torch.view_as_real(images[:, 0]).permute(0, 3, 1, 2)
        coarse = functional.avg_pool2d(parts, _COARSE, ceil_mode=True)
        change = functional.interpolate(self.map_net(coarse), parts.shape[2:], mode="bilinear")
        return 0.01 * torch.view_as_complex(change.permute(0, 2, 3, 1).contiguous())[:, None]

    def _central_images(self, samples: Tensor, lines: Tensor, held: Tensor) -> Tensor:
        """Coil images from the unbroken block of lines round DC, or from all if DC is missing."""
        width, rows = len(held), samples.shape[2]
        above = int(held[: (width + 1) // 2].cumprod(0).sum())  # with DC itself
        below = int(held.flip(0)[: width // 2].cumprod(0).sum())
        if not above:
            return lines_to_image(samples, lines, width)
        if self.published:
            half = min(above, below)
            central = (lines >= -half) & (lines < max(half, 1))
            return lines_to_image(samples[..., central], lines[central], width)
        # Tapered, because ringing would flip the maps' sign beside edges.
        reach = min(above, below + 1)
        central = lines.abs() < reach
        along = torch.arange(rows, device=lines.device) - rows // 2
        taper = _hann(along, max(reach, _LEAST_REACH))[:, None] * _hann(lines[central], reach)
        return lines_to_image(samples[..., central] * taper, lines[central], width)


def _hann(offsets: Tensor, reach: int) -> Tensor:
    return torch.cos(math.pi / 2 * (offsets / reach).clamp(-1, 1)).square()


@torch.no_grad()
def _level(measurement: Measurement) -> Tensor:
    """(batch, 1, 1) about the RMS of the zero-filled image, and 0 for an empty slice."""
    samples = measurement.samples
    parts = torch.view_as_real(samples.resolve_conj()).flatten(1)
    # In double precision, because the squares of raw values may not fit in float32.
    norm = torch.linalg.vector_norm(parts, dim=1, dtype=torch.float64)
    if measurement.trajectory is not None:  # every shot may cross the bright centre
        norm = norm / math.sqrt(samples.shape[3])
    return (norm / math.sqrt(math.prod(measurement.shape))).float().view(-1, 1, 1)


def _spectra(images: Tensor, maps: Tensor | None) -> Tensor:
    return torch.fft.fft(images if maps is None else images * maps)


def _consistent(spectra: Tensor, measured: Tensor, mask: Tensor, step: Tensor) -> Tensor:
    """k - eta (M k - y), on real views: a complex product would cost twice as much."""
    kept = (1 - step * mask).repeat_interleave(2, dim=-1)
    parts = torch.view_as_real(spectra).flatten(-2) * kept
    parts = torch.addcmul(parts, torch.view_as_real(measured).flatten(-2), step)
    return torch.view_as_complex(parts.unflatten(-1, (-1, 2)))


def _descent(encoding: TrajectoryEncoding, missing: Tensor) -> Tensor:
    """The gridded image of `missing` samples, scaled to explain as much of them as it can.

    Density weights leave A^H A with eigenvalues of up to 4, under which a fixed step diverges.
    """
    density = encoding.density.clamp_min(1)
    image = encoding.adjoint(missing / density)
    gain = _power(image[:, None]).sum(dim=(1, 2), keepdim=True)
    curvature = (_power(encoding.forward(image)) / density).sum(dim=(1, 2), keepdim=True)
    return image * (gain / (curvature + _TINY))


def _power(coil_images: Tensor) -> Tensor:
    """(batch, rows, columns) the sum of squared magnitudes over the coils."""
    squares = torch.view_as_real(coil_images).square().sum(dim=1)
    return squares[..., 0] + squares[..., 1]


def _root_sum_of_squares(coil_images: Tensor) -> Tensor:
    return (_power(coil_images) + _TINY**2).sqrt()  # a finite gradient at zero
