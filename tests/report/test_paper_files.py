import re
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
from markupsafe import escape
from matplotlib.figure import Figure

from scantrial.base.version import VERSION
from scantrial.report.page_contents import read_tables
from scantrial.report.paper_files import PaperFiles
from scantrial.trial.provenance import hash_file


def test_every_plot_of_the_page_is_saved_as_svg_and_pdf(finished):
    drawings = sorted(finished.folder.glob("figures/**/*.svg"))
    assert len(drawings) == finished.report.read_text().count('<img class="plot') > 5
    for path in drawings:
        assert ElementTree.parse(path).getroot().tag.endswith("svg")
        pdf = path.with_suffix(".pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf


def test_every_table_of_the_page_is_saved_with_its_intervals_as_numbers(finished):
    page = finished.report.read_text()
    # The lists of mistakes share one file.
    tables = page.count("<table") - page.count('class="mistakes"') + 1
    assert len(list(finished.folder.glob("tables/*.csv"))) == tables
    row = pd.read_csv(finished.folder / "tables/auroc-lesion.csv", index_col=0).loc["searched-25"]
    outcome = finished.results.arms["searched-25"]["lesion"]
    saved = row[["AUROC", "Difference", "Difference, low", "Difference, high"]].tolist()
    expected = [outcome.auc, outcome.difference, *outcome.difference_ci]
    assert saved == pytest.approx(expected, abs=5e-4)
    assert row["Verdict"].split()[0] == outcome.verdict


def test_the_table_of_patients_adds_up(finished, cohort):
    table = pd.read_csv(finished.folder / "tables/patients.csv", index_col=0)
    assert table["All"].tolist() == (table["Fold 0"] + table["Fold 1"]).tolist()
    assert table["All"][["Patients", "Slices", "Patients with lesion"]].tolist() == [32, 256, 24]


def test_the_methods_cite_each_of_their_references_in_order(finished):
    text = (finished.folder / "methods.txt").read_text()
    prose, _, references = text.partition("\n\n[1] ")
    listed = ["1", *re.findall(r"^\[(\d+)\]", references, re.MULTILINE)]
    assert list(dict.fromkeys(re.findall(r"\[(\d+)\]", prose))) == listed
    assert "32 virtual patients" in prose and "2 stratified folds" in prose and "<" not in text
    assert "Obuchowski" in references and "Tango" not in references


def test_the_command_and_hashes_name_no_folder(finished, study):
    provenance = finished.results.provenance
    assert provenance.command == "scantrial run study.toml --cohort COHORT --out RUN"
    assert provenance.hashes["study file"] == hash_file(study)
    assert provenance.hashes["predictions.csv"] == hash_file(finished.predictions)
    assert all(value in finished.report.read_text() for value in provenance.hashes.values())


def test_a_users_names_stay_text_and_stay_in_the_folder(tmp_path):
    name, files = "=SUM(A1)</td>../..", PaperFiles(tmp_path)
    page = f"""<table data-name="by {escape(name)}"><tr><th>Arm</th><th>Loss</th></tr>
        <tr><td>{escape(name)}</td><td>-0.5</td></tr><tr><td></td><td>1,200</td></tr></table>"""
    files.save_table(*next(read_tables(page)))
    saved = pd.read_csv(tmp_path / "tables/by-sum-a1-td.csv")
    assert saved.to_numpy().tolist() == [[f"'{name}", -0.5], [f"'{name}", 1200]]
    for target in ("../a", "A"):
        files.save_figure(f"roc {target}", Figure())
    assert {path.name for path in tmp_path.rglob("*.pdf")} == {"roc-a.pdf", "roc-a-2.pdf"}


def test_the_citation_file_names_this_version():
    assert f"\nversion: {VERSION}\n" in (Path(__file__).parents[2] / "CITATION.cff").read_text()
