"""Training the dense reader on lesion masks, under one protocol or a whole family of them."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from scantrial.data.loader import load_source
from scantrial.data.source import Labels, Source
from scantrial.device import all_reduce, best_device, to_device
from scantrial.models.field_of_view import FieldOfView, sample_at
from scantrial.models.model import Model
from scantrial.models.readers.base import ReaderOutput
from scantrial.models.readers.classifier import standardise
from scantrial.models.readers.dense import DenseReader
from scantrial.models.targets.base import Target
from scantrial.protocol.protocol import Protocol
from scantrial.simulation.forward import lines_needed
from scantrial.simulation.preparation import PreparedCohort
from scantrial.training import distributed
from scantrial.training.batches import Rows, draw_rows
from scantrial.training.lesion_stacks import RUN_LENGTH, LesionStacks, Run, draw_patches
from scantrial.training.loop import UNMONITORED, Monitor, Training, train
from scantrial.training.readers import set_priors
from scantrial.training.samplings import Acquire, Sampling

MIN_REFERENCE_FRACTION = 0.25  # of a family's runs
_SLICES_TO_MEET, _MIN_EPOCHS, _MAX_EPOCHS = 10_000, 3, 30
_BATCH_SIZE, _LEARNING_RATE = 12, 2e-3
_DECODER_RATE_FACTOR = 3  # The decoder starts from scratch, and the backbone from ImageNet.
_PATCH_SIDE = 64
_PIXEL_WEIGHT, _SLICE_WEIGHT = 5.0, 0.2  # of the cross-entropies, beside Dice
_LOG_GAMMA_SD = 0.15
# A slice at the end of its run has only the middle one for a neighbour.
_STACKS_IN_RUN = torch.tensor([[1, 0, 1], [0, 1, 2], [1, 2, 1]])
# A batch has few protocols and patients, so its statistics are not those of testing. From this
# fraction of the training on, batch norm uses its running statistics, and the weights adapt.
_FREEZE_NORMS_AT, _NORM_MOMENTUM = 0.7, 0.03


class Acquisition(NamedTuple):
    """One way in which the training scans reach the reader.

    Attributes:
        imaging: a model whose `reader_input` reconstructs the samples, if they need it.
        sampling: gives each batch's protocol. It may learn, with the reader.
        scans: the cohort, prepared for that protocol's scanner.
    """

    imaging: Model
    sampling: Sampling
    scans: PreparedCohort


def default_training(training_slices: int) -> dict[str, object]:
    """Return the keys of `Training`. A small cohort gets more epochs, and so enough steps."""
    epochs = min(max(math.ceil(_SLICES_TO_MEET / training_slices), _MIN_EPOCHS), _MAX_EPOCHS)
    return {"epochs": epochs, "batch_size": _BATCH_SIZE, "learning_rate": _LEARNING_RATE}


def train_dense_reader(
    model: Model,
    family: Sequence[Acquisition],
    stacks: LesionStacks,
    *,
    settings: Training,
    seed: int,
    monitor: Monitor = UNMONITORED,
) -> None:
    """Train a model's dense reader by cross-entropy and Dice, with one acquisition for each run.

    Args:
        family: the first is the reference's, which gets at least a quarter of the runs.
    """
    reader = model.require_reader()
    assert isinstance(reader, DenseReader)
    weights, oversampling = set_priors(model, stacks.labels)
    runs_per_step = math.ceil(settings.batch_size / RUN_LENGTH)
    rows = draw_rows(weights, settings.steps(len(stacks)), runs_per_step, seed)
    norms = [module for module in reader.modules() if isinstance(module, nn.BatchNorm2d)]
    for acquisition in family:
        if acquisition.imaging.reconstruction:
            acquisition.imaging.reconstruction.requires_grad_(False)

    def compute_loss(batch: _Batch, rng: np.random.Generator) -> Tensor:
        for norm in norms:
            norm.train(batch.progress < _FREEZE_NORMS_AT)
            norm.momentum = _NORM_MOMENTUM
        examples, images = distributed.shard(len(batch.runs)), []
        largest_mm = tuple(np.max([fov.encoded_mm for fov in batch.fovs], axis=0).tolist())
        for acquisition, protocol, source, first_run in batch.parts:
            (imaging, sampling, _), source = family[acquisition], source.to(best_device())
            measurement = sampling(Acquire(source, protocol, rng), batch.progress, rng)
            start, stop = np.clip([examples.start, examples.stop], first_run, None) - first_run
            if start < min(stop, source.examples):  # Other processes read the other runs.
                measurement = measurement.of_slices(source.slices_of(slice(start, stop)))
                magnitudes = reader.magnitudes(imaging.reader_input(measurement), largest_mm)
                images += magnitudes.split(RUN_LENGTH)
        patches = _cut_patches(model, batch, examples, images, bool(settings.flip), rng)
        output = reader.read_images(patches.stacks)
        output = output._replace(logits=output.logits + oversampling)
        loss = dense_loss(output, patches.masks, Labels(patches.labels), model.card.targets)
        return loss + sum(member.sampling.penalty(batch.progress) for member in family)

    learners = [member.sampling for member in family if member.sampling.parameter_groups()]
    decoder_rate = _DECODER_RATE_FACTOR * settings.learning_rate
    groups = [{"params": list(reader.decoder.parameters()), "peak": decoder_rate}]
    groups += [group for learner in learners for group in learner.parameter_groups()]
    with distributed.synchronised_layers(reader, runs_per_step):
        train(
            nn.ModuleList([reader, *learners]),
            compute_loss,
            _Batches(family, stacks, rows, seed),
            settings=settings,
            seed=seed,
            extra_groups=groups,
            max_grad_norm=1.0,
            monitor=monitor,
        )


def draw_acquisitions(count: int, runs: int, seed: int) -> Rows:
    """Return (runs,) which of a family each run is under. Each has its turns throughout."""
    reference_turns = math.ceil((count - 1) * MIN_REFERENCE_FRACTION / (1 - MIN_REFERENCE_FRACTION))
    turns = np.concatenate([np.zeros(max(reference_turns, 1), np.int64), np.arange(1, count)])
    rng = np.random.default_rng([seed, 0, 3])
    rounds = [rng.permutation(turns) for _ in range(math.ceil(runs / len(turns)))]
    return np.concatenate(rounds)[:runs]


class _Part(NamedTuple):
    """The ground truth of a batch's runs from `first_run` on that are under one acquisition."""

    acquisition: int
    protocol: Protocol
    source: Source
    first_run: int


