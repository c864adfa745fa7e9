"""The k-space transformer: it sees the measured lines as tokens, and fills in the others.

`kmae-paper` is the form of Pan et al.'s K-GIN, on which KMAE builds. `kmae` also whitens k-space,
and biases attention by distance, without which it learns nothing in a few thousand steps. The
default form needs the least data. Its tokens are strips of lines in hybrid space, it corrects the
interpolation in time, and small U-Nets refine its images.
"""

import math
from typing import Literal, NamedTuple, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from scantrial.base.settings import Settings
from scantrial.data.measurement import Measurement
from scantrial.networks.light_unet import LightUNet
from scantrial.networks.transformer import Decoder, DistanceBias, Encoder
from scantrial.physics.coils import root_sum_of_squares
from scantrial.physics.fourier import to_image, to_kspace
from scantrial.recon.base import NetworkMethod, SelfSupervised
from scantrial.recon.cine import CineLines, hybrid_to_images, images_to_hybrid

KMAE_PRESET = {
    "width": 128,
    "layers": 2,
    "heads": 4,
    "decoder_layers": 2,
    "cascades": 0,
    "strip": None,
}
KMAE_PAPER_PRESET = KMAE_PRESET | {"width": 512, "layers": 8, "heads": 8, "decoder_layers": 8}
UNET_CHANNELS = 10  # the channels in which a U-Net gets a frame
_MAP_WINDOW_SD = 4.0  # in cycles/FOV
_POSITIONS_PER_HEARTBEAT = 32  # for the positional encoding, however many frames there are
# What a head's attention loses for each line and each position in time. Three heads look along one
# line, from near to far in time, and one takes in the neighbouring lines.
_ATTENTION_SLOPES = ((6, 0.5), (6, 0.25), (6, 0.08), (1, 0.2))


class TransformerSize(Settings):
    """A transformer's width and depth.

    Attributes:
        width, heads: the features of a token, and the attention heads that share them.
        layers, decoder_layers: the depth of the encoder, and that of the decoder.
    """

    width: int = Field(64, ge=8, le=2048)
    layers: int = Field(1, ge=1, le=48)
    heads: int = Field(2, ge=1, le=64)
    decoder_layers: int = Field(1, ge=1, le=48)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError("give a width that is a multiple of heads.")
        return self


class TransformerForm(TransformerSize):
    """The k-space transformer's architecture.

    Attributes:
        kind: a transformer that fills in a cine's k-space.
        strip: the samples of a line that one token holds. In the paper's form it is all of them,
            and in `kmae` as many as its width can carry.
        cascades, channels: how many U-Nets then refine the frames, and their width.
    """

    kind: Literal["kspace-transformer", "kmae", "kmae-paper"]
    strip: int | None = Field(16, ge=1, le=4096)
    cascades: int = Field(2, ge=0, le=12)
    channels: int = Field(16, ge=2, le=256)

    @property
    def hybrid(self) -> bool:
        """Whether the tokens lie in hybrid space. Those of the published form lie in k-space."""
        return self.kind == "kspace-transformer"

    def default_strip(self, readout_samples: int) -> int:
        """Return the `strip` for a line of this length. A complex sample takes two features."""
        strips = math.ceil(2 * readout_samples / self.width) if self.kind == "kmae" else 1
        return math.ceil(readout_samples / strips)


class TransformerSettings(TransformerForm, NetworkMethod):
    needs_coil_maps, fills_in_lines = False, True

    learning_rate: float = Field(4e-3, gt=0, le=1)

    def build(self) -> "KSpaceTransformer":
        return KSpaceTransformer(self)


class FilledCine(NamedTuple):
    """One contrast's cine with its missing lines filled in, in the units of `lines`.

    Attributes:
        images: complex (batch, frames, coils, rows, columns).
        change: what the last data consistency step changed in them.
        memory: the last U-Net's hidden features.
    """

    lines: CineLines
    images: Tensor
    change: Tensor
    memory: Tensor | None


