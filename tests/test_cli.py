import json
import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import nibabel
import numpy as np
import pytest
from matplotlib.image import imread
from typer.testing import CliRunner

import scantrial
from benchmarks.fastmri_files import fft2, rss
from scantrial.cli import app


def test_help_loads_no_heavy_library():
    code = "import sys, scantrial.cli; print({'torch', 'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_describing_a_scan_or_a_protocol_loads_no_torch(tmp_path):
    image = tmp_path / "image.nii.gz"
    voxels = np.random.default_rng(0).random((16, 16, 4))
    nibabel.save(nibabel.Nifti1Image(voxels, np.diag([1, 1, 5, 1])), image)
    protocol = Path(__file__).parents[1] / "examples/protocols/flair-grappa.toml"
    code = (
        "import sys, scantrial; scantrial.status, scantrial.compare; "
        "print(scantrial.inspect(sys.argv[1]).slices, "
        "scantrial.protocol_card(sys.argv[2]).scan_time_s, 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, image, protocol], text=True)
    assert printed.split() == ["4", "180.0", "False"]


@pytest.mark.parametrize("command", [[], ["run"], ["quality"], ["quality", "score"]])
def test_help_shows_no_type_beside_a_flag(command):
    shown = CliRunner().invoke(app, [*command, "--help"]).output
    assert "--help" in shown and "bool" not in shown


def test_every_public_name_exists():
    assert {"run", "InputError", "Server"} < set(scantrial.__all__)
    assert all(getattr(scantrial, name) for name in scantrial.__all__)


def test_import_and_inspect(cli, manifest, tmp_path):
    shown = cli("import", manifest, "--out", tmp_path / "cohort").stdout
    assert "16 x 20" in shown and "007" not in shown
    found = json.loads(cli("inspect", tmp_path / "007.nii.gz", "--json").stdout)
    expected = {"format": "nifti", "slices": 4, "frames": 1, "coils": 1, "matrix": [16, 20]}
    assert expected.items() <= found.items()


def test_a_dry_run_writes_nothing(cli, study, cohort, tmp_path):
    shown = cli("run", study, "--cohort", cohort.folder, "--out", tmp_path / "run", "--dry-run")
    assert "6 fits on 32 patients" in shown.stdout
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", "absent"],
        ["compare", "absent", "--reference", "full"],
        ["predict", "absent", "scan.nii", "--out", "calls.csv"],
    ],
)
def test_a_mistake_ends_in_one_message(cli, tmp_path, arguments):
    failed = cli(*arguments, status=1, cwd=tmp_path)
    assert failed.stdout == "" and failed.stderr.startswith("Error: absent")


def test_the_demo_runs_offline_in_miniature(tmp_path, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("went online"))
    small = partial(scantrial.virtual_cohort, matrix=32, slices=4, diameter_mm=(20, 30))
    monkeypatch.setattr(import_module("scantrial.trial.demo"), "virtual_cohort", small)
    run = scantrial.demo(tmp_path, patients=12)
    assert list(run.results.arms) == [
        "clinical",
        "custom-36s",
        "stock-36s",
        "custom-20s",
        "stock-20s",
    ]
    assert "The patients are virtual" in run.report.read_text()


def test_recon_writes_each_kind_of_file_and_overwrites_none(cli, coil_images, tmp_path):
    images = coil_images(32, 28, coils=6, slices=2)
    np.save(tmp_path / "k.npy", fft2(images))
    arguments = ["recon", tmp_path / "k.npy", "--axes", "slice,coil,readout,phase", "--out"]
    cli(*arguments, tmp_path / "image.npy", "--method", "rss")
    np.testing.assert_allclose(np.load(tmp_path / "image.npy"), rss(images), atol=1e-4)
    assert "--force" in cli(*arguments, tmp_path / "image.npy", status=1).stderr
    cli(*arguments, tmp_path / "image.png", "--compress", 3, "--maps", tmp_path / "maps.npy")
    assert np.load(tmp_path / "maps.npy").shape == (2, 3, 32, 28)
    assert imread(tmp_path / "image.png").shape[:2] == (32, 56)
