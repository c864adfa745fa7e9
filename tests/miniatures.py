"""Studies with their budgets cut to almost nothing."""

from importlib import import_module

import scantrial
from scantrial.trial.study import open_study

FEW_PATIENTS = {"patients": 12, "matrix": 32, "slices": 4, "diameter_mm": (20, 30)}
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
    "field_t",
)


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
    dense = table.get("kind") in ("unet", "cine-cascade")
    return table | ({"channels": 4} if dense else {"backbone": "resnet-small", "weights": "none"})


def small_method(method):
    if isinstance(method, list):
        return list(map(small_method, method[:2]))
    if method in ("modl", "varnet-small", "kmae"):
        return {"kind": method, "steps": 1}
    if method in ("cg-sense", "qpls", "l1-wavelet"):
        return {"kind": method, "iterations": 2, "regularisation": 0.01}
    return method


def miniature(tables, is_dense=False):
    study = shrunk(tables)
    study |= {"repeats": 1, "robustness_slices": 1, "validation_share": 0.25, "image_slices": 1}
    study |= {} if "split" in study else {"test_share": 0.4}
    study |= {"coils": study["coils"] | {"count": 2}} if "coils" in study else {}
    is_dense = is_dense or study.keys() & {"endpoint", "search", "sweep"}
    if "search" in study:
        study["search"] = {"seconds": [60], "families": ["epi"]} | study["search"]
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
    return study


def shrink_every_trial(monkeypatch):
    """Make every virtual cohort small and every study a miniature, whoever asks for them."""
    make_cohort = scantrial.virtual_cohort

    def make_small_cohort(out, **options):
        patients = min(options.get("patients") or 1000, FEW_PATIENTS["patients"])
        return make_cohort(out, **options | FEW_PATIENTS | {"patients": patients})

    def open_small_study(source):
        whole, folder, name = open_study(source)
        tables = whole.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        return scantrial.Study(**miniature(tables)), folder, name

    for module in (scantrial, import_module("scantrial.trial.demo")):
        monkeypatch.setattr(module, "virtual_cohort", make_small_cohort)
    monkeypatch.setattr("scantrial.trial.plan.open_study", open_small_study)
