"""`scantrial init` writes a study that suits its cohort."""

import shutil
from pathlib import Path

import pytest

import scantrial
from scantrial import InputError, Study
from scantrial.trial.plan import make_plan

GRAPPA = Path(__file__).parents[2] / "examples/protocols/flair-grappa.toml"


def test_a_small_cohort_gets_a_wide_margin_and_fewer_lines(cohort, tmp_path):
    path = scantrial.init_study(cohort, tmp_path / "study.toml")
    study = Study.read(path)
    assert study.margin == 0.05 and list(study.arms) == ["current", "half", "quarter"]
    assert "the cohort has 24." in path.read_text()
    with pytest.raises(InputError, match="--force"):
        scantrial.init_study(cohort, path)


def test_a_protocol_gets_a_search_and_is_found_from_the_studys_folder(cohort, tmp_path):
    protocol = shutil.copy(GRAPPA, tmp_path / 'my "flair".toml')
    path = scantrial.init_study(cohort, tmp_path / "studies/a.toml", protocol=protocol)
    assert str(tmp_path) not in path.read_text()
    assert len(make_plan(path, cohort).finalists) == 6


def test_a_cine_is_asked_about_the_label_that_is_named(tmp_path):
    hearts = scantrial.virtual_hearts(tmp_path / "hearts", patients=12, slices=1, frames=4)
    path = scantrial.init_study(hearts, tmp_path / "study.toml", target="lv_ef_percent")
    assert [target.name for target in Study.read(path).targets] == ["lv_ef_percent"]
    with pytest.raises(InputError, match="Did you mean 'lv_ef_percent'"):
        scantrial.init_study(hearts, tmp_path / "other.toml", target="lv_ef_percnt")


def test_a_mistake_in_a_study_built_in_python_is_an_input_error():
    with pytest.raises(InputError, match=r"arms\.full: unknown key 'samplng'"):
        Study(targets=["lesion"], reference="full", arms={"full": {"samplng": "full"}})
