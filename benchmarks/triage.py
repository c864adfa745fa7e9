"""Training, mask search and the bootstrap, beside plain forms of each."""

import copy

import numpy as np
import torch
from pydantic import TypeAdapter
from scantrial.learning.examples import Examples
from scantrial.learning.samplers import Sampler
from scantrial.learning.supervised import train_reader
from scipy import stats
from torch.nn import functional

import scantrial
from benchmarks.plain_paper import plain_logits
from benchmarks.timing import Result, median_seconds, timed
from scantrial.device import best_device, seeded
from scantrial.models.readers import ReaderSettings
from scantrial.models.readers.base import Shape
from scantrial.protocol import masks
from scantrial.protocol.protocol import Acquisition
from scantrial.training.loop import Training
from scantrial.training.search import search_mask

PLAIN = "plain float32 PyTorch"
MATRIX, LINES, BATCH = 256, 20, 32


def _patients(folder, members):
    """Virtual patients' slices as examples, and as the plain form has them: dense, in memory."""
    cohort = scantrial.virtual_cohort(folder / "virtual", patients=44, matrix=MATRIX, slices=20)
    truth = {i: np.float32(cohort.members[i].labels["lesion"])[:, None] for i in members}
    examples = Examples.of(cohort, truth)
    kspace = np.concatenate([cohort.scan(i).kspace[:, 0, 0, 0] for i in members])
    dense = [torch.from_numpy(np.ascontiguousarray(a)) for a in (kspace, examples.truth)]
    return examples, *(array.to(best_device()) for array in dense)


def _reader(**settings):
    with seeded(0):
        return TypeAdapter(ReaderSettings).validate_python(settings).build(Shape(1))


def _random_masks(examples):
    full = Acquisition.full_scan([examples.scans.scan(0)])
    return lambda rng: full.with_lines(masks.random(full.available_lines, LINES, 0.5, rng))


def _dense(lines):
    return torch.from_numpy(np.isin(np.arange(MATRIX) - MATRIX // 2, lines)).to(best_device())


def training_step(folder, steps=6):
    examples, kspace, truth = _patients(folder, range(8))
    acquire, rng = _random_masks(examples), np.random.default_rng(0)
    ours = _reader(kind="kspace-net-paper")
    plain = copy.deepcopy(ours).to(best_device())
    optimiser = torch.optim.AdamW(plain.parameters())

    def plain_steps():
        for _ in range(steps):
            rows = rng.choice(len(truth), BATCH)
            logits = plain_logits(plain, kspace[rows], _dense(acquire(rng).lines))
            optimiser.zero_grad()
            functional.binary_cross_entropy_with_logits(logits, truth[rows]).backward()
            optimiser.step()

    def our_steps():  # with reading from disk, augmentation and the loop's set-up
        train_reader(
            ours, examples, Sampler(acquire), settings=Training(flip=True), seed=0, steps=steps
        )

    seconds = [total / steps for total in median_seconds(our_steps, plain_steps, repeats=3)]
    note = "the paper's KSpace-Net, 256 x 256, batch 32"
    return Result("training step", PLAIN, *seconds, target=3, note=note)


def mask_search(folder, candidates=256):
    training = _patients(folder, range(32))[0]
    acquire, rng = _random_masks(training), np.random.default_rng(0)
    reader = _reader(kind="kspace-net", downsample=2)
    train_reader(reader, training, Sampler(acquire), settings=Training(flip=True), seed=0)
    examples, kspace, truth = _patients(folder, range(32, 44))
    lines = [np.array(acquire(rng).lines) for _ in range(candidates)]
    plain = copy.deepcopy(reader).to(memory_format=torch.contiguous_format)

    @torch.no_grad()
    def plain_loss(mask):
        logits = torch.cat([plain_logits(plain, batch, mask) for batch in kspace.split(16)])
        return functional.binary_cross_entropy_with_logits(logits, truth).item()

    seconds, found = timed(lambda: search_mask(reader, examples, acquire(rng), lines))
    peer_seconds, losses = timed(lambda: [plain_loss(_dense(mask)) for mask in lines])
    regret = plain_loss(_dense(found)) - min(losses)
    note = (
        f"{candidates} masks, {len(examples)} slices; {regret:.4f} "
        f"nats from the best, where the median mask is {np.median(losses) - min(losses):.4f}"
    )
    return Result("mask search", PLAIN, seconds, peer_seconds, target=20, note=note)


def bootstrap(folder, patients=88, slices=25, replicates=2000):
    rng = np.random.default_rng(0)
    truth = rng.random((patients, slices)) < 0.4
    score = 2 * truth + rng.standard_normal(truth.shape) + rng.standard_normal((patients, 1))
    patient = np.repeat(np.arange(patients), slices)

    def auc(drawn, axis):
        """Vectorised over replicates: several times faster than calling scikit-learn for each."""
        positive, scores = (a[drawn].reshape(*drawn.shape[:-1], -1) for a in (truth, score))
        m, n = positive.sum(-1), (~positive).sum(-1)
        return ((stats.rankdata(scores, axis=-1) * positive).sum(-1) - m * (m + 1) / 2) / (m * n)

    def peer():
        options = {"n_resamples": replicates, "method": "percentile", "batch": 100}
        return stats.bootstrap([np.arange(patients)], auc, rng=0, **options)

    def ours():
        return scantrial.bootstrap("auc", truth.ravel(), score.ravel(), patient=patient)

    apart = np.abs(np.subtract(ours().ci, peer().confidence_interval)).max()
    note = f"AUROC, {patients} patients, {replicates} replicates; intervals {apart:.4f} apart"
    return Result("bootstrap", "scipy.stats.bootstrap", *median_seconds(ours, peer), 30, note)
