"""The search for the best protocol within a budget: its list, its ranking and its finalists."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies

import scantrial
from scantrial import InputError, Study
from scantrial.protocol.card import make_card
from scantrial.report.answer import compose_answer
from scantrial.report.headline import compose_headline
from scantrial.report.limits import describe_limits
from scantrial.simulation.preparation import PreparedCohort
from scantrial.trial.fit import plan_fit
from scantrial.trial.job import Job
from scantrial.trial.plan import make_plan
from scantrial.trial.search.listing import list_candidates, null_time_ms
from scantrial.trial.search.ranking import Score, halve, list_rounds
from scantrial.trial.search.settings import SearchSpace

GRAPPA = Path(__file__).parents[2] / "examples/protocols/flair-grappa.toml"
TABLES = {
    "targets": ["lesion"],
    "reference": "clinical",
    "margin": 0.2,
    "test_share": 0.55,
    "validation_share": 0.25,
    "scanner": {"snr": 40},
    "reader": {"kind": "dense", "backbone": "resnet-small"},
    "training": {"epochs": 10, "learning_rate": 0.01},
    "arms": {"clinical": {"protocol": str(GRAPPA)}},
    "search": {"seconds": 36, "families": ["lines", "spiral"]},
}


def plan_of(cohort, **tables):
    return make_plan(Study(**TABLES | tables), cohort)


@pytest.fixture(scope="module")
def trial(cohort, tmp_path_factory):
    return scantrial.run(Study(**TABLES), cohort, tmp_path_factory.mktemp("search"), jobs=1)


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finer")
    cohort = scantrial.virtual_cohort(folder, patients=8, matrix=64, slices=6, healthy_share=0)
    baseline = plan_of(cohort).arms["stock-36s"].cards[0].protocol
    space = SearchSpace(seconds=36, families=("lines", "epi", "3d"))
    return list_candidates(baseline, space, lambda fraction: None)


def test_every_candidate_is_a_safe_stock_flair_within_the_budget(listed):
    assert {one.family for one in listed.candidates} == {"lines", "epi", "3d"} and listed.dominated
    for candidate in listed.candidates[::4]:
        card = make_card(candidate.protocol(listed.baseline), "")
        assert card.scan_time_s == candidate.scan_time_s <= 36
        assert card.sampling == "regular" and card.pns_percent <= 80 and card.sar_w_kg <= 3.2
        assert card.tissues["csf"].signal < 0.3 * card.tissues["white"].signal


def test_a_candidate_pays_for_its_voxel_and_bandwidth(listed):
    def textbook(protocol):
        card = make_card(protocol, "")
        voxel_mm3 = np.prod(card.fov_mm) / np.prod(protocol.matrix) * card.slice_mm
        readouts = protocol.matrix[1] * card.averages * (card.slices if card.slab else 1)
        return voxel_mm3 * np.sqrt(readouts / card.bandwidth_hz)

    for candidate in listed.candidates[::9]:
        protocol = candidate.protocol(listed.baseline)
        expected = listed.baseline.snr * textbook(protocol) / textbook(listed.baseline)
        assert protocol.snr == pytest.approx(expected, rel=0.005)


def test_the_inversion_time_is_the_textbooks(listed):
    sequence = listed.baseline.sequence
    relaxed = sequence.model_copy(update={"dummy_shots": 0})
    assert null_time_ms(4300, relaxed) == pytest.approx(4300 * np.log(2))
    ti_ms = null_time_ms(4300, sequence.model_copy(update={"echo_train": 1, "tr_ms": 6000}))
    assert 1 - 2 * np.exp(-ti_ms / 4300) + np.exp(-5950 / 4300) == pytest.approx(0, abs=1e-9)


@given(strategies.integers(1, 900), strategies.integers(1, 400), strategies.integers(0, 9))
def test_halving_keeps_a_candidate_that_is_best_throughout(count, slices, seed):
    losses, reads = np.random.default_rng(seed).random(count), []

    def score(index, size):
        reads.append(size)
        return Score(losses[index], None)

    assert halve(score, count, slices)[0][0] == losses.argmin()
    assert reads[-1] == slices == max(reads)
    assert sum(reads) == sum(alive * size for alive, size in list_rounds(count, slices))


def test_finalists_are_tested_in_one_order_and_handed_over(trial, tmp_path):
    results = trial.results
    assert results.frontiers["search"].order == ["custom-36s", "stock-36s"]
    assert results.frontiers["search"].alpha == results.alpha
    custom, stock = (results.finalists[name] for name in ("custom-36s", "stock-36s"))
    assert custom.ranked > stock.ranked > 5 and stock.slices_read < stock.slices_in_full
    lines, spiral = custom.leaders
    best = (spiral if 1.1 * spiral.loss < lines.loss else lines).card
    assert results.protocols["custom-36s"].card == best.model_copy(update={"name": "custom-36s"})
    card = scantrial.protocol_card(trial.folder, stock=True)
    assert (
        card.name == "stock-36s" and card.scan_time_s <= 36 < results.cost["clinical"].scan_time_s
    )
    assert results.study["arms"]["stock-36s"]["sequence"]["tr_ms"] == card.tr_ms
    exported = scantrial.export(trial.folder, tmp_path / "winner.seq")
    assert exported.verified["duration_s"] == pytest.approx(
        results.cost[results.shortest].scan_time_s
    )


def test_the_report_gives_both_answers_with_their_commands(trial):
    page, results = trial.report.read_text(), trial.results
    assert "The shortest stock scan" in results.answer and "on a 3 T scanner" in results.answer
    assert "protocol RUN --stock" in page and "export RUN/models/custom-36s" in page
    assert f"<td>{results.finalists['custom-36s'].ranked}</td>" in page
    is_stock = results.protocols["custom-36s"].card.sampling == "regular"
    assert ("turned out to be a stock protocol" in results.answer) == is_stock


def test_the_limits_say_when_a_fold_chose_another_protocol(trial):
    results = trial.results.model_copy(deep=True)
    assert "chose another protocol" not in " ".join(results.limits)
    results.finalists["stock-36s"].folds[0].tr_ms += 500
    assert "For stock-36s, some folds chose another" in " ".join(describe_limits(results))
    assert "tested with others that the same search chose" in compose_headline(results)


def test_no_claim_is_for_less_time_than_a_tested_protocol_took(trial):
    results = trial.results.model_copy(deep=True)
    results.finalists["stock-36s"].folds[0].tr_ms += 500
    results.finalists["stock-36s"].folds[0].scan_time_s = 50
    assert "(50 s against" in compose_headline(results)
    assert "in 50 s against" in "".join(compose_answer(results))


@pytest.mark.parametrize("low", [-0.01, 0.01])
def test_the_limits_doubt_a_reader_that_prefers_the_short_scan(trial, low):
    results = trial.results.model_copy(deep=True)
    for arm in results.finalists:
        results.arms[arm]["lesion"].difference_ci = (low, 0.05)
    assert ("too weak" in " ".join(describe_limits(results))) == (low > 0)


def test_a_sweep_names_the_weakest_scanner_that_passed_by_its_real_field(trial):
    results = trial.results.model_copy(deep=True)
    results.frontiers = {"field_t": results.frontiers["search"]}
    for finalist, field_t in zip(results.finalists.values(), (0.55, 0.05), strict=True):
        finalist.order, finalist.value = "field_t", field_t
    assert compose_answer(results).endswith("is 50 mT (the last that was tried).")
    assert results.leading_arms[0] == "stock-36s"
    results.arms["stock-36s"]["lesion"].verdict = "inferior"
    assert compose_answer(results).endswith("is 0.55 T.")
    assert results.leading_arms[0] == "custom-36s"
    results.arms["custom-36s"]["lesion"].verdict = "inferior"
    assert "no field strength that was tried" in compose_answer(results)


def test_a_finished_search_resumes_and_a_changed_one_is_refused(trial, cohort, tmp_path):
    folder = shutil.copytree(trial.folder, tmp_path / "run")
    assert scantrial.dry_run(Study(**TABLES), cohort, folder).stages_left == 0
    with pytest.raises(InputError, match="search"):
        scantrial.run(Study(**TABLES | {"search": {"seconds": 30}}), cohort, folder)


def test_arms_that_choose_the_same_protocol_are_tested_once(cohort, tmp_path, monkeypatch):
    monkeypatch.setattr("scantrial.trial.steps.search._CUSTOM_HANDICAP", 1e9)  # No spiral wins.
    activities, run_job = [], Job.run
    monkeypatch.setattr(
        Job, "run", lambda job, *rest: (activities.append(job.step.activity), run_job(job, *rest))
    )
    run = scantrial.run(Study(**TABLES | {"training": {"epochs": 1}}), cohort, tmp_path, jobs=1)
    assert activities.count("calibrating") == activities.count("testing") == 2
    scores = {arm: rows["score"].tolist() for arm, rows in run.table().groupby("arm")}
    assert scores["custom-36s"] == scores["stock-36s"] != scores["clinical"]


def test_only_the_last_step_of_a_search_gets_test_patients(cohort):
    plan = plan_of(cohort, search={"seconds": 36, "learn": True})
    fit, tested = plan_fit(plan, "custom-36s"), set(plan.members(plan.splits[0].test))
    assert [step.activity for step in fit.steps].count("ranking protocols") == 2
    for step in fit.steps[:-1]:
        subsets = [value for value in step.arguments.values() if hasattr(value, "members")]
        assert not any(tested & set(subset.members) for subset in subsets)
    # Learning trains the reader further, so the reference is trained as much.
    tuning = [s for s in plan_fit(plan, "clinical").steps if s.activity == "fine-tuning"]
    assert tuning[0].arguments["settings"].epochs == plan.study.fine_tune_epochs == 2


def test_a_learned_finalist_keeps_its_budget_and_its_limits(cohort, tmp_path):
    search = {"seconds": 36, "families": "spiral", "learn": True}
    tables = {"search": search, "training": {"epochs": 1}, "fine_tune_epochs": 1}
    run = scantrial.run(Study(**TABLES | tables), cohort, tmp_path, jobs=1)
    card = scantrial.protocol_card(run.folder / "models/custom-36s")
    assert card.scan_time_s <= 36 and card.pns_percent <= 80
    arms = scantrial.Model.load(run.folder / "models/custom-36s").card.protocol.trajectory
    # A designed spiral's arms are turned copies of one another, and learned ones are not.
    assert np.ptp(np.linalg.norm(arms.coordinates, axis=2), axis=1).max() > 1e-3


def test_a_protocol_file_stands_for_the_default_search(cohort):
    plan = make_plan(GRAPPA, cohort)
    seconds = plan.arms["current"].cards[0].protocol.timing().scan_time_s
    budgets = sorted({finalist.value for finalist in plan.finalists.values()}, reverse=True)
    np.testing.assert_allclose(budgets, np.divide(seconds, [2, 5, 9]), rtol=0.03)


def test_a_sweep_orders_scanners_by_strength_and_simulates_their_real_values(cohort):
    sweep = {"field_t": [0.05, 1.5], "coils": [2, 16], "pixel_mm": [9, 6]}
    plan = plan_of(cohort, search=None, sweep=sweep, coils={"kind": "simulated", "count": 16})
    assert plan.orders == {
        "field_t": ["field-1.5T", "field-50mT"],
        "coils": ["coils-16", "coils-2"],
        "pixel_mm": ["pixel-6mm", "pixel-9mm"],
    }
    protocols = {name: arm.cards[0].protocol for name, arm in plan.arms.items()}
    assert protocols["field-50mT"].scanner.name == "50mT"
    assert protocols["field-1.5T"].snr == pytest.approx(40 / 2, rel=0.01)
    assert protocols["coils-2"].snr == pytest.approx(40 / 8**0.25, rel=0.01)


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ({"reader": "image"}, "shared dense reader"),
        ({"arms": {"clinical": {"sampling": "full"}}}, "protocol file or a DICOM series"),
        (
            {"arms": {"clinical": {"sampling": "full", "scanner": "64mT-paper"}}, "scanner": {}},
            "fitted",
        ),
        ({"search": None, "sweep": {"coils": 4}}, "relative to the reference's"),
    ],
)
def test_a_search_that_cannot_be_fair_is_refused(cohort, tables, words):
    with pytest.raises(InputError, match=words):
        plan_of(cohort, **tables)


def test_a_budget_that_nothing_fits_fails_alone_and_says_so(cohort, tmp_path):
    tables = {"search": {"seconds": 2, "families": "lines"}, "training": {"epochs": 1}}
    with pytest.raises(scantrial.ArmsFailed, match="Give a longer budget") as failure:
        scantrial.run(Study(**TABLES | tables), cohort, tmp_path, jobs=1)
    assert list(failure.value.run.results.arms) == ["clinical"]


def test_jobs_may_prepare_the_same_scans_at_once(cohort, tmp_path):
    protocol = plan_of(cohort).arms["clinical"].cards[0].protocol

    def prepare_all(_):
        scans = PreparedCohort(cohort, protocol, tmp_path)
        return [np.array(scans[member].tissues) for member in range(8)]

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(prepare_all, range(4))
    assert all(np.array_equal(first, other) for other in others)
