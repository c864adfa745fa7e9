"""`python -m benchmarks.scale CHECK FOLDER`: checks too large for the tests. Each prints JSON.

`streaming` needs 42 GB in FOLDER, and leaves the cohort that `statistics` uses.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
import psutil
import torch

import scantrial
from benchmarks.fastmri_files import fft2, write_fastmri
from scantrial.learning.storing import store_tensors
from scantrial.trial.fit import fits_of
from scantrial.trial.plan import make_plan

SIZE, SLICES, PATIENTS = 320, 40, 1000
STREAMING = """
targets = ["lesion"]
reference = "full"
test_share = 0.04
validation_share = 0.04
reader = {{ backbone = "resnet-small", downsample = 4 }}
training = {{ epochs = {epochs} }}
arms.full.sampling = "full"
"""
SMALL = """
targets = ["lesion"]
reference = "full"
folds = 2
scanner = { snr = 30 }
reader = { backbone = "resnet-small" }
training = { epochs = 8, batch_size = 16 }
arms.full.sampling = "full"
arms.searched.sampling = { kind = "searched", rate = 0.25, candidates = 16 }
arms.learned = { sampling = { kind = "learned", rate = 0.25 }, scanner = "0.55T" }
"""


def command(*arguments, **options):
    words = [sys.executable, "-m", "scantrial", *map(str, arguments)]
    return psutil.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def measured(*arguments):
    """A command's seconds and memory, and when it said each of its lines, by the clock and CPU."""
    start, said, process = time.perf_counter(), {}, command(*arguments)

    def listen():
        for line in process.stderr:
            now = time.perf_counter() - start, sum(process.cpu_times()[:2])
            said[line.split("  ")[0].rpartition(": ")[2].strip()] = now

    with ThreadPoolExecutor() as pool:
        _, printed, together = pool.submit(listen), pool.submit(process.stdout.read), 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            time.sleep(0.1)
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children()]
                together = max(together, sum(own.memory_info().rss for own in family))
    assert ended[1] == 0, said
    figures = {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": ended[2].ru_utime + ended[2].ru_stime,
        "memory_gb": max(ended[2].ru_maxrss * 1024, together) / 1e9,
        "read_gb": ended[2].ru_inblock * 512 / 1e9,
    }
    return figures, said, printed.result()


def written(path, text):
    path.write_text(text)
    return path


def _write_scans(folder, patients):
    """NIfTI files of noisy discs, a fifth of their slices with a bright spot, and their labels."""
    rng, rows = np.random.default_rng(0), ["patient,slice,lesion"]
    disc = np.hypot(*np.meshgrid(*[np.linspace(-1, 1, SIZE)] * 2)) < 0.8
    bank = np.uint8(80 * disc + rng.integers(0, 40, (4 * SLICES, SIZE, SIZE)))
    folder.mkdir(parents=True)
    for patient in range(patients):
        volume, truth = bank[rng.integers(len(bank), size=SLICES)], rng.random(SLICES) < 0.2
        for index in np.flatnonzero(truth):
            row, column = rng.integers(80, 220, 2)
            volume[index, row : row + 20, column : column + 20] += np.uint8(rng.integers(2, 60))
        image = nibabel.Nifti1Image(volume.T, np.diag([0.5, 0.5, 3, 1]))
        nibabel.save(image, folder / f"p{patient}.nii")
        rows += [f"p{patient},{index},{int(own)}" for index, own in enumerate(truth)]
    return written(folder.with_suffix(".csv"), "\n".join(rows))


