"""Ranking candidates with the frozen shared reader, by successive halving on validation slices.

A candidate's loss is the one that the reader was trained on. It counts every pixel, so a few slices
already tell a good protocol from a poor one, where an AUROC near 1 would need hundreds.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby, zip_longest
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from scantrial.data.source import Labels
from scantrial.device import mixed_precision, to_device
from scantrial.models.field_of_view import FieldOfView, pixel_positions, sample_at
from scantrial.models.model import Model
from scantrial.models.readers.base import ReaderOutput
from scantrial.models.targets.base import has_known_label
from scantrial.protocol.protocol import Protocol
from scantrial.simulation.forward import measure_slices
from scantrial.simulation.preparation import PreparedCohort
from scantrial.stats.roc import is_estimable, roc_area
from scantrial.training.dense_reader import dense_loss
from scantrial.trial.search.candidate import Candidate
from scantrial.trial.step import StepDocument
from scantrial.trial.subset import Subset

Place = tuple[int, int]  # a member of the cohort, and one of its slices
# Each round has so many times the slices, and one in so many of the candidates.
_FIRST_SLICES, _GROWTH, _THINNING, _MIN_SURVIVORS = 3, 4, 6, 3
_BATCH_SLICES = 6


class Score(NamedTuple):
    """The reader's loss under a candidate, and its first target's AUROC if that can be told."""

    loss: float
    auc: float | None


class Scored(BaseModel):
    """A candidate with its loss and AUROC on all validation slices."""

    candidate: Candidate
    loss: float
    auc: float | None


class Ranking(StepDocument):
    """The outcome of one search.

    Attributes:
        best: the candidates of the last round, the best first. It is empty if none was legal.
        ranked, dominated, illegal: how many candidates were read, and how many were dropped unread.
        slices_read: over all candidates. Reading each in full would take `ranked` x `slices`.
    """

    KIND: ClassVar[str] = "ranking"
    FILE: ClassVar[str] = "ranking.json"

    baseline: Protocol
    best: list[Scored]
    ranked: int = 0
    dominated: int = 0
    illegal: int = 0
    slices: int = 0
    slices_read: int = 0


def list_rounds(candidates: int, slices: int) -> Iterator[tuple[int, int]]:
    """Yield how many candidates each round reads, and on how many slices. The last has them all."""
    count = _FIRST_SLICES
    while candidates > _MIN_SURVIVORS and _GROWTH * count <= 2 * slices:
        yield candidates, count
        candidates = max(math.ceil(candidates / _THINNING), _MIN_SURVIVORS)
        count *= _GROWTH
    yield candidates, slices


def halve(
    score: Callable[[int, int], Score], candidates: int, slices: int
) -> list[tuple[int, Score]]:
    """Return the last round's candidates with their scores, the best first.

    Args:
        score: of a candidate on so many of the slices.
    """
    ranked = [(index, Score(0, None)) for index in range(candidates)]
    for survivors, count in list_rounds(candidates, slices):
        # Neighbours in the list share their prepared scans, so they are read in its order.
        scores = [(index, score(index, count)) for index, _ in sorted(ranked[:survivors])]
        ranked = sorted(scores, key=lambda pair: pair[1].loss)
    return ranked


def order_slices(validation: Subset, model: Model) -> list[Place]:
    """Return the labelled slices in an order of which any start is a fair and telling sample.

    Two slices with lesions come for each one without, and the patients take turns. Each gives
    their smallest lesions first, since large ones are found under any protocol.
    """
    target, positives, negatives = model.card.mapped_targets[0], [], []
    for member, labels in validation.labels.items():
        areas = validation.outlines(member, target).sum(axis=(1, 2))
        known = np.flatnonzero(has_known_label(labels)).tolist()
        by_area = sorted((index for index in known if areas[index]), key=areas.__getitem__)
        # The very edge of a lesion may be too faint for any protocol, so it comes second.
        positives.append([(member, index) for index in by_area[1:2] + by_area[:1] + by_area[2:]])
        by_height = sorted(known, key=lambda index: abs(index - len(labels) / 2))
        negatives.append([(member, index) for index in by_height if not areas[index]])
    with_lesions, without = _take_turns(positives), _take_turns(negatives[::-1])
    return _take_turns([with_lesions[::2], with_lesions[1::2], without])


def _take_turns(lists: Sequence[Sequence[Place]]) -> list[Place]:
    return [place for place in chain.from_iterable(zip_longest(*lists)) if place]


@torch.no_grad()
def score_slices(
    model: Model, scans: PreparedCohort, validation: Subset, places: Sequence[Place]
) -> Score:
    """Read some slices under a model's protocol. A neighbour that is not among them is not read."""
    batches = _list_batches(model.card.protocol, validation, sorted(places))
    parts = [_read(model, scans, validation, fov, batch) for fov, batch in batches]
    logits, maps, masks, labels = (torch.cat(part, dim=0) for part in zip(*parts, strict=True))
    # The scans' maps may differ in size, so all their pixels are laid in one row.
    maps, masks = (pixels.T[None, :, None] for pixels in (maps, masks))
    output = ReaderOutput(logits, lambda: logits, lesion_maps=maps)
    loss = float(dense_loss(output, masks, Labels(labels), model.card.targets))
    target = model.card.mapped_targets[0]
    truth, patient = labels[:, target.column].cpu().numpy(), np.array(sorted(places))[:, 0]
    is_known, auc = ~np.isnan(truth), None
    if is_estimable(truth[is_known] == 1, patient[is_known]):
        scores = logits[:, target.first_logit].cpu().numpy()[is_known]
        auc = roc_area(truth[is_known] == 1, scores, patient[is_known]).estimate().value
    return Score(loss if math.isfinite(loss) else math.inf, auc)


