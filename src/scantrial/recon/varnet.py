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
from scantrial.recon.maps import estimate_maps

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
_MAP_DOWNSAMPLE = 4  # The image form corrects its maps on a grid this much coarser.
_MIN_MAP_CYCLES = 16  # cycles/FOV along the readout, for the image form's maps
_EPSILON = 1e-12  # beside squares of about 1


class VarNetSettings(NetworkMethod):
    """VarNet's table. The defaults are the published network's.

    Attributes:
        kind: the end-to-end variational network, at its published size or a small one.
        form: whether a cascade works in k-space, as published, or on the image.
        cascades: how many there are, each with its own U-Net and step size.
        channels, levels: the width of a cascade's U-Net at its finest level, and its poolings.
        patch: the side of the squares of pixels that it stacks as channels.
        map_channels, map_levels: the width and the poolings of the coil maps' U-Net.
    """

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
        self.is_published = settings.form == "kspace"
        self.map_net = UNet(2, 2, channels=settings.map_channels, levels=settings.map_levels)
        size = {"channels": settings.channels, "levels": settings.levels, "patch": settings.patch}
        nets = [UNet(2, 2, **size) for _ in range(settings.cascades)]
        self.nets = nn.ModuleList(nets)
        self.step_sizes = nn.Parameter(torch.ones(settings.cascades))
        # Corrections start at zero. The published maps are not a correction, but the whole output.
        for net in nets if self.is_published else [*nets, self.map_net]:
            for parameter in net.head.parameters():
                nn.init.zeros_(parameter)

    def loss(self, images: Tensor, reference: Tensor) -> Tensor:
        """Return 1 - SSIM, with each slice's peak as its range."""
        peak = reference.amax(dim=(1, 2), keepdim=True)
        peak = peak.where(peak > 0, 1)
        return 1 - structural_similarity(images.abs() / peak, reference / peak).mean()

    def forward(self, measurement: Measurement) -> Tensor:
        level = _image_level(measurement)
        samples = measurement.samples / level.where(level > 0, 1)[:, None]
        cascades = (
            self._unroll_on_trajectory if measurement.lines is None else self._unroll_on_lines
        )
        return cascades(measurement, samples) * level

    def _unroll_on_lines(self, measurement: Measurement, samples: Tensor) -> Tensor:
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
        maps = self._estimate_maps(samples, lines, (mask > 0.5).all(dim=0).flatten())
        conjugates = None if maps is None else maps.conj().resolve_conj()
        for net, step in zip(self.nets, self.step_sizes, strict=True):
            image = coil_images if conjugates is None else (coil_images * conjugates).sum(1, True)
            change = self._apply_unet(net, image)
            if self.is_published:
                spectra = _data_consistency(spectra, measured, mask, step) - _coil_spectra(
                    change, maps
                )
            else:
                spectra = _data_consistency(
                    _coil_spectra(image - change, maps), measured, mask, step
                )
            coil_images = torch.fft.ifft(spectra)
        return _root_sum_of_squares(coil_images)

    def _unroll_on_trajectory(self, measurement: Measurement, samples: Tensor) -> Tensor:
        """Run the image form under estimated maps, with density compensation."""
        assert measurement.trajectory is not None
        encoding = TrajectoryEncoding(estimate_maps(measurement), measurement.trajectory)
        image = _gradient_step(encoding, samples)
        for net, step in zip(self.nets, self.step_sizes, strict=True):
            image = image - self._apply_unet(net, image[:, None])[:, 0]
            image = image + step * _gradient_step(encoding, samples - encoding.forward(image))
        return image.abs()

    def _apply_unet(self, net: nn.Module, images: Tensor) -> Tensor:
        """Return a U-Net's output for complex (batch, 1, rows, columns), in their units."""
        parts = torch.view_as_real(images[:, 0]).permute(0, 3, 1, 2)
        if self.is_published:  # real and imaginary parts are standardised separately
            parts = parts.contiguous()
            mean = parts.mean(dim=(2, 3), keepdim=True)
            parts = parts - mean
            variance = parts.square().sum(dim=(2, 3), keepdim=True) / (parts[0, 0].numel() - 1)
            sd = (variance + _EPSILON).sqrt()
            parts = net(parts / sd) * sd + mean
        else:  # images are already near 1, and what is left to correct is far less
            parts = 0.1 * net(parts)
        return torch.view_as_complex(parts.permute(0, 2, 3, 1).contiguous())[:, None]

    def _estimate_maps(self, samples: Tensor, lines: Tensor, is_measured: Tensor) -> Tensor | None:
        """Return maps (batch, coils, rows, columns) of unit RSS, or None if one coil needs none.

        Args:
            is_measured: (columns,) with DC at index 0, whether every example has that line.
        """
        if samples.shape[1] == 1 and not self.is_published:
            return None
        is_real_coil = samples.detach().flatten(2).any(dim=2)
        images = self._central_images(samples, lines, is_measured)
        coil_images = images[is_real_coil][:, None]  # Padding must not become a coil.
        if self.is_published and len(coil_images):
            coil_images = self._apply_unet(self.map_net, coil_images)
        elif len(coil_images):
            coil_images = coil_images + self._map_correction(coil_images)
        maps = torch.zeros_like(images).index_put((is_real_coil,), coil_images[:, 0])
        maps = maps * (_power(maps) + _EPSILON).rsqrt()[:, None]
        if self.is_published:
            return maps
        # A slice of one coil gets the maps that it would have had without padding.
        has_one_coil = (is_real_coil.sum(dim=1) == 1).view(-1, 1, 1, 1)
        return torch.where(has_one_coil, is_real_coil[..., None, None].to(maps.dtype), maps)

    def _map_correction(self, images: Tensor) -> Tensor:
        """Return a smooth correction to complex (coils, 1, rows, columns)."""
        parts = torch.view_as_real(images[:, 0]).permute(0, 3, 1, 2)
        coarse = functional.avg_pool2d(parts, _MAP_DOWNSAMPLE, ceil_mode=True)
        change = functional.interpolate(self.map_net(coarse), parts.shape[2:], mode="bilinear")
        return 0.01 * torch.view_as_complex(change.permute(0, 2, 3, 1).contiguous())[:, None]

    def _central_images(self, samples: Tensor, lines: Tensor, is_measured: Tensor) -> Tensor:
        """Return coil images from the unbroken block round DC, or from all lines if it has none."""
        width, rows = len(is_measured), samples.shape[2]
        above = int(is_measured[: (width + 1) // 2].cumprod(0).sum())  # with DC itself
        below = int(is_measured.flip(0)[: width // 2].cumprod(0).sum())
        if not above:
            return lines_to_image(samples, lines, width)
        if self.is_published:
            half = min(above, below)
            central = (lines >= -half) & (lines < max(half, 1))
            return lines_to_image(samples[..., central], lines[central], width)
        # Tapered, because ringing would flip the maps' sign beside edges.
        reach = min(above, below + 1)
        central = lines.abs() < reach
        along = torch.arange(rows, device=lines.device) - rows // 2
        taper = _hann(along, max(reach, _MIN_MAP_CYCLES))[:, None] * _hann(lines[central], reach)
        return lines_to_image(samples[..., central] * taper, lines[central], width)


def _hann(offsets: Tensor, reach: int) -> Tensor:
    return torch.cos(math.pi / 2 * (offsets / reach).clamp(-1, 1)).square()


@torch.no_grad()
def _image_level(measurement: Measurement) -> Tensor:
    """Return (batch, 1, 1): about the RMS of the zero-filled image, and 0 for an empty slice."""
    samples = measurement.samples
    parts = torch.view_as_real(samples.resolve_conj()).flatten(1)
    # In double precision, because the squares of raw values may not fit in float32.
    norm = torch.linalg.vector_norm(parts, dim=1, dtype=torch.float64)
    if measurement.trajectory is not None:  # every shot may cross the bright centre
        norm = norm / math.sqrt(samples.shape[3])
    return (norm / math.sqrt(math.prod(measurement.shape))).float().view(-1, 1, 1)


def _coil_spectra(images: Tensor, maps: Tensor | None) -> Tensor:
    return torch.fft.fft(images if maps is None else images * maps)


def _data_consistency(spectra: Tensor, measured: Tensor, mask: Tensor, step: Tensor) -> Tensor:
    """Return k - eta (M k - y). It works on real views, which halves the cost of the products."""
    retention = (1 - step * mask).repeat_interleave(2, dim=-1)
    parts = torch.view_as_real(spectra).flatten(-2) * retention
    parts = torch.addcmul(parts, torch.view_as_real(measured).flatten(-2), step)
    return torch.view_as_complex(parts.unflatten(-1, (-1, 2)))


def _gradient_step(encoding: TrajectoryEncoding, residual: Tensor) -> Tensor:
    """Return the gridded image of residual samples, scaled to explain most of them.

    Density weights leave A^H A with eigenvalues of up to 4, under which a fixed step diverges.
    """
    density = encoding.density.clamp_min(1)
    image = encoding.adjoint(residual / density)
    gain = _power(image[:, None]).sum(dim=(1, 2), keepdim=True)
    curvature = (_power(encoding.forward(image)) / density).sum(dim=(1, 2), keepdim=True)
    return image * (gain / (curvature + _EPSILON))


def _power(coil_images: Tensor) -> Tensor:
    """Return (batch, rows, columns): the sum of squared magnitudes over the coils."""
    squares = torch.view_as_real(coil_images).square().sum(dim=1)
    return squares[..., 0] + squares[..., 1]


def _root_sum_of_squares(coil_images: Tensor) -> Tensor:
    return (_power(coil_images) + _EPSILON**2).sqrt()  # a finite gradient at zero
