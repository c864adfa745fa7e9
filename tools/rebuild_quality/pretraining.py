"""Trains the quality networks on simulated distortions, whose true size is their only label.

Each `simulate_` function takes clean real scans (or none), a number of stacks of slices to draw,
and a seed. Each `train_` function takes such examples, a step count, a seed and a progress bar.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from scantrial.base.progress import Progress
from scantrial.data.scan import Scan
from scantrial.device import seeded
from scantrial.networks.gdn import GdnNetwork, Meon, output_to_db
from scantrial.physics.noise import noise_sd
from scantrial.quality.heuristics import MEON_DISTORTIONS
from scantrial.quality.motion import MotionNetwork, extract_motion_features
from scantrial.quality.patches import TrainingExample, draw_patches, fit_network
from scantrial.quality.tissue import normalise
from scantrial.quality.versions import apply_window, draw_window
from scantrial.training.loop import Training
from tools.rebuild_quality import distortions
from tools.rebuild_quality.phantoms import draw_real_stacks, draw_virtual_stacks

_MIN_VISIBLE_ARTEFACT = 0.015  # its RMS, as a fraction of the tissue's intensity


def simulate_noise_examples(scans: Sequence[Scan], stacks: int, seed: int) -> list[TrainingExample]:
    """Return patches with their tissue mask, true SNR in dB and index in `MEON_DISTORTIONS`."""
    rng, examples = np.random.default_rng([seed, 0]), []
    for stack, source_sd in islice(_draw_stacks(scans, 0.25, rng), stacks):
        for _ in range(8):
            images = stack[torch.from_numpy(rng.permutation(len(stack))[:4])]
            window = draw_window(images.shape[1], images.shape[2], rng)
            distortion = "filtered noise" if (window != 1).any() else "white noise"
            if rng.random() < 0.12:
                distortion, images = "motion", distortions.add_motion(images, 2, rng)
            images = apply_window(images, window)
            intensity = normalise(images.abs()).intensity
            sd = intensity * torch.from_numpy(10 ** (-rng.uniform(3, 42, len(images)) / 20)).float()
            snr_db = 20 * (intensity / (sd**2 + source_sd**2).sqrt()).log10()
            distortion_index = torch.full_like(snr_db, MEON_DISTORTIONS.index(distortion))
            noisy = normalise(distortions.simulate_magnitudes(images, sd, window, rng))
            # The source's own noise is known only roughly, so it must be the lesser part.
            is_reliable = sd > 2.5 * source_sd
            patches = draw_patches(noisy, rng, snr_db, distortion_index, is_reliable)
            examples += [patch[:-1] for patch in patches if patch[-1]]
    return examples


def simulate_motion_examples(
    scans: Sequence[Scan], stacks: int, seed: int
) -> list[TrainingExample]:
    """Return slices' `MotionFeatures`, each with labels (3,) of the axes that motion spoilt."""
    rng, examples = np.random.default_rng([seed, 1]), list[TrainingExample]()
    for stack, _ in islice(_draw_stacks(scans, 0.5, rng), stacks):
        for dim in (None, None, None, 0, 1, 2, int(rng.integers(3))):
            images, labels = _simulate_moving_volume(stack, dim, rng)
            spectra, correlations = extract_motion_features(normalise(images).images)
            examples += zip(spectra.half(), correlations, labels, strict=True)
    return examples


def simulate_thin_slice_examples(
    scans: Sequence[Scan], stacks: int, seed: int
) -> list[TrainingExample]:
    """Return motion examples of still patients whose slices are alike: thin, or interpolated."""
    rng, examples = np.random.default_rng([seed, 2]), list[TrainingExample]()
    for stack, _ in islice(_draw_stacks(scans, 0.5, rng), stacks):
        for is_interpolated in (False, False, True, True):
            spacing = rng.uniform(0, 1 if is_interpolated else 0.4)
            images = distortions.shrink_slice_spacing(stack, spacing)
            window = draw_window(images.shape[1], images.shape[2], rng)
            sd = normalise(images).intensity * 10 ** (-rng.uniform(15, 45) / 20)
            images = distortions.simulate_magnitudes(apply_window(images, window), sd, window, rng)
            if is_interpolated:
                images = distortions.zero_fill_partitions(images, rng, min_fraction=0.3)
            images = images[: rng.choice([3, 4, 6, 10])]
            spectra, correlations = extract_motion_features(normalise(images).images)
            examples += zip(spectra.half(), correlations, torch.zeros(3, 3), strict=False)
    return examples