def _list_batches(
    protocol: Protocol, validation: Subset, places: Sequence[Place]
) -> list[tuple[FieldOfView, list[Place]]]:
    """Keep each scan's slices together, and join the few of scans with one field of view."""
    batches: list[tuple[FieldOfView, list[Place]]] = []
    for member, of_scan in groupby(places, key=lambda place: place[0]):
        fov = FieldOfView.of(validation.cohort.scan(member), protocol)
        if not batches or batches[-1][0] != fov or len(batches[-1][1]) >= _BATCH_SLICES:
            batches.append((fov, []))
        batches[-1][1].extend(of_scan)
    return batches


def _read(
    model: Model, scans: PreparedCohort, validation: Subset, fov: FieldOfView, places: list[Place]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return a batch's logits, its lesion maps and masks (pixels, maps), and its labels."""
    card, reader = model.card, model.frozen_reader
    prepared = {member: scans[member] for member in {member for member, _ in places}}
    rows = {place: row for row, place in enumerate(places)}
    stacks = [
        rows.get((member, index + offset), row)
        for (member, index), row in rows.items()
        for offset in range(-reader.context, reader.context + 1)
    ]
    slices = [(prepared[member], index) for member, index in places]
    measurement = model.reader_input(measure_slices(slices, card.protocol)[0])
    with mixed_precision():
        output = reader.read_stacks(measurement, np.array(stacks), fov)
    assert output.lesion_maps is not None and output.map_mm is not None
    maps = output.lesion_maps.float()
    labels = np.array([validation.labels[member][index] for member, index in places])
    outlines = [
        [validation.cohort.outline(member, t.settings.source, index) for t in card.mapped_targets]
        for member, index in places
    ]
    positions_mm = pixel_positions((maps.shape[2], maps.shape[3]), output.map_mm)
    masks = torch.cat(
        [
            sample_at(torch.from_numpy(np.array([one])), fov.image_mm, positions_mm)
            for one in outlines
        ]
    )
    of_slices = torch.from_numpy(labels[:, [target.column for target in card.mapped_targets]])
    is_located = torch.where(masks.amax(dim=(2, 3)) > 0, of_slices == 1, of_slices == 0)
    masks = to_device(masks.where(is_located[..., None, None], torch.nan), maps.device)
    maps, masks = (images.movedim(1, -1).flatten(0, 2) for images in (maps, masks))
    return output.logits.float(), maps, masks, to_device(labels, maps.device)
