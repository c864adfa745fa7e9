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
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scantrial.base.errors import InputError, format_list, raise_problems
from scantrial.base.files import expand_home, read_text, write_text
from scantrial.base.patient_ids import PatientIds
from scantrial.base.spreadsheets import is_workbook, read_sheets

MAX_MB = 500
MAX_CELLS = 100_000_000
MAX_HEADER_ROW = 50
_MAX_SUGGESTIONS = 12  # each lists a folder, and an error shows no more problems than this
PATIENT_COLUMNS = (
    "patient",
    "participant_id",
    "patient_id",
    "participant",
    "subject",
    "subject_id",
    "patientid",
)
_DASHES = {"-", "\N{MINUS SIGN}", "\N{EN DASH}", "\N{EM DASH}"}
UNKNOWN = {"", "na", "n/a", "#n/a", "nan", "null", "unknown", "?", *_DASHES}
UNKNOWN |= {"#div/0!", "#value!", "#ref!", "#num!", "#null!"}
YES_NO = {"yes": 1.0, "y": 1.0, "true": 1.0, "positive": 1.0}
YES_NO |= {"no": 0.0, "n": 0.0, "false": 0.0, "negative": 0.0}
# Numbers such as 1,234.5, 1.234,5, 1 234 and 1'234. The group that matches is the thousands mark.
_THOUSANDS = re.compile(r"-?\d{1,3}(?:([,.])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+|([ '])\d{3}[\d ',.]*)")
_PLUS_GRADE = re.compile(r"\d?\++|\+/?-")  # +, ++, 2+ and +/-, as laboratories report
_IN_PERCENT = re.compile(r"%|percent|(^|[\W_])pct")
_COMMENT_OR_TOTAL = r"#|```|(total|sum|mean|average)s?:?$"
_FORMULA = "[=+@\t\r-]"  # a spreadsheet would run a cell that starts with one of these


def fold_case(typed: str) -> str:
    """Return text without differences of letter case, Unicode form and surrounding space."""
    return unicodedata.normalize("NFKC", typed).strip().casefold()


def column_name(typed: str) -> str:
    """Return a heading as it is matched and stored: in lower case, with underscores."""
    return re.sub(r"[\s_-]+", "_", fold_case(typed))


