"""Tables as spreadsheets and people save them. Every cell is text until asked for otherwise."""

import csv
import difflib
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scantrial.base.errors import InputError, listing, raise_problems
from scantrial.base.files import expanded, read_text, write_text
from scantrial.base.patient_ids import PatientIds

LIMIT_MB, LIMIT_CELLS = 500, 100_000_000
HEADER_WITHIN_ROWS = 50
PATIENT = ("patient", "participant_id", "patient_id", "participant", "subject", "subject_id")
_DASHES = {"-", "\N{MINUS SIGN}", "\N{EN DASH}", "\N{EM DASH}"}
UNKNOWN = {"", "na", "n/a", "#n/a", "nan", "null", "unknown", "?", *_DASHES}
UNKNOWN |= {"#div/0!", "#value!", "#ref!", "#num!", "#null!"}
YES_NO = {"yes": 1.0, "y": 1.0, "true": 1.0, "positive": 1.0}
YES_NO |= {"no": 0.0, "n": 0.0, "false": 0.0, "negative": 0.0}
_THOUSANDS = re.compile(r"-?\d{1,3}(?:([,.])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+|([ '])\d{3}[\d ',.]*)")
_PLUS_GRADE = re.compile(r"\d?\++|\+/?-")  # +, ++, 2+ and +/-, as laboratories report
_IN_PERCENT = re.compile(r"%|percent|(^|[\W_])pct")
_NOT_A_CASE = r"#|```|(total|sum|mean|average)s?:?$"
_FORMULA = "[=+@\t\r-]"  # a spreadsheet would run a cell that starts with one of these


def folded(typed: str) -> str:
    """Text without the differences of letter case and character form that people do not mean."""
    return unicodedata.normalize("NFKC", typed).strip().casefold()


def column_name(typed: str) -> str:
    """A column's name as it is matched and stored."""
    return re.sub(r"[\s_-]+", "_", folded(typed))


