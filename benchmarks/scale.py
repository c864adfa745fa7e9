"""`python -m benchmarks.scale CHECK FOLDER`: checks too large for the tests. Each prints JSON.

`streaming` needs 42 GB in FOLDER, and leaves the cohort that `statistics` uses.
"""

import argparse
import contextlib
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import h5py
import nibabel
import numpy as np
import psutil
import torch
from scantrial.learning.storing import store_tensors
from scantrial.trial.reading import SEARCH_COST
from scantrial.trial.rehearsal import Rehearsal
from scantrial.trial.scoring import SCORE_COST

import scantrial
from benchmarks.fastmri_files import fft2, header_xml
from scantrial.device import threads
from scantrial.training.loop import weights_of
from scantrial.training.search import evaluations
from scantrial.trial.fit import Fit, fits_of
from scantrial.trial.plan import make_plan

SIZE, SLICES, PATIENTS = 320, 40, 1000
KNEE_SLICES = 41_679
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
    """Five arms and five seeds on the large cohort. Their fits are untrained readers with drawn
    scores, so all that `run` has left to do is the statistics, the report and the models."""
    text = STREAMING.format(epochs=1).replace("test_share = 0.04", "repeats = 5")
    for rate in (5, 8, 12, 25):
        text += f'arms.centre-{rate}.sampling = {{ kind = "centre", rate = {rate / 100} }}\n'
    study, cohort, out = (
        written(folder / "million.toml", text),
        folder / "large",
        folder / "million",
    )
    plan, rng = make_plan(study, cohort), np.random.default_rng(0)
    (out / ".scantrial-run").mkdir(parents=True, exist_ok=True)
    for fit in fits_of(plan, out):
        truth = np.concatenate([plan.truth[index] for index in fit.validation + fit.test])
        logits = torch.from_numpy(3 * truth - 2 + rng.standard_normal(truth.shape, np.float32))
        flags = {name: torch.ones(len(truth), dtype=torch.bool) for name in ("signal", "assessed")}
        stored = {"score": {"logits": logits} | flags, "train": weights_of(fit.reading.untrained())}
        for kind, stage in fit.stages.items():
            store_tensors(stage.path, stored.get(kind, {}))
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
        process = command(
            *run, out := folder / "killed", "--jobs", 2 if number % 4 == 3 else 1, env=often
        )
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
    """A dry run beside the run itself. The estimate takes CPU time for its clock, so that other
    work on the machine does not count. Set it beside the run's `cpu_seconds`."""
    run = "run", study, "--cohort", cohort, "--out", folder / "estimated", *options
    clock = "import time; time.perf_counter = time.process_time; import scantrial.__main__"
    by_cpu = [sys.executable, "-c", clock, *map(str, run), "--dry-run", "--json"]
    found = {"estimate": json.loads(subprocess.check_output(by_cpu))}
    real = measured(*run)[0]
    real["disk_gb"] = sum(map(len, _files(folder / "estimated").values())) / 1e9
    shutil.rmtree(folder / "estimated")
    return found | {"run": real}


def knee(folder, patients=10, slices=8):
    """Rehearse the knee study's arms on a few scans of the size of fastMRI's, and apply the paces
    to a plan with the paper's 1,167 scans and 41,679 slices. The clock is this process's CPU."""
    rng, rows = np.random.default_rng(0), ["file,slice,meniscus_tear,acl_sprain"]
    down, across = np.meshgrid(np.linspace(-2, 2, 640), np.linspace(-1, 1, 368), indexing="ij")
    turns = np.exp(2j * np.pi * np.arange(15) / 15)[:, None, None]
    kspace = fft2(np.exp((down + 1j * across) * turns / 2) * (np.hypot(down, across) < 0.8))
    for patient in range(patients):
        noise = rng.standard_normal((slices, *kspace.shape, 2), np.float32).view(np.complex64)
        noise = kspace.astype(np.complex64) + 0.05 * noise[..., 0]
        path = folder / "knees" / f"file{patient}.h5"
        path.parent.mkdir(exist_ok=True)
        with h5py.File(path, "w") as file:
            file["ismrmrd_header"], file["kspace"] = header_xml((640, 368, 1), (320, 320, 1)), noise
            file.attrs.update(patient_id=f"p{patient}", acquisition="CORPD_FBK")
        rows += [f"file{patient},{index},{index % 2},{index % 3 // 2}" for index in range(slices)]
    start, labels = time.process_time(), written(folder / "knees.csv", "\n".join(rows))
    cohort = scantrial.import_cohort(folder / "knees", folder / "knee", labels=labels)
    importing = (time.process_time() - start) / cohort.slices
    on_disk = sum(path.stat().st_size for path in cohort.folder.rglob("*.npy")) / cohort.slices
    study = scantrial.Study.read(Path(__file__).parents[1] / "examples" / "fastmri-knee.toml")
    # Batches of 8 spare the memory, and cost about as much for each slice.
    few = {"training": study.training.model_copy(update={"batch_size": 8}), "test_share": 0.3}
    plan = make_plan(study.model_copy(update=few), cohort)
    found = {"import_h": importing * KNEE_SLICES / 3600, "cohort_gb": on_disk * KNEE_SLICES / 1e9}
    with mock.patch("time.perf_counter", time.process_time), threads(1):
        rehearsal = Rehearsal(plan, folder / "rehearsal")
        for arm in study.arms:
            pace, fit = rehearsal.of(arm), Fit(plan, arm, 0, 0, folder)
            pixels, hours = fit.reading.pixels, dict.fromkeys(("train", "search", "score"), 0)
            for test in [1 / study.folds] * study.folds + [0]:
                validation = (1 - test) * study.validation_share
                train, validation, test = (
                    round(share * KNEE_SLICES)
                    for share in (1 - test - validation, validation, test)
                )
                work = {
                    "train": fit.arm.training.epochs * train,
                    "search": SEARCH_COST * evaluations(256, validation),
                    "score": SCORE_COST * (validation + test + 3200),  # with what is familiar
                }
                for kind in work.keys() & pace.paces.keys():
                    hours[kind] += pace.paces[kind].seconds(work[kind] * pixels, train) / 3600
            found[arm] = hours | {
                "training_ms_per_slice": 1000 * pace.paces["train"].work_s * pixels,
                "preparing_h": pace.preparing_s * KNEE_SLICES / 3600,
                "prepared_gb": pace.prepared_bytes * KNEE_SLICES / 1e9,
            }
    return found | {"memory_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6}


if __name__ == "__main__":
    checks = {own.__name__: own for own in (streaming, statistics, kills, estimate, knee)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rest", nargs=argparse.REMAINDER, help="for estimate: STUDY COHORT OPTIONS")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    print(json.dumps(checks[given.check](given.folder, *given.rest), indent=1))