@dataclass(frozen=True)
class Table:
    """A table's cells as text, indexed by the row number that a spreadsheet shows.

    Columns are long and repetitive, so each method works on a column's distinct cells.
    """

    path: Path
    cells: pd.DataFrame

    def __contains__(self, column: str) -> bool:
        return column in self.cells

    def unknown(self, column: str) -> pd.Series:
        """Return which cells of a column hold no value. Among plus signs, a dash means negative."""
        codes, distinct = pd.factorize(self.cells[column])
        text = [fold_case(cell) for cell in distinct]
        blanks = UNKNOWN - _DASHES if any(map(_PLUS_GRADE.fullmatch, text)) else UNKNOWN
        return pd.Series(np.array([cell in blanks for cell in text])[codes], self.cells.index)

    def refuse(self, column: str, is_wrong: pd.Series, remedy: str) -> None:
        """Raise an error that lists the rows marked in `is_wrong`, if there are any."""
        problems = []
        for row, cell in self.cells[column][is_wrong].items():
            content = f"{cell!r:.60}" if cell else "empty"
            problems.append(f"row {row}: '{column}' is {content}. {remedy}")
        raise_problems(self.path, problems)

    def numbers(self, column: str) -> NDArray[np.float64]:
        """Read a column as numbers: NaN where unknown, and 1 and 0 for yes and no, or + and -."""
        values = self._parse(column)
        self.refuse(column, values.isna() & ~self.unknown(column), "Write a number.")
        return values.to_numpy(float)

    def indices(self, column: str) -> NDArray[np.int64]:
        """Read a column of whole numbers from 0, with none missing."""
        values = self.numbers(column)
        is_index = (values >= 0) & (values < 2**31) & (values == np.round(values))
        self.refuse(column, ~is_index, "Write a whole number, 0 or more.")
        return values.astype(np.int64)

    def names(self, column: str) -> pd.Series:
        """Read a column of names. Those that differ only in case take the first spelling.

        The column `patient` is refused if two IDs differ only in zeros or separators: taken for
        two patients, one person could be both trained and tested on.
        """
        codes, distinct = pd.factorize(self.cells[column])
        if column == "patient":
            self._refuse_two_spellings(distinct)
        spellings: dict[str, str] = {}
        names = np.array(
            [spellings.setdefault(fold_case(cell), cell) for cell in distinct], dtype=object
        )
        return pd.Series(names[codes], self.cells.index)

    def paths(self, column: str) -> pd.Series:
        """Read a column of paths relative to the table. Each must exist, or be unknown (None)."""
        cells = self.cells[column].str.replace("\\", "/")
        paths = cells.map(lambda cell: self.path.parent / expand_home(cell))
        is_missing = ~self.unknown(column) & ~paths.map(Path.exists).astype(bool)
        problems: list[str] = []
        for row, path in paths[is_missing].items():
            hint = "Paths are relative to the table."
            if len(problems) < _MAX_SUGGESTIONS and path.parent.is_dir():
                siblings = [other.name for other in path.parent.iterdir()]
                if nearest := difflib.get_close_matches(path.name, siblings, n=1):
                    hint = f"Did you mean '{nearest[0]}'?"
            problems.append(f"row {row}: the {column} '{cells[row]}' does not exist. {hint}")
        raise_problems(self.path, problems)
        return paths.where(~self.unknown(column), None)

    def values(self, column: str) -> list[float | str | None]:
        """Read each cell as None if it is unknown, as a number if it is one, and else as a name."""
        cells = zip(self._parse(column), self.names(column), self.unknown(column), strict=True)
        values: list[float | str | None] = []
        for number, name, is_unknown in cells:
            if is_unknown:
                values.append(None)
            else:
                values.append(name if np.isnan(number) else number)
        return values

    def _refuse_two_spellings(self, patients: Sequence[str]) -> None:
        ids = PatientIds()
        first_spellings = {patient: ids.add(patient) for patient in patients}
        respelled = {
            patient
            for patient in patients
            if fold_case(first_spellings[patient]) != fold_case(patient)
        }
        cells = self.cells["patient"]
        problems = [
            f"row {row}: the ID {patient!r:.60} differs only in its zeros or separators from "
            f"{first_spellings[patient]!r:.60}. "
            "Spell one patient one way. If they are two, rename one."
            for row, patient in cells[cells.isin(respelled)].drop_duplicates().items()
        ]
        raise_problems(self.path, problems)

    def _parse(self, column: str) -> pd.Series:
        """Return a column's numbers, with NaN for every cell that is not one."""
        codes, distinct = pd.factorize(self.cells[column])
        texts = [fold_case(cell) for cell in distinct]

        def to_rows(values: NDArray[Any]) -> pd.Series:
            return pd.Series(values[codes], self.cells.index)

        remedy = "The mark could stand for thousands or decimals. Write 1234, or 1.234 throughout."
        self.refuse(column, to_rows(_find_ambiguous_marks(texts)), remedy)
        values = np.array([_parse_number(text.removesuffix("%")) for text in texts], dtype=float)
        if {text for text in texts if _PLUS_GRADE.fullmatch(text)} == {"+"}:
            values[[text == "+" for text in texts]] = 1
            values[[text in _DASHES for text in texts]] = 0
        is_number = np.isfinite(values)
        has_percent_sign = np.array([text.endswith("%") for text in texts]) & is_number
        # Under a heading that says percent, 55% is 55, as a bare 55 is.
        if has_percent_sign.any() and not _IN_PERCENT.search(column):
            remedy = "Other cells have a % sign. Write it in every cell of the column, or in none."
            self.refuse(column, to_rows(~has_percent_sign & is_number & (values != 0)), remedy)
            values /= 100
        return to_rows(np.where(is_number, values, np.nan))


def _find_ambiguous_marks(texts: Sequence[str]) -> NDArray[np.bool_]:
    """Return which of a column's cells have a mark that could be a decimal or a thousands mark.

    1,234 is a decimal only if the column has other decimal commas, and then 1.234 is ambiguous.
    """
    decimal_comma = re.compile(r"-?(0,\d+|[\d. ]*,(\d\d?|\d{4,}))%?")
    mark = r"\." if any(map(decimal_comma.fullmatch, texts)) else ","
    ambiguous = re.compile(rf"-?[1-9]\d{{0,2}}{mark}\d{{3}}")
    return np.array([bool(ambiguous.fullmatch(text)) for text in texts])


def _parse_number(cell: str) -> float:
    if grouped := _THOUSANDS.fullmatch(cell):
        cell = cell.replace(grouped[1] or grouped[2], "")
    cell = cell.replace(",", ".").replace("\N{MINUS SIGN}", "-").replace("_", " ")
    try:
        return float(cell)
    except ValueError:
        return YES_NO.get(cell, np.nan)