class _Batch(NamedTuple):
    """One step's runs. They are under several protocols, so that batch norm treats all alike."""

    parts: list[_Part]
    runs: list[Run]
    fovs: list[FieldOfView]
    progress: float


class _Batches(Sequence[_Batch]):
    """The batch of each step, which is read from disk when it is asked for."""

    def __init__(
        self, family: Sequence[Acquisition], stacks: LesionStacks, rows: Rows, seed: int
    ) -> None:
        self._family, self._stacks, self._rows, self._seed = family, stacks, rows, seed
        self._acquisitions = draw_acquisitions(len(family), rows.size, seed).reshape(rows.shape)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, step: int) -> _Batch:  # type: ignore[override]
        batch, rng = (
            _Batch([], [], [], step / len(self)),
            np.random.default_rng([self._seed, step, 1]),
        )
        acquisitions = np.sort(self._acquisitions[step]).tolist()
        pairs = zip(acquisitions, self._rows[step], strict=True)
        for acquisition, group in groupby(pairs, key=lambda pair: pair[0]):
            _, sampling, scans = self._family[acquisition]
            protocol, runs = sampling.draw(rng), [self._stacks.run(row) for _, row in group]
            slices = [one for run in runs for one in scans[run.member].slices(run.indices)]
            source = load_source(slices, protocol.matrix, lines_needed(protocol), RUN_LENGTH)
            batch.parts.append(_Part(acquisition, protocol, source, len(batch.runs)))
            batch.runs.extend(runs)
            batch.fovs.extend(FieldOfView.of(scans.cohort.scan(r.member), protocol) for r in runs)
        return batch


class _Patches(NamedTuple):
    """What the reader trains on. Whatever is unknown is NaN.

    Attributes:
        stacks: (slices, 3, contrasts, rows, columns), each slice between its neighbours.
        masks: (slices, maps, rows, columns).
        labels: (slices, targets), which for a mapped target are those of the patch.
    """

    stacks: Tensor
    masks: Tensor
    labels: Tensor