class KSpaceTransformer(SelfSupervised):
    """Each coil is read alone, with the same weights, so any number and order will do."""

    def __init__(self, form: TransformerForm) -> None:
        super().__init__()
        assert form.strip is not None
        self.hybrid, self.strip, features = form.hybrid, form.strip, 2 * form.strip
        self.optimiser = "adamw" if form.kind == "kmae-paper" else "muon"
        in_features = 2 * features if self.hybrid else features
        self.whitens = form.kind == "kmae"
        biases = [_make_distance_bias(form.heads) if self.whitens else None for _ in range(2)]
        self.encoder = Encoder(in_features, form.width, form.layers, form.heads, biases[0])
        hints = in_features if self.hybrid else 0
        self.decoder = Decoder(
            features, form.width, form.decoder_layers, form.heads, hints, biases[1]
        )
        self.cascades = nn.ModuleList(
            LightUNet(UNET_CHANNELS, 2, channels=form.channels, levels=2)
            for _ in range(form.cascades)
        )
        for name, parameter in self.cascades.named_parameters():
            if ".head." in name:  # so that training starts from the interpolation
                nn.init.zeros_(parameter)

    def encode(self, lines: CineLines) -> Tensor:
        """Return (batch x coils x strips, 1 + measured lines, width), from those lines alone."""
        tokens = self._tokenise(lines, lines.values, lines.taken)
        return self.encoder(tokens, _positions(lines.taken))

    def fill(self, lines: CineLines, encoded: Tensor | None = None) -> FilledCine:
        """Return every frame's coil images, whose measured lines are exactly those of `lines`.

        Args:
            encoded: the result of `encode`, if the caller has it already.
        """
        guess = lines.interpolated if self.hybrid else torch.zeros_like(lines.values)
        change = hybrid_to_images((lines.values - guess).where(lines.taken[:, None, None], 0))
        if not lines.taken.all():
            guess = guess + self._decode_missing(lines, guess, encoded)
        images, memory = hybrid_to_images(lines.enforce_consistency(guess)), None
        for cascade in self.cascades:
            maps = low_resolution_maps(images)
            outputs, memory, _ = cascade(unet_input(images, change, maps), memory)
            step = torch.complex(*outputs.unbind(1)).unflatten(0, images.shape[:2])
            refined = images + step[:, :, None] * maps
            images = hybrid_to_images(lines.enforce_consistency(images_to_hybrid(refined)))
            change = images - refined
        return FilledCine(lines, images, change, memory)

    def images(self, measurement: Measurement) -> Tensor:
        filled = map(self.fill, CineLines.of_contrasts(measurement))
        images = [root_sum_of_squares(cine.images) * cine.lines.scale[:, 0] for cine in filled]
        return torch.stack(images, dim=1)

    def self_supervised_loss(self, measurement: Measurement, full: Measurement) -> Tensor:
        return self.error(list(map(self.fill, CineLines.of_contrasts(measurement))), full)

    def error(self, contrasts: list[FilledCine], full: Measurement) -> Tensor:
        """Return the mean absolute error: in the image, or for the paper's form in k-space."""
        errors = []
        for contrast, filled in enumerate(contrasts):
            reference = CineLines.of(full.split(contrast), filled.lines.scale).values
            residual = (filled.images - hybrid_to_images(reference)).where(
                filled.lines.scale > 0, 0
            )
            residual = residual if self.hybrid else to_kspace(residual)
            if self.whitens:  # Half whitened, the faint outer samples count without taking over.
                residual = residual / _typical_spectrum(residual).sqrt()
            parts = torch.view_as_real(residual)
            errors.append(parts.abs().mean() * reference.shape[2] ** 0.5)
        return torch.stack(errors).mean()

    def _decode_missing(self, lines: CineLines, guess: Tensor, encoded: Tensor | None) -> Tensor:
        """Return what the decoder adds to the guess, which is zero on the measured lines."""
        is_missing = ~lines.taken
        tokens = self.decoder(
            self.encode(lines) if encoded is None else encoded,
            _positions(lines.taken),
            _positions(is_missing),
            self._tokenise(lines, guess, is_missing) if self.hybrid else None,
        )
        batch, frames, coils, rows, width = guess.shape
        strips = torch.view_as_complex(tokens.unflatten(2, (-1, 2)))
        strips = strips.unflatten(0, (batch, coils, -1))
        decoded = strips.permute(3, 0, 1, 2, 4).flatten(3)[..., :rows]
        grid = decoded.new_zeros(frames, width, batch, coils, rows).index_put(
            (is_missing,), decoded
        )
        grid = grid.permute(2, 0, 3, 4, 1) * self._expected_scale(lines)
        return grid if self.hybrid else to_image(grid, (-2,))

    def _tokenise(self, lines: CineLines, values: Tensor, is_selected: Tensor) -> Tensor:
        """Return (batch x coils x strips, selected lines, features), for flags (frames, lines)."""
        parts = (
            [values, lines.mean.expand_as(values)] if self.hybrid else [to_kspace(values, (-2,))]
        )
        unit = self._expected_scale(lines)
        inverse = unit.conj() / (unit.abs().square() + 1e-12)
        by_line = [(part * inverse).permute(1, 4, 0, 2, 3) for part in parts]
        picked = torch.stack([part[is_selected] for part in by_line], dim=-1)
        real = torch.view_as_real(picked).flatten(4)  # (lines, batch, coils, rows, numbers)
        real = functional.pad(real, (0, 0, 0, -real.shape[3] % self.strip))
        return real.reshape(len(real), -1, self.strip * real.shape[4]).transpose(0, 1)

    def _expected_scale(self, lines: CineLines) -> Tensor:
        """Return each coil's RMS. But for `kmae-paper`, it has DC's phase and falls with |k|."""
        mean, width = lines.mean, lines.taken.shape[1]
        size = mean.abs().square().mean(dim=(3, 4), keepdim=True).sqrt()
        if self.whitens:
            centre = mean[..., width // 2, None].sum(dim=3, keepdim=True)
            return size * torch.exp(1j * centre.angle()) * _typical_spectrum(mean)
        if not self.hybrid:
            return size
        offsets = torch.arange(width, device=mean.device) - width // 2
        phase = torch.exp(1j * mean[..., width // 2, None].angle())
        return size * phase * (0.7 * width**0.5 / (1 + offsets.abs()))


def _typical_spectrum(kspace: Tensor) -> Tensor:
    """Return (rows, lines) about the size of each sample of an anatomical image of unit power."""
    rows, lines = (torch.arange(n, device=kspace.device) - n // 2 for n in kspace.shape[-2:])
    spectrum = (0.5 + rows[:, None] ** 2 + lines**2) ** -0.7
    return spectrum / spectrum.square().mean().sqrt()


def _make_distance_bias(heads: int) -> DistanceBias:
    slopes = torch.tensor(_ATTENTION_SLOPES).repeat(heads, 1)[:heads]
    return DistanceBias(slopes, periods=torch.tensor([torch.inf, _POSITIONS_PER_HEARTBEAT]))


def _positions(is_selected: Tensor) -> Tensor:
    """Return (count, 2): each selected line's offset from DC, and its time in the heartbeat."""
    frame, line = is_selected.nonzero().T
    return torch.stack(
        [line - is_selected.shape[1] // 2, frame * _POSITIONS_PER_HEARTBEAT / len(is_selected)],
        dim=1,
    )


def low_resolution_maps(images: Tensor) -> Tensor:
    """Return maps (batch, 1, coils, rows, columns) from the frames' blurred mean."""
    rows, columns = (torch.arange(n, device=images.device) - n // 2 for n in images.shape[3:])
    window = torch.exp(-(rows[:, None] ** 2 + columns**2) / (2 * _MAP_WINDOW_SD**2))
    smooth = to_image(to_kspace(images.detach().mean(dim=1, keepdim=True)) * window)
    return smooth / (root_sum_of_squares(smooth)[:, :, None] + 1e-4)


def unet_input(images: Tensor, change: Tensor, maps: Tensor) -> Tensor:
    """Return a U-Net's input (batch x frames, `UNET_CHANNELS`, rows, columns).

    Its five complex images are a frame and its `change`, the mean of each over the two adjacent
    frames, and the mean of all frames.
    """
    combined = torch.stack([(part * maps.conj()).sum(dim=2) for part in (images, change)], dim=-1)
    adjacent = (combined.roll(1, 1) + combined.roll(-1, 1)) / 2
    mean = combined[..., :1].mean(dim=1, keepdim=True).expand_as(combined[..., :1])
    channels = torch.view_as_real(torch.cat([combined, adjacent, mean], dim=-1))
    return channels.flatten(-2).flatten(0, 1).permute(0, 3, 1, 2)
