import errno
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from safetensors.torch import load_file

import scantrial
from scantrial import ArmsFailed, InputError
from scantrial.base.files import lock_output_folder
from scantrial.data.store import StoredScan, open_scan, store_scan
from scantrial.models.readers import custom
from scantrial.training import loop
from scantrial.trial import resources
from scantrial.trial.executor import longest_chain_first, pending_steps
from scantrial.trial.fit import plan_fit, plan_fits
from scantrial.trial.job import Job
from scantrial.trial.plan import make_plan
from scantrial.trial.resources import Resources
from scantrial.trial.runners import ProcessRunner
from scantrial.trial.slurm import SlurmRunner
from scantrial.trial.status import JOBS

STUDY = """
targets = ["lesion"]
reference = "full"
test_share = 0.4
reader = { backbone = "resnet-small" }
training = { epochs = 3, batch_size = 16 }
[arms.full]
sampling = "full"
[arms.searched]
sampling = { kind = "searched", rate = 0.25, candidates = 6 }
[arms.later]
sampling = { kind = "centre", rate = 0.25 }
start_from = "searched"
"""
# Every process of a run imports this. It stops a training after three checkpoints, while told to.
HOLD = """
import itertools, os, pathlib, time
writes, hold = itertools.count(), pathlib.Path(__file__).with_name("hold")
def fsync(_):
    if next(writes) == 3 and hold.exists():
        hold.with_name(f"held-{os.getpid()}").touch()
        while hold.exists():
            time.sleep(0.05)
os.fsync = fsync
"""
on_slurm = pytest.mark.skipif(
    not os.environ.get("SCANTRIAL_TEST_SLURM"), reason="needs the Slurm that .ci/slurm starts"
)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("study") / "study.toml"
    path.write_text(STUDY)
    return path


@pytest.fixture(scope="module")
def in_turn(small, cohort, tmp_path_factory):
    return scantrial.run(small, cohort, tmp_path_factory.mktemp("run"), jobs=1)


@pytest.fixture
def lacking(in_turn, small, cohort, tmp_path):
    """A copy of the run, as if it had been stopped before it began on these arms."""

    def make(*arms):
        folder = tmp_path / "run"
        shutil.copytree(in_turn.folder / "stages", folder / "stages")
        (folder / ".scantrial-run").mkdir()
        for step, fit in pending_steps(plan_fits(make_plan(small, cohort)), tmp_path).items():
            if fit.name in arms:
                shutil.rmtree(folder / "stages" / step.key)
        return folder

    return make


def names(folder):
    return {path.name for path in folder.iterdir()}


def assert_same(folder, run):
    files = ["predictions.csv", "results.json", "models/later/model.safetensors"]
    assert [(folder / f).read_bytes() for f in files] == [
        (run.folder / f).read_bytes() for f in files
    ]
    assert names(folder / "stages") == names(run.folder / "stages")
    assert scantrial.status(folder).state == "finished"


