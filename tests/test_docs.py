import re
import shlex
import tomllib
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from docs import reference
from scantrial import Study
from scantrial.cli import app
from scantrial.protocol.file import ProtocolFile

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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


def test_the_tutorial_runs_as_it_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = [ROOT / "docs" / "tutorial.md"]
    Path("study.toml").write_text(*blocks("toml", page))
    for line in "".join(blocks("sh", page)).splitlines():
        done = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
        assert done.exit_code == 0, done.output
    assert Path("runs/first/report.html").exists() and "[ADC]" in Path("spiral.seq").read_text()


def test_every_key_of_a_study_is_documented():
    schema = Study.model_json_schema()
    page = "".join(own.read_text() for own in PAGES if own.name != "study-reference.md")
    keys = {key for table in [schema, *schema["$defs"].values()] for key in table["properties"]}
    assert [key for key in keys if not re.search(rf"\b{key}\b", page)] == []


@pytest.mark.parametrize("block", blocks("python"), ids=lambda _: "snippet")
def test_the_python_in_the_docs_runs(block, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(block, {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r'(?:\]\(|src=")([^)#"]+)', page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
