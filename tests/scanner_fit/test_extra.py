"""SimpleITK is an extra, which only `scanner fit` needs."""

import subprocess
import sys

import pytest

import scantrial
from scantrial import InputError

IMPORT_EVERYTHING_WITHOUT_SIMPLEITK = """
import importlib, pkgutil, sys

sys.modules["SimpleITK"] = None  # Importing it now raises ModuleNotFoundError.
import scantrial

for module in pkgutil.walk_packages(scantrial.__path__, "scantrial."):
    if module.name != "scantrial.__main__":
        importlib.import_module(module.name)
from scantrial import *
from scantrial.cli import main

main()
"""
ADVICE = "pip install '.[scanner-fit]'"


def test_the_missing_extra_is_named_before_the_table_is_read(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "SimpleITK", None)
    with pytest.raises(InputError, match="SimpleITK") as error:
        scantrial.fit_scanner(tmp_path / "no-such-table.csv", tmp_path / "mine.toml")
    assert ADVICE in str(error.value) and not any(tmp_path.iterdir())


def test_without_the_extra_every_module_imports_and_the_command_says_what_to_install(tmp_path):
    arguments = ["scanner", "fit", "pairs.csv", "--out", "mine.toml"]
    command = [sys.executable, "-c", IMPORT_EVERYTHING_WITHOUT_SIMPLEITK, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert process.returncode == 1 and ADVICE in process.stderr, process.stderr
    assert "Traceback" not in process.stderr
