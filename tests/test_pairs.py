"""Any two parts of a trial work together, or are refused before training with the reason."""

import random
from functools import cache
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from torch import nn

import scantrial
from scantrial import InputError, Study
from scantrial.base.settings import validated
from scantrial.data.building import build_cohort
from scantrial.data.entries import Entry, Listing, SliceLabels
from scantrial.trial.fit import fits_of
from scantrial.trial.plan import make_plan

BACKBONE = {"backbone": "resnet-small", "weights": "none"}
TRANSFORMER = {"width": 8, "layers": 1, "heads": 1, "decoder_layers": 1}
TAUGHT = TRANSFORMER | {"pretraining": {"steps": 1}}
SOME = {"rate": 0.4}
SOLVER, SPIRAL = {"iterations": 1, "regularisation": 0.01}, {"kind": "spiral", "shots": 2}


def kinds(key, **tables):
    return {kind: {key: {"kind": kind} | table} for kind, table in tables.items()}


# What each choice adds to the arm. The first of each part is the plainest.
PARTS = {
    "scans": {"still": {}, "cine": {}, "coils": {"coils": {"kind": "simulated", "count": 2}}},
    "scanner": {
        "own": {},
        "noisy": {"scanner": {"snr": 20}},
        "64mT": {"scanner": "64mT"},
        "imperfect": {"scanner": "3T", "imperfections": {"off_resonance_hz": 30, "shift_mm": 2}},
    },
    "sampling": {
        **kinds("sampling", full={}, radial={"shots": 3}, lines={"lines": [-1, 0, 1, 5]}),
        **kinds("sampling", gaussian=SOME, learned=SOME, loupe=SOME),
        **kinds("sampling", searched={"rate": 0.4, "candidates": 2}),
        "for the image": {"sampling": SPIRAL, "learn": {"kind": "angles", "steps": 1}},
        "for the diagnosis": {"sampling": SPIRAL, "learn": {"kind": "shape", "goal": "diagnosis"}},
    },
    "reconstruction": {
        "none": {},
        **kinds("reconstruction", **{"cg-sense": SOLVER, "l1-wavelet": SOLVER}, interpolation={}),
        **kinds("reconstruction", modl={"steps": 1, "unrolls": 1, "iterations": 1, "channels": 2}),
        **kinds("reconstruction", **{"varnet-small": {"steps": 1, "cascades": 1, "channels": 2}}),
        **kinds("reconstruction", **{"kspace-transformer": TRANSFORMER | {"steps": 1}}),
    },
    "reader": {
        **kinds("reader", unet={"channels": 2}, custom={"network": "pairs"}, kmae=TAUGHT),
        **kinds("reader", **dict.fromkeys(["image", "kspace-net", "kspace-resnet"], BACKBONE)),
        **kinds("reader", **{"kspace-transformer": TRANSFORMER | {"channels": 2, "cascades": 1}}),
        **kinds("reader", **{"image-mae": TAUGHT}),
    },
    "target": {name: {} for name in ["lesion", "ill", "age", "group", "mask"]},
}
PLAINEST = {part: next(iter(choices)) for part, choices in PARTS.items()}


@pytest.fixture(scope="module")
def cohorts(tmp_path_factory):
    def cohort(frames):
        def load(index):
            rng, outlines = np.random.default_rng(index), np.zeros((2, frames, 16, 16), np.int16)
            outlines[0, :, 5:9, 6:10] = 1
            images = rng.uniform(1, 1.2, outlines.shape) * np.pad(np.ones((12, 12)), 2) + outlines
            affine = np.array([[0, -12, 0, 0], [-12, 0, 0, 0], [0, 0, 5, 0], [0, 0, 0, 1.0]])
            return scantrial.Scan.from_image(images[:, None], affine), outlines

        def entry(index):
            values = {"ill": float(index % 2), "age": 30.0 + index, "group": "abc"[index % 3]}
            slices = {"lesion": SliceLabels()}
            return Entry(f"p{index}", f"p{index}", index, lambda: load(index), values, slices)

        return build_cohort(Listing(list(map(entry, range(12)))), tmp_path_factory.mktemp("pairs"))

    return {"cine": cohort(2)} | dict.fromkeys(["still", "coils"], cohort(1))


def linear(channels, logits):
    return nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(channels, logits))


def pairs_of(case):
    return set(combinations(case.items(), 2))


def test_every_pair_of_parts_runs_or_is_refused_before_training(cohorts, tmp_path):
    scantrial.register_network("pairs", linear)
    rng, refusals = random.Random(0), {}

    @cache
    def planned(*items):
        case = dict(items)
        arm = {key: own for part, name in items for key, own in PARTS[part][name].items()}
        if case["sampling"] == "loupe":  # which else brings a VarNet of 500 steps
            arm = PARTS["reconstruction"]["varnet-small"] | arm
        target = {"name": "age", "kind": "number"} if case["target"] == "age" else case["target"]
        tables = {"targets": [target, "image"], "reference": "a", "arms": {"a": arm}}
        tables |= {"test_share": 0.35, "training": {"epochs": 1, "batch_size": 16}}
        tables |= {"image_slices": 1, "robustness_slices": 0, "validation_share": 0.3}
        try:
            return make_plan(validated(Study, tables, "The study"), cohorts[case["scans"]])
        except InputError as error:
            refusals[items] = str(error)

    def run(plan):
        (fit,) = fits_of(plan, tmp_path)
        fit.folder.mkdir(exist_ok=True)
        for stage in fit.stages.values():
            stage.result()
        rows = pd.concat(fit.predictions())
        figures = rows.reindex(columns=["score", "dice", "psnr"]).astype(float)
        assert np.isfinite(figures).any(axis=1).all()
        fit.model().save(tmp_path / "model")
        found = scantrial.Model.load(tmp_path / "model").predict(plan.cohort.scan(fit.test[0]))
        assert set(found["target"]) == set(rows["target"]) - {"image"}

    choices = [(part, name) for part, names in PARTS.items() for name in names]
    left = {pair for pair in combinations(choices, 2) if pair[0][0] != pair[1][0]}
    everything, refused = len(left), set()
    while left:
        pair = min(left)
        drawn = ({part: rng.choice(list(own)) for part, own in PARTS.items()} for _ in range(300))
        cases = [case | dict(pair) for case in drawn]
        cases.sort(key=lambda case: -len(pairs_of(case) & left))
        cases = [case for case in cases if not pairs_of(case) & refused][:6]
        for case in [*cases, PLAINEST | dict(pair)]:
            if plan := planned(*case.items()):
                print(case)
                run(plan)
                left -= pairs_of(case)
                break
        else:
            refused.add(pair)
            left.remove(pair)
    assert 0 < len(refused) < 0.1 * everything
    assert [own for own in refusals.values() if own.count(". ") < 1] == []  # a cause and a remedy