@dataclass(frozen=True)
class Table:
    """Cells as text, indexed by the row number that a spreadsheet shows."""

    path: Path
    cells: pd.DataFrame

    def __contains__(self, column: str) -> bool:
        return column in self.cells

    def unknown(self, column: str) -> pd.Series:
        """Which cells of a column hold no value. Among plus signs, a dash means negative."""
        codes, distinct = pd.factorize(self.cells[column])
        text = [folded(cell) for cell in distinct]
        blanks = UNKNOWN - _DASHES if any(map(_PLUS_GRADE.fullmatch, text)) else UNKNOWN
        return pd.Series(np.array([cell in blanks for cell in text])[codes], self.cells.index)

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
        """A column as numbers: NaN where unknown, and 1 and 0 for yes and no, or + and -."""
        values = self._parse(column)
        self.refuse(column, values.isna() & ~self.unknown(column), "Write a number.")
        return values.to_numpy(float)

    def indices(self, column: str) -> NDArray[np.int64]:
        """A column of whole numbers from 0, with none missing."""
        values = self.numbers(column)
        whole = (values >= 0) & (values < 2**31) & (values == np.round(values))
        self.refuse(column, ~whole, "Write a whole number, 0 or more.")
        return values.astype(np.int64)

    def names(self, column: str) -> pd.Series:
        """A column of names. Those that differ only in letter case take the first spelling.

        The column `patient` is refused if two IDs differ only in zeros or separators: taken for
        two patients, one person could be both trained and tested on.
        """
        codes, distinct = pd.factorize(self.cells[column])
        if column == "patient":
            self._refuse_two_spellings(distinct)
        first: dict[str, str] = {}
        names = np.array([first.setdefault(folded(cell), cell) for cell in distinct], dtype=object)
        return pd.Series(names[codes], self.cells.index)

    def paths(self, column: str) -> pd.Series:
        """A column of files, relative to the table. Each must exist; an unknown one is None."""
        cells = self.cells[column].str.replace("\\", "/")
        paths = cells.map(lambda cell: self.path.parent / expanded(cell))
        missing = ~self.unknown(column) & ~paths.map(Path.exists).astype(bool)
        problems: list[str] = []
        for row, path in paths[missing].items():
            hint = "Paths are relative to the table."
            if len(problems) < 12 and path.parent.is_dir():
                beside = [other.name for other in path.parent.iterdir()]
                if near := difflib.get_close_matches(path.name, beside, n=1):
                    hint = f"Did you mean '{near[0]}'?"
            problems.append(f"row {row}: the {column} '{cells[row]}' does not exist. {hint}")
        raise_problems(self.path, problems)
        return paths.where(~self.unknown(column), None)

    def values(self, column: str) -> list[float | str | None]:
        """Each cell as a number if it is one, None if unknown, and else as a name."""
        cells = zip(self._parse(column), self.names(column), self.unknown(column), strict=True)
        return [None if gone else name if np.isnan(x) else x for x, name, gone in cells]

    def _refuse_two_spellings(self, patients: Sequence[str]) -> None:
        ids = PatientIds()
        firsts = {patient: ids.add(patient) for patient in patients}
        respelled = {patient for patient in patients if folded(firsts[patient]) != folded(patient)}
        cells = self.cells["patient"]
        problems = [
            f"row {row}: the ID {patient!r:.60} differs only in its zeros or separators from "
            f"{firsts[patient]!r:.60}. Spell one patient one way. If they are two, rename one."
            for row, patient in cells[cells.isin(respelled)].drop_duplicates().items()
        ]
        raise_problems(self.path, problems)

    def _parse(self, column: str) -> pd.Series:
        codes, distinct = pd.factorize(self.cells[column])
        text = [folded(cell) for cell in distinct]
        # 1,234 is a decimal only if the column has other decimal commas, and then 1.234 is not.
        decimal_comma = any(re.fullmatch(r"-?(0,\d+|[\d. ]*,(\d\d?|\d{4,}))%?", c) for c in text)
        doubtful = re.compile(r"-?[1-9]\d{0,2}" + (r"\.\d{3}" if decimal_comma else r",\d{3}"))
        in_doubt = np.array([bool(doubtful.fullmatch(cell)) for cell in text])[codes]
        remedy = "The mark could stand for thousands or decimals. Write 1234, or 1.234 throughout."
        self.refuse(column, pd.Series(in_doubt, self.cells.index), remedy)
        values = np.array([_number(cell.removesuffix("%")) for cell in text], dtype=float)
        if {cell for cell in text if _PLUS_GRADE.fullmatch(cell)} == {"+"}:
            values[[cell == "+" for cell in text]] = 1
            values[[cell in _DASHES for cell in text]] = 0
        has_sign = np.array([cell.endswith("%") for cell in text]) & np.isfinite(values)
        if has_sign.any() and not _IN_PERCENT.search(column):  # or else 55% is 55, as 55 is
            bare = ~has_sign & np.isfinite(values) & (values != 0)
            remedy = "Other cells have a % sign. Write it in every cell of the column, or in none."
            self.refuse(column, pd.Series(bare[codes], self.cells.index), remedy)
            values /= 100
        return pd.Series(np.where(np.isfinite(values), values, np.nan)[codes], self.cells.index)


def _number(cell: str) -> float:
    if grouped := _THOUSANDS.fullmatch(cell):
        cell = cell.replace(grouped[1] or grouped[2], "")
    cell = cell.replace(",", ".").replace("\N{MINUS SIGN}", "-").replace("_", " ")
    try:
        return float(cell)
    except ValueError:
        return YES_NO.get(cell, np.nan)


