import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import settings

import scantrial
from scantrial.report import page as report_page
from scantrial.report import paper_files
from scantrial.trial.step import StepContext

# Tests compare numbers, which must not depend on whether the hardware has bfloat16. The variable
# reaches the processes that tests start, too.
os.environ["SCANTRIAL_FLOAT32"] = "1"

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

ROOT = Path(__file__).parents[1]
RENDERS_FIGURES = {"report", "test_cli.py", "test_guides.py", "test_jobs.py"}
STUDY = """
title = "A <b>small</b> trial"
targets = ["lesion"]
reference = "full"
margin = 0.05
folds = 2

[reader]
backbone = "resnet-small"

[training]
epochs = 10
batch_size = 16
learning_rate = 0.005

[arms.full]
sampling = "full"

[arms.searched-25]
sampling = { kind = "searched", rate = 0.25, candidates = 8 }
reader = "kspace-net"
"""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="module", autouse=True)
def blank_figures(request):
    """Build a report's figures but do not render them, which is half of a small run's time."""
    path = request.path.relative_to(ROOT / "tests")
    with pytest.MonkeyPatch.context() as patch:
        if not RENDERS_FIGURES & {path.parts[0], path.name}:
            patch.setattr(paper_files, "encode_figure", lambda *_: b"<svg/>")
        yield


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the public data in ../shared/data, which is not part of the project")
    return folder


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    return scantrial.virtual_cohort(
        tmp_path_factory.mktemp("cohort"),
        patients=32,
        matrix=40,
        slices=8,
        diameter_mm=(20, 45),
        contrast=(1.0, 1.6),
    )


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    path = tmp_path_factory.mktemp("study") / "study.toml"
    path.write_text(STUDY)
    return path


@pytest.fixture(scope="session")
def finished(study, cohort, tmp_path_factory):
    """A run that tests read but do not change."""
    with mock.patch.object(paper_files, "encode_figure", report_page.encode_figure):
        return scantrial.run(study, cohort, tmp_path_factory.mktemp("run"))


@pytest.fixture
def edited_study(tmp_path):
    """The study with some of its text replaced, and more added."""

    def edit(*pairs, extra=""):
        text = STUDY
        for old, new in pairs:
            assert old in text
            text = text.replace(old, new)
        path = tmp_path / "study.toml"
        path.write_text(text + extra)
        return path

    return edit


@pytest.fixture
def compute(tmp_path):
    """Compute a step of a fit, and all that it rests on, and give its result."""

    def result(last):
        cache = tmp_path / "stages"
        for step in last.with_ancestors():
            if not step.is_stored(cache):
                step.store(step.compute(StepContext(cache)), cache)
        return last.load(cache)

    return result


@pytest.fixture(scope="session")
def cli():
    def run(*arguments, status=0, cwd=None):
        command = [sys.executable, "-m", "scantrial", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH (Debian's chromium package)")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as b:
        yield b


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": 1000, "height": 700}) as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


@pytest.fixture
def nifti(tmp_path):
    def write(name, volume, affine=None):
        affine = np.diag([1.5, 2.0, 5.0, 1.0]) if affine is None else affine
        nibabel.save(nibabel.Nifti1Image(volume, affine), tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture
def manifest(tmp_path, nifti, rng):
    """Three patients with four slices. Slice 1 has two lesions, of 6 and 1 pixels of 3 mm2."""
    mask = np.zeros((20, 16, 4), np.uint8)
    mask[2:5, 3:5, 1] = mask[12, 12, 1] = 1
    rows = ["patient,image,mask,Age,site,relapse"]
    for patient, values in {"007": "61.5,A,yes", "008": ",B,no", "x9": "40,a,no"}.items():
        nifti(f"{patient}.nii.gz", rng.uniform(10, 20, mask.shape).astype(np.float32) + 50 * mask)
        nifti(f"{patient}_mask.nii.gz", mask)
        rows.append(f"{patient},{patient}.nii.gz,{patient}_mask.nii.gz,{values}")
    (tmp_path / "manifest.csv").write_text("\n".join(rows) + "\n")
    return tmp_path / "manifest.csv"


@pytest.fixture(scope="session")
def coil_images():
    """Complex images (slices, coils, rows, columns) of a lopsided object."""

    def make(rows, columns, coils=4, slices=1):
        y, x = np.meshgrid(np.linspace(-1, 1, rows), np.linspace(-1, 1, columns), indexing="ij")
        head = (np.hypot(y / 0.85, x / 0.75) < 1) * (1 + 0.3 * np.cos(9 * x + 4 * y))
        spots = [np.hypot(y + 0.4 - 0.2 * index, x - 0.3) < 0.15 for index in range(slices)]
        angle = 2 * np.pi * np.arange(coils)[:, None, None] / coils
        towards = y * np.cos(angle) + x * np.sin(angle)
        maps = np.exp(towards + 1j * (angle + 1.5 * towards))
        return ((head + np.array(spots))[:, None] * maps).astype(np.complex64)

    return make


@pytest.fixture(scope="session")
def exact_dft():
    """The encoding operator written out in double precision, for autograd to differentiate."""

    def make(maps, trajectory):
        rows, columns = maps.shape[2:]
        down, across = (
            torch.exp(-2j * torch.pi / n * k[..., None].double() * (torch.arange(n) - n // 2))
            for k, n in zip(trajectory.unbind(-1), (rows, columns), strict=True)
        )
        wide = maps.cdouble() / (rows * columns) ** 0.5

        def forward(images):
            return torch.einsum("bcij,nsi,nsj->bcns", wide * images[:, None], down, across)

        def adjoint(samples):
            coils = torch.einsum(
                "bcns,nsi,nsj->bcij", samples.cdouble(), down.conj(), across.conj()
            )
            return (wide.conj() * coils).sum(dim=1)

        return forward, adjoint

    return make


@pytest.fixture(scope="session")
def apart():
    """The norm of a difference, relative to that of the expected."""

    def relative(found, expected):
        found, expected = (torch.as_tensor(x).detach().cdouble() for x in (found, expected))
        return float((found - expected).norm() / expected.norm())

    return relative


@pytest.fixture
def tool(tmp_path):
    """Run an independent program in the test's folder."""

    def run(command):
        words = command.split()
        if not shutil.which(words[0]):
            pytest.skip(f"needs {words[0]} (Debian's bart and ismrmrd-tools packages)")
        subprocess.run(words, cwd=tmp_path, check=True, capture_output=True)

    return run


@pytest.fixture
def read_cfl(tmp_path):
    def read(name):
        shape = [int(n) for n in (tmp_path / f"{name}.hdr").read_text().splitlines()[1].split()]
        return np.fromfile(tmp_path / f"{name}.cfl", "c8").reshape(shape, order="F").squeeze()

    return read


@pytest.fixture(scope="session")
def assert_close():
    """Equal to within a share of the expected peak."""

    def check(found, expected, within=1e-4):
        expected = np.squeeze(expected)
        np.testing.assert_allclose(
            np.squeeze(found), expected, atol=within * np.abs(expected).max()
        )

    return check
