import json
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import typer

from docs import reference
from scantrial import Study
from scantrial.cli import app
from scantrial.protocol.file import ProtocolFile

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))  # test_guides.py follows these


def blocks(language, pages=PAGES):
    fence = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [block for page in pages for block in fence.findall(page.read_text())]


def commands():
    text = "\n".join(blocks("sh") + [path.read_text() for path in ROOT.glob("examples/*.toml")])
    return sorted(set(re.findall(r"^#? *scantrial (.*)$", text, re.MULTILINE)))


@pytest.mark.parametrize("line", commands())
def test_every_command_in_the_docs_is_accepted(line):
    command, arguments = typer.main.get_command(app), shlex.split(line, comments=True)
    while hasattr(command, "commands"):
        command = command.commands[name := arguments.pop(0)]
    assert command.make_context(name, arguments).params


@pytest.mark.parametrize("block", blocks("toml"))
def test_every_study_in_the_docs_is_valid(block):
    if "[geometry]" in block:
        assert ProtocolFile(**tomllib.loads(block)).build().timing().scan_time_s > 0
        return
    least = {"targets": ["lesion"], "reference": "full", "arms": {"full": {"sampling": "full"}}}
    assert Study(**least | tomllib.loads(block)).targets


def test_the_reference_is_the_schemas():
    assert (ROOT / "docs" / "study-reference.md").read_text() == reference.page()


@pytest.mark.parametrize("block", blocks("python"), ids=lambda _: "snippet")
def test_the_python_in_the_docs_runs(block, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    exec(block, {})
    assert capsys.readouterr().out


def test_the_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("protocols").symlink_to(ROOT / "examples/protocols")
    cells, names = json.loads((ROOT / "examples/first-steps.ipynb").read_text())["cells"], {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert set(names["predictions"]["arm"]) == set(names["run"].results.arms) > {"current"}


@pytest.mark.parametrize("page", PAGES + GUIDES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r'(?:\]\(|src=")([^)#"]+)', page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
