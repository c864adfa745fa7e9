"""One dense reader for a family of protocols: training it, and reading any protocol with it."""

from collections.abc import Sequence

from scantrial.models.card import ModelCard
from scantrial.models.model import Model
from scantrial.models.starting_weights import StartingWeights
from scantrial.models.targets.binary import BinaryTarget
from scantrial.protocol.protocol import Protocol
from scantrial.training.dense_reader import Acquisition
from scantrial.training.loop import Training
from scantrial.training.samplings import Sampling
from scantrial.trial.search.listing import CandidateList
from scantrial.trial.step import StepContext
from scantrial.trial.steps.search import draw_family
from scantrial.trial.steps.train import assemble_model, teach_dense_reader
from scantrial.trial.subset import Subset

# A protocol that is read zero-filled, a card that adds a reconstruction with nothing to learn, or
# a model whose reconstruction has been tuned or trained.
Imaging = Protocol | ModelCard | Model


def train_shared_reader(
    context: StepContext,
    card: ModelCard,
    family: Sequence[Imaging],
    searched: Sequence[CandidateList],
    initial: StartingWeights | None,
    train: Subset,
    settings: Training,
    seed: int,
) -> Model:
    """Train the card's dense reader, with each batch simulated under one protocol of a family.

    Args:
        family: the protocols, which need only read the same contrasts. The first is the
            reference, and gets at least a quarter of the slices however many there are.
        searched: a sample of these candidates joins the family.
    """
    model = assemble_model(card, None, initial, train, seed)
    acquisitions = [
        Acquisition(
            imaging,
            Sampling(imaging.card.protocol.without_motion()),
            context.scans(train, imaging.card.protocol),
        )
        for imaging in map(_as_model, [*family, *draw_family(searched, seed)])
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


def _as_model(imaging: Imaging) -> Model:
    if isinstance(imaging, Protocol):
        return Model(ModelCard(protocol=imaging))
    return Model(imaging) if isinstance(imaging, ModelCard) else imaging
