"""Reading headings, tables and text back from a rendered page, so that each is written once."""

import html
import re
from collections.abc import Iterator

import pandas as pd

# Users' text is escaped in a page, so every "<" that these patterns meet is a template's.
_TABLE = re.compile(r'<table[^>]* data-name="([^"]+)"[^>]*>(.*?)</table>', re.DOTALL)
_ROW = re.compile(r"<tr\b.*?</tr>", re.DOTALL)
_CELL = re.compile(r"<t[hd]\b([^>]*)>(.*?)</t[hd]>", re.DOTALL)
_NUMBER = r"[+-]?\d[\d,]*(?:\.\d+)?(?:e[+-]\d+)?"
_WITH_INTERVAL = rf"^({_NUMBER})(?: \(({_NUMBER}) to ({_NUMBER})\))?$"


def list_headings(page: str) -> list[tuple[str, str]]:
    """Return the anchor and the text of each section's heading."""
    headings = re.findall(r'<h2 id="([^"]+)">(.*?)</h2>', page)
    return [(anchor, _to_text(title)) for anchor, title in headings]


def read_paragraphs(page: str, anchor: str) -> list[str]:
    """Return the paragraphs and list items of the `section` that has this id."""
    section = page.partition(f'<section id="{anchor}">')[2].partition("</section>")[0]
    return [_to_text(text) for _, text in re.findall(r"<(p|li)\b[^>]*>(.*?)</\1>", section, re.S)]


def read_tables(page: str) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each table that has a `data-name`. An interval's limits get columns of their own."""
    for name, content in _TABLE.findall(page):
        headings, *rows = (_read_row(row) for row in _ROW.findall(content))
        cells = pd.DataFrame(rows, columns=headings, dtype="string").replace(["", "\u2013"], pd.NA)
        # The first column names its row, and is left blank where it would repeat the row above.
        columns = [cells.iloc[:, 0].ffill()]
        columns += [_split_numbers(column) for _, column in cells.iloc[:, 1:].items()]
        yield html.unescape(name), pd.concat(columns, axis=1)


def _read_row(row: str) -> list[str]:
    cells = []
    for attributes, content in _CELL.findall(row):
        span = re.search(r'colspan="(\d+)"', attributes)
        cells += [_to_text(content), *[""] * (int(span[1]) - 1 if span else 0)]
    return cells


def _split_numbers(column: pd.Series) -> pd.DataFrame:
    """Return a column of text as it is, and one of numbers as values and any intervals' limits."""
    parts = column.str.extract(_WITH_INTERVAL)
    if (parts[0].isna() & column.notna()).any():
        return column.to_frame()
    parts.columns = [column.name, f"{column.name}, low", f"{column.name}, high"]
    parts = parts if parts.iloc[:, 1].notna().any() else parts.iloc[:, :1]
    return parts.apply(lambda part: pd.to_numeric(part.str.replace(",", "")))


def _to_text(markup: str) -> str:
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup.replace("<br>", " "))).split())
