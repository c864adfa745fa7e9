import numpy as np
import pytest
import torch
from scipy import special
from sklearn.metrics import roc_auc_score

from scantrial import InputError, Scan
from scantrial.protocol.protocol import Acquisition
from scantrial.data.building import build_cohort
from scantrial.data.entries import Entry, Listing
from scantrial.learning import loop, search
from scantrial.device import seeded
from scantrial.learning.examples import Examples, draw_order, draw_weights
from scantrial.training.loop import Training
from scantrial.learning.samplers import Sampler
from scantrial.learning.supervised import (
    for_inference,
    read_slices,
    train_reader,
)
from scantrial.learning.task import negative_log_likelihood
from scantrial.models.readers.base import Shape
from scantrial.models.readers.image import ImageSettings


def small_reader():
    with seeded(0):
        return ImageSettings(kind="image", backbone="resnet-small").build(Shape(1))


def two_scans(folder, images):
    """A cohort of one long scan to train on and one to test on."""
    entries = [
        Entry(str(i), str(i), i, lambda half=half: (Scan.from_image(half), None))
        for i, half in enumerate(np.split(images, 2))
    ]
    return build_cohort(Listing(entries), folder)


def test_a_fit_resumed_from_its_checkpoint_ends_where_an_unbroken_one_does(
    cohort, tmp_path, monkeypatch
):
    monkeypatch.setattr(loop, "CHECKPOINT_EVERY_S", 0)
    examples = Examples.of(cohort, {0: np.float32([[0], [1]] * 4)})
    full = Acquisition.full_scan([cohort.scan(0)])

    def fit(stop_after=None, **options):
        reader, done = small_reader(), []

        def count(steps):
            done.append(steps)
            if sum(done) == stop_after:
                raise KeyboardInterrupt

        settings = Training(epochs=4, batch_size=4, flip=True)
        train_reader(
            reader,
            examples,
            Sampler(lambda _: full),
            settings=settings,
            seed=1,
            after_step=count,
            **options,
        )
        return reader.state_dict(), done[0]

    with pytest.raises(KeyboardInterrupt):
        fit(stop_after=5, checkpoint=tmp_path / "checkpoint")
    resumed, first_step = fit(checkpoint=tmp_path / "checkpoint")
    assert first_step == 4
    torch.testing.assert_close(resumed, fit()[0], atol=0, rtol=0)


def test_divergence_is_an_error_and_not_a_result():
    network = torch.nn.Linear(1, 1)
    with pytest.raises(InputError, match="diverged"):
        loop.train(
            network, lambda *_: network.bias.sum() * np.nan, steps=1, settings=Training(), seed=0
        )


def test_balanced_classes_meet_each_slice_once_an_epoch(rng):
    order = draw_order(draw_weights(np.float32([[0], [1]] * 50)), 200, rng)
    assert sorted(order[:100]) == sorted(order[100:]) == list(range(100))


def test_an_unknown_target_adds_no_loss():
    loss = negative_log_likelihood(torch.tensor([[0.0, 9.0]]), torch.tensor([[1.0, np.nan]]))
    assert loss.item() == pytest.approx(np.log(2))


def test_two_percent_positives_train_well_and_scores_keep_the_prevalence(tmp_path, rng):
    truth = np.float32(np.arange(3000) % 50 == 0)[:, None]
    images = rng.uniform(0.5, 1.5, (3000, 24, 24))
    for index in np.flatnonzero(truth):
        row, column = rng.integers(4, 17, 2)
        images[index, row : row + 3, column : column + 3] += 0.9
    cohort = two_scans(tmp_path, images)
    full, reader = Acquisition.full_scan([cohort.scan(0)]), small_reader()
    settings = Training(epochs=5, learning_rate=0.005, flip=True)
    train_reader(
        reader,
        Examples.of(cohort, {0: truth[:1500]}),
        Sampler(lambda _: full),
        settings=settings,
        seed=0,
    )
    logits = read_slices(for_inference(reader), cohort.scan(1), full).logits.numpy()
    assert roc_auc_score(truth[1500:], logits) > 0.97
    assert special.expit(logits).mean() == pytest.approx(0.02, abs=0.01)


def test_the_search_finds_the_line_that_holds_the_finding(tmp_path, rng):
    truth = np.float32(np.arange(400) % 2)[:, None]
    stripes = np.cos(2 * np.pi * 9 * np.arange(32) / 32)
    images = rng.uniform(1.8, 2.2, (400, 32, 32)) + truth[:, None] * stripes
    cohort = two_scans(tmp_path, images)
    full, reader = Acquisition.full_scan([cohort.scan(0)]), small_reader()
    masks = [np.array([-2, -1, 0, 1, line]) for line in range(2, 16)]
    train_reader(
        reader,
        Examples.of(cohort, {0: truth[:200]}),
        Sampler(lambda rng: full.with_lines(masks[rng.integers(len(masks))])),
        settings=Training(epochs=20, batch_size=16),
        seed=0,
    )
    validation = Examples.of(cohort, {1: truth[200:]})
    assert search.search_mask(reader, validation, full, masks)[-1] in (8, 9, 10)


@pytest.mark.parametrize(("candidates", "slices"), [(1, 5), (6, 3), (256, 300), (256, 5000)])
def test_halving_nearly_matches_exhaustive_search_at_the_stated_cost(rng, candidates, slices):
    sensitive = rng.exponential(1, slices) * (rng.random(slices) < 0.2)
    badness = rng.normal(1, 0.2, (candidates, 1)) + rng.normal(0, 0.15, (candidates, slices))
    table, scored = rng.exponential(0.1, slices) + sensitive * badness, []

    def losses(masks, rows):
        scored.append(len(masks) * len(rows))
        return table[np.ix_(masks, rows)]

    best = search.best_candidate(losses, candidates, slices)
    assert table[best].mean() - table.mean(axis=1).min() < 0.005
    assert sum(scored) == search.evaluations(candidates, slices)
    assert candidates < 256 or sum(scored) < table.size / 9
