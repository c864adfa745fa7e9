"""Timing every feature through the command line and the API, on a small input and a large one.

Few features have a peer. The baseline of a command is its own API call plus starting Python and
importing torch, so a ratio well under 1 is time lost before the work begins.
"""

import shlex
import subprocess
import sys
from contextlib import chdir
from itertools import takewhile
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd

import scantrial
from benchmarks.timing import Result, time_call

SIZES = {"small": (64, 6), "large": (200, 24)}  # the matrix and the slices: 39 times the voxels
PATIENTS = 12
STUDY = """
targets = ["lesion"]
reference = "full"
test_share = 0.4
reader = { backbone = "resnet-small" }
training = { epochs = 1 }
arms.full.sampling = "full"
arms.short.sampling = { kind = "dense-spiral", shots = 4 }
"""
JOBS_STUDY = """
targets = ["lesion"]
reference = "full"
folds = 2
reader = { backbone = "resnet-small" }
arms.full.sampling = "full"
arms.short.sampling = { kind = "centre", rate = 0.25 }
"""
PROTOCOL = Path(__file__).parents[1] / "examples/protocols/flair-grappa.toml"
MODEL = "run-api/models/short"
# Each command, in which OUT stands for a new name, and the same call in Python. The order matters,
# because later features read what earlier ones wrote.
FEATURES = {
    "inspect 0.nii.gz": lambda: scantrial.inspect("0.nii.gz"),
    f"protocol {PROTOCOL}": lambda: scantrial.protocol_card(PROTOCOL),
    "import scans.csv --out OUT": lambda: scantrial.import_cohort("scans.csv", "cohort"),
    "recon 0.nii.gz --method l1-wavelet --out OUT.npy": lambda: scantrial.reconstruct(
        "0.nii.gz", method="l1-wavelet", out="image.npy"
    ),
    "simulate 0.nii.gz --scanner 64mT --out OUT.nii.gz": lambda: scantrial.simulate(
        "0.nii.gz", "64mT", "low.nii.gz"
    ),
    "scanner fit pairs.csv --out OUT.toml": lambda: scantrial.fit_scanner("pairs.csv", "fit.toml"),
    "quality score 0.nii.gz": lambda: scantrial.score_quality(["0.nii.gz"]),
    "run study.toml --cohort cohort --out OUT --dry-run": lambda: scantrial.dry_run(
        "study.toml", "cohort", "run-api"
    ),
    "run study.toml --cohort cohort --out OUT": lambda: scantrial.run(
        "study.toml", "cohort", "run-api"
    ),
    "status run-api": lambda: scantrial.status("run-api"),
    "compare run-api/predictions.csv --reference full": lambda: scantrial.compare(
        "run-api/predictions.csv", reference="full"
    ),
    f"predict {MODEL} 0.nii.gz --out OUT.csv": lambda: scantrial.predict(
        MODEL, "0.nii.gz", out="calls.csv"
    ),
    f"export {MODEL} --out OUT.seq": lambda: scantrial.export(MODEL, "short.seq"),
}


def _write_inputs(matrix, slices):
    size = {"patients": PATIENTS, "matrix": matrix, "slices": slices}
    cohort = scantrial.virtual_cohort("virtual", **size, diameter_mm=(20, 40), seed=matrix)
    for index in range(PATIENTS):
        scan = cohort.scan(index)
        volumes = {"": scan.image()[:, 0, 0], "-mask": cohort.segmentation(index)[:, 0]}
        for name, volume in volumes.items():
            affine = np.diag([*scan.voxel_mm, 1])
            nibabel.save(nibabel.Nifti1Image(volume.T, affine), f"{index}{name}.nii.gz")
    rows = [(f"p{n}", f"{n}.nii.gz", f"{n}-mask.nii.gz") for n in range(PATIENTS)]
    pd.DataFrame(rows, columns=["patient", "image", "mask"]).to_csv("scans.csv", index=False)
    Path("study.toml").write_text(STUDY)
    scantrial.simulate("1.nii.gz", "64mT", "1-low.nii.gz")
    scantrial.simulate("2.nii.gz", "64mT", "2-low.nii.gz")
    pairs = "patient,high_field,low_field\na,1.nii.gz,1-low.nii.gz\nb,2.nii.gz,2-low.nii.gz\n"
    Path("pairs.csv").write_text(pairs)


def _time_python(*arguments):
    command = [sys.executable, *arguments]
    return time_call(lambda: subprocess.run(command, check=True, capture_output=True))[0]


def commands(folder):
    for name in scantrial.__all__:  # No call's time is to include an import.
        getattr(scantrial, name)
    torch_s = min(_time_python("-c", "import torch") for _ in range(2))
    typer_s = min(_time_python("-c", "import typer") for _ in range(2))
    help_s = _time_python("-m", "scantrial", "--help")
    yield Result(
        "--help",
        "importing typer",
        help_s,
        typer_s,
        target=0.3,
        note=f"importing torch takes {torch_s:.2f} s",
    )
    for size, shape in SIZES.items():
        (folder / size).mkdir()
        with chdir(folder / size):
            _write_inputs(*shape)
            for number, (line, call) in enumerate(FEATURES.items()):
                words = shlex.split(line.replace("OUT", f"out-{number}"))
                command_s = _time_python("-m", "scantrial", *words)
                api_s, _ = time_call(call)
                name = " ".join(takewhile(str.isalpha, words))
                if "--dry-run" in words:
                    name += " --dry-run"
                yield Result(
                    f"{name}, {size}",
                    "the API and importing torch",
                    command_s,
                    api_s + torch_s,
                    target=0.7,
                    note=f"the API takes {api_s:.2f} s",
                )


def two_jobs(folder):
    """Six fits, by the clock and through the command line, so starting and the report count."""
    cohort = scantrial.virtual_cohort(folder / "jobs-cohort", patients=60).folder
    (folder / "jobs.toml").write_text(JOBS_STUDY)
    command = ["-m", "scantrial", "run", folder / "jobs.toml", "--cohort", cohort]
    two_s, one_s = (
        _time_python(*command, "--out", folder / f"jobs-{jobs}", "--jobs", jobs) for jobs in "21"
    )
    return Result("--jobs 2", "--jobs 1", two_s, one_s, target=1.7, note="six fits on 60 patients")
