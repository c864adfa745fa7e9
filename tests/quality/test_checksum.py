"""A quality model's card holds the checksum of its weights."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from scantrial import InputError
from scantrial.quality.model import SHIPPED, QualityModel

WITHOUT_CHECKSUM = Path(__file__).parents[1] / "stored" / "quality-model"
WEIGHTS = "quality.safetensors"


def stated_checksum(folder):
    return json.loads((folder / "quality.json").read_text()).get("weights_sha256")


def file_checksum(folder):
    return hashlib.sha256((folder / WEIGHTS).read_bytes()).hexdigest()


def test_the_shipped_model_states_its_checksum():
    assert stated_checksum(SHIPPED) == file_checksum(SHIPPED)


def test_a_model_without_a_checksum_opens_and_gains_one_when_it_is_saved(tmp_path):
    folder = shutil.copytree(WITHOUT_CHECKSUM, tmp_path / "model")
    assert stated_checksum(folder) is None
    model = QualityModel.load(folder)
    model.save(folder)
    assert stated_checksum(folder) == file_checksum(folder)
    assert QualityModel.load(folder).edition == model.edition


@pytest.mark.parametrize("damage", ["one bit", "another model", "cut short", "missing"])
def test_weights_that_are_not_the_cards_are_refused(damage, tmp_path):
    folder = shutil.copytree(SHIPPED, tmp_path / "model")
    content = (folder / WEIGHTS).read_bytes()
    replacements = {
        "one bit": content[:-4] + bytes([content[-4] ^ 1]) + content[-3:],
        "another model": (WITHOUT_CHECKSUM / WEIGHTS).read_bytes(),
        "cut short": content[:1000],
    }
    (folder / WEIGHTS).unlink()
    if damage in replacements:
        (folder / WEIGHTS).write_bytes(replacements[damage])
    with pytest.raises(InputError, match=r"quality\.safetensors is missing, damaged or another"):
        QualityModel.load(folder)
