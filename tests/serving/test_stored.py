"""What users stored must always open. Never regenerate `tests/stored`."""

import sqlite3
from contextlib import closing
from pathlib import Path

import httpx2 as httpx

import scantrial
from scantrial.serving.sending import send

STORED = Path(__file__).parents[1] / "stored"


def test_version_1_results_open_and_a_model_with_no_record_of_quality_is_served(serving, tmp_path):
    (tmp_path / "out").mkdir()
    with closing(sqlite3.connect(tmp_path / "out" / "results.sqlite")) as database:
        database.executescript((STORED / "server" / "results.sql").read_text())
    model = scantrial.Model.load(STORED / "run-2" / "models" / "learned-1" / "folds" / "0")
    scan = scantrial.Cohort(STORED / "cohort").scan(0)
    with serving(model) as server:
        send(scan, port=server.port, model=model)
        new, refused, old = server.results()
        listed = httpx.get(f"{server.page}scans", trust_env=False).json()
    # Its operator has long since dealt with the old call, so the upgrade does not raise it again.
    assert [scan["outcome"] for scan in listed["scans"][1:]] == ["rescan", "negative"]
    assert 2 not in [call["id"] for call in listed["calls"]]
    assert (old.headline.split(";")[0], len(old.quality.slices)) == ("lesion: negative", 3)
    assert refused.rescan and new.id == 3 and "motion not at all" in new.notes[0]
    assert new.quality.motion < 1e-6
