"""Any two parts of a trial work together, or are refused before training with the reason."""

import random
from contextlib import suppress
from functools import partial
from itertools import combinations

import numpy as np
import pytest
from torch import nn

import scantrial
from scantrial import InputError, Study
from scantrial.base.settings import validate_settings
from scantrial.data.cohort_builder import build_cohort
from scantrial.data.entries import Entry, Listing, SliceLabels
from scantrial.trial.fit import plan_fit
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
    "scans": {
        "still": {},
        "cine": {},
        "contrasts": {"contrast": [0, 1]},
        "coils": {"coils": {"kind": "simulated", "count": 2}},
    },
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
        "any rate": {"sampling": {"kind": "centre", "rate": 0.5}, "train_rates": [0.4, 0.6]},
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
        **kinds("reader", **{"cine-cascade": {"channels": 2, "cascades": 1}}),
        **kinds("reader", **{"image-mae": TAUGHT}),
    },
    "target": {name: {} for name in ["lesion", "ill", "age", "group", "mask"]},
}
PLAINEST = {part: next(iter(choices)) for part, choices in PARTS.items()}
TRAJECTORIES = ["radial", "for the image", "for the diagnosis"]
# These pairs make no sense, and each is refused with these words. Every other pair must run.
REFUSED = {
    (("reader", "kspace-resnet"), ("target", "mask")): "cannot segment",
    **{
        (("sampling", trajectory), ("reconstruction", method)): "fill in missing Cartesian lines"
        for trajectory in TRAJECTORIES
        for method in ("interpolation", "kspace-transformer")
    },
}


@pytest.fixture(scope="module")
def cohorts(tmp_path_factory):
    def cohort(frames=1, contrasts=1):
        def load(index):
            rng, outlines = np.random.default_rng(index), np.zeros((2, frames, 16, 16), np.int16)
            outlines[0, :, 5:9, 6:10] = 1
            tissue = rng.uniform(0.5, 1.5, (2, contrasts, frames, 16, 16))
            images = tissue * np.pad(np.ones((12, 12)), 2) + outlines[:, None]
            affine = np.array([[0, -12, 0, 0], [-12, 0, 0, 0], [0, 0, 5, 0], [0, 0, 0, 1.0]])
            return scantrial.Scan.from_image(images, affine), outlines

        def entry(index):
            values = {"ill": float(index % 2), "age": 30.0 + index, "group": "abc"[index % 3]}
            slices = {"lesion": SliceLabels()}
            return Entry(f"p{index}", f"p{index}", index, lambda: load(index), values, slices)

        return build_cohort(Listing(list(map(entry, range(12)))), tmp_path_factory.mktemp("pairs"))

    return {"cine": cohort(frames=2), "contrasts": cohort(contrasts=2)} | dict.fromkeys(
        ["still", "coils"], cohort()
    )


def linear(channels, outputs):
    return nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(channels, outputs))


def pairs_of(case):
    return set(combinations(case.items(), 2))


def plan_case(case, cohorts):
    arm = {key: value for part, name in case.items() for key, value in PARTS[part][name].items()}
    if case["sampling"] == "loupe":  # It would otherwise bring a VarNet of 500 steps.
        arm = PARTS["reconstruction"]["varnet-small"] | arm
    if (case["reader"], case["target"]) == ("custom", "mask"):
        arm["reader"] = {"kind": "custom", "network": "pairs-maps"}
    target = {"name": "age", "kind": "number"} if case["target"] == "age" else case["target"]
    tables = {"targets": [target, "image"], "reference": "a", "arms": {"a": arm}}
    tables |= {"test_share": 0.35, "training": {"epochs": 1, "batch_size": 16}}
    tables |= {"image_slices": 1, "robustness_slices": 0, "validation_share": 0.3}
    return make_plan(validate_settings(Study, tables, "The study"), cohorts[case["scans"]])


@pytest.mark.parametrize(("pair", "reason"), REFUSED.items(), ids=str)
def test_a_pair_that_makes_no_sense_is_refused_with_its_reason(pair, reason, cohorts):
    with pytest.raises(InputError, match=reason):
        plan_case(PLAINEST | dict(pair), cohorts)


def test_every_other_pair_of_parts_runs(cohorts, compute):
    scantrial.register_network("pairs", linear)
    scantrial.register_network("pairs-maps", partial(nn.Conv2d, kernel_size=1))
    rng = random.Random(0)
    choices = [(part, name) for part, names in PARTS.items() for name in names]
    left = {pair for pair in combinations(choices, 2) if pair[0][0] != pair[1][0]} - set(REFUSED)
    while left:
        pair = min(left)
        drawn = (
            {part: rng.choice(list(names)) for part, names in PARTS.items()} for _ in range(300)
        )
        cases = [case | dict(pair) for case in drawn]
        cases = [case for case in cases if not pairs_of(case) & set(REFUSED)]
        for case in sorted(cases, key=lambda case: -len(pairs_of(case) & left))[:20]:
            print(case)
            # Three parts may clash where no two do, as coils, coil maps and too small a centre.
            with suppress(InputError):
                plan = plan_case(case, cohorts)
                break
        else:
            pytest.fail(f"No study with {pair} is accepted.")
        fit = plan_fit(plan, "a")
        rows = compute(fit.evaluation).table("predictions")
        figures = rows.reindex(columns=["score", "dice", "psnr"]).astype(float)
        assert np.isfinite(figures).any(axis=1).all()
        answers = compute(fit.model).predict(plan.cohort.scan(plan.members(fit.split.test)[0]))
        assert set(answers["target"]) == set(rows["target"]) - {"image"}
        left -= pairs_of(case)
