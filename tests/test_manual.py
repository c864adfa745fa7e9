"""The commands of each reference page run as written, on small files of the names they use."""

import re
import shlex
import shutil
from contextlib import ExitStack, chdir
from functools import partial
from importlib import import_module
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import scantrial
from benchmarks.fastmri_files import fft2, write_fastmri
from scantrial.cli import app
from scantrial.rating import server as rating_server
from tests.data.dicom_exports import Stack, examination, write_series
from tests.data.layouts.test_public_layouts import write_fastmri_set
from tests.miniatures import shrink_every_trial
from tests.test_docs import ROOT, blocks
from tests.test_guides import FLAIR

# test_guides.py and test_cli.py run the commands of the README, the index and the results.
PAGES = [
    page
    for page in sorted(ROOT.glob("docs/*.md"))
    if page.stem not in ("index", "results") and blocks("sh", [page])
]
# A command with one of these words needs a cluster, a scanner's network or a Siemens file. Those
# are tested in trial/test_jobs.py, in serving/ and in data/formats/test_real_files.py.
ONLY_PARSED = {"--slurm", "--sbatch", "--host", "scan.dat"}
STUDY = """
targets = ["lesion"]
reference = "full"
reader = "image"
arms.full.sampling = "full"
arms.searched-8.sampling = { kind = "searched", rate = 0.25 }
"""


def save_nifti(name, volume, voxel_mm):
    """Save (slices, [frames,] rows, columns)."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    stored = np.moveaxis(volume, (-1, -2, 0), (0, 1, 2)).astype(np.float32)
    nibabel.save(
        nibabel.Nifti1Image(stored, np.diag([-voxel_mm[1], -voxel_mm[0], voxel_mm[2], 1])), name
    )


def write_brains():
    mine = scantrial.virtual_cohort("cohorts/mine")
    for name in ("glioma", "knee", "virtual"):
        shutil.copytree("cohorts/mine", f"cohorts/{name}")
    scantrial.virtual_cohort("cohorts/healthy", healthy_share=1)
    scantrial.virtual_cohort("cohorts/test", seed=1)
    other, rows = scantrial.virtual_cohort("cohorts/source", seed=2), []
    for index in range(len(other)):
        scan = other.scan(index)
        save_nifti(f"nifti/{index}.nii.gz", scan.image()[:, 0, 0], scan.voxel_mm)
        save_nifti(f"nifti/{index}-mask.nii.gz", other.segmentation(index)[:, 0], scan.voxel_mm)
        rows.append(
            (f"p{index}", f"nifti/{index}.nii.gz", f"nifti/{index}-mask.nii.gz", "AB"[index % 2])
        )
    table = pd.DataFrame(rows, columns=["patient", "image", "mask", "site"])
    table.to_csv("manifest.csv", index=False)
    scantrial.import_cohort("manifest.csv", "cohorts/other")
    Path("scans").mkdir()
    for name in ("scan", "new-scan", "flair", "clean-knee", "scans/one"):
        shutil.copy("nifti/0.nii.gz", f"{name}.nii.gz")
    shutil.copy("nifti/0-mask.nii.gz", "lesion.nii.gz")
    write_fastmri(Path("scan.h5"), fft2(mine.scan(0).image()[:, 0]), (32, 32))


def write_tables(rng):
    images = [f"nifti/{index}.nii.gz" for index in range(2)]
    patients = [member.patient for member in scantrial.Cohort("cohorts/mine").members[:2]]
    pd.DataFrame({"patient": patients, "arm": "real", "image": images}).to_csv(
        "real.csv", index=False
    )
    pd.DataFrame({"patient": "p0", "arm": ["a", "b"], "image": images}).to_csv(
        "scans.csv", index=False
    )
    cases = pd.DataFrame({"patient": range(20), "truth": [0, 1] * 10})
    scores = cases.merge(pd.DataFrame({"arm": ["full", "half", "quarter"]}), how="cross")
    readings = scores.merge(pd.DataFrame({"reader": ["a", "b"]}), how="cross")
    for name, table in {"predictions": scores, "readings": readings}.items():
        table.assign(score=table["truth"] + rng.normal(size=len(table))).to_csv(
            f"{name}.csv", index=False
        )


def write_export(rng):
    stack, t1 = Stack.of((7, 32, 32), (12, 6, 6)), {"SeriesDescription": "t1_se_tra"}
    for patient in ("0000001", "0000002"):
        tags = examination(patient)
        for name, series in {"flair": FLAIR, "t1": t1}.items():
            write_series(
                Path("export", patient, name), stack, stack.head(np.zeros(3), rng), **tags | series
            )
    shutil.copytree("export/0000001/flair", "dicom/flair")
    pd.DataFrame({"patient": ["0000001", "0000002"], "ill": ["yes", "no"]}).to_excel(
        "cases.xlsx", index=False
    )


def write_acdc():
    hearts = scantrial.virtual_hearts("cohorts/hearts", patients=16, matrix=32, slices=1, frames=2)
    for index in range(len(hearts)):
        scan, name = hearts.scan(index), f"patient{index:03d}"
        folder = Path("ACDC/training", name)
        save_nifti(folder / f"{name}_4d.nii.gz", scan.image()[:, 0], scan.voxel_mm)
        for frame in (0, 1):
            stem = folder / f"{name}_frame{frame + 1:02d}"
            save_nifti(f"{stem}.nii.gz", scan.image()[:, 0, frame], scan.voxel_mm)
            save_nifti(f"{stem}_gt.nii.gz", hearts.segmentation(index)[:, frame], scan.voxel_mm)
        group = ["NOR", "DCM", "NOR", "HCM"][index % 4]
        (folder / "Info.cfg").write_text(
            f"ED: 1\nES: 2\nGroup: {group}\nHeight: 170\nNbFrame: 2\nWeight: 70\n"
        )
    shutil.copy(folder / f"{name}_4d.nii.gz", "new-cine.nii.gz")


def write_fastmri_knees(rng):
    write_fastmri_set(Path("fastmri/knee"), "knee", rng, files=4)
    Path("Annotations").mkdir()
    for table in Path("fastmri/knee").glob("*.csv"):
        table.rename(Path("Annotations", table.name))


def write_low_field_pair():
    scantrial.simulate("large.nii.gz", "64mT", "large-low.nii.gz")
    Path("pairs.csv").write_text("patient,high_field,low_field\na,large.nii.gz,large-low.nii.gz\n")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("manual"), np.random.default_rng(0)
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        large = scantrial.virtual_cohort("cohorts/large", patients=1, matrix=96, slices=6).scan(0)
        save_nifti("large.nii.gz", large.image()[:, 0, 0], large.voxel_mm)
        shrink_every_trial(patch)
        write_brains()
        write_tables(rng)
        write_export(rng)
        write_acdc()
        write_fastmri_knees(rng)
        write_low_field_pair()
        Path("exports").mkdir()
        Path("examples").symlink_to(ROOT / "examples")
        Path("study.toml").write_text(STUDY)
        scantrial.run("study.toml", "cohorts/mine", "runs/mine")
        scantrial.run("examples/own-reader.toml", "cohorts/virtual", "runs/own")
        scantrial.run("examples/trajectory.toml", "cohorts/glioma", "runs/trajectory")
        shutil.copytree("runs/mine", "runs/knee")
        shutil.copytree("runs/mine/models/full", "runs/demo/models/stock-36s")
    return folder


@pytest.fixture
def at_a_terminal(files, tmp_path, monkeypatch):
    """A rater answers all that a page asks, and then every server is stopped."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work", symlinks=True))
    shrink_every_trial(monkeypatch)
    create_app, rng = rating_server.create_rating_app, np.random.default_rng(0)

    def answer_everything(store, host, saved):
        for item in store.questionnaire.items:
            for question in store.questionnaire.questions:
                value = rng.choice(question.choices).value
                store.record("a", item.id, question.name, value)
        if saved:
            saved(value)
        return create_app(store, host, saved)

    monkeypatch.setattr(rating_server, "create_rating_app", answer_everything)
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    monkeypatch.setattr(scantrial.Server, "wait", lambda _: None)
    small_hearts = partial(scantrial.virtual_hearts, matrix=32)
    monkeypatch.setattr(
        import_module("scantrial.trial.demo"),
        "virtual_hearts",
        lambda out, **options: small_hearts(out, **options | {"patients": 12, "frames": 2}),
    )


