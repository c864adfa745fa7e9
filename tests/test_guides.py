"""Each guide is followed as it is written, but with few patients and almost no training."""

import re
import shlex
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

import scantrial
from scantrial.cli import app
from tests.data.dicom_exports import Stack, examination, write_seg, write_series
from tests.miniatures import FEW_PATIENTS, shrink_every_trial

ROOT = Path(__file__).parents[1]
# Each block, with the name that the sentence before it tells the reader to save it under.
BLOCK = re.compile(r"(?:Save (?:this|it) as `(.+?)`[^\n]*\n\n)?^```(\w+)\n(.*?)^```", re.S | re.M)
FLAIR = {
    "SeriesDescription": "t2_flair_tra",
    "ScanningSequence": ["SE", "IR"],
    "RepetitionTime": 9000,
    "EchoTime": 100,
    "InversionTime": 2460,
    "EchoTrainLength": 8,
    "MagneticFieldStrength": 3,
}


@pytest.fixture(autouse=True)
def in_miniature(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shrink_every_trial(monkeypatch)


def follow(guide):
    """Do all that a guide says, and return what its commands printed."""
    printed = ""
    with ExitStack() as servers:
        for name, language, text in BLOCK.findall((ROOT / "docs/guides" / guide).read_text()):
            if name:
                Path(name).write_text(text)
            elif language == "python":
                exec(text, {})
            for _, *words in map(shlex.split, text.splitlines() if language == "sh" else []):
                if words[0] == "serve":  # It stays up, on a free port.
                    server = servers.enter_context(scantrial.Server(*words[1:], port=0))
                    send = partial(scantrial.send, port=server.port)
                    servers.enter_context(mock.patch.object(scantrial, "send", send))
                else:
                    printed += run_command(words)
    return printed


def run_command(words):
    """So small a trial has no winner to hand over, and the commands that ask for one say so."""
    invoke = partial(CliRunner().invoke, app, catch_exceptions=False)
    try:
        done = invoke(words)
    except scantrial.InputError as error:
        assert "that is non-inferior and quicker" in str(error)
        done = invoke([words[0], f"{words[1]}/models/stock-60s", *words[2:]])
    assert done.exit_code == 0, done.output
    return done.output


def write_pacs_export(rng):
    stack = Stack.of((7, 32, 32), (12, 6, 6))
    for number in range(1, 9):
        folder, centre = Path(f"pacs-export/patient{number}"), rng.uniform(-20, 20, 3)
        tags = examination(f"{number:07d}") | FLAIR
        images = write_series(folder / "flair", stack, stack.head(centre, rng), **tags)
        write_seg(folder / "seg.dcm", images, {"tumour": stack.ball(centre)})


def test_a_hospital_shortens_its_protocol(rng):
    write_pacs_export(rng)
    assert follow("shorten.md").count("Scan time") == 3
    assert "stock-60s" in scantrial.Run("runs/mine").results.arms
    assert "[ADC]" in Path("shortest.seq").read_text()


def test_a_researcher_tests_their_own_model():
    header = r"lesion sensitivity at 1 false positive per scan \(95% interval\) .* margin 0\.1\n"
    assert re.search(header, follow("own-model.md"))
    results = scantrial.Run("runs/own").results
    assert results.nothing_fitted and results.arms["full"]["lesion"].auc > 0.8
    assert len(list(Path("images/images").glob("*/*.nii.gz"))) == 3 * FEW_PATIENTS["patients"]


def test_a_builder_sweeps_the_field():
    assert "0.2 T" in follow("low-field.md")


def test_a_paper_is_reproduced():
    Path("examples").symlink_to(ROOT / "examples")
    assert "PSNR" in follow("reproduce.md") and "[ADC]" in Path("learned.seq").read_text()


def test_a_scan_is_answered_beside_the_scanner():
    follow("beside-the-scanner.md")
    assert Path("summary.png").read_bytes().startswith(b"\x89PNG")
