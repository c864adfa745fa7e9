import queue
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import nibabel
import numpy as np
import pytest
import uvicorn

from scantrial.rating.answers import AnswerStore
from scantrial.rating.reader_study.key import UnblindingKey
from scantrial.rating.reader_study.preparation import prepare_rating


@pytest.fixture
def head(tmp_path, rng):
    """Write a disc 120 mm wide, with a dark dot that moves across it from the bottom slice up."""

    def write(name, matrix=(48, 48), pixel_mm=4, slices=4, shift_mm=0, gain=1, noise=0, down=False):
        x, y = np.meshgrid(
            *((np.arange(n) - (n - 1) / 2) * pixel_mm for n in matrix), indexing="ij"
        )
        x, y = x[..., None] - shift_mm, y[..., None]
        dots = 80 * ((np.arange(slices) + 0.5) / slices - 0.5)
        volume = (np.hypot(x, y) < 60) & (np.hypot(x - dots, y) > 10)
        volume = gain * np.abs(volume + noise * rng.standard_normal(volume.shape))
        affine = np.diag([pixel_mm, pixel_mm, 120 / slices * (-1 if down else 1), 1])
        volume = (volume[..., ::-1] if down else volume).astype(np.float32)
        nibabel.save(nibabel.Nifti1Image(volume, affine), tmp_path / name)
        return name

    return write


@pytest.fixture
def table(tmp_path):
    def write(*rows):
        path = tmp_path / "scans.csv"
        path.write_text("\n".join(["patient,arm,image", *map(",".join, rows)]), encoding="utf-8")
        return path

    return write


@pytest.fixture
def prepared(tmp_path, head, table):
    """Makes a study's folder. Later arms are noisier."""

    def make(patients=2, arms=("high-field", "low-field"), slices=2, context=1):
        files = [head(f"volume-{index}.nii", noise=0.05 * index) for index in range(len(arms))]
        pairs = list(zip(arms, files, strict=True))
        rows = [(f"case-{number}", *pair) for number in range(patients) for pair in pairs]
        options = {"out": tmp_path / "study", "slices": slices, "context": context}
        return prepare_rating(table(*rows), **options).folder

    return make


@pytest.fixture
def stored_study(tmp_path):
    """A copy of a study that release 0.3.0 wrote, which Dr. Chen has nearly finished."""
    return shutil.copytree(Path(__file__).parents[1] / "stored" / "reader-study", tmp_path / "old")


@pytest.fixture
def rate():
    """Answer for a rater. `answers` takes an item's origin, and gives values in order."""

    def record(folder, rater, answers):
        store = AnswerStore(folder)
        for item, origin in UnblindingKey.read(folder).origins.items():
            for question, value in zip(
                store.questionnaire.questions, answers(origin), strict=False
            ):
                store.record(rater, item, question.name, int(value))

    return record


@pytest.fixture
def serving(monkeypatch):
    """A function that serves, in a thread on a free port, and its address."""
    servers = []

    class Server(uvicorn.Server):
        def run(self, sockets):
            servers.append(self)
            super().run(sockets)

    monkeypatch.setattr(uvicorn, "Server", Server)

    @contextmanager
    def serve(function, *arguments, **options):
        urls = queue.Queue()
        options |= {"port": 0, "ready": urls.put}
        thread = threading.Thread(target=function, args=arguments, kwargs=options, daemon=True)
        thread.start()
        url = urls.get(timeout=60)
        try:
            yield url
        finally:
            servers.pop().should_exit = True
            thread.join()

    return serve


@pytest.fixture
def served():
    """`rate serve`, in a process of its own on a free port, and its address."""

    @contextmanager
    def serve(*arguments):
        with subprocess.Popen(
            [sys.executable, "-m", "scantrial", "rate", "serve", *arguments, "--port", "0"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # A test run in the background ignores Ctrl-C, and its children would too.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            try:
                line = process.stdout.readline()
                assert line.startswith("Open http://127.0.0.1:"), line
                yield process, line.split()[1]
            finally:
                process.kill()

    return serve
