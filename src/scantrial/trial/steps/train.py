"""The steps that train a model's parts, or choose its mask. None of them gets test patients."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from scantrial.data.loader import evenly_spaced, load_source
from scantrial.device import seeded
from scantrial.models.card import ModelCard
from scantrial.models.model import Model
from scantrial.models.readers.dense import DenseSettings
from scantrial.models.readers.pretrainable import PretrainableReader, Pretraining
from scantrial.models.starting_weights import StartingWeights
from scantrial.physics.similarity import similarity
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.sampling import Gaussian, Searched
from scantrial.quality.model import QualityModel
from scantrial.recon.base import NetworkMethod
from scantrial.recon.regularised import SolverSettings
from scantrial.simulation.forward import measure_slices
from scantrial.simulation.tissue_signals import reference_images
from scantrial.training import pooling, readers, reconstructions, search
from scantrial.training.batches import SliceDataset
from scantrial.training.dense_reader import Acquisition, train_dense_reader
from scantrial.training.lesion_stacks import LesionStacks
from scantrial.training.loop import Training
from scantrial.training.samplings import RandomMasks, Sampling
from scantrial.trial.step import StepContext
from scantrial.trial.subset import Subset

MakeSampling = Callable[[Protocol], Sampling]
_PSNR_SCANS, _PSNR_SLICES = 20, 3


@cache
def quality_model() -> QualityModel:
    return QualityModel.load()


def train_reconstruction(
    context: StepContext,
    card: ModelCard,
    design: Model | None,
    make_sampling: MakeSampling,
    train: Subset,
    steps: int,
    batch_size: int,
    seed: int,
) -> Model:
    """Train the card's reconstruction for the image, and with it a sampling that is learned.

    Args:
        design: a model whose learned sampling takes the place of the card's.
    """
    protocol = (design.card if design else card).protocol
    dataset = SliceDataset(context.scans(train, protocol), train.without_labels())
    settings = card.reconstruction
    if isinstance(settings, SolverSettings) and settings.regularisation is None:
        settings = reconstructions.tune_regularisation(settings, dataset, protocol.without_motion())
    model = Model(card.model_copy(update={"reconstruction": settings}), seed)
    assert model.reconstruction is not None
    quality_weight = settings.quality_weight if isinstance(settings, NetworkMethod) else 0

    def quality_loss(images: Tensor, reference: Tensor) -> Tensor:
        return quality_weight * quality_model().loss(images, reference)

    sampling = make_sampling(protocol.without_motion())
    reconstructions.train_reconstruction(
        model.reconstruction,
        sampling,
        dataset,
        steps=steps,
        batch_size=batch_size,
        learning_rate=settings.learning_rate if isinstance(settings, NetworkMethod) else 1,
        seed=seed,
        extra_loss=quality_loss if quality_weight else None,
        monitor=context.monitor,
    )
    return use_protocol(context, model, _with_motion(sampling.final_protocol, protocol))


def tune_reconstruction(
    context: StepContext, card: ModelCard, design: Model | None, validation: Subset
) -> Model:
    """Set up a reconstruction that has no weights. A regularisation that is left out is tuned."""
    protocol, settings = (design.card if design else card).protocol, card.reconstruction
    if isinstance(settings, SolverSettings) and settings.regularisation is None:
        dataset = SliceDataset(context.scans(validation, protocol), validation.without_labels())
        settings = reconstructions.tune_regularisation(settings, dataset, protocol.without_motion())
    return Model(card.model_copy(update={"protocol": protocol, "reconstruction": settings}))


def pretrain_reader(
    context: StepContext,
    card: ModelCard,
    weights: StartingWeights | None,
    settings: Pretraining,
    train: Subset,
    validation: Subset,
    seed: int,
) -> Model:
    """Teach a reader's core to restore what is hidden of the training scans."""
    model, protocol = Model(card, seed), card.protocol.without_motion()
    assert isinstance(model.reader, PretrainableReader)
    if weights:
        weights.load_into(model.reader)
    core = model.reader.core
    masks = Gaussian(kind="gaussian", acceleration=settings.acceleration)
    sampling = Sampling(protocol) if core.masks_its_input else RandomMasks(protocol, masks)
    scans = context.scans(train, protocol)
    reconstructions.train_reconstruction(
        core,
        sampling,
        SliceDataset(scans, train.without_labels()),
        steps=settings.steps,
        batch_size=settings.batch_size,
        learning_rate=settings.learning_rate,
        seed=seed,
        monitor=context.monitor,
    )
    psnrs, rng = [], np.random.default_rng(seed)
    for place in evenly_spaced(len(validation.members), _PSNR_SCANS):
        prepared = scans[validation.members[place]]
        slices = prepared.slices(evenly_spaced(prepared.scan.slices, _PSNR_SLICES))
        with seeded(seed), torch.no_grad():
            images = core.images(measure_slices(slices, sampling.draw(rng))[0]).abs().cpu()
        reference = reference_images(load_source(slices, protocol.matrix), protocol)
        psnrs.append(similarity(images.flatten(0, 2), reference.flatten(0, 2)).psnr)
    model.card = card.model_copy(update={"pretraining_psnr": float(np.mean(psnrs))})
    return model