def read_table(path: Path, required: Mapping[str, Sequence[str]]) -> Table:
    """Read a table whose header has the `required` columns, given as name: accepted spellings.

    The separator and the header's row are those that show the required columns, so neither is
    guessed from the data.
    """
    text = read_text(path, LIMIT_MB)
    try:
        separator, start, header = _find_header(path, text, required)
        # The two line ends give a last, empty row, unless a quote is still open.
        reader = csv.reader(io.StringIO(f"{text}\n\n"), delimiter=separator, skipinitialspace=True)
        rows = list(islice(reader, start, None))
    except csv.Error as error:
        raise InputError(f"{path} is not a table ({error}). Check for a stray quote.") from None
    if rows[-1] or reader.line_num > start + len(rows):
        _refuse_open_quotes(path, rows, start, separator)
    named, width = len(header), max(map(len, rows))
    if width * len(rows) > LIMIT_CELLS:
        raise InputError(f"{path} is over the limit of {LIMIT_CELLS:,} cells. Drop unused columns.")
    for row in (header, *rows):
        row.extend([""] * (width - len(row)))
    numbers = range(start + 1, start + 1 + len(rows))
    cells = pd.DataFrame(rows, index=numbers, dtype=object).apply(_tidy)
    filled = cells != ""
    # Comments and totals are known by their first cell, and by lacking what every case has.
    partial = ~filled[[header.index(name) for name in required]].all(axis=1)
    partial |= filled.sum(axis=1) == 1
    note = cells[0][partial].str.match(_NOT_A_CASE, case=False).reindex(numbers, fill_value=False)
    cells = cells[filled.any(axis=1) & ~note & (cells != cells.iloc[0]).any(axis=1)]
    if cells.empty:
        raise InputError(f"{path} has a header and no rows. Add a row for each case.")
    overflowing = cells.index[(cells.iloc[:, named:] != "").any(axis=1)]
    remedy = f"has more cells than the header. Put quotes round a cell that holds '{separator}'."
    raise_problems(path, [f"row {row} {remedy}" for row in overflowing])
    cells.columns = header
    twice = [name for name, count in Counter(header).items() if name and count > 1]
    raise_problems(path, [f"two columns are named '{name}'. Rename one." for name in twice])
    return Table(path, cells[[name for name in header if name]])


def _refuse_open_quotes(path: Path, rows: list[list[str]], start: int, separator: str) -> None:
    """Refuse a cell that has swallowed rows, but not a remark of several lines.

    Args:
        rows: the header and all that follows it, which ends in an empty row if all quotes close.
        start: how many rows come before the header.
    """
    width = len(rows[0])
    for number, row in enumerate(rows, start + 1):
        for column, cell in enumerate(row):
            later_lines = cell.split("\n")[1:]
            if not later_lines:
                continue
            # A second stray quote leaves the separators of a whole row between the two, or those
            # before this column if rows are ragged, or else it shifts the cells that follow.
            separators = cell.count(separator)
            holds_a_row = (
                separators >= width - 1
                or any(line.count(separator) >= max(column, 2) for line in later_lines)
                or (separators > 0 and len(row) != width)
            )
            if holds_a_row or row is rows[-1]:
                raise InputError(
                    f"{path}: row {number}: a quote opens in column {column + 1} and does not "
                    "close on that line, so the rows after it would be lost. Remove or close the "
                    "quote, or write the cell on one line."
                )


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
    needed = ", nor ".join(" or ".join(f"'{word}'" for word in required[n][:2]) for n in missing)
    seen = f" Its columns are: {listing(header)}." if header else ""
    raise InputError(f"{path} has no column {needed}.{seen} Name it in the header row.")


def write_table(path: Path, frame: pd.DataFrame) -> None:
    """Write a CSV file in which no text can run as a spreadsheet formula."""
    frame = frame.copy()
    for name in frame.select_dtypes(exclude="number"):
        text = frame[name].astype("string")
        frame[name] = text.mask(text.str.match(_FORMULA, na=False), "'" + text)
    write_text(path, frame.to_csv(index=False, lineterminator="\n"))
