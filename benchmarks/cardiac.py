"""Training the k-space transformer, beside one of the same size from PyTorch's own layers."""

from dataclasses import replace

import numpy as np
import torch
from pydantic import TypeAdapter
from scantrial.learning.examples import Examples
from scantrial.learning.imaging import train_imaging
from scantrial.learning.samplers import Sampler
from scantrial.learning.supervised import train_reader
from scantrial.learning.variation import Variation
from torch import nn

import scantrial
from benchmarks.timing import Result, median_seconds, timed
from scantrial.device import best_device, seeded
from scantrial.models.readers import ReaderSettings
from scantrial.models.readers.base import Shape
from scantrial.networks.transformer import sinusoidal_encoding
from scantrial.protocol.protocol import Acquisition
from scantrial.protocol.sampling import Gaussian
from scantrial.training.loop import Training

PLAIN = "plain float32 PyTorch"
MATRIX, FRAMES = 128, 20
SAMPLING = Gaussian(kind="gaussian", acceleration=4)


class Plain(nn.Module):
    """K-GIN without its refiners. Its encoder sees only the measured lines, as ours does."""

    def __init__(self, form):
        super().__init__()
        width = form.width
        layer = nn.TransformerEncoderLayer(
            width, form.heads, 4 * width, 0, "gelu", batch_first=True, norm_first=True
        )
        self.encoder, self.decoder = (
            nn.TransformerEncoder(layer, count, nn.LayerNorm(width), enable_nested_tensor=False)
            for count in (form.layers, form.decoder_layers)
        )
        self.embed, self.bridge = nn.Linear(2 * MATRIX, width), nn.Linear(width, width)
        self.lines, self.logit = nn.Linear(width, 2 * MATRIX), nn.Linear(width, 1)
        self.missing = nn.Parameter(torch.zeros(width))
        places = torch.ones(FRAMES, MATRIX).nonzero().float()
        self.register_buffer("places", sinusoidal_encoding(places, width))

    def encode(self, tokens, taken):
        return self.encoder((self.embed(tokens) + self.places)[:, taken])

    def forward(self, tokens, taken):
        every = self.missing.repeat(len(tokens), len(taken), 1)
        every[:, taken] = self.bridge(self.encode(tokens, taken))
        return self.lines(self.decoder(every + self.places))


def _problem(folder, kind, patients):
    """Our settings, grid and examples; and the plain model, with its tokens already in memory."""
    size = {"patients": patients, "matrix": MATRIX, "slices": 2, "frames": FRAMES}
    cohort = scantrial.virtual_hearts(folder / f"hearts-{patients}", **size)
    scans = [cohort.scan(index) for index in range(patients)]
    grid = Acquisition.full_scan(scans).as_cine(FRAMES)
    truth = {index: np.full((2, 1), index % 2, np.float32) for index in range(patients)}
    form = TypeAdapter(ReaderSettings).validate_python({"kind": kind, "strip": MATRIX})
    kspace = torch.from_numpy(np.concatenate([scan.kspace[:, 0, :, 0] for scan in scans]))
    tokens = torch.view_as_real(kspace.mT / kspace.abs().std()).reshape(-1, FRAMES * MATRIX, 256)
    plain = Plain(form).to(best_device())
    return form, grid, Examples.of(cohort, truth), plain, tokens.to(best_device())


def _taken(grid, rng):
    taken = torch.zeros(FRAMES, MATRIX, dtype=torch.bool)
    for frame, lines in enumerate(SAMPLING.draw_cine(grid.available_lines, FRAMES, rng)):
        taken[frame, lines + MATRIX // 2] = True
    return taken.flatten().to(best_device())


def _step(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    return loss.item()  # waits for a GPU


def _pretraining(folder, kind, steps):
    form, grid, examples, plain, tokens = _problem(folder, kind, 2)
    with seeded(0):
        core = form.build(Shape(1, frames=FRAMES)).core
    rng, adam = np.random.default_rng(0), torch.optim.AdamW(plain.parameters(), 1e-4)
    sampler = Sampler(lambda rng: grid.drawn(SAMPLING, rng))
    budget = {"steps": steps, "batch_size": 1, "learning_rate": 1e-4, "seed": 0}

    def ours():
        train_imaging(core, examples, grid, sampler, **budget)

    def theirs():
        for _ in range(steps):
            _step(adam, (plain(tokens[:1], _taken(grid, rng)) - tokens[:1]).abs().mean())

    seconds = [own / steps for own in median_seconds(ours, theirs, repeats=2)]
    note = f"{FRAMES} frames of {MATRIX} x {MATRIX} at R = 4; only ours loads and augments"
    return Result(f"Pre-training step, {kind}", PLAIN, *seconds, 2, note)


def pretraining_step(folder):
    return [_pretraining(folder, "kmae-paper", 1), _pretraining(folder, "kmae", 4)]


def frozen_training(folder):
    form, grid, examples, plain, tokens = _problem(folder, "kmae", 8)
    with seeded(0):
        reader = form.model_copy(update={"frozen": True}).build(Shape(1, frames=FRAMES))
    settings, rng = Training(epochs=50, batch_size=4), np.random.default_rng(0)
    examples = replace(examples, variation=Variation(grid))
    sampler = Sampler(lambda rng: grid.drawn(SAMPLING, rng))
    adam = torch.optim.AdamW(plain.logit.parameters())
    truth = torch.from_numpy(examples.truth).to(best_device())

    def theirs():
        for _ in range(settings.epochs):
            for rows in torch.randperm(len(tokens)).split(settings.batch_size):
                with torch.no_grad():
                    summary = plain.encode(tokens[rows], _taken(grid, rng)).mean(dim=1)
                logits = plain.logit(summary)
                _step(adam, nn.functional.binary_cross_entropy_with_logits(logits, truth[rows]))

    ours, _ = timed(lambda: train_reader(reader, examples, sampler, settings=settings, seed=0))
    note = f"{settings.epochs} epochs of {len(tokens)} cines; ours encodes four draws of each, once"
    return Result("Frozen-encoder training", PLAIN, ours, timed(theirs)[0], 10, note)