def train_noise_network(
    examples: list[TrainingExample], steps: int, seed: int, progress: Progress
) -> GdnNetwork:
    """Train a network to predict the SNR of noise examples."""
    with seeded(seed):
        network = GdnNetwork()

    def loss(patches: Tensor, tissue_mask: Tensor, snr_db: Tensor, distortion: Tensor) -> Tensor:
        return functional.smooth_l1_loss(output_to_db(network(patches, tissue_mask)), snr_db)

    settings = Training(learning_rate=5e-3, weight_decay=0.01)
    fit_network(
        network, examples, loss, steps=steps, settings=settings, seed=seed, progress=progress
    )
    return network


def train_meon(examples: list[TrainingExample], steps: int, seed: int, progress: Progress) -> Meon:
    """Train a network of MEON's form to predict the distortion and the SNR of noise examples."""
    with seeded(seed):
        network = Meon(len(MEON_DISTORTIONS))

    def loss(patches: Tensor, tissue_mask: Tensor, snr_db: Tensor, distortion: Tensor) -> Tensor:
        quality, logits = network(patches, tissue_mask)
        classification_loss = functional.cross_entropy(logits, distortion.long())
        return classification_loss + functional.smooth_l1_loss(output_to_db(quality), snr_db)

    settings = Training(learning_rate=3e-3, weight_decay=0.01)
    fit_network(
        network, examples, loss, steps=steps, settings=settings, seed=seed, progress=progress
    )
    return network


def train_motion_network(
    examples: list[TrainingExample], steps: int, seed: int, progress: Progress
) -> MotionNetwork:
    """Train a network to predict the axes that motion spoilt, from motion examples."""
    with seeded(seed):
        network = MotionNetwork()

    def loss(spectra: Tensor, correlations: Tensor, labels: Tensor) -> Tensor:
        # Motion along one axis marks the others too, and a faint artefact is in neither class.
        is_certain = (labels == 1) | (labels == 0).all(dim=1, keepdim=True)
        logits = network(spectra, correlations)
        return functional.binary_cross_entropy_with_logits(logits, labels, is_certain.float())

    settings = Training(batch_size=64, learning_rate=3e-3, weight_decay=0.1)
    fit_network(
        network, examples, loss, steps=steps, settings=settings, seed=seed, progress=progress
    )
    return network


def _draw_stacks(
    scans: Sequence[Scan], real_fraction: float, rng: np.random.Generator
) -> Iterator[tuple[Tensor, float]]:
    """Yield stacks (slices, rows, columns) without end, each with the SD of its own noise."""
    virtual_stacks, real_stacks = draw_virtual_stacks(rng), draw_real_stacks(scans, rng)
    while True:
        if scans and rng.random() < real_fraction:
            stack = next(real_stacks)
            yield stack, noise_sd(stack.numpy())
        else:
            yield next(virtual_stacks), 0


def _simulate_moving_volume(
    stack: Tensor, dim: int | None, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Scan some slices of a stack, with motion between the lines of axis `dim` unless it is None.

    Returns:
        Magnitudes (slices, rows, columns) and their labels (slices, 3). A label is 1 for a visible
        artefact along that axis, 0.5 for a faint one and 0 for none.
    """
    slices = min(int(rng.choice([3, 4, 6, 10] if dim == 0 else [1, 1, 3, 3, 4, 6, 8])), len(stack))
    images = stack[rng.integers(len(stack) - slices + 1) :][:slices]
    intensity, labels = normalise(images).intensity, torch.zeros(slices, 3)
    window = draw_window(images.shape[1], images.shape[2], rng)
    scanned = apply_window(images, window)
    if dim is not None:
        still, scanned = scanned, distortions.add_motion(scanned, dim, rng)
        if dim != 0 and rng.random() < 0.3:  # Slices may be measured one after another.
            other = still if rng.random() < 0.5 else distortions.add_motion(still, dim, rng)
            scanned = scanned.where(torch.from_numpy(rng.random((slices, 1, 1)) < 0.5), other)
        artefact = (scanned.abs() - still.abs()).square().mean(dim=(1, 2)).sqrt() / intensity
        labels[artefact > 0, 2 - dim] = 0.5
        labels[artefact > _MIN_VISIBLE_ARTEFACT, 2 - dim] = 1
    sd = intensity * 10 ** (-rng.uniform(12, 45) / 20)
    noisy = distortions.simulate_magnitudes(scanned, sd, window, rng)
    if slices > 3 and rng.random() < 0.06:
        noisy = distortions.zero_fill_partitions(noisy, rng)
    return noisy, labels