def read_table(path: Path, required: Mapping[str, Sequence[str]]) -> Table:
    """Read a table, as text or `.xlsx`, as a spreadsheet or a person saved it.

    The sheet, the separator and the header's row are those that show the required columns, so none
    is guessed from the data.

    Args:
        required: the accepted spellings of each necessary column, by its name in the result.
    """
    sheets = _read_texts(path)
    fitting = [name for name, text in sheets.items() if _has_header(path, text, required)]
    if len(fitting) > 1:
        raise InputError(
            f"{path} has such a table on each of the sheets {format_list(fitting)}. Hide all but "
            "one, or save each as a file of its own."
        )
    text = sheets[fitting[0]] if fitting else next(iter(sheets.values()), "")
    try:
        separator, start, header = _find_header(path, text, required)
        # The two line ends give a last, empty row, unless a quote is still open.
        reader = csv.reader(io.StringIO(f"{text}\n\n"), delimiter=separator, skipinitialspace=True)
        rows = list(islice(reader, start, None))
    except csv.Error as error:
        raise InputError(f"{path} is not a table ({error}). Check for a stray quote.") from None
    if rows[-1] or reader.line_num > start + len(rows):
        _refuse_open_quotes(path, rows, start, separator)
    header_width, width = len(header), max(map(len, rows))
    if width * len(rows) > MAX_CELLS:
        raise InputError(f"{path} is over the limit of {MAX_CELLS:,} cells. Drop unused columns.")
    for row in (header, *rows):
        row.extend([""] * (width - len(row)))
    row_numbers = range(start + 1, start + 1 + len(rows))
    cells = pd.DataFrame(rows, index=row_numbers, dtype=object).apply(_clean_cells)
    cells = cells[_find_data_rows(cells, [header.index(name) for name in required])]
    if cells.empty:
        raise InputError(f"{path} has a header and no rows. Add a row for each case.")
    overflowing = cells.index[(cells.iloc[:, header_width:] != "").any(axis=1)]
    remedy = f"has more cells than the header. Put quotes round a cell that holds '{separator}'."
    raise_problems(path, [f"row {row} {remedy}" for row in overflowing])
    cells.columns = header
    repeated = [name for name, count in Counter(header).items() if name and count > 1]
    raise_problems(path, [f"two columns are named '{name}'. Rename one." for name in repeated])
    return Table(path, cells[[name for name in header if name]])


def _find_data_rows(cells: pd.DataFrame, required_columns: list[int]) -> pd.Series:
    """Return which rows are not empty, a comment, a total or a copy of the first (the header)."""
    is_filled = cells != ""
    # Comments and totals are known by their first cell, and by lacking what every case has.
    is_incomplete = ~is_filled[required_columns].all(axis=1) | (is_filled.sum(axis=1) == 1)
    is_remark = cells[0][is_incomplete].str.match(_COMMENT_OR_TOTAL, case=False)
    is_remark = is_remark.reindex(cells.index, fill_value=False)
    is_header = (cells == cells.iloc[0]).all(axis=1)
    return is_filled.any(axis=1) & ~is_remark & ~is_header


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
    """Return whether `read_table` would find these columns."""
    return any(_has_header(path, text, required) for text in _read_texts(path).values())


def _read_texts(path: Path) -> dict[str, str]:
    """Return a workbook's sheets as CSV text by their names, or else a text file's content."""
    return read_sheets(path) if is_workbook(path) else {"": read_text(path, MAX_MB)}


def _has_header(path: Path, text: str, required: Mapping[str, Sequence[str]]) -> bool:
    try:
        _find_header(path, text, required)
    except (InputError, csv.Error):
        return False
    return True


def _clean_cells(column: pd.Series) -> pd.Series:
    """Strip spaces, and the apostrophe with which `write_table` disarms a formula."""
    codes, distinct = pd.factorize(column)
    cells = [cell.strip() for cell in distinct]
    cells = [
        cell[1:] if cell[:1] == "'" and re.match(_FORMULA, cell[1:]) else cell for cell in cells
    ]
    return pd.Series(np.array(cells, dtype=object)[codes], column.index, dtype=object)


def _find_header(
    path: Path, text: str, required: Mapping[str, Sequence[str]]
) -> tuple[str, int, list[str]]:
    """Return the separator, the number of rows above the header, and the columns' names."""
    fewest_missing = list(required)
    closest_header: list[str] = []
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text[:100_000]), delimiter=separator, skipinitialspace=True)
        for index, row in enumerate(islice(reader, MAX_HEADER_ROW)):
            header = [column_name(cell) for cell in row]
            for name, spellings in required.items():
                if spelling := next((word for word in spellings if word in header), None):
                    header = [name if word == spelling else word for word in header]
            missing = [name for name in required if name not in header]
            if not missing:
                return separator, index, header
            if len(missing) < len(fewest_missing):
                fewest_missing, closest_header = missing, header
    needed = [" or ".join(f"'{word}'" for word in required[name][:2]) for name in fewest_missing]
    columns = f" Its columns are: {format_list(closest_header)}." if closest_header else ""
    raise InputError(
        f"{path} has no column {', nor '.join(needed)}.{columns} Name it in the header row."
    )


def write_table(path: Path, frame: pd.DataFrame) -> None:
    """Write a CSV file in which no text can run as a spreadsheet formula."""
    frame = frame.copy()
    for name in frame.select_dtypes(exclude="number"):
        text = frame[name].astype("string")
        frame[name] = text.mask(text.str.match(_FORMULA, na=False), "'" + text)
    write_text(path, frame.to_csv(index=False, lineterminator="\n"))
