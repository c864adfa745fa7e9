"""Every example study runs, with its budgets cut to almost nothing."""

import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import scantrial
from scantrial.data.cohort_builder import build_cohort
from scantrial.data.entries import Entry, Listing, SliceLabels

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.toml"))
FASTMRI = ["enlarged_ventricles", "any_mass", "meniscus_tear", "acl_sprain", "significant_cancer"]
MIN_TRAINING = {"copies": 1, "epochs": 1, "steps": 1, "candidates": 2}
LISTS = (
    "rate",
    "lesion_contrast",
    "acceleration",
    "readouts",
    "averages",
    "seconds",
    "families",
    "gradient_mt_m",
)


def relabelled(cohort, folder, values, copies=1):
    """With other labels, and so many copies of its one contrast."""

    def entry(index, member):
        scan, outlines = cohort.scan(index), cohort.segmentation(index)
        if copies > 1:
            scan = replace(scan, kspace=np.repeat(scan.kspace, copies, axis=1))
        lesions = SliceLabels(dict(enumerate(map(float, member.scan.lesion))))
        labels = values(index, member), dict.fromkeys(["lesion", *FASTMRI], lesions)
        return Entry(member.patient, member.patient, index, lambda: (scan, outlines), *labels)

    return build_cohort(Listing([entry(*pair) for pair in enumerate(cohort.members)]), folder)


@pytest.fixture(scope="module")
def cohorts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    size = {"patients": 16, "matrix": 32, "slices": 3}
    brains = scantrial.virtual_cohort(folder / "a", **size, healthy_share=0, diameter_mm=(20, 30))
    hearts = scantrial.virtual_hearts(folder / "b", **size | {"slices": 1}, frames=2)

    def split(index, member):
        return {"split": ["train", "train", "validation", "test"][index % 4]}

    def as_acdc(index, member):
        return member.labels | {"group": ["NOR", "DCM", "NOR", "HCM"][index % 4]}

    return {
        "brains": relabelled(brains, folder / "c", split),
        "contrasts": relabelled(brains, folder / "d", split, copies=4),
        "small-lesions": scantrial.virtual_cohort(
            folder / "f", patients=12, matrix=48, slices=6, healthy_share=1
        ),
        "hearts": relabelled(hearts, folder / "e", as_acdc),
    }


def shrunk(table):
    """A study's tables with the least training, and the first of a list of numbers."""
    table = {key: MIN_TRAINING.get(key, value) for key, value in table.items()}
    for key, value in table.items():
        if isinstance(value, dict):
            table[key] = shrunk(value)
        elif key in LISTS and isinstance(value, list):
            table[key] = value[:1]
        elif key == "readouts":
            table[key] = min(value, 24)
    return table


def small_reader(reader):
    table = {"kind": reader} if isinstance(reader, str) else reader
    if isinstance(table, list):
        return list(map(small_reader, table))
    if table.get("kind") in ("kmae", "image-mae"):
        return {"pretraining": {"steps": 1}, "layers": 1, "width": 16} | table
    if table.get("kind") == "external":
        return table
    dense = table.get("kind") in ("unet", "kspace-transformer")
    return table | ({"channels": 4} if dense else {"backbone": "resnet-small", "weights": "none"})


def small_method(method):
    if isinstance(method, list):
        return list(map(small_method, method[:2]))
    if method in ("modl", "varnet-small"):
        return {"kind": method, "steps": 1}
    if method in ("cg-sense", "qpls", "l1-wavelet"):
        return {"kind": method, "iterations": 2, "regularisation": 0.01}
    return method


def miniature(path):
    study = shrunk(tomllib.loads(path.read_text()))
    study |= {"repeats": 1, "robustness_slices": 1, "validation_share": 0.25, "image_slices": 1}
    study |= {} if "split" in study else {"test_share": 0.4}
    study |= {"coils": study["coils"] | {"count": 2}} if "coils" in study else {}
    is_dense = path.stem == "infarct" or study.keys() & {"endpoint", "search", "sweep"}
    reader = study.get("reader", {"kind": "dense"} if is_dense else {})
    study["reader"] = small_reader(reader)
    study["training"] = study.get("training", {}) | {"epochs": 1}
    for arm in study["arms"].values():
        if arm.get("sampling") == "radial-paper":
            arm["sampling"] = {"kind": "radial", "shots": 4}
        if "searched" in str(arm.get("sampling")):
            arm["sampling"]["candidates"] = 2
        if "reader" in arm:
            arm["reader"] = small_reader(arm["reader"])
        if "learn" in arm:
            arm["learn"]["steps"] = 1
        for table in (arm, arm.get("learn", {})):
            if "reconstruction" in table:
                table["reconstruction"] = small_method(table["reconstruction"])
    return scantrial.Study(**study)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_valid_and_runs_in_miniature(path, cohorts, tmp_path, monkeypatch):
    monkeypatch.chdir(path.parent)  # A study that is built in Python takes its paths from here.
    whole, study = scantrial.Study.read(path), miniature(path)
    assert len(whole.arms) > 1 or whole.frontier or whole.search or whole.sweep
    hearts = path.stem.startswith(("cardiac", "cine"))
    cohort = (
        cohorts["hearts"]
        if hearts
        else cohorts.get("small-lesions" if whole.insertion else path.stem, cohorts["brains"])
    )
    run = scantrial.run(study, cohort, tmp_path)
    assert set(study.arms) <= set(run.results.arms)
    assert set(run.results.arms[study.reference]) == {target.name for target in whole.targets}
    assert whole.title in run.report.read_text().replace("&#39;", "'")
