"""`python -m benchmarks.scale CHECK FOLDER` runs a check that is too large for the tests.

Each prints JSON. `streaming` needs 42 GB in FOLDER, and leaves the cohort that `statistics` uses.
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
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import h5py
import nibabel
import numpy as np
import psutil
import torch

import scantrial
from benchmarks.fastmri_files import fft2, header_xml
from benchmarks.files import KNEE_IMAGE, KNEE_KSPACE, complex_noise
from scantrial.device import thread_limit
from scantrial.models.targets.base import LabelledReading, ScanReading
from scantrial.trial.dry_run import _time_arm
from scantrial.trial.fit import plan_fit, plan_fits
from scantrial.trial.plan import make_plan
from scantrial.trial.status import JOBS, PRIVATE, STAGES
from scantrial.trial.step import StepContext

MATRIX, SLICES, PATIENTS, SLICE_MM = 320, 40, 1000, 3
KNEE_SLICES = 41_679  # in the triage paper's 1,167 scans
STREAMING_STUDY = """
targets = ["lesion"]
reference = "full"
test_share = 0.04
validation_share = 0.04
reader = {{ backbone = "resnet-small", downsample = 4 }}
training = {{ epochs = {epochs} }}
arms.full.sampling = "full"
"""
KILLED_STUDY = """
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


class CommandRecord(NamedTuple):
    """What a finished command cost.

    Attributes:
        usage: its seconds by the clock and of CPU, its peak memory, and what it read from disk.
        activity_starts: by the activity that a progress line names, those two times at its start.
    """

    usage: dict[str, float]
    activity_starts: dict[str, tuple[float, float]]


def _start_command(*arguments, **options):
    words = [sys.executable, "-m", "scantrial", *map(str, arguments)]
    return psutil.Popen(words, stdout=subprocess.DEVNULL, text=True, **options)


def _run_command(*arguments):
    start, lines, activity_starts, peak_bytes = time.perf_counter(), [], {}, 0
    process = _start_command(*arguments, stderr=subprocess.PIPE)

    def read_progress():
        for line in process.stderr:
            lines.append(line)
            activity = line.split("  ")[0].rpartition(": ")[2].strip()
            with contextlib.suppress(psutil.NoSuchProcess):
                cpu_s = sum(process.cpu_times()[:4])  # with its finished loader workers
                activity_starts[activity] = time.perf_counter() - start, cpu_s

    with ThreadPoolExecutor() as pool:
        pool.submit(read_progress)
        while not (ending := os.wait4(process.pid, os.WNOHANG))[0]:
            time.sleep(0.1)
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children()]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in family))
    _, exit_status, resources = ending
    assert exit_status == 0, "".join(lines)
    usage = {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": resources.ru_utime + resources.ru_stime,
        "memory_gb": max(resources.ru_maxrss * 1024, peak_bytes) / 1e9,
        "read_gb": resources.ru_inblock * 512 / 1e9,
    }
    return CommandRecord(usage, activity_starts)


def _write_text(path, text):
    path.write_text(text)
    return path


def _draw_anatomy(rng, slices, shape):
    """Return (slices, *shape): an ellipse with a random smooth texture between 0.7 and 1.

    Each patient needs an anatomy of their own, because an import refuses copies of one scan.
    """
    coarse = torch.from_numpy(rng.uniform(0.7, 1, (1, slices, 24, 24)).astype(np.float32))
    texture = torch.nn.functional.interpolate(coarse, shape, mode="bilinear")[0].numpy()
    y, x = np.meshgrid(*(np.linspace(-1, 1, length) for length in shape), indexing="ij")
    return np.where(np.hypot(y, x) < 0.8, texture, 0)


