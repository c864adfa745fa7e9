"""`quality score` and `quality ruler`."""

import json

import numpy as np
import pytest
from PIL import Image

from scantrial import InputError
from scantrial.quality.make_ruler import make_ruler
from scantrial.quality.model import QualityModel
from scantrial.quality.ruler import set_pass_level
from scantrial.quality.scoring import score_quality


def test_a_folder_is_scored_without_its_masks_and_despite_a_bad_file(
    cli, nifti, clean, noisy, tmp_path
):
    nifti("a.nii.gz", noisy(clean, 28).T)
    nifti("a_mask.nii.gz", (clean.T > 1.2).astype(np.uint8))
    nifti("b.nii", noisy(clean, 12).T)
    (tmp_path / "c.nii").write_text("not an image")
    done = cli("quality", "score", tmp_path, "--json")
    found = [(own["file"], own["verdict"], len(own["slices"])) for own in json.loads(done.stdout)]
    assert found == [(str(tmp_path / "a.nii.gz"), "pass", 6), (str(tmp_path / "b.nii"), "fail", 6)]
    assert "Not scored" in done.stderr and "c.nii" in done.stderr


def test_a_cohort_is_scored_by_patient(cohort):
    report = score_quality(cohort.folder)
    assert [own.file.split(", ")[-1] for own in report.scans] == [m.patient for m in cohort.members]
    assert "No person calibrated" in report.basis


def test_the_plots_are_written_once(nifti, clean, noisy, tmp_path):
    file, out = nifti("a.nii", noisy(clean, 20).T), tmp_path / "plots.png"
    score_quality(file, out=out)
    with Image.open(out) as picture:
        assert picture.width > picture.height
    with pytest.raises(InputError, match="--force"):
        score_quality(file, out=out)
    with pytest.raises(InputError, match="one scan"):
        score_quality([file, file], out=out, force=True)


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(InputError, match="holds no scan"):
        score_quality(tmp_path)
    with pytest.raises(InputError, match=r"a\.nii does not exist"):
        score_quality(tmp_path / "a.nii")
    with pytest.raises(InputError, match="not a scantrial ruler"):
        score_quality(tmp_path / "a.nii", ruler=tmp_path)


def test_a_ruler_counts_its_own_noise_and_its_mark_changes_verdicts(nifti, clean, noisy, tmp_path):
    folder = tmp_path / "ruler"
    ruler = make_ruler(nifti("clean.nii", noisy(clean, 27).T), folder)
    np.testing.assert_allclose(np.diff(ruler.snr_db), 3)
    assert ruler.noise[-1] == 0 and ruler.snr_db[-1] == pytest.approx(27, abs=1.5)
    verdicts = []
    for level in (2, 4, 5, 7):
        set_pass_level(folder, level)
        found = QualityModel.load(ruler=folder).assess(noisy(clean, 18))
        verdicts.append((found.level, found.verdict))
    assert verdicts == [(4, "pass"), (4, "moderate"), (4, "moderate"), (4, "fail")]
    with pytest.raises(InputError, match="--force"):
        make_ruler(tmp_path / "clean.nii", folder)
    with pytest.raises(InputError, match="1 to 7"):
        set_pass_level(folder, 8)
    with pytest.raises(InputError, match="too noisy"):
        make_ruler(nifti("noisy.nii", noisy(clean, 6).T), tmp_path / "other")
