"""The k-space transformer: it sees the measured lines as tokens, and fills in the others.

`kmae-paper` is the form of Pan et al.'s K-GIN, on which KMAE builds. `kmae` also whitens k-space,
and biases attention by distance, without which it learns nothing in a few thousand steps. The
tokens of `kspace-transformer` are strips of lines in hybrid space. It corrects the interpolation
in time, and the U-Nets of `cine_cascade.py` refine its images.
"""

import math
from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn import functional

from scantrial.base.settings import Settings
from scantrial.networks.transformer import Decoder, DistanceBias, Encoder
from scantrial.physics.fourier import to_image, to_kspace
from scantrial.recon.base import NetworkMethod
from scantrial.recon.cine import CineLines
from scantrial.recon.cine_cascade import CascadeSize, CineCascade, FilledCine

KMAE_PRESET = {
    "width": 128,
    "layers": 2,
    "heads": 4,
    "decoder_layers": 2,
    "cascades": 0,
    "strip": None,
}
KMAE_PAPER_PRESET = KMAE_PRESET | {"width": 512, "layers": 8, "heads": 8, "decoder_layers": 8}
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


class TransformerForm(CascadeSize, TransformerSize):
    """The k-space transformer's architecture.

    Attributes:
        kind: a transformer that fills in a cine's k-space.
        strip: the samples of a line that one token holds. In the paper's form it is all of them,
            and in `kmae` as many as its width can carry.
    """

    kind: Literal["kspace-transformer", "kmae", "kmae-paper"]
    strip: int | None = Field(16, ge=1, le=4096)
    cascades: int = Field(2, ge=0, le=12)  # A transformer can fill in the lines alone.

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


class KSpaceTransformer(CineCascade):
    """Each coil is read alone, with the same weights, so any number and order will do."""

    def __init__(self, form: TransformerForm) -> None:
        super().__init__(form)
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
        if not lines.taken.all():
            guess = guess + self._decode_missing(lines, guess, encoded)
        return self.refine(lines, guess)

    def weigh_residual(self, residual: Tensor) -> Tensor:
        """The paper's form is judged in k-space."""
        residual = residual if self.hybrid else to_kspace(residual)
        # Half whitened, the faint outer samples count without taking over.
        return residual / _typical_spectrum(residual).sqrt() if self.whitens else residual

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
