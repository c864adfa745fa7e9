"""Every example study runs, with its budgets cut to almost nothing."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import scantrial
from scantrial.base.files import read_toml
from scantrial.data.cohort_builder import build_cohort
from scantrial.data.entries import Entry, Listing, SliceLabels
from tests.miniatures import miniature

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.toml"))
FASTMRI = ["enlarged_ventricles", "any_mass", "meniscus_tear", "acl_sprain", "significant_cancer"]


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
        "cardiac": relabelled(hearts, folder / "e", as_acdc),
        "cardiac-paper": hearts,
        "cine": hearts,
    }


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_valid_and_runs_in_miniature(path, cohorts, tmp_path, monkeypatch):
    monkeypatch.chdir(path.parent)  # A study that is built in Python takes its paths from here.
    whole = scantrial.Study.read(path)
    study = scantrial.Study(**miniature(read_toml(path), is_dense=path.stem == "infarct"))
    assert len(whole.arms) > 1 or whole.frontier or whole.search or whole.sweep
    cohort = cohorts.get("small-lesions" if whole.insertion else path.stem, cohorts["brains"])
    run = scantrial.run(study, cohort, tmp_path)
    assert set(study.arms) <= set(run.results.arms)
    assert set(run.results.arms[study.reference]) == {target.name for target in whole.targets}
    assert whole.title in run.report.read_text().replace("&#39;", "'")