def _write_scans(folder, patients):
    """Write noisy NIfTI scans with a bright spot in a fifth of the slices. Return their labels."""
    rng, rows, side = np.random.default_rng(0), ["patient,slice,lesion"], MATRIX // 16
    folder.mkdir(parents=True)
    for patient in range(patients):
        volume = np.uint8(100 * _draw_anatomy(rng, SLICES, (MATRIX, MATRIX)))
        volume += rng.integers(0, 40, volume.shape, np.uint8)
        has_lesion = rng.random(SLICES) < 0.2
        for index in np.flatnonzero(has_lesion):
            row, column = rng.integers(MATRIX // 4, 3 * MATRIX // 4 - side, 2)
            volume[index, row : row + side, column : column + side] += np.uint8(rng.integers(2, 60))
        image = nibabel.Nifti1Image(volume.T, np.diag([0.5, 0.5, SLICE_MM, 1]))
        nibabel.save(image, folder / f"p{patient}.nii")
        rows += [f"p{patient},{index},{int(label)}" for index, label in enumerate(has_lesion)]
    return _write_text(folder.with_suffix(".csv"), "\n".join(rows))


def streaming(folder):
    """Train one epoch of 40,000 slices and ten of 4,000 at once, so that any load is on both."""
    figures, sizes, scans = {}, {"large": PATIENTS, "tenth": PATIENTS // 10}, folder / "scans"
    for name, patients in sizes.items():
        labels = _write_scans(scans, patients)
        record = _run_command("import", scans, "--labels", labels, "--out", folder / name)
        figures[name] = {"slices": patients * SLICES, "import": record.usage}
        shutil.rmtree(scans)

    def train(name):
        epochs, cohort, out = PATIENTS // sizes[name], folder / name, folder / f"run-{name}"
        study = _write_text(folder / f"{name}.toml", STREAMING_STUDY.format(epochs=epochs))
        usage, starts = _run_command("run", study, "--cohort", cohort, "--out", out, "--jobs", 1)
        slices = epochs * SLICES * len(make_plan(study, cohort).splits[0].train)
        by_clock, by_cpu = slices / np.subtract(starts["calibrating"], starts["training"])
        figures[name] |= {"run": usage, "slices_per_s": by_clock, "slices_per_cpu_s": by_cpu}

    with ThreadPoolExecutor() as pool:
        list(pool.map(train, sizes))
    return figures


def statistics(folder):
    """Time the end of a run of five arms, five folds and five seeds on the large cohort.

    Every step's result is stored beforehand, as an untrained model or as random scores. All that
    `run` has left to do is to plan, and to write the statistics, the report and the models.
    """
    text = STREAMING_STUDY.format(epochs=1).replace("test_share = 0.04", "repeats = 5")
    for percent in (5, 8, 12, 25):
        text += f'arms.centre-{percent}.sampling = {{ kind = "centre", rate = {percent / 100} }}\n'
    study = _write_text(folder / "million.toml", text)
    cohort, out = folder / "large", folder / "million"
    _store_random_fits(make_plan(study, cohort), out)
    running = _run_command("run", study, "--cohort", cohort, "--out", out)
    comparing = _run_command("compare", out / "predictions.csv", "--reference", "full")
    return {
        "predictions": len((out / "predictions.csv").read_text().splitlines()) - 1,
        "run": running.usage,
        "compare": comparing.usage,
        "report_mb": (out / "report.html").stat().st_size / 1e6,
    }


def _store_random_fits(plan, out):
    rng, cache = np.random.default_rng(0), out / STAGES

    def draw_reading(model, scans, index, test):
        labels = test.labels[index]
        logits = 3 * labels - 2 + rng.standard_normal(labels.shape, np.float32)
        every_slice = np.ones(len(labels), bool)
        reading = ScanReading(logits, every_slice, SLICE_MM, is_assessable=every_slice)
        return LabelledReading(reading, test.cohort.members[index], labels)

    (out / PRIVATE).mkdir(parents=True, exist_ok=True)
    with mock.patch("scantrial.trial.steps.evaluate.read_test_scan", draw_reading):
        for fit in plan_fits(plan):
            model = scantrial.Model(fit.card)
            for step in fit.steps:
                result = step.compute(StepContext(cache)) if step is fit.evaluation else model
                step.store(result, cache)


def _read_files(run):
    paths = (path for path in run.rglob("*") if path.is_file() and path.name != "lock")
    return {str(path.relative_to(run)): path.read_bytes() for path in paths}


def kills(folder, times=20):
    """Kill a run at random moments, and compare the files that it ends with to an unbroken run's.

    Every fourth attempt has two processes. The last two kills fall while the report is written.
    """
    cohort = scantrial.virtual_cohort(
        folder / "small", patients=32, matrix=40, slices=8, diameter_mm=(20, 45)
    )
    run = "run", _write_text(folder / "small.toml", KILLED_STUDY), "--cohort", cohort.folder
    unbroken, killed, rng, moments = folder / "whole", folder / "killed", random.Random(0), []
    unbroken_s = _run_command(*run, "--out", unbroken, "--jobs", 1).usage["seconds"]
    options = {"env": os.environ | {"SCANTRIAL_CHECKPOINT_S": "0.1"}, "stderr": subprocess.DEVNULL}
    # Each kill comes a random while after a random fraction of the work is done.
    for number, fraction in enumerate([*sorted(rng.random() for _ in range(times - 2)), 1, 1]):
        jobs, started = 2 if number % 4 == 3 else 1, time.time()
        process = _start_command(*run, "--out", killed, "--jobs", jobs, **options)
        while process.poll() is None and not _has_reached(killed, started, fraction):
            time.sleep(0.02)
        time.sleep(rng.uniform(0, unbroken_s / 30))
        assert process.poll() is None, "The run ended before it could be killed."
        process.send_signal(signal.SIGKILL)
        process.wait()
        checkpoints = len(list(killed.glob(f"{STAGES}/[!.]*-checkpoint.*")))
        moments.append([round(scantrial.status(killed).share_done, 2), checkpoints])
    _run_command(*run, "--out", killed)
    expected, actual = _read_files(unbroken), _read_files(killed)
    differing = sorted(name for name in expected | actual if expected.get(name) != actual.get(name))
    return {"shares_and_checkpoints": moments, "files": len(expected), "differing": differing}


def _has_reached(run, started, fraction):
    """Return whether the attempt that began at `started` is at work, with this fraction done."""
    if not any(note.stat().st_mtime > started for note in run.glob(f"{JOBS}/[!.]*.json")):
        return False
    status = scantrial.status(run)
    is_working = any(arm.doing for arm in status.arms.values()) or status.share_done == 1
    return is_working and status.share_done >= fraction


def estimate(folder, study, cohort, *options):
    """Set a dry run beside the run itself.

    The dry run takes CPU time for its clock, so that other work on the machine does not count.
    Compare its `seconds` with the run's `cpu_seconds`.
    """
    out = folder / "estimated"
    run = "run", study, "--cohort", cohort, "--out", out, *options
    script = "import time; time.perf_counter = time.process_time; import scantrial.__main__"
    command = [sys.executable, "-c", script, *map(str, run), "--dry-run", "--json"]
    estimated = json.loads(subprocess.check_output(command))
    usage = _run_command(*run).usage
    usage["disk_gb"] = sum(map(len, _read_files(out).values())) / 1e9
    shutil.rmtree(out)
    return {"estimate": estimated, "run": usage}


def _write_knees(folder, patients, slices):
    """Write scans in the layout and size of fastMRI's knees, and return their labels' file."""
    rng, rows = np.random.default_rng(0), ["file,slice,meniscus_tear,acl_sprain"]
    coils, readout, lines = KNEE_KSPACE
    y, x = np.meshgrid(np.linspace(-2, 2, readout), np.linspace(-1, 1, lines), indexing="ij")
    directions = np.exp(2j * np.pi * np.arange(coils) / coils)[:, None, None]
    maps = np.exp((y + 1j * x) * directions / 2).astype(np.complex64)
    margins = [(0, 0), (readout // 4, readout // 4), (0, 0)]  # The readout is oversampled twice.
    folder.mkdir()
    for patient in range(patients):
        images = np.pad(_draw_anatomy(rng, slices, (readout // 2, lines)), margins)
        kspace = fft2(images[:, None] * maps) + 0.05 * complex_noise(rng, slices, *KNEE_KSPACE)
        with h5py.File(folder / f"file{patient}.h5", "w") as file:
            file["ismrmrd_header"] = header_xml((readout, lines, 1), (*KNEE_IMAGE, 1))
            file["kspace"] = kspace
            file.attrs.update(patient_id=f"p{patient}", acquisition="CORPD_FBK")
        rows += [f"file{patient},{index},{index % 2},{index % 3 // 2}" for index in range(slices)]
    return _write_text(folder.with_suffix(".csv"), "\n".join(rows))


def _at_knee_size(plan, test_fraction):
    """Return a plan whose first fit has as many slices as the paper's. It cannot be run."""
    split, labels = plan.splits[0], list(plan.labels)
    validation_fraction = (1 - test_fraction) * plan.study.validation_share
    for patients, fraction in (
        (split.train, 1 - test_fraction - validation_fraction),
        (split.validation, validation_fraction),
        (split.test, test_fraction),
    ):
        members = plan.members(patients)
        slices = round(fraction * KNEE_SLICES / len(members))
        for index in members:
            labels[index] = np.resize(labels[index], (slices, len(plan.targets)))
    return replace(plan, labels=labels, _subsets={})


def knee(folder, patients=10, slices=8):
    """Project the knee study's cost in CPU hours, from a few scans of the size of fastMRI's.

    Each step is timed as a dry run times it, and its work is counted for the paper's 41,679 slices.
    """
    labels = _write_knees(folder / "knees", patients, slices)
    start = time.process_time()
    cohort = scantrial.import_cohort(folder / "knees", folder / "knee", labels=labels)
    import_s, growth = time.process_time() - start, KNEE_SLICES / cohort.slices
    cohort_bytes = sum(path.stat().st_size for path in cohort.folder.rglob("*.npy"))
    figures = {"import_h": growth * import_s / 3600, "cohort_gb": growth * cohort_bytes / 1e9}
    study = scantrial.Study.read(Path(__file__).parents[1] / "examples" / "fastmri-knee.toml")
    # Batches of 8 spare the memory, and cost about as much for each slice.
    training = study.training.model_copy(update={"batch_size": 8})
    plan = make_plan(study.model_copy(update={"training": training}), cohort)
    fold, last_fit = _at_knee_size(plan, 1 / study.folds), _at_knee_size(plan, 0)
    for arm in study.arms:
        with mock.patch("time.perf_counter", time.process_time), thread_limit(1):
            timing = _time_arm(plan, arm, folder)
        hours = Counter()
        for sized_plan, fits in ((fold, study.folds), (last_fit, 1)):
            # The last fit may lack the last step, which is the test.
            for step, pace in zip(plan_fit(sized_plan, arm).steps, timing.steps, strict=False):
                seconds = pace.setup_s + pace.seconds_per_work * step.work
                hours[step.activity] += fits * seconds / 3600
        pixels = np.prod(plan.arms[arm].cards[0].protocol.matrix)
        figures[arm] = {
            "hours": hours,
            "training_ms_per_slice": 1000 * timing.steps[0].seconds_per_work * pixels,
            "preparing_h": timing.preparation_s * KNEE_SLICES / 3600,
            "prepared_gb": timing.prepared_bytes * KNEE_SLICES / 1e9,
        }
    return figures | {"memory_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6}


if __name__ == "__main__":
    checks = {check.__name__: check for check in (streaming, statistics, kills, estimate, knee)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rest", nargs=argparse.REMAINDER, help="for estimate: STUDY COHORT OPTIONS")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(json.dumps(checks[arguments.check](arguments.folder, *arguments.rest), indent=1))
