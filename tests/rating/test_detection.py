"""Detection studies: from a run, through readers' answers, to a verdict."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from typer.testing import CliRunner

import scantrial
from scantrial import InputError, analyse_rating, prepare_detection
from scantrial.cli import app
from scantrial.rating.answers import AnswerStore, LesionMark
from scantrial.rating.questionnaire import Questionnaire, open_stack
from scantrial.rating.reader_study.analysis import ReaderStudyAnalysis
from scantrial.rating.reader_study.key import UnblindingKey

STORED = Path(__file__).parents[1] / "stored" / "detection-study"
STUDY = """
targets = ["lesion"]
reference = "full"
margin = 0.05
test_share = 0.5
reader = { backbone = "resnet-small" }
training = { epochs = 1 }
arms.full.sampling = "full"
arms.short.sampling = { kind = "centre", rate = 0.5 }
"""


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    options = {"matrix": 32, "slices": 6, "diameter_mm": (30, 40), "contrast": (2.5, 3)}
    return scantrial.virtual_cohort(folder, patients=16, **options)


@pytest.fixture(scope="module")
def run(heads, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trial")
    (folder / "study.toml").write_text(STUDY)
    return scantrial.run(folder / "study.toml", heads, folder / "run", jobs=1)


@pytest.fixture(scope="module")
def blank(run, heads, tmp_path_factory):
    return prepare_detection(run, heads, out=tmp_path_factory.mktemp("study")).folder


def read(folder, reader, rng, items=None):
    """Score each stack by its brightest voxel, with some error, and mark it if it stands out."""
    store = AnswerStore(folder)
    for item in store.questionnaire.items[:items]:
        stack = open_stack(folder, item.stack)
        index, row, column = map(int, np.unravel_index(stack.argmax(), stack.shape))
        stands_out = stack.max() > 1.2 * 4096
        store.record(reader, item.id, "score", int(rng.integers(1, 4) + 2 * stands_out))
        mark = LesionMark(slice=index, row=row, column=column)
        store.record_marks(reader, item.id, [mark] if stands_out else [])


def test_only_test_patients_are_shown_with_their_truth_and_their_arms_images(blank, run, heads):
    key = UnblindingKey.read(blank)
    tested = pd.read_csv(run.predictions).groupby("patient")["truth"].max()
    assert {case.patient: case.truth for case in key.detection.cases} == tested.to_dict()
    assert len(tested) < len(heads) and key.arms == ["full", "short"]
    for item in Questionnaire.read(blank).items[:4]:
        origin = key.origins[item.id]
        scan = heads.scan(heads.patients.index(origin.patient))
        shown = open_stack(blank, item.stack)
        errors = {}
        for arm in key.arms:
            image = run.model(arm).image(scan)[key.placements[item.id].slices]
            image = ndimage.zoom(image, (1, 8, 8), grid_mode=True, mode="nearest")
            errors[arm] = 1 - np.corrcoef(shown.ravel(), image.ravel())[0, 1]
        assert errors[origin.arm] == min(errors.values()) < 0.005
    served = (blank / "rating.json").read_text()
    assert not any(word in served for word in ("virtual", "full", "short", "truth"))
    assert {path.name for path in blank.glob(".*")} == {".scantrial-rating"}


def test_each_session_shows_every_case_once_with_the_arms_balanced(blank):
    key, order = UnblindingKey.read(blank), Questionnaire.read(blank).order("r1")
    count = len(key.detection.cases)
    for session in order[:count], order[count:]:
        origins = [key.origins[item.id] for item in session]
        assert len({item.session for item in session}) == 1
        assert len({origin.patient for origin in origins}) == count
        assert abs(Counter(origin.arm for origin in origins)["full"] - count / 2) < 1


def test_slabs_give_clear_cases_from_patients_with_lesions(run, heads, rng, tmp_path):
    contents = prepare_detection(run, heads, out=tmp_path, slices=2, patients=4)
    key = UnblindingKey.read(tmp_path)
    truths = {(case.patient, case.level): case.truth for case in key.detection.cases}
    for item, origin in key.origins.items():
        labels = heads.members[heads.patients.index(origin.patient)].labels["lesion"]
        first, second = key.placements[item].slices
        assert abs(first - second) == 1
        assert truths[origin.patient, origin.level] == bool(labels[first] or labels[second])
    assert (contents.patients, contents.positives) == (4, 2) and len(truths) > 4
    read(tmp_path, "r1", rng)
    assert set(analyse_rating(tmp_path).detection.comparison.floor) == {"lesion"}


def test_finished_readers_get_the_multi_reader_analysis(blank, rng, tmp_path):
    folder = shutil.copytree(blank, tmp_path / "study")
    read(folder, "slow", rng, items=3)
    assert analyse_rating(folder).detection is None
    read(folder, "<i>r1", rng)
    assert "that reader alone" in " ".join(analyse_rating(folder, force=True).notes)
    read(folder, "=r2", rng)
    printed = CliRunner().invoke(app, ["rate", "analyse", str(folder), "--force"]).stdout
    assert "Obuchowski-Rockette" in printed and "lesions marked" in printed
    analysis = analyse_rating(folder)
    again = scantrial.compare(folder / "readings.csv", reference="full", margin=0.05)
    assert again == analysis.detection.comparison
    full = again.arms["full"]["lesion"]
    assert full.auc > 0.8 and set(full.readers.auc) == {"<i>r1", "=r2"}
    marks = analysis.detection.localisation["full"]
    assert (marks.marked, marks.false_marks_per_case) == (2 * full.positives, 0)
    assert "left out: 1" in analysis.notes[0] and "2 of 2 readers saw cases" in analysis.notes[1]
    page = (folder / "report.html").read_text()
    assert "does not settle" in page and "<i>" not in page and "virtual-" not in page


def test_a_mark_beside_the_lesion_is_false(blank, rate, tmp_path):
    folder = shutil.copytree(blank, tmp_path / "study")
    rate(folder, "r1", lambda origin: [5])
    store, key = AnswerStore(folder), UnblindingKey.read(folder)
    for item, origin in key.origins.items():
        if origin.arm == "short":
            store.record_marks("r1", item, [LesionMark(slice=0, row=0, column=256)])
    marks = analyse_rating(folder).detection.localisation
    assert [(m.marked, m.false_marks_per_case) for m in marks.values()] == [(0, 0), (0, 1)]


def test_the_command_prepares_a_study_of_new_patients(run, tmp_path):
    new = scantrial.virtual_cohort(tmp_path / "new", patients=8, matrix=32, slices=3, seed=5)
    arguments = ["rate", "prepare-detection", run.folder, new.folder, "--out", tmp_path / "s"]
    done = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert json.loads(done.stdout)["arms"] == {"full": 8, "short": 8}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arms": ["full"]}, "Only the reference was named"),
        ({"arms": ["shrot"]}, "Did you mean 'short'"),
        ({"target": "lesoin"}, "Did you mean 'lesion'"),
        ({"patients": 3}, "2 cases with 'lesion' and 1 without"),
        ({"slices": 7}, "0 cases"),
        ({"margin": 5}, "units of AUROC"),
    ],
)
def test_bad_options_write_nothing(options, message, run, heads, tmp_path):
    with pytest.raises(InputError, match=message):
        prepare_detection(run, heads, out=tmp_path / "s", **options)
    assert not (tmp_path / "s").exists()


def test_a_stored_study_gives_the_readings_marks_and_results_that_it_stored(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "study")
    stored, again = ReaderStudyAnalysis.read(STORED), analyse_rating(folder, force=True)
    for name in ("readings.csv", "marks.csv"):
        assert (folder / name).read_text() == (STORED / name).read_text()
    assert again.detection.localisation == stored.detection.localisation
    first, second = (a.detection.comparison.arms["short"]["lesion"] for a in (stored, again))
    assert first.difference_ci == pytest.approx(second.difference_ci)
    assert all(open_stack(folder, item.stack).any() for item in Questionnaire.read(folder).items)
