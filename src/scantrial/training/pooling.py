"""Learning from whole volumes how slices add up to a patient, so one label for each is enough."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from scantrial.data.loader import load_source, with_neighbours
from scantrial.device import best_device, to_device
from scantrial.models.model import Model
from scantrial.models.targets import prior_logits
from scantrial.models.targets.base import LabelArray
from scantrial.models.targets.binary import binary_cross_entropy, patient_labels
from scantrial.models.targets.pooling import INITIAL_WEIGHTS, learned_pool
from scantrial.simulation.augmentation import Augmentation
from scantrial.simulation.forward import lines_needed, simulate
from scantrial.simulation.preparation import PreparedCohort
from scantrial.training.batches import Rows, balancing_weights, draw_rows
from scantrial.training.loop import Monitor, Training, train

EPOCH_FRACTION = 0.5  # It trains for this fraction of the reader's epochs.
_READER_RATE_FRACTION, _POOLING_RATE = 0.15, 0.03


def train_pooling(
    model: Model,
    scans: PreparedCohort,
    labels: Mapping[int, LabelArray],
    *,
    settings: Training,
    seed: int,
    monitor: Monitor,
) -> Tensor:
    """Learn a trained reader's pooling of its binary targets, and return the weights (4, targets).

    If a target has no slice labels, the reader learns too (multiple-instance learning): only a
    positive patient's pooled score must be high, so slices without the finding may score low.

    Args:
        labels: by member of the cohort, (slices, targets) of the binary targets.
    """
    reader, protocol, device = model.require_reader(), model.card.protocol, best_device()
    members = list(labels)
    by_patient = np.array([patient_labels(labels[member]) for member in members])
    targets = model.card.targets
    has_both_classes = (by_patient == 0).any(axis=0) & (by_patient == 1).any(axis=0)
    by_patient[:, ~has_both_classes] = np.nan  # With one class, there is no pooling to learn.
    is_patient_level = np.array([target.level == "patient" for target in targets])
    model.requires_grad_(False)
    reader.requires_grad_(bool(is_patient_level.any()))  # Slice labels have taught all they can.
    frequencies = balancing_weights(by_patient)
    natural = prior_logits(targets, by_patient, np.ones(len(members)))
    oversampling = (prior_logits(targets, by_patient, frequencies) - natural).to(device)
    weights = nn.Parameter(torch.tensor(INITIAL_WEIGHTS).float()[:, None].repeat(1, len(targets)))
    augmentation = Augmentation(flip=bool(settings.flip))

    def scan_loss(row: int, rng: np.random.Generator) -> Tensor:
        slices, slice_labels = scans[members[row]].slices(), labels[members[row]]
        source = load_source(slices, protocol.matrix, lines_needed(protocol), len(slices))
        measurement = simulate(augmentation(source.to(device), rng), protocol, rng)
        stacks = np.array([index for _, index in with_neighbours(slices, reader.context)])
        inputs = model.reader_input(measurement).of_slices(to_device(stacks, device))
        logits = reader(inputs).logits[:, : len(targets)]
        slice_labels = np.where(is_patient_level & (slice_labels == 1), np.nan, slice_labels)
        slice_loss = binary_cross_entropy(logits, to_device(slice_labels, device))
        pooled = learned_pool(logits, weights) + oversampling
        patient_loss = binary_cross_entropy(pooled, to_device(by_patient[row], device))
        return slice_loss.sum(dim=1).mean() + patient_loss.sum()

    def compute_loss(rows: Rows, rng: np.random.Generator) -> Tensor:
        for module in reader.modules():  # The statistics of so few patients would give labels away.
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        return torch.stack([scan_loss(row, rng) for row in rows]).mean()

    typical_slices = np.median([len(values) for values in labels.values()])
    batch_size = max(round(settings.batch_size / typical_slices), 1)
    steps = math.ceil(EPOCH_FRACTION * settings.epochs * len(members) / batch_size)
    learning_rate = _READER_RATE_FRACTION * settings.learning_rate
    train(
        nn.ModuleList([reader, nn.ParameterList([weights])]),
        compute_loss,
        list(draw_rows(frequencies, steps, batch_size, seed)),
        settings=settings.model_copy(update={"learning_rate": learning_rate}),
        seed=seed,
        extra_groups=[{"params": [weights], "peak": _POOLING_RATE}],
        max_grad_norm=1.0,
        monitor=replace(monitor, loader_workers=0),
    )
    return weights.detach().cpu()
