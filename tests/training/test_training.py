import numpy as np
import pytest
import torch
from scipy import special
from sklearn.metrics import roc_auc_score

from scantrial import InputError, Model, Scan
from scantrial.data.cohort_builder import build_cohort
from scantrial.data.entries import Entry, Listing
from scantrial.models.card import ModelCard
from scantrial.models.targets.binary import binary_cross_entropy
from scantrial.protocol.protocol import full_protocol
from scantrial.simulation.preparation import PreparedCohort
from scantrial.training import loop, search
from scantrial.training.batches import SliceDataset, balancing_weights, draw_rows
from scantrial.training.loop import Monitor, Training
from scantrial.training.readers import train_reader
from scantrial.training.samplings import Sampling


def small_model(cohort):
    card = ModelCard(
        protocol=full_protocol([cohort.scan(0)]),
        reader={"kind": "image", "backbone": "resnet-small"},
        targets=[{"kind": "binary", "settings": {"name": "lesion"}, "level": "slice"}],
    )
    return Model(card)


def prepared(cohort):
    return PreparedCohort(cohort, full_protocol([cohort.scan(0)]), cohort.folder / "unused")


def two_scans(folder, images):
    """A cohort of one long scan to train on and one to test on."""
    entries = [
        Entry(str(i), str(i), i, lambda half=half: (Scan.from_image(half), None))
        for i, half in enumerate(np.split(images, 2))
    ]
    return build_cohort(Listing(entries), folder)


def trained_weights(cohort, monitor):
    model = small_model(cohort)
    dataset = SliceDataset(prepared(cohort), {0: np.float32([[0], [1]] * 4)})
    settings = Training(epochs=4, batch_size=4, flip=True)
    sampling = Sampling(model.card.protocol)
    train_reader(model, sampling, dataset, settings=settings, seed=1, monitor=monitor)
    return model.weights


def test_a_fit_resumed_from_its_checkpoint_ends_where_an_unbroken_one_does(
    cohort, tmp_path, monkeypatch
):
    def interrupt(fraction):
        if fraction == 5 / 8:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "CHECKPOINT_EVERY_S", 0)
    with pytest.raises(KeyboardInterrupt):
        trained_weights(cohort, Monitor(interrupt, tmp_path / "checkpoint"))
    fractions = []
    resumed = trained_weights(cohort, Monitor(fractions.append, tmp_path / "checkpoint"))
    assert fractions[0] == 4 / 8
    torch.testing.assert_close(resumed, trained_weights(cohort, Monitor()), atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_reading_batches_ahead_in_other_processes_changes_no_weight(cohort):
    ahead, in_turn = (trained_weights(cohort, Monitor(loader_workers=count)) for count in (1, 0))
    torch.testing.assert_close(ahead, in_turn, atol=0, rtol=0)


def test_divergence_is_an_error_and_not_a_result():
    network = torch.nn.Linear(1, 1)
    with pytest.raises(InputError, match="diverged"):
        loop.train(
            network, lambda *_: network.bias.sum() * np.nan, [None], settings=Training(), seed=0
        )


def test_balanced_classes_meet_each_slice_once_an_epoch():
    order = draw_rows(balancing_weights(np.float32([[0], [1]] * 50)), 20, 10, seed=0).ravel()
    assert sorted(order[:100]) == sorted(order[100:]) == list(range(100))


def test_an_unknown_target_adds_no_loss():
    loss = binary_cross_entropy(torch.tensor([[0.0, 9.0]]), torch.tensor([[1.0, np.nan]]))
    assert loss[0].tolist() == pytest.approx([np.log(2), 0])


def test_two_percent_positives_train_well_and_scores_keep_the_prevalence(tmp_path, rng):
    truth = np.float32(np.arange(3000) % 50 == 0)[:, None]
    images = rng.uniform(0.5, 1.5, (3000, 24, 24))
    for index in np.flatnonzero(truth):
        row, column = rng.integers(4, 17, 2)
        images[index, row : row + 3, column : column + 3] += 0.9
    cohort = two_scans(tmp_path, images)
    model, scans = small_model(cohort), prepared(cohort)
    settings = Training(epochs=5, learning_rate=0.005, flip=True)
    dataset = SliceDataset(scans, {0: truth[:1500]})
    train_reader(model, Sampling(scans.protocol), dataset, settings=settings, seed=0)
    logits = model.read_slices(scans[1]).logits.numpy()
    assert roc_auc_score(truth[1500:], logits) > 0.97
    assert special.expit(logits).mean() == pytest.approx(0.02, abs=0.01)


def test_the_search_finds_the_line_that_holds_the_finding(tmp_path, rng):
    truth = np.float32(np.arange(400) % 2)[:, None]
    stripes = np.cos(2 * np.pi * 9 * np.arange(32) / 32)
    images = rng.uniform(1.8, 2.2, (400, 32, 32)) + truth[:, None] * stripes
    cohort = two_scans(tmp_path, images)
    model, scans = small_model(cohort), prepared(cohort)
    masks = [np.array([-2, -1, 0, 1, line]) for line in range(2, 16)]

    class AnyCandidate(Sampling):
        def draw(self, rng):
            return self.protocol.with_masks([masks[rng.integers(len(masks))]])

    training, validation = (
        SliceDataset(scans, {0: truth[:200]}),
        SliceDataset(scans, {1: truth[200:]}),
    )
    settings = Training(epochs=20, batch_size=16)
    train_reader(model, AnyCandidate(scans.protocol), training, settings=settings, seed=0)
    assert search.search_mask(model, validation, masks)[-1] in (8, 9, 10)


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
    assert sum(scored) == search.count_evaluations(candidates, slices)
    assert candidates < 256 or sum(scored) < table.size / 9
