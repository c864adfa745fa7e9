"""Networks that learn from simulated distortions, whose true size is their only label."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from scantrial.base.progress import Progress
from scantrial.data.scan import Scan
from scantrial.learning.device import seeded
from scantrial.learning.loop import Training
from scantrial.networks.gdn import GdnNetwork, Meon, decibels
from scantrial.physics.noise import noise_sd
from scantrial.quality import distortions
from scantrial.quality.anatomy import phantoms, real_stacks
from scantrial.quality.fitting import Example, fit, patches
from scantrial.quality.motion import MotionNetwork, marks_of
from scantrial.quality.tissue import levelled

MEON_KINDS = ("white noise", "filtered noise", "motion")
_VISIBLE = 0.015  # of the tissue's level: the least artefact that counts as motion


def _stacks(
    scans: Sequence[Scan], real_share: float, rng: np.random.Generator
) -> Iterator[tuple[Tensor, float]]:
    """Stacks, each with the SD of its own noise."""
    virtual, real = phantoms(rng), real_stacks(scans, rng)
    while True:
        if scans and rng.random() < real_share:
            stack = next(real)
            yield stack, noise_sd(stack.numpy())
        else:
            yield next(virtual), 0


def _some(stack: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    return stack[torch.from_numpy(rng.permutation(len(stack))[:count])]


def noise_examples(scans: Sequence[Scan], stacks: int, seed: int) -> list[Example]:
    """Patches, their tissue, their true SNR in dB, and which of `MEON_KINDS` they show."""
    rng, examples = np.random.default_rng([seed, 0]), []
    for stack, own_sd in islice(_stacks(scans, 0.25, rng), stacks):
        for _ in range(8):
            images = _some(stack, 4, rng)
            window = distortions.random_window(images.shape[1], images.shape[2], rng)
            kind = 2 if rng.random() < 0.12 else int((window != 1).any())
            images = distortions.random_motion(images, 2, rng) if kind == 2 else images
            images = distortions.windowed(images, window)
            level = levelled(images.abs()).level
            sd = level * torch.from_numpy(10 ** (-rng.uniform(3, 42, len(images)) / 20)).float()
            snr = 20 * (level / (sd**2 + own_sd**2).sqrt()).log10()
            seen = levelled(distortions.magnitude(images, sd, window, rng))
            # The source's own noise is known only roughly, so it must be the lesser part.
            found = patches(seen, rng, snr, torch.full_like(snr, kind), sd > 2.5 * own_sd)
            examples += [example[:-1] for example in found if example[-1]]
    return examples


def motion_examples(scans: Sequence[Scan], stacks: int, seed: int) -> list[Example]:
    """The `Marks` of slices, and along which axes (3,) their patient moved."""
    rng, examples = np.random.default_rng([seed, 1]), list[Example]()
    for stack, _ in islice(_stacks(scans, 0.5, rng), stacks):
        for dim in (None, None, None, 0, 1, 2, int(rng.integers(3))):
            images, moved = _motion_volume(stack, dim, rng)
            spectra, likeness = marks_of(levelled(images).images)
            examples += zip(spectra.half(), likeness, moved, strict=True)
    return examples


def alike_examples(scans: Sequence[Scan], stacks: int, seed: int) -> list[Example]:
    """As `motion_examples`, of still patients whose slices are alike: thin, or interpolated."""
    rng, examples = np.random.default_rng([seed, 2]), list[Example]()
    for stack, _ in islice(_stacks(scans, 0.5, rng), stacks):
        for interpolated in (False, False, True, True):
            images = distortions.thinner_slices(stack, rng.uniform(0, 1 if interpolated else 0.4))
            window = distortions.random_window(images.shape[1], images.shape[2], rng)
            sd = levelled(images).level * 10 ** (-rng.uniform(15, 45) / 20)
            images = distortions.magnitude(distortions.windowed(images, window), sd, window, rng)
            if interpolated:
                images = distortions.interpolated_slices(images, rng, least_kept=0.3)
            spectra, likeness = marks_of(levelled(images[: rng.choice([3, 4, 6, 10])]).images)
            examples += zip(spectra.half(), likeness, torch.zeros(3, 3), strict=False)
    return examples


def _motion_volume(
    stack: Tensor, dim: int | None, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Some slices as scanned, and their labels (slices, 3): a half where the artefact is faint."""
    count = min(int(rng.choice([3, 4, 6, 10] if dim == 0 else [1, 1, 3, 3, 4, 6, 8])), len(stack))
    images = stack[rng.integers(len(stack) - count + 1) :][:count]
    level, labels = levelled(images).level, torch.zeros(count, 3)
    window = distortions.random_window(images.shape[1], images.shape[2], rng)
    shown = distortions.windowed(images, window)
    if dim is not None:
        still, shown = shown, distortions.random_motion(shown, dim, rng)
        if dim and rng.random() < 0.3:  # slices may be measured one after another
            other = still if rng.random() < 0.5 else distortions.random_motion(still, dim, rng)
            shown = shown.where(torch.from_numpy(rng.random((count, 1, 1)) < 0.5), other)
        artefact = (shown.abs() - still.abs()).square().mean(dim=(1, 2)).sqrt() / level
        labels[:, 2 - dim] = ((artefact > 0).float() + (artefact > _VISIBLE)) / 2
    noisy = distortions.magnitude(shown, level * 10 ** (-rng.uniform(12, 45) / 20), window, rng)
    if count > 3 and rng.random() < 0.06:
        noisy = distortions.interpolated_slices(noisy, rng)
    return noisy, labels


def noise_network(examples: list[Example], steps: int, seed: int, progress: Progress) -> GdnNetwork:
    with seeded(seed):
        network = GdnNetwork()

    def loss(images: Tensor, tissue: Tensor, snr: Tensor, kind: Tensor) -> Tensor:
        return functional.smooth_l1_loss(decibels(network(images, tissue)), snr)

    settings = Training(learning_rate=5e-3, weight_decay=0.01)
    fit(network, examples, loss, steps=steps, settings=settings, seed=seed, progress=progress)
    return network


def meon_network(examples: list[Example], steps: int, seed: int, progress: Progress) -> Meon:
    with seeded(seed):
        network = Meon(len(MEON_KINDS))

    def loss(images: Tensor, tissue: Tensor, snr: Tensor, kind: Tensor) -> Tensor:
        quality, logits = network(images, tissue)
        named = functional.cross_entropy(logits, kind.long())
        return named + functional.smooth_l1_loss(decibels(quality), snr)

    settings = Training(learning_rate=3e-3, weight_decay=0.01)
    fit(network, examples, loss, steps=steps, settings=settings, seed=seed, progress=progress)
    return network


def motion_network(
    examples: list[Example], steps: int, seed: int, progress: Progress
) -> MotionNetwork:
    with seeded(seed):
        network = MotionNetwork()

    def loss(spectra: Tensor, likeness: Tensor, moved: Tensor) -> Tensor:
        # Motion along one axis marks the others too, and a faint artefact is neither class.
        counts = (moved == 1) | (moved == 0).all(dim=1, keepdim=True)
        logits = network(spectra, likeness)
        return functional.binary_cross_entropy_with_logits(logits, moved, counts.float())

    settings = Training(batch_size=64, learning_rate=3e-3, weight_decay=0.1)
    fit(network, examples, loss, steps=steps, settings=settings, seed=seed, progress=progress)
    return network