def streaming(folder):
    """One epoch of 40,000 slices beside ten of 4,000, at once, so that any load is on both."""
    found, sizes = {}, {"large": PATIENTS, "tenth": PATIENTS // 10}
    for name, patients in sizes.items():
        labels = _write_scans(folder / "scans", patients)
        importing = measured("import", folder / "scans", "--labels", labels, "--out", folder / name)
        found[name] = {"slices": patients * SLICES, "import": importing[0]}
        shutil.rmtree(folder / "scans")

    def train(name):
        epochs = PATIENTS // sizes[name]
        study = written(folder / f"{name}.toml", STREAMING.format(epochs=epochs))
        options = "--cohort", folder / name, "--out", folder / f"run-{name}"
        figures, said, _ = measured("run", study, *options)
        slices = epochs * SLICES * len(make_plan(study, folder / name).splits[0].train)
        clock, cpu = np.subtract(said["learning what is familiar"], said["training"]) / slices
        found[name] |= {"run": figures, "slices_per_s": 1 / clock, "slices_per_cpu_s": 1 / cpu}

    with ThreadPoolExecutor() as pool:
        list(pool.map(train, sizes))
    return found


def statistics(folder):
    """Five arms and five seeds on the large cohort. Their fits are one stored reader, with drawn
    scores, so all that `run` has left to do is the statistics, the report and the models."""
    text = STREAMING.format(epochs=1).replace("test_share = 0.04", "repeats = 5")
    for rate in (5, 8, 12, 25):
        text += f'arms.centre-{rate}.sampling = {{ kind = "centre", rate = {rate / 100} }}\n'
    study, cohort, out = (
        written(folder / "million.toml", text),
        folder / "large",
        folder / "million",
    )
    (real,) = fits_of(make_plan(folder / "large.toml", cohort), folder / "run-large")
    plan, rng = make_plan(study, cohort), np.random.default_rng(0)
    (out / ".scantrial-run").mkdir(parents=True, exist_ok=True)
    for fit in fits_of(plan, out):
        truth = np.concatenate([plan.truth[index] for index in fit.validation + fit.test])
        logits = torch.from_numpy(3 * truth - 2 + rng.standard_normal(truth.shape, np.float32))
        flags = {name: torch.ones(len(truth), dtype=torch.bool) for name in ("signal", "assessed")}
        store_tensors(fit.stages["score"].path, {"logits": logits} | flags)
        for kind in ("train", "familiar"):
            shutil.copy(real.stages[kind].path, fit.stages[kind].path)
    running = measured("run", study, "--cohort", cohort, "--out", out)[0]
    return {
        "predictions": len((out / "predictions.csv").read_text().splitlines()) - 1,
        "run": running,
        "compare": measured("compare", out / "predictions.csv", "--reference", "full")[0],
        "report_mb": (out / "report.html").stat().st_size / 1e6,
    }


def _small(folder):
    cohort = scantrial.virtual_cohort(
        folder / "small", patients=32, matrix=40, slices=8, diameter_mm=(20, 45)
    )
    return "run", written(folder / "small.toml", SMALL), "--cohort", cohort.folder, "--out"


def _files(run):
    kept = (path for path in run.rglob("*") if path.is_file() and path.name != "lock")
    return {str(path.relative_to(run)): path.read_bytes() for path in kept}


def kills(folder, times=20):
    """SIGKILL at random moments of the work, in turn and in processes, and of the report."""
    run, rng, moments = _small(folder), random.Random(0), []
    whole = measured(*run, folder / "whole", "--jobs", 1)[0]["seconds"]
    often = os.environ | {"SCANTRIAL_CHECKPOINT_S": "0.1"}
    # Each kill comes a random while after a random share of the work is done.
    for number, share in enumerate([*sorted(rng.random() for _ in range(times - 2)), 1, 1]):
        process = command(*run, out := folder / "killed", "--jobs", 1 + number % 2, env=often)
        started = time.time()
        while process.poll() is None and not _has_reached(out, started, share):
            time.sleep(0.02)
        time.sleep(rng.uniform(0, whole / 30))
        process.kill()
        assert process.wait() == -signal.SIGKILL, "it ended before it could be killed"
        checkpoints = len(list(out.glob("stages/[!.]*-checkpoint.*")))
        moments.append([round(scantrial.status(out).share_done, 2), checkpoints])
    measured(*run, out)
    expected, found = _files(folder / "whole"), _files(out)
    differing = sorted(name for name in expected | found if expected.get(name) != found.get(name))
    return {"shares_and_checkpoints": moments, "files": len(expected), "differing": differing}


def _has_reached(run, started, share):
    notes = [*run.glob("jobs/[!.]*.json")]
    if not any(note.stat().st_mtime > started for note in notes):
        return False
    status = scantrial.status(run)
    at_work = any(arm.doing for arm in status.arms.values()) or status.share_done == 1
    return at_work and status.share_done >= share


def estimate(folder, study, cohort, *options):
    """A dry run beside the run itself."""
    run = "run", study, "--cohort", cohort, "--out", folder / "estimated", *options
    dry, _, printed = measured(*run, "--dry-run", "--json")
    real = measured(*run)[0]
    real["disk_gb"] = sum(map(len, _files(folder / "estimated").values())) / 1e9
    shutil.rmtree(folder / "estimated")
    return {"estimate": json.loads(printed), "dry_run": dry, "run": real}


def knee(folder, patients=14, slices=6):
    """A few scans of the size of fastMRI's knees, and the knee study's dry run on them, with its
    work scaled to the paper's 41,679 slices."""
    rng, rows = np.random.default_rng(0), ["patient,slice,meniscus_tear,acl_sprain"]
    down, across = np.meshgrid(np.linspace(-2, 2, 640), np.linspace(-1, 1, 368), indexing="ij")
    turns = np.exp(2j * np.pi * np.arange(15) / 15)[:, None, None]
    coils = np.exp((down + 1j * across) * turns / 2) * (np.hypot(down, across) < 0.8)
    kspace = fft2(coils).astype(np.complex64)
    for patient in range(patients):
        noise = rng.standard_normal((slices, *kspace.shape, 2), np.float32).view(np.complex64)
        path = folder / "knees" / f"file{patient}.h5"
        write_fastmri(path, kspace + 0.05 * noise[..., 0], (320, 320), patient=f"p{patient}")
        rows += [f"file{patient},{index},{index % 2},{index % 3 // 2}" for index in range(slices)]
    labels = written(folder / "knees.csv", "\n".join(rows).replace("patient", "file", 1))
    importing = measured("import", folder / "knees", "--labels", labels, "--out", folder / "knee")[
        0
    ]
    return {"slices": patients * slices, "import": importing}


if __name__ == "__main__":
    checks = {own.__name__: own for own in (streaming, statistics, kills, estimate, knee)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rest", nargs=argparse.REMAINDER, help="for estimate: STUDY COHORT OPTIONS")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    print(json.dumps(checks[given.check](given.folder, *given.rest), indent=1))
