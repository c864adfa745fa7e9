"""Every feature through the command line and the API, on a small input and a large one.

Few have a peer. The baseline of a command is its own API call plus starting Python and importing
torch, so a ratio well under 1 is time lost before the work begins.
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
from benchmarks.timing import Result, timed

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
MODEL = "run-api/models/short"
# A command, in which OUT is a new name; and the same in Python. Later ones read what earlier wrote.
FEATURES = {
    "inspect 0.nii.gz": lambda: scantrial.inspect("0.nii.gz"),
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


def _python(*arguments):
    command = [sys.executable, *arguments]
    return timed(lambda: subprocess.run(command, check=True, capture_output=True))[0]


def commands(folder):
    for name in scantrial.__all__:  # so that no call's time includes an import
        getattr(scantrial, name)
    starting = min(_python("-c", "import torch") for _ in range(2))
    bare = min(_python("-c", "import typer") for _ in range(2))
    yield Result("--help", "importing typer", _python("-m", "scantrial", "--help"), bare, 0.3, "")
    for size, shape in SIZES.items():
        (folder / size).mkdir()
        with chdir(folder / size):
            _write_inputs(*shape)
            for number, (line, call) in enumerate(FEATURES.items()):
                words = shlex.split(line.replace("OUT", f"out-{number}"))
                command, api = _python("-m", "scantrial", *words), timed(call)[0]
                name = " ".join(takewhile(str.isalpha, words)) + " --dry-run" * ("--dry" in line)
                times, note = (command, api + starting), f"the API takes {api:.2f} s"
                yield Result(f"{name}, {size}", "the API and importing torch", *times, 0.7, note)
