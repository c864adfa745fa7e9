"""Teaching a reader from whole volumes, so that one label for the patient is enough."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from scantrial.acquisition.measuring import with_neighbours
from scantrial.acquisition.protocol import Acquisition
from scantrial.data.targets import Level
from scantrial.learning.augmentation import Augmentation
from scantrial.learning.device import best_device
from scantrial.learning.examples import Scans, Truth, draw_order, draw_weights
from scantrial.learning.loop import Training, train
from scantrial.learning.supervised import class_odds
from scantrial.learning.task import negative_log_likelihood
from scantrial.physics.transfer import sent
from scantrial.readers.classifier import Classifier
from scantrial.readers.pooling import START, learned_pool

SHARE_OF_EPOCHS = 0.5
_SHARE_OF_RATE, _POOLING_RATE = 0.15, 0.03


def volume_truth(truth: Truth) -> Truth:
    """(targets,) 1 if any slice is positive, 0 if all are known to be negative, else NaN."""
    return np.where((truth == 1).any(axis=0), 1, truth.max(axis=0))


def train_on_volumes(
    reader: Classifier,
    scans: Scans,
    truth: Mapping[int, Truth],
    levels: Sequence[Level],
    acquisition: Acquisition,
    *,
    settings: Training,
    seed: int,
    checkpoint: Path | None = None,
    after_share: Callable[[float], None] = lambda share: None,
) -> Tensor:
    """Learn a trained reader's pooling, and return its weights (4, targets).

    If a target has no slice labels, the reader learns too (multiple-instance learning): only a
    positive patient's pooled score must be high, so slices without the finding may score low.
    """
    members, device = list(truth), best_device()
    patients = np.array([volume_truth(truth[index]) for index in members])
    varies = (patients == 0).any(axis=0) & (patients == 1).any(axis=0)
    patients[:, ~varies] = np.nan  # with one class only, there is no pooling to learn
    by_patient = np.array([level == "patient" for level in levels])
    reader.requires_grad_(bool(by_patient.any()))  # slice labels have taught it all they can
    size = max(round(settings.batch_size / np.median([len(own) for own in truth.values()])), 1)
    steps = math.ceil(SHARE_OF_EPOCHS * settings.epochs * len(members) / size)
    frequencies = draw_weights(patients)
    oversampling = class_odds(patients, frequencies)[1]
    order = draw_order(frequencies, steps * size, np.random.default_rng(seed))
    weights = nn.Parameter(torch.tensor(START).float()[:, None].repeat(1, len(levels)))

    def loss_at(step: int, rng: np.random.Generator) -> Tensor:
        reader.backbone.eval()  # the statistics of so few patients would give their labels away
        losses = []
        for place in order[step * size : (step + 1) * size]:
            scan, known = scans.scan(members[place]), truth[members[place]]
            slices = [(scan, index) for index in range(scan.slices)]
            measured = acquisition.measure(slices, rng, device, group=len(slices))
            stacks = [index for _, index in with_neighbours(slices, reader.context)]
            logits = reader(
                measured.of_slices(sent(np.array(stacks), device)),
                Augmentation(rng, bool(settings.flip)),
            )
            known = np.where(by_patient & (known == 1), np.nan, known)
            losses.append(
                negative_log_likelihood(logits, sent(known, device)).mean()
                + negative_log_likelihood(
                    learned_pool(logits, weights)[None] + oversampling,
                    sent(patients[place, None], device),
                )[0]
            )
        return torch.stack(losses).mean()

    train(
        nn.ModuleList([reader, nn.ParameterList([weights])]),
        loss_at,
        steps=steps,
        settings=settings.model_copy(
            update={"learning_rate": _SHARE_OF_RATE * settings.learning_rate}
        ),
        seed=seed,
        own_groups=[{"params": [weights], "peak": _POOLING_RATE}],
        most_gradient=1.0,
        checkpoint=checkpoint,
        after_step=lambda done: after_share(done / steps),
    )
    return weights.detach().cpu()