def until(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


@pytest.fixture
def midway(small, cohort, tmp_path):
    """Start the command, and wait until so many `jobs` are held midway. It is killed at the end."""
    site = tmp_path / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(HOLD)
    path = os.pathsep.join([str(site), *sys.path])
    environment = os.environ | {"SCANTRIAL_CHECKPOINT_S": "0", "PYTHONPATH": path}

    @contextmanager
    def start(folder, *options, jobs=1):
        (site / "hold").touch()
        command = [sys.executable, "-m", "scantrial", "run", small, "--cohort", cohort.folder]
        with subprocess.Popen([*command, "--out", folder, *options], env=environment) as process:
            try:
                until(lambda: len(list(site.glob("held-*"))) >= jobs or process.poll())
                yield process
            finally:
                process.kill()

    start.release = lambda: (site / "hold").unlink(missing_ok=True)
    yield start
    start.release()


def checkpoints(folder):
    return list(folder.glob("stages/[!.]*-checkpoint.safetensors"))


def test_arms_share_steps_and_the_longest_chain_starts_first(small, cohort, tmp_path):
    pending = pending_steps(plan_fits(make_plan(small, cohort)), tmp_path)
    titles = {step.key: (fit.name, step.activity) for step, fit in pending.items()}
    trainings = {titles[step.key][0]: step for step in pending if step.activity == "training"}
    assert len(pending) == 3 * 3 + 1
    assert [titles[step.key] for step in trainings["later"].inputs] == [
        ("searched", "searching masks")
    ]
    assert longest_chain_first(list(pending))[0] is trainings["searched"]


def test_processes_end_with_a_killed_run_and_resume_to_the_same_bytes(
    small, cohort, in_turn, midway, cli, tmp_path
):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    with midway(folder := tmp_path / "run", "--jobs", "2", jobs=2) as command:
        assert "searched, fold 0: training" in cli("status", folder).stdout
        for held in list(tmp_path.glob("site/held-*")):  # Each worker's successor is held in turn.
            psutil.Process(int(held.name.removeprefix("held-"))).kill()
        until(lambda: len(list(tmp_path.glob("site/held-*"))) == 4)
        children = psutil.Process(command.pid).children()
    assert len(children) >= 2 and until(lambda: all(map(gone, children)))
    found = json.loads(cli("status", folder, "--json").stdout)
    assert found["state"] == "stopped" and found["arms"]["later"]["state"] == "waiting"
    assert [int(load_file(path)["/step"]) for path in checkpoints(folder)] == [6, 6]
    assert_same(scantrial.run(small, cohort, folder, jobs=2).folder, in_turn)


def test_a_network_that_the_program_registered_reaches_other_processes(
    cohort, tmp_path, monkeypatch
):
    class Mine(torch.nn.Conv2d):
        def forward(self, images):
            return super().forward(images).amax(dim=(2, 3))

    monkeypatch.setattr(custom, "_REGISTERED", {"mine": lambda *sizes: Mine(*sizes, 3)})
    arm = {"sampling": "full", "reader": {"kind": "custom", "network": "mine"}}
    tables = {"test_share": 0.4, "training": {"epochs": 1}, "arms": {"a": arm}}
    plan = make_plan(scantrial.Study(targets=["lesion"], reference="a", **tables), cohort)
    (tmp_path / JOBS).mkdir(parents=True)
    step = plan_fit(plan, "a").steps[0]
    with closing(ProcessRunner(1)) as runner:
        runner.start(Job(step, "a", tmp_path, Resources(), custom.registered_networks()))
        until(runner.wait)
    assert step.is_stored(tmp_path / "stages")


def failing(monkeypatch, error, arm, times=np.inf):
    """That arm's training raises. The list has an item for each try."""
    real, tries = Job._compute, []

    def compute(job, report):
        if job.title.startswith(f"{arm},") and len(tries) < times:
            tries.append(error)
            raise error
        return real(job, report)

    monkeypatch.setattr(Job, "_compute", compute)
    return tries


def test_a_failed_arm_leaves_the_others_and_a_report_that_says_so(
    small, cohort, in_turn, lacking, monkeypatch
):
    folder = lacking("searched", "later")
    tries = failing(monkeypatch, RuntimeError("out of <memory>"), "searched")
    with pytest.raises(ArmsFailed, match="searched, later failed") as raised:
        scantrial.run(small, cohort, folder)
    run = raised.value.run
    assert len(tries) == 3 and list(run.results.failed) == ["searched", "later"]
    assert run.results.arms == {"full": in_turn.results.arms["full"]}
    page = run.report.read_text()
    assert "2 arms failed" in page and "out of &lt;memory&gt;" in page
    assert "Traceback" in next(folder.glob(".scantrial-run/jobs/*.log")).read_text()
    status = scantrial.status(folder)
    assert status.state == "failed"
    assert [arm.state for arm in status.arms.values()] == ["done", "failed", "failed"]
    monkeypatch.undo()
    failing(monkeypatch, RuntimeError("a passing fault"), "later", times=2)
    assert_same(scantrial.run(small, cohort, folder).folder, in_turn)


def test_without_its_reference_a_run_gives_no_answer(small, cohort, in_turn, lacking, monkeypatch):
    folder, tries = lacking("full"), failing(monkeypatch, InputError("It diverged."), "full")
    with pytest.raises(ArmsFailed, match="It diverged") as raised:
        scantrial.run(small, cohort, folder)
    results = raised.value.run.results
    assert len(tries) == 1 and results.answer.startswith("No answer: the reference, full, failed")
    assert results.arms["later"]["lesion"].auc == in_turn.results.arms["later"]["lesion"].auc
    monkeypatch.undo()
    assert_same(scantrial.run(small, cohort, folder).folder, in_turn)


def test_a_full_disk_is_said_plainly_and_the_run_resumes(
    small, cohort, in_turn, lacking, monkeypatch
):
    folder, writes = lacking("later"), iter(range(3))

    def fsync(_):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(loop, "CHECKPOINT_EVERY_S", 0)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(InputError, match=r"is full\. Free some space"):
        scantrial.run(small, cohort, folder)
    assert len(checkpoints(folder)) == 1 and not (folder / "results.json").exists()
    assert scantrial.status(folder).state == "stopped"
    monkeypatch.undo()
    cut = max(folder.glob("stages/" + "?" * 24 + "/*"), key=lambda path: path.stat().st_size)
    cut.write_bytes(cut.read_bytes()[:-9])  # as a careless copy to another disk might leave it
    assert_same(scantrial.run(small, cohort, folder).folder, in_turn)


def test_a_second_run_is_refused_and_two_jobs_may_store_one_scan(small, cohort, tmp_path):
    with (
        lock_output_folder(tmp_path, "run", False),
        pytest.raises(InputError, match="Another scantrial"),
    ):
        scantrial.run(small, cohort, tmp_path)
    scan, folder = cohort.scan(0), tmp_path / "scans" / "one"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: store_scan(folder, scan, None), range(16)))
    assert names(folder.parent) == {"one"}
    np.testing.assert_array_equal(open_scan(folder, StoredScan.read(folder)).kspace, scan.kspace)