def train_reader(
    context: StepContext,
    card: ModelCard,
    imaging: Model | None,
    initial: Model | StartingWeights | None,
    make_sampling: MakeSampling,
    train: Subset,
    settings: Training,
    from_volumes: bool,
    seed: int,
) -> Model:
    """Train the card's reader, and with it a sampling that is learned for the diagnosis.

    Args:
        imaging: a model whose protocol and reconstruction take the place of the card's.
        initial: what the reader starts from: a model's reader or pre-trained core, or a file.
        from_volumes: whether patient-level targets are to come from the segmented volumes, so that
            the network need not learn them.
    """
    model = assemble_model(card, imaging, initial, train, seed)
    protocol = model.card.protocol
    if isinstance(card.reader, DenseSettings):
        sampling = make_sampling(protocol.without_motion())  # The masks would stay behind.
        acquisition = Acquisition(model, sampling, context.scans(train, protocol))
        teach_dense_reader(context, model, [acquisition], train, settings, seed)
        return use_protocol(context, model, _with_motion(sampling.final_protocol, protocol))
    sampling = make_sampling(protocol)
    dataset = _labelled_slices(context, model, train, from_volumes)
    readers.train_reader(
        model, sampling, dataset, settings=settings, seed=seed, monitor=context.monitor
    )
    return use_protocol(context, model, sampling.final_protocol)


def teach_dense_reader(
    context: StepContext,
    model: Model,
    family: Sequence[Acquisition],
    train: Subset,
    settings: Training,
    seed: int,
) -> None:
    """Train a model's dense reader on these patients' lesions, in place."""
    card = model.card
    labels = {member: values[:, : len(card.targets)] for member, values in train.labels.items()}
    stacks = LesionStacks(train.cohort, labels, card.mapped_targets)
    train_dense_reader(model, family, stacks, settings=settings, seed=seed, monitor=context.monitor)


def _with_motion(learned: Protocol, stated: Protocol) -> Protocol:
    """Give a protocol that was learned with the head still its stated imperfections again."""
    return learned.model_copy(update={"imperfections": stated.imperfections})


def assemble_model(
    card: ModelCard,
    imaging: Model | None,
    initial: Model | StartingWeights | None,
    train: Subset,
    seed: int,
) -> Model:
    """Return the model whose reader is to be trained. The arguments are those of `train_reader`."""
    labels = np.concatenate(list(train.labels.values()))
    targets = [target.fitted_to_labels(labels[:, target.column]) for target in card.targets]
    card = card.model_copy(update={"targets": targets})
    if imaging:
        parts = {"protocol": imaging.card.protocol, "reconstruction": imaging.card.reconstruction}
        card = card.model_copy(update=parts)
    model = Model(card, seed)
    model.reconstruction = imaging.reconstruction if imaging else model.reconstruction
    reader = model.require_reader()
    if isinstance(initial, StartingWeights):
        initial.load_into(reader)
    elif initial and initial.card.targets:
        reader.load_state_dict(initial.require_reader().state_dict())
    elif initial:  # Only its core has been trained.
        reader.load_pretrained(initial.weights)
    if isinstance(initial, Model):
        history = {"seen": initial.card.seen, "pretraining_psnr": initial.card.pretraining_psnr}
        model.card = card.model_copy(update=history)
    return model


def search_mask(
    context: StepContext,
    model: Model,
    settings: Searched,
    validation: Subset,
    from_volumes: bool,
    seed: int,
) -> Model:
    """Deploy the candidate mask under which the validation patients' labels are most likely."""
    card, rng = model.card, np.random.default_rng([seed, 0, 1])
    masks = [settings.draw(card.protocol.available_lines, rng) for _ in range(settings.candidates)]
    dataset = _labelled_slices(context, model, validation, from_volumes)
    best = search.search_mask(model, dataset, masks, context.monitor)
    return use_protocol(context, model, card.protocol.with_masks([best]))


def train_pooling(
    context: StepContext, model: Model, train: Subset, settings: Training, seed: int
) -> Model:
    """Learn from whole volumes how each binary target's slices add up to the patient."""
    targets, scans = model.card.targets, context.scans(train, model.card.protocol)
    # An arm with outlines = false has no target for the last column of its study's labels.
    labels = {member: values[:, : len(targets)] for member, values in train.labels.items()}
    weights = pooling.train_pooling(
        model, scans, labels, settings=settings, seed=seed, monitor=context.monitor
    )
    targets = [
        target.model_copy(update={"pooling_weights": tuple(column.tolist())})
        for target, column in zip(targets, weights.T, strict=True)
    ]
    model.card = model.card.model_copy(update={"targets": targets})
    return model


def use_protocol(context: StepContext, model: Model, protocol: Protocol) -> Model:
    """Deploy a model under this protocol."""
    model.card = model.card.model_copy(update={"protocol": protocol})
    return model


def _labelled_slices(
    context: StepContext, model: Model, subset: Subset, from_volumes: bool
) -> SliceDataset:
    """The labels are those of the model's targets, without any that are to come from volumes."""
    card = model.card
    is_unused = [from_volumes and target.level == "patient" for target in card.targets]
    labels = {
        member: np.where(is_unused, np.float32("nan"), values[:, : len(card.targets)])
        for member, values in subset.labels.items()
    }
    scans = context.scans(subset, card.protocol)
    return SliceDataset(scans, labels, card.structures, model.require_reader().context)
