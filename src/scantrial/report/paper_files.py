"""The files that a paper takes from a report: figures, tables and the text of the methods."""

import re
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from scantrial.base.tables import write_table
from scantrial.report.page import data_url, encode_figure

_MAX_NAME_LENGTH = 60


class PaperFiles:
    """Writes into the `figures` and `tables` of a folder, and never gives one name twice."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._taken: set[Path] = set()

    def save_figure(self, name: str, figure: Figure, shows_patients: bool = False) -> str:
        """Write a figure as SVG and PDF, and return it as a data URL for the page."""
        stem = self._claim("figures/patients" if shows_patients else "figures", name)
        svg = encode_figure(figure, "svg")
        stem.with_suffix(".svg").write_bytes(svg)
        stem.with_suffix(".pdf").write_bytes(encode_figure(figure, "pdf"))
        return data_url(svg, "svg+xml")

    def save_table(self, name: str, table: pd.DataFrame) -> None:
        write_table(self._claim("tables", name).with_suffix(".csv"), table)

    def _claim(self, subfolder: str, name: str) -> Path:
        """Return a path without its suffix. A name may hold a target's, which is any text."""
        folder = self._folder / subfolder
        folder.mkdir(parents=True, exist_ok=True)
        plain = re.sub(r"\W+", "-", name.casefold())[:_MAX_NAME_LENGTH].strip("-")
        path, number = folder / plain, 1
        while path in self._taken:
            number += 1
            path = folder / f"{plain}-{number}"
        self._taken.add(path)
        return path
