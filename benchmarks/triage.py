"""Training, the mask search and the bootstrap, each beside a plain form at the same precision."""

import copy

import numpy as np
import torch
from scipy import stats
from torch.nn import functional

import scantrial
from benchmarks.plain_paper import plain_logits
from benchmarks.timing import Result, median_seconds, take_step, time_call
from scantrial.device import best_device, mixed_precision, to_device, training_precision
from scantrial.models.card import ModelCard
from scantrial.models.targets import build_targets
from scantrial.models.targets.settings import TargetSettings
from scantrial.protocol.protocol import full_protocol
from scantrial.protocol.sampling import Random
from scantrial.simulation.preparation import PreparedCohort
from scantrial.training.batches import SliceDataset
from scantrial.training.loop import Training
from scantrial.training.readers import train_reader
from scantrial.training.samplings import RandomMasks
from scantrial.training.search import search_mask

PEER = "plain PyTorch"
MATRIX, SLICES, LINES, BATCH_SIZE = 256, 20, 20, 32
TRAINING_PATIENTS, VALIDATION_PATIENTS = 32, 12


def _set_up(folder, **reader):
    """Return virtual patients, an untrained model of their lesions, and its random masks."""
    patients = TRAINING_PATIENTS + VALIDATION_PATIENTS
    cohort = scantrial.virtual_cohort(
        folder / "virtual", patients=patients, matrix=MATRIX, slices=SLICES
    )
    protocol = full_protocol([cohort.scan(0)])
    targets = build_targets([TargetSettings(name="lesion")], cohort)
    model = scantrial.Model(ModelCard(protocol=protocol, reader=reader, targets=targets))
    sampling = RandomMasks(protocol, Random(kind="random", readouts=LINES))
    return PreparedCohort(cohort, protocol, folder / "prepared"), model, sampling


def _dataset(scans, members):
    lesions = {index: scans.cohort.members[index].labels["lesion"] for index in members}
    return SliceDataset(scans, {index: np.float32(lesions[index])[:, None] for index in members})


def _load_dense(dataset):
    """Return what the peer keeps in memory: k-space (slices, rows, columns) and labels."""
    source = dataset.load(np.arange(len(dataset))).to(best_device())
    return source.kspace[:, 0, 0, 0].contiguous(), source.labels.values


def _dense_mask(lines):
    return to_device(np.isin(np.arange(MATRIX) - MATRIX // 2, lines), best_device())


def training_step(folder, epochs=1):
    """Only our time includes reading from disk, augmentation and setting up the loop."""
    scans, model, sampling = _set_up(folder, kind="kspace-net-paper")
    dataset, rng = _dataset(scans, range(9)), np.random.default_rng(0)
    kspace, labels = _load_dense(dataset)
    settings = Training(epochs=epochs, batch_size=BATCH_SIZE, flip=True)
    steps = settings.steps(len(dataset))
    plain = copy.deepcopy(model.reader).train()
    optimiser = torch.optim.AdamW(plain.parameters())

    def our_steps():
        train_reader(model, sampling, dataset, settings=settings, seed=0)

    def plain_steps():
        for _ in range(steps):
            rows, mask = rng.choice(len(labels), BATCH_SIZE), sampling.draw(rng).masks[0]
            with mixed_precision():
                logits = plain_logits(plain, kspace[rows], _dense_mask(mask))
            take_step(optimiser, functional.binary_cross_entropy_with_logits(logits, labels[rows]))

    seconds = [total / steps for total in median_seconds(our_steps, plain_steps, repeats=3)]
    note = (
        f"the paper's KSpace-Net, {MATRIX} x {MATRIX}, batch {BATCH_SIZE}, "
        f"both in {training_precision()}"
    )
    return Result("training step", PEER, *seconds, target=3, note=note)


def mask_search(folder, candidates=256):
    """The peer scores every mask on every slice."""
    scans, model, sampling = _set_up(folder, kind="kspace-net", downsample=2)
    members, rng = range(len(scans.cohort)), np.random.default_rng(0)
    training = _dataset(scans, members[:TRAINING_PATIENTS])
    train_reader(model, sampling, training, settings=Training(flip=True), seed=0)
    validation = _dataset(scans, members[TRAINING_PATIENTS:])
    kspace, labels = _load_dense(validation)
    masks = [sampling.draw(rng).masks[0] for _ in range(candidates)]
    plain = copy.deepcopy(model.reader).to(memory_format=torch.contiguous_format)

    @torch.no_grad()
    def plain_loss(lines):
        mask = _dense_mask(lines)
        with mixed_precision():
            logits = torch.cat([plain_logits(plain, batch, mask) for batch in kspace.split(16)])
        return functional.binary_cross_entropy_with_logits(logits, labels).item()

    seconds, best_mask = time_call(lambda: search_mask(model, validation, masks))
    peer_seconds, losses = time_call(lambda: [plain_loss(mask) for mask in masks])
    regret, median_regret = plain_loss(best_mask) - min(losses), np.median(losses) - min(losses)
    note = (
        f"{candidates} masks, {len(validation)} slices, both in {training_precision()}; "
        f"{regret:.4f} nats from the best, where the median mask is {median_regret:.4f}"
    )
    return Result("mask search", PEER, seconds, peer_seconds, target=20, note=note)


def bootstrap(folder, patients=88, slices=25, replicates=2000):
    rng = np.random.default_rng(0)
    labels = rng.random((patients, slices)) < 0.4
    noise = rng.standard_normal(labels.shape) + rng.standard_normal((patients, 1))
    scores = np.where(labels, 2, 0) + noise
    patient = np.repeat(np.arange(patients), slices)

    def auroc(resampled, axis):
        """Score a batch of replicates at once, which is far quicker than scikit-learn on each."""
        shape = (*resampled.shape[:-1], -1)
        is_positive = labels[resampled].reshape(shape)
        ranks = stats.rankdata(scores[resampled].reshape(shape), axis=-1)
        positives, negatives = is_positive.sum(-1), (~is_positive).sum(-1)
        mann_whitney_u = ranks.sum(-1, where=is_positive) - positives * (positives + 1) / 2
        return mann_whitney_u / (positives * negatives)

    def peer():
        options = {"n_resamples": replicates, "method": "percentile", "batch": 100}
        return stats.bootstrap([np.arange(patients)], auroc, rng=0, **options)

    def ours():
        return scantrial.bootstrap("auc", labels.ravel(), scores.ravel(), patient=patient)

    difference = np.abs(np.subtract(ours().ci, peer().confidence_interval)).max()
    note = f"AUROC, {patients} patients, {replicates} replicates; intervals {difference:.4f} apart"
    seconds = median_seconds(ours, peer)
    return Result("bootstrap", "scipy.stats.bootstrap", *seconds, target=30, note=note)
