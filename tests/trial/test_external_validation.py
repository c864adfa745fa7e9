"""Other sites' patients: subgroups, leaving one site out, and testing saved models on them."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import scantrial
from scantrial import InputError, Study
from scantrial.cli import app
from scantrial.data.cohort_builder import build_cohort
from scantrial.data.entries import Entry, Listing, SliceLabels
from scantrial.data.virtual import virtual_patient
from scantrial.trial.cohort_summary import describe_cohort
from scantrial.trial.patient_groups import group_patients
from scantrial.trial.plan import make_plan

SITES = ["north", "<i>south</i>"] * 6 + ["=east"]
plan_study = partial(
    Study, targets=["lesion"], reference="full", arms={"full": {"sampling": "full"}}
)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Thirteen other patients, with a site, an age and an accession number."""
    folder = tmp_path_factory.mktemp("other")
    sizes = {"matrix": 40, "slices": 8, "diameter_mm": (20, 45), "contrast": (1.0, 1.6)}

    def load(index):
        return virtual_patient(np.random.default_rng([7, index]), lesions=2, shapes=[], **sizes)

    entries = [
        Entry(
            patient=f"other-{index}",
            source=f"other-{index}",
            identity=[index],
            load=partial(load, index),
            values={"site": site, "age": 30.0 + 3 * index, "accession": f"A{index}"},
            slice_labels={"lesion": SliceLabels()},
        )
        for index, site in enumerate(SITES)
    ]
    return build_cohort(Listing(entries), folder, force=False, progress=False)


@pytest.fixture(scope="module")
def evaluated(finished, other, tmp_path_factory):
    out = tmp_path_factory.mktemp("evaluated")
    words = ["evaluate", finished.folder, other.folder, "--out", out, "--subgroup", "site"]
    done = CliRunner().invoke(
        app, [*map(str, words), "--jobs", "1", "--json"], catch_exceptions=False
    )
    assert json.loads(done.stdout)["is_evaluation"]
    return scantrial.Run(out)


def test_every_patient_gets_the_saved_models_score(evaluated, finished, other):
    stored = pd.read_csv(evaluated.predictions).query("arm == 'searched-25'")
    predicted = scantrial.predict(finished.model("searched-25"), other)
    both = stored.merge(predicted, on=["patient", "slice"])
    assert len(both) == other.slices
    for column in ("score", "threshold"):
        np.testing.assert_allclose(both[f"{column}_x"], both[f"{column}_y"], atol=1e-4)
    weights = "models/searched-25/model.safetensors"
    assert (evaluated.folder / weights).read_bytes() == (finished.folder / weights).read_bytes()


def test_the_report_says_that_nothing_was_trained(evaluated):
    page = evaluated.report.read_text()
    assert "Nothing was trained, tuned or calibrated on this cohort" in page
    assert "cross-validation" not in page and "scantrial evaluate" in page
    assert (evaluated.folder / "figures/roc-lesion.pdf").is_file()


def test_a_subgroups_auroc_is_that_of_its_own_patients(evaluated):
    rows = pd.read_csv(evaluated.predictions).query("arm == 'full'")
    rows = rows[rows["patient"].isin([f"other-{index}" for index in range(0, 12, 2)])]
    positive, negative = (rows["score"][rows["truth"] == truth].to_numpy() for truth in (1, 0))
    auroc = np.mean(0.5 + 0.5 * np.sign(positive[:, None] - negative))
    groups = evaluated.results.subgroups["site"]
    assert groups["north"].outcomes["lesion"]["full"].endpoint.value == pytest.approx(auroc)
    assert (groups["=east"].patients, groups["=east"].outcomes) == (1, {})
    table = pd.read_csv(evaluated.folder / "tables/by-site-lesion.csv")
    assert set(table["Subgroup"]) == {"north", "<i>south</i>", "'=east"}
    assert "<i>" not in evaluated.report.read_text()


def test_the_training_cohort_and_the_runs_own_folder_are_refused(finished, cohort, other, tmp_path):
    with pytest.raises(InputError, match="trained or calibrated on scans of 32 of its 32"):
        scantrial.evaluate(finished.folder, cohort, tmp_path)
    with pytest.raises(InputError, match="Choose another folder"):
        scantrial.evaluate(finished.folder, other, finished.folder, force=True)


def test_each_site_is_tested_by_a_model_that_saw_none_of_it(other):
    plan = make_plan(plan_study(folds_by="Site"), other)
    site = {f"other-{index}": name for index, name in enumerate(SITES)}
    tested = [{site[patient] for patient in split.test} for split in plan.splits[:-1]]
    assert sorted(map(sorted, tested)) == sorted([name] for name in set(SITES))
    for sites, split in zip(tested, plan.splits, strict=False):
        assert {site[patient] for patient in split.seen} == set(SITES) - sites
    assert describe_cohort(plan).sets["Fold 2 (north)"]["Patients"] == 6


def test_a_quantity_is_cut_into_thirds(other):
    groups = group_patients(other, "age", other.patients)
    sizes = {name: len(patients) for name, patients in groups.items()}
    assert sizes == {"under 42": 4, "42 to under 54": 4, "54 or more": 5}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"subgroups": "sight"}, "subgroups.*no column 'sight'.*site"),
        ({"subgroups": "accession"}, "could identify"),
        ({"folds_by": "lesion"}, "folds_by.*one value for a scan"),
    ],
)
def test_a_column_that_makes_no_groups_is_refused_before_training(other, keys, message):
    with pytest.raises(InputError, match=message):
        make_plan(plan_study(**keys), other)
