"""Pre-training the paper's k-space transformer, beside the same from PyTorch's own layers."""

import numpy as np
import torch
from torch import nn

import scantrial
from benchmarks.timing import Result, median_seconds, products_share, take_step
from scantrial.device import best_device, mixed_precision, to_device, training_precision
from scantrial.models.card import ModelCard
from scantrial.models.targets.binary import BinaryTarget
from scantrial.networks.transformer import sinusoidal_encoding
from scantrial.protocol.protocol import full_protocol
from scantrial.protocol.sampling import Gaussian
from scantrial.simulation.preparation import PreparedCohort
from scantrial.training.batches import SliceDataset
from scantrial.training.reconstructions import train_reconstruction
from scantrial.training.samplings import RandomMasks

PEER = "plain PyTorch"
MATRIX, FRAMES, SLICES = 128, 20, 2


class PlainTransformer(nn.Module):
    """K-GIN without its refiners. Its encoder sees only the measured lines, as ours does.

    Its methods take tokens (batch, frames x lines, 2 x readout), and (frames x lines,) whether
    each is measured.
    """

    def __init__(self, settings):
        super().__init__()
        width = settings.width
        layer = nn.TransformerEncoderLayer(
            width, settings.heads, 4 * width, 0, "gelu", batch_first=True, norm_first=True
        )
        self.encoder, self.decoder = (
            nn.TransformerEncoder(layer, count, nn.LayerNorm(width), enable_nested_tensor=False)
            for count in (settings.layers, settings.decoder_layers)
        )
        self.embed, self.bridge = nn.Linear(2 * MATRIX, width), nn.Linear(width, width)
        self.to_lines = nn.Linear(width, 2 * MATRIX)
        self.mask_token = nn.Parameter(torch.zeros(width))
        frames_and_lines = torch.ones(FRAMES, MATRIX).nonzero().float()
        self.register_buffer("positions", sinusoidal_encoding(frames_and_lines, width))

    def encode(self, tokens, is_measured):
        return self.encoder((self.embed(tokens) + self.positions)[:, is_measured])

    def forward(self, tokens, is_measured):
        sequence = self.mask_token.repeat(len(tokens), len(is_measured), 1)
        sequence[:, is_measured] = self.bridge(self.encode(tokens, is_measured)).float()
        return self.to_lines(self.decoder(sequence + self.positions))


def _set_up(folder, patients, **reader):
    """Return an untrained model, its random masks at R = 4, and cines with arbitrary labels."""
    size = {"patients": patients, "matrix": MATRIX, "slices": SLICES, "frames": FRAMES}
    cohort = scantrial.virtual_hearts(folder / f"hearts-{patients}", **size)
    still = full_protocol([cohort.scan(0)])
    protocol = still.model_copy(update={"lines": (still.lines[0] * FRAMES,)})
    target = BinaryTarget(settings="odd", level="slice")
    card = ModelCard(protocol=protocol, reader=reader | {"strip": MATRIX}, targets=[target])
    labels = {index: np.full((SLICES, 1), index % 2, np.float32) for index in range(patients)}
    dataset = SliceDataset(PreparedCohort(cohort, protocol, folder / "prepared"), labels)
    sampling = RandomMasks(protocol, Gaussian(kind="gaussian", acceleration=4))
    return scantrial.Model(card), sampling, dataset


def _load_tokens(dataset):
    """Return what the peer keeps in memory: (slices, frames x lines, 2 x readout)."""
    kspace = dataset.load(np.arange(len(dataset))).kspace[:, 0, :, 0]
    tokens = torch.view_as_real(kspace.mT / kspace.abs().std())
    return tokens.reshape(-1, FRAMES * MATRIX, 2 * MATRIX).to(best_device())


def _draw_dense_mask(sampling, rng):
    """Return (frames x lines,) whether each token is measured."""
    lines = np.arange(MATRIX) - MATRIX // 2
    is_measured = np.concatenate([np.isin(lines, mask) for mask in sampling.draw(rng).masks])
    return to_device(is_measured, best_device())


def pretraining_step(folder, steps=2):
    model, sampling, dataset = _set_up(folder, patients=2, kind="kmae-paper")
    plain, tokens = PlainTransformer(model.card.reader).to(best_device()), _load_tokens(dataset)[:1]
    rng, optimiser = (
        np.random.default_rng(0),
        torch.optim.AdamW(plain.parameters(), 1e-4, fused=True),
    )

    def our_steps():
        budget = {"steps": steps, "batch_size": 1, "learning_rate": 1e-4}
        train_reconstruction(model.reader.core, sampling, dataset, **budget, seed=0)

    def plain_steps():
        for _ in range(steps):
            with mixed_precision():
                restored = plain(tokens, _draw_dense_mask(sampling, rng))
            take_step(optimiser, (restored - tokens).abs().mean())

    seconds = [total / steps for total in median_seconds(our_steps, plain_steps, repeats=2)]
    note = (
        f"{FRAMES} frames of {MATRIX} x {MATRIX} at R = 4, both in {training_precision()}; "
        f"only ours loads and augments; {products_share(our_steps):.0%} of our time is products"
    )
    return Result("Pre-training step", PEER, *seconds, target=2, note=note)