def _cut_patches(
    model: Model,
    batch: _Batch,
    examples: slice,
    images: Sequence[Tensor],
    flip: bool,
    rng: np.random.Generator,
) -> _Patches:
    """Cut a patch from each slice of this process's `examples`, given each one's magnitudes."""
    reader, targets = model.require_reader(), model.card.targets
    assert isinstance(reader, DenseReader)
    columns = [target.column for target in targets if target.has_lesion_map]
    # A target without a map may rest on any part of the slice, and on its size.
    only_maps = len(columns) == len(targets)
    shape = np.max([reader.grid_shape(fov.image_mm) for fov in batch.fovs], axis=0)
    positions_mm = reader.positions(tuple(np.minimum(shape, _PATCH_SIDE) if only_maps else shape))
    is_whole = not only_maps or shape.max() <= _PATCH_SIDE
    # Every process makes the draws of the whole batch, so that they do not depend on the shards.
    patches_mm = [
        draw_patches(run, fov.image_mm, positions_mm, flip, only_maps, rng)
        for run, fov in zip(batch.runs, batch.fovs, strict=True)
    ]
    gammas = rng.lognormal(0, _LOG_GAMMA_SD, len(batch.runs))
    draws = list(zip(batch.runs, batch.fovs, patches_mm, gammas, strict=True))[examples]
    parts = []
    for (run, fov, where_mm, gamma), stack in zip(draws, images, strict=True):
        # This is (slices, 3 x contrasts, rows, columns).
        stacks = (stack.clamp_min(1e-6) ** gamma)[_STACKS_IN_RUN].flatten(1, 2)
        whole = sample_at(stacks, fov.encoded_mm, reader.positions(reader.grid_shape(fov.image_mm)))
        patches = standardise(sample_at(stacks, fov.encoded_mm, where_mm), like=whole)
        masks = sample_at(torch.from_numpy(run.masks), fov.image_mm, where_mm)
        parts.append((patches.unflatten(1, (3, -1)), *_label_patch(run, masks, columns, is_whole)))
    return _Patches(
        *(to_device(torch.cat(part), images[0].device) for part in zip(*parts, strict=True))
    )


def _label_patch(
    run: Run, masks: Tensor, columns: list[int], is_whole: bool
) -> tuple[Tensor, Tensor]:
    """Return the patches' masks and labels. A positive slice may lack an outline to say where."""
    labels, of_slices = run.labels.copy(), run.labels[:, columns]
    is_located = np.where(run.masks.any(axis=(2, 3)), of_slices == 1, of_slices == 0)
    in_patch = (masks.amax(dim=(2, 3)) > 0.1).numpy()
    unlocated = np.where(is_whole | (of_slices == 0), of_slices, np.nan)
    labels[:, columns] = np.where(is_located, in_patch, unlocated)
    masks = masks.where(torch.from_numpy(is_located)[..., None, None], torch.nan)
    return masks, torch.from_numpy(labels)


def dense_loss(
    output: ReaderOutput, masks: Tensor, labels: Labels, targets: Sequence[Target]
) -> Tensor:
    """Return the loss of the lesion maps against masks of their shape, plus that of the slices."""
    loss = _map_loss(output.lesion_maps, masks)
    for target in targets:
        loss = loss + (_SLICE_WEIGHT if target.has_lesion_map else 1) * target.loss(output, labels)
    return loss


def _map_loss(log_odds: Tensor | None, masks: Tensor) -> Tensor:
    """Return the pixels' cross-entropy plus the whole batch's soft Dice loss, over known masks."""
    assert log_odds is not None
    is_known, masks = masks.isfinite(), masks.nan_to_num()
    cross_entropy = functional.binary_cross_entropy_with_logits(log_odds, masks, is_known.float())
    probabilities = log_odds.sigmoid() * is_known
    sums = torch.stack([2 * probabilities * masks, probabilities + masks]).sum(dim=(1, 3, 4))
    overlap, total = all_reduce(sums)
    return _PIXEL_WEIGHT * cross_entropy + (1 - (overlap + 1) / (total + 1)).mean()