def shrink_command(words, servers):
    """Add what keeps a command small, and on a free port."""
    if words[0] == "send":
        server = servers.enter_context(scantrial.Server(out="runs/listening", port=0))
        return [*words, "--port", str(server.port)]
    if words[:2] == ["quality", "label"]:
        return [*words, "--port", "0", "--sets", "4"]
    if words[:2] == ["quality", "train"]:
        return [*words, "--steps", "2"]
    return [*words, "--port", "0"] if {"serve", "mark"} & set(words[:2]) else words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_commands_of_a_page_run(page, at_a_terminal):
    lines = re.findall(r"^scantrial (.*)$", "".join(blocks("sh", [page])), re.MULTILINE)
    for words in (shlex.split(line, comments=True) for line in lines):
        if ONLY_PARSED & set(words):
            continue
        out = Path(words[words.index("--out") + 1]) if "--out" in words else None
        # A page's examples stand alone, and may use one name twice. A finished run is resumed.
        if out and out.exists() and words[0] != "run":
            out.rename(out.with_name(f"{len(list(out.parent.iterdir()))}-{out.name}"))
        with ExitStack() as servers:
            done = CliRunner().invoke(app, shrink_command(words, servers), catch_exceptions=False)
        assert done.exit_code == 0 and done.output, f"{words}: {done.output}"
        assert out is None or out.exists()
