"""Tables as spreadsheets and people save them. Every cell is text until asked for otherwise."""

import csv
import io
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scantrial.base.errors import InputError, listing, raise_problems
from scantrial.base.files import read_text, write_text

LIMIT_MB, LIMIT_CELLS = 500, 100_000_000
HEADER_WITHIN_ROWS = 50
PATIENT = ("patient", "participant_id", "patient_id", "participant", "subject", "subject_id")
UNKNOWN = {"", "na", "n/a", "#n/a", "nan", "null", "unknown", "?", "-"}
YES_NO = {"yes": 1.0, "y": 1.0, "true": 1.0, "positive": 1.0}
YES_NO |= {"no": 0.0, "n": 0.0, "false": 0.0, "negative": 0.0}
_FORMULA = "[=+@\t\r-]"  # a spreadsheet would run a cell that starts with one of these


def column_name(typed: str) -> str:
    """A column's name without the differences of case and spacing that people do not mean."""
    return re.sub(r"[\s_-]+", "_", typed.strip().lower())


@dataclass(frozen=True)
class Table:
    """Cells as text, indexed by the row number that a spreadsheet shows."""

    path: Path
    cells: pd.DataFrame

    def __contains__(self, column: str) -> bool:
        return column in self.cells

    def unknown(self, column: str) -> pd.Series:
        """Which cells of a column hold no value."""
        return self.cells[column].str.lower().isin(UNKNOWN)

    def refuse(self, column: str, wrong: pd.Series, remedy: str) -> None:
        """Raise an error for the rows marked `wrong`, if there are any."""
        cells = self.cells[column][wrong]
        raise_problems(
            self.path,
            [
                f"row {row}: '{column}' is {f'{cell!r:.60}' if cell else 'empty'}. {remedy}"
                for row, cell in cells.items()
            ],
        )

    def numbers(self, column: str) -> NDArray[np.float64]:
        """A column as numbers: NaN where unknown, and 1 and 0 for yes and no."""
        values = self._parse(column)
        self.refuse(column, values.isna() & ~self.unknown(column), "Write a number.")
        return values.to_numpy(float)

    def indices(self, column: str) -> NDArray[np.int64]:
        """A column of whole numbers from 0, with none missing."""
        values = self.numbers(column)
        whole = (values >= 0) & (values < 2**31) & (values == np.round(values))
        self.refuse(column, ~whole, "Write a whole number, 0 or more.")
        return values.astype(np.int64)

    def values(self, column: str) -> list[float | str | None]:
        """A column as numbers if all its cells are, else as text; None where unknown."""
        unknown = self.unknown(column)
        values = self._parse(column)
        if (values.isna() & ~unknown).any():
            # Spellings that differ in letter case alone are one class.
            text = self.cells[column]
            values = text.groupby(text.str.casefold()).transform("first")
        return [None if gone else value for value, gone in zip(values, unknown, strict=True)]

    def _parse(self, column: str) -> pd.Series:
        codes, distinct = pd.factorize(self.cells[column])
        text = distinct.tolist()
        commas = [cell for cell in text if "," in cell]
        if commas and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in commas):
            remedy = "The comma could mark thousands or decimals. Write 1234 or 1.234."
            self.refuse(column, self.cells[column] == commas[0], remedy)
        values = np.array([_number(cell) for cell in text], dtype=float)
        return pd.Series(np.where(np.isfinite(values), values, np.nan)[codes], self.cells.index)


def _number(cell: str) -> float:
    cell = cell.replace(",", ".").replace("\N{MINUS SIGN}", "-").replace("_", " ")
    try:
        return float(cell[:-1]) / 100 if cell.endswith("%") else float(cell)
    except ValueError:
        return YES_NO.get(cell.lower(), np.nan)


def read_table(path: Path, required: Mapping[str, Sequence[str]]) -> Table:
    """Read a table whose header has the `required` columns, given as name: accepted spellings.

    The separator and the header's row are those that show the required columns, so neither is
    guessed from the data.
    """
    text = read_text(path, LIMIT_MB)
    try:
        separator, start, header = _find_header(path, text, required)
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = list(islice(reader, start, None))
    except csv.Error as error:
        raise InputError(f"{path} is not a table ({error}). Check for a stray quote.") from None
    width = max(map(len, rows))
    if width * len(rows) > LIMIT_CELLS:
        raise InputError(f"{path} is over the limit of {LIMIT_CELLS:,} cells. Drop unused columns.")
    for row in (header, *rows):
        row.extend([""] * (width - len(row)))
    numbers = range(start + 1, start + 1 + len(rows))
    cells = pd.DataFrame(rows, index=numbers, dtype=object).apply(_tidy)
    filled = cells != ""
    note = cells[0].str.startswith("#") & (filled.sum(axis=1) == 1)
    cells = cells[filled.any(axis=1) & ~note & (cells != cells.iloc[0]).any(axis=1)]
    if cells.empty:
        raise InputError(f"{path} has a header and no rows. Add a row for each case.")
    # An unnamed first column is a data frame's index. A cell past the last name is a slip.
    last = max(index for index, name in enumerate(header) if name)
    overflowing = cells.index[(cells.iloc[:, last + 1 :] != "").any(axis=1)]
    remedy = f"has more cells than the header. Put quotes round a cell that holds '{separator}'."
    raise_problems(path, [f"row {row} {remedy}" for row in overflowing])
    cells.columns = header
    twice = [name for name, count in Counter(header).items() if name and count > 1]
    raise_problems(path, [f"two columns are named '{name}'. Rename one." for name in twice])
    return Table(path, cells[[name for name in header if name]])


def has_columns(path: Path, required: Mapping[str, Sequence[str]]) -> bool:
    """Whether `read_table` would find these columns."""
    text = read_text(path, LIMIT_MB)
    try:
        _find_header(path, text, required)
    except (InputError, csv.Error):
        return False
    return True


def _tidy(column: pd.Series) -> pd.Series:
    codes, distinct = pd.factorize(column)
    cells = [cell.strip() for cell in distinct]
    cells = [
        cell[1:] if cell[:1] == "'" and re.match(_FORMULA, cell[1:]) else cell for cell in cells
    ]
    return pd.Series(np.array(cells, dtype=object)[codes], column.index, dtype=object)


def _find_header(
    path: Path, text: str, required: Mapping[str, Sequence[str]]
) -> tuple[str, int, list[str]]:
    best: tuple[list[str], list[str]] = (list(required), [])
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text[:100_000]), delimiter=separator, skipinitialspace=True)
        for index, row in enumerate(islice(reader, HEADER_WITHIN_ROWS)):
            header = [column_name(cell) for cell in row]
            for name, spellings in required.items():
                if found := next((word for word in spellings if word in header), None):
                    header = [name if word == found else word for word in header]
            missing = [name for name in required if name not in header]
            if not missing:
                return separator, index, header
            if len(missing) < len(best[0]):
                best = (missing, header)
    missing, header = best
    needed = " and ".join(" or ".join(f"'{word}'" for word in required[n][:2]) for n in missing)
    seen = f" Its columns are: {listing(header)}." if header else ""
    raise InputError(f"{path} has no column {needed}.{seen} Name it in the header row.")


def write_table(path: Path, frame: pd.DataFrame) -> None:
    """Write a CSV file in which no text can run as a spreadsheet formula."""
    frame = frame.copy()
    for name in frame.select_dtypes(exclude="number"):
        text = frame[name].astype("string")
        frame[name] = text.mask(text.str.match(_FORMULA, na=False), "'" + text)
    write_text(path, frame.to_csv(index=False, lineterminator="\n"))