@pytest.mark.skipif(len(resources.visible_gpus()) == 1, reason="needs no GPU, or two")
def test_a_fit_on_two_devices_predicts_as_on_one(small, cohort, in_turn, lacking, capfd):
    run = scantrial.run(small, cohort, lacking("later"), devices=2)
    assert "find_unused_parameters" not in capfd.readouterr().err
    shared, alone = (pd.read_csv(own.predictions)["score"] for own in (run, in_turn))
    assert 0 < (shared - alone).abs().mean() < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"jobs": 0}, "jobs is 0"),
        ({"devices": 3}, "cannot share a batch_size of 16|GPUs are visible"),
        ({"slurm": {"comment": "a\nrm x"}}, "no option of sbatch"),
        ({"slurm": {"--job_name": "x"}}, "sets sbatch's job-name itself"),
    ],
)
def test_impossible_resources_are_refused_before_any_work(
    options, message, small, cohort, tmp_path
):
    with pytest.raises(InputError, match=message):
        scantrial.run(small, cohort, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_each_job_gets_gpus_of_its_own(monkeypatch):
    monkeypatch.setattr(resources, "visible_gpus", lambda: ["4", "5", "6", "7"])
    given = [Resources(devices=2).variables(slot)["CUDA_VISIBLE_DEVICES"] for slot in range(3)]
    assert given == ["4,5", "6,7", "4,5"]


@on_slurm
def test_slurm_gives_the_same_bytes_though_a_job_is_cancelled_and_the_command_killed(
    small, cohort, in_turn, lacking, midway, monkeypatch
):
    def queue():
        command = ["squeue", "--noheader", "--states=all", "--format=%i %T %j"]
        rows = map(str.split, subprocess.check_output(command, text=True).splitlines())
        return {number: state for number, state, name in rows if name.startswith("scantrial-")}

    folder, earlier = lacking("later"), queue()
    with midway(folder, "--slurm"):
        (cancelled,) = queue().keys() - earlier
        subprocess.run(["scancel", cancelled], check=True)
        (second,) = until(lambda: queue().keys() - earlier - {cancelled})
        until(lambda: list(folder.glob(f".scantrial-run/jobs/slurm/{second}_submitted.pkl")))
    start = SlurmRunner.start  # the second job is held until the next command has met it
    monkeypatch.setattr(
        SlurmRunner, "start", lambda *arguments: (start(*arguments), midway.release())
    )
    assert_same(scantrial.run(small, cohort, folder, slurm=True).folder, in_turn)
    ended = {number: state for number, state in queue().items() if number not in earlier}
    assert (ended.pop(cancelled), ended.pop(second)) == ("CANCELLED", "COMPLETED")
    assert list(ended.values()) == ["COMPLETED"] * 2  # The training was taken over, not redone.


@on_slurm
def test_a_job_that_slurm_refuses_is_a_plain_error(small, cohort, tmp_path):
    with pytest.raises(InputError, match=r"(?s)Slurm refused.*nvalid partition"):
        scantrial.run(small, cohort, tmp_path, slurm={"partition": "nowhere"})
