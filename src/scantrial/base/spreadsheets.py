"""Excel workbooks, turned into the text that the same sheets would be as CSV."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any

from scantrial.base.errors import InputError

MAX_UNPACKED_MB = 100  # of XML, which takes about 30 times as much memory
MAX_CELLS = 10_000_000
_OTHER_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers")


def is_workbook(path: Path) -> bool:
    """Return whether a file is named as a spreadsheet program's own, and not as text."""
    return path.suffix.lower() in (".xlsx", ".xlsm", *_OTHER_SUFFIXES) and path.is_file()


def read_sheets(path: Path) -> dict[str, str]:
    """Return each visible sheet as CSV text, by its name. Rows keep their numbers."""
    status = path.stat()
    return _read_sheets(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=1)  # a table is searched for several kinds of header in turn
def _read_sheets(path: Path, version: tuple[int, ...]) -> dict[str, str]:
    import openpyxl  # most commands never need it

    if path.suffix.lower() in _OTHER_SUFFIXES:
        raise InputError(f"{path} is in a format that is not read. Save it as .xlsx or CSV.")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_MB * 1e6:
                raise InputError(f"{path} unpacks to over {MAX_UNPACKED_MB} MB. Save it as CSV.")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they concern styles and drop-down lists
            values, formulas = (
                openpyxl.load_workbook(path, data_only=data_only) for data_only in (True, False)
            )
    except (InputError, PermissionError):
        raise
    except Exception:  # the parsers meet damage with every kind of exception
        raise InputError(
            f"{path} is damaged, has a password, or is no Excel workbook. Save it again as .xlsx."
        ) from None
    return {
        sheet.title: _to_csv(path, sheet, formulas[sheet.title])
        for sheet in values.worksheets
        if sheet.sheet_state == "visible"
    }


def _to_csv(path: Path, sheet: Any, formulas: Any) -> str:
    texts = {}
    # Iterating by rows would create every empty cell up to the last one that has a style.
    for (row, column), cell in sheet._cells.items():
        if cell.value is not None:
            texts[row, column] = _format_cell(cell.value, cell.number_format)
        elif cell.data_type == "n" and formulas.cell(row, column).data_type == "f":
            raise InputError(
                f"{path}: the formula in cell {cell.coordinate} was never calculated. Open the "
                "file in a spreadsheet, and save it."
            )
    for merged in sheet.merged_cells.ranges:  # a cell that spans rows holds for each of them
        if text := texts.get((merged.min_row, merged.min_col)):
            rows = range(merged.min_row, merged.max_row + 1)
            texts |= {(row, merged.min_col): text for row in rows}
    height, width = (max((place[axis] for place in texts), default=0) for axis in (0, 1))
    if height * width > MAX_CELLS:
        raise InputError(f"{path} is over the limit of {MAX_CELLS:,} cells. Drop unused columns.")
    output = io.StringIO()
    csv.writer(output).writerows(
        [texts.get((row, column), "") for column in range(1, width + 1)]
        for row in range(1, height + 1)
    )
    return output.getvalue()


def _format_cell(value: object, number_format: str) -> str:
    """Return a cell as the sheet shows it, but with all its digits."""
    if isinstance(value, datetime.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return " ".join(str(value).splitlines())
    if re.search(r'(?<![\\"])%', number_format):
        return f"{100 * value:.15g}%"
    if re.fullmatch("00+", number_format) and value == int(value):  # an ID with leading zeros
        return f"{int(value):0{len(number_format)}d}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"
