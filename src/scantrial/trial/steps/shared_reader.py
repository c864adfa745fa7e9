"""One dense reader for a family of protocols: training it, and reading any protocol with it."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from scantrial.models.card import ModelCard
from scantrial.models.model import Model
from scantrial.models.starting_weights import StartingWeights
from scantrial.models.targets.binary import BinaryTarget
from scantrial.protocol.protocol import Protocol
from scantrial.training.dense_reader import Acquisition
from scantrial.training.loop import Training
from scantrial.training.samplings import Sampling
from scantrial.trial.step import StepContext
from scantrial.trial.steps.train import assemble_model, teach_dense_reader
from scantrial.trial.subset import Subset

# A protocol that is read zero-filled, a card that adds a reconstruction with nothing to learn, or
# a model whose reconstruction has been tuned or trained.
Imaging = Protocol | ModelCard | Model


def train_shared_reader(
    context: StepContext,
    card: ModelCard,
    family: Sequence[Imaging],
    initial: StartingWeights | None,
    train: Subset,
    settings: Training,
    seed: int,
) -> Model:
    """Train the card's dense reader, with each batch simulated under one protocol of a family.

    Args:
        family: the protocols, which need only read the same contrasts. The first is the
            reference, and gets at least a quarter of the batches however many there are.
    """
    model = assemble_model(card, None, initial, train, seed)
    acquisitions = [
        Acquisition(
            imaging,
            Sampling(imaging.card.protocol.without_motion()),
            context.scans(train, imaging.card.protocol),
        )
        for imaging in map(_as_model, family)
    ]
    teach_dense_reader(context, model, acquisitions, train, settings, seed)
    return model


def apply_reader(context: StepContext, card: ModelCard, imaging: Imaging, shared: Model) -> Model:
    """Return the card's model, with a protocol and a shared reader that stays as it is."""
    model = shared.with_imaging(_as_model(imaging))
    # The arms that share a reader may still pool its slices in different ways.
    targets = [
        stated if isinstance(stated, BinaryTarget) else fitted
        for stated, fitted in zip(card.targets, shared.card.targets, strict=True)
    ]
    model.card = model.card.model_copy(update={"targets": targets})
    return model


def score_protocol(
    context: StepContext,
    model: Model,
    imaging: Imaging,
    subset: Subset,
    slices: Mapping[int, Sequence[int]] | None = None,
) -> pd.DataFrame:
    """Read some slices under another protocol with a trained model, which does not change.

    Args:
        slices: by member of the subset, the slices to read. By default all are. Each slice's two
            neighbours are simulated too, so slices that lie in a row are the cheapest.

    Returns:
        A row for each slice and binary target whose truth is known: `member`, `patient`, `slice`,
        `target`, `truth`, and the reader's `log_odds`, neither blended nor calibrated.
    """
    model = model.with_imaging(_as_model(imaging))
    scans, tables = context.scans(subset, model.card.protocol), []
    for member in subset.members if slices is None else slices:
        labels = subset.labels[member]
        indices = list(range(len(labels)) if slices is None else slices[member])
        logits = model.read_slices(scans[member], indices).logits.numpy()
        names = {"member": member, "patient": subset.cohort.members[member].patient}
        for target in model.card.targets:
            if isinstance(target, BinaryTarget):
                columns = {
                    "slice": np.array(indices),
                    "target": target.settings.name,
                    "truth": labels[indices, target.column],
                    "log_odds": logits[:, target.first_logit],
                }
                tables.append(pd.DataFrame(names | columns))
    return pd.concat(tables, ignore_index=True).dropna(subset="truth")


def _as_model(imaging: Imaging) -> Model:
    if isinstance(imaging, Protocol):
        return Model(ModelCard(protocol=imaging))
    return Model(imaging) if isinstance(imaging, ModelCard) else imaging
