"""A run's verdicts, their reasons and its shortest scan agree wherever they are shown."""

import html
import json
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import scantrial
from scantrial.report.answer import compose_answer

MARGIN = 0.2


@pytest.fixture(scope="module")
def trial(cohort, tmp_path_factory):
    """The frontier's budgets are slower than an arm outside it, and one line is too few."""
    study = scantrial.Study(
        targets=["lesion"],
        reference="full",
        margin=MARGIN,
        test_share=0.65,
        sequence={"readout_ms": 8},
        reader={"kind": "image", "backbone": "resnet-small"},
        training={"epochs": 10, "batch_size": 16, "learning_rate": 0.005},
        arms={
            "full": {"sampling": "full"},
            "outside": {"sampling": {"kind": "centre", "readouts": 20}},
            "edge": {"sampling": {"kind": "lines", "lines": [19]}},
        },
        frontier={"readouts": [30], "sampling": "centre"},
    )
    return scantrial.run(study, cohort, tmp_path_factory.mktemp("verdicts"))


def test_compare_needs_only_the_table_and_the_margin_to_repeat_a_run(trial, cli):
    printed = cli("compare", trial.predictions, "--reference", "full", "--margin", MARGIN, "--json")
    again = json.loads(printed.stdout)
    assert again["frontiers"] and again["floor"] and again["shortest"]
    assert again.items() <= json.loads((trial.folder / "results.json").read_text()).items()


def test_the_floor_is_the_auroc_of_the_tables_position_scores(trial):
    rows = pd.read_csv(trial.predictions).query("arm == 'full'").dropna(subset="truth")
    expected = roc_auc_score(rows["truth"], rows["position_score"])
    assert trial.results.floor["lesion"].auc == pytest.approx(expected)


def test_the_shortest_scan_may_lie_outside_the_frontier(trial, tmp_path):
    assert trial.results.shortest == "outside"
    assert "is outside: 20 readouts" in trial.results.answer
    assert scantrial.export(trial.folder, tmp_path / "lines.csv").shots == 20


def test_the_report_and_the_terminal_say_why_an_arm_did_not_pass(trial, cli):
    reason = trial.results.arms["edge"]["lesion"].reason
    printed = cli("compare", trial.predictions, "--reference", "full", "--margin", MARGIN).stdout
    assert f"edge: {reason}" in printed and reason in html.unescape(trial.report.read_text())


def test_a_scan_that_saves_no_time_is_not_called_the_shortest_or_exported(trial, tmp_path):
    rows = pd.read_csv(trial.predictions).assign(scan_time_s=120)
    comparison = scantrial.compare(rows, reference="full", margin=MARGIN)
    results = trial.results.model_copy(update=dict(comparison))
    assert results.passed and compose_answer(results).startswith("No quicker scan")
    results.write(tmp_path)
    with pytest.raises(scantrial.InputError, match="quicker than the reference"):
        scantrial.export(tmp_path, tmp_path / "lines.csv")


def test_an_earlier_version_takes_its_shortest_scan_from_its_verdicts(trial, tmp_path):
    stored = json.loads((trial.folder / "results.json").read_text()) | {"version": 3}
    del stored["shortest"]
    Path(tmp_path, "results.json").write_text(json.dumps(stored))
    assert scantrial.Run(tmp_path).results.shortest == "outside"
