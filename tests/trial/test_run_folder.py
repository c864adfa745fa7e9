"""A run loses nothing of the user's, reuses nothing stale, and shares no path."""

import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
from torch import nn

import scantrial
from scantrial import InputError, Scanner, Study


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return scantrial.virtual_cohort(
        tmp_path_factory.mktemp("few"), patients=12, matrix=24, slices=6
    )


def study(**arm):
    arm = {"sampling": "full", "reader": {"backbone": "resnet-small"}} | arm
    tables = {"targets": ["lesion"], "reference": "full", "test_share": 0.4}
    return Study(**tables, training={"epochs": 1}, arms={"full": arm})


def scores(run):
    return pd.read_csv(run.predictions)["score"].tolist()


def test_the_users_files_survive_forced_and_plain_runs(few, tmp_path):
    names = ["jobs/train.sbatch", "stages/notes.txt", "models/full/notes.txt", "slices.txt"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    for force in (True, False, True):
        scantrial.run(study(), few, tmp_path, force=force)
        assert [(tmp_path / name).read_text() for name in names] == ["mine"] * 4


@pytest.mark.parametrize("name", ["patients.csv", "report.html", "models/full/model.json"])
def test_a_file_of_the_users_with_a_results_name_is_never_replaced(name, few, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"holds {name}, which scantrial did not write"):
        scantrial.run(study(), few, tmp_path, force=True)
    assert (tmp_path / name).read_text() == "mine"


def test_a_rerun_that_ends_while_writing_leaves_no_old_results(few, tmp_path, monkeypatch):
    scantrial.run(study(), few, tmp_path)
    shorter = study(sampling={"kind": "centre", "readouts": 4})
    move = shutil.move

    def move_one_and_stop(source, destination):
        move(source, destination)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "move", move_one_and_stop)
        scantrial.run(shorter, few, tmp_path, force=True)
    with pytest.raises(InputError, match=r"it has no results\.json"):
        scantrial.Run(tmp_path)
    assert scantrial.run(shorter, few, tmp_path).results.cost["full"].lines == 4


def test_any_change_to_a_custom_network_needs_force_and_trains_it_again(few, tmp_path):
    def pool(maps):
        return maps.amax((2, 3))

    class Network(nn.Module):
        def __init__(self, channels, logits, gain=1.0):
            super().__init__()
            self.gain, self.conv, self.head = gain, nn.Conv2d(channels, 4, 3), nn.Linear(4, logits)

        def forward(self, images):
            return self.head(pool(self.conv(self.gain * images)))

    custom = study(reader={"kind": "custom", "network": "changing"})
    scantrial.register_network("changing", Network)
    first = scores(scantrial.run(custom, few, tmp_path))
    assert scores(scantrial.run(custom, few, tmp_path)) == first

    def pool(maps):  # noqa: F811 (the user edits a helper)
        return maps.mean((2, 3))

    with pytest.raises(InputError, match=r"a network or file that arms\.full names"):
        scantrial.run(custom, few, tmp_path)
    second = scores(scantrial.run(custom, few, tmp_path, force=True))
    scantrial.register_network("changing", lambda *sizes: Network(*sizes, gain=-3.0))
    assert first != second != scores(scantrial.run(custom, few, tmp_path, force=True))


def test_a_change_of_geometry_alone_trains_again(few, tmp_path):
    def cohort_with(slice_mm):
        rows = ["patient,image,mask"]
        for index in range(len(few)):
            volumes = few.scan(index).image()[:, 0, 0], few.segmentation(index)[:, 0]
            for name, volume in zip(("image", "mask"), volumes, strict=True):
                image = nibabel.Nifti1Image(volume.T.copy(), np.diag([8, 8, slice_mm, 1]))
                nibabel.save(image, tmp_path / f"{name}{index}.nii")
            rows.append(f"p{index},image{index}.nii,mask{index}.nii")
        (tmp_path / "manifest.csv").write_text("\n".join(rows))
        return scantrial.import_cohort(tmp_path / "manifest.csv", tmp_path / f"{slice_mm}")

    thick = study(scanner={"voxel_mm": [8, 8, 30]}, sequence={"slice_mm": 30, "slices": 3})
    scantrial.run(thick, cohort_with(15), tmp_path / "run")
    changed = cohort_with(10)
    again = scores(scantrial.run(thick, changed, tmp_path / "run", force=True))
    assert again == scores(scantrial.run(thick, changed, tmp_path / "fresh"))


def test_no_absolute_path_reaches_the_results(few, tmp_path):
    Scanner(snr=20).write(tmp_path / "site.toml")
    run = scantrial.run(study(scanner=str(tmp_path / "site.toml")), few, tmp_path / "run")
    shared = [run.report, run.folder / "results.json", run.folder / "models/full/model.json"]
    assert not [path.name for path in shared if str(tmp_path) in path.read_text()]
    assert run.results.study["arms"]["full"]["scanner"]["preset"] == "site.toml"
