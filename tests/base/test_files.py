import json

import pytest

from scantrial import Cohort, InputError
from scantrial.base.files import check_output, lock_output_folder, read_text, write_atomically


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with (
        pytest.raises(InputError, match="--force"),
        lock_output_folder(tmp_path, "run", force=False),
    ):
        pass
    assert [file.name for file in tmp_path.iterdir()] == ["thesis.tex"]


def test_two_writers_cannot_hold_one_folder(tmp_path):
    with (
        lock_output_folder(tmp_path, "run", False),
        pytest.raises(InputError, match="Another scantrial"),
        lock_output_folder(tmp_path, "run", False),
    ):
        pass


def test_an_oversized_file_is_refused_unread(tmp_path):
    (tmp_path / "big").write_bytes(bytes(2000))
    with pytest.raises(InputError, match="over the limit"):
        read_text(tmp_path / "big", limit_mb=0.001)


@pytest.mark.parametrize(
    ("text", "message"), [(json.dumps({"version": 99}), "newer scantrial"), ("{", "damaged")]
)
def test_a_newer_or_damaged_document_says_so(tmp_path, text, message):
    (tmp_path / "cohort.json").write_text(text)
    with pytest.raises(InputError, match=message):
        Cohort(tmp_path)


def test_force_replaces_no_input_and_nothing_in_an_input_folder(tmp_path):
    (tmp_path / "model").mkdir()
    weights, alias, other = tmp_path / "model" / "weights", tmp_path / "alias", tmp_path / "other"
    weights.touch()
    other.touch()
    alias.hardlink_to(weights)
    for out, source in ((weights, weights.parent), (alias, weights)):
        with pytest.raises(InputError, match="this command's input"):
            check_output(out, force=True, inputs=[None, source])
    check_output(other, force=True, inputs=[weights.parent])
