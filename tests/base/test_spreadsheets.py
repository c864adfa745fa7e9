import datetime

import openpyxl
import pytest

from scantrial import InputError
from scantrial.base.tables import read_table

COLUMNS = {"patient": ["patient"]}


@pytest.fixture
def workbook():
    book = openpyxl.Workbook()
    for row in (["Audit"], [], ["Patient", "EF", "Tear"], [7, 0.55, True], [None, 0.125, False]):
        book.active.append(row)
    return book


def read(book, tmp_path):
    book.save(tmp_path / "labels.xlsx")
    return read_table(tmp_path / "labels.xlsx", COLUMNS)


def test_cells_read_as_the_sheet_shows_them(workbook, tmp_path):
    sheet = workbook.active
    sheet["A4"].number_format = "000"
    sheet["B4"].number_format = sheet["B5"].number_format = "0%"
    sheet.merge_cells("A4:A5")
    sheet["D3"], sheet["D4"] = "Seen", datetime.date(2024, 1, 2)
    sheet["Z1000000"].number_format = "0"
    table = read(workbook, tmp_path)
    assert table.cells["patient"].to_dict() == {4: "007", 5: "007"}
    assert [table.values(name) for name in ("ef", "tear", "seen")] == [
        [0.55, 0.125],
        [1, 0],
        ["2024-01-02", None],
    ]


def test_two_sheets_that_fit_are_refused_until_one_is_hidden(workbook, tmp_path):
    copy = workbook.copy_worksheet(workbook.active)
    with pytest.raises(InputError, match="Sheet, Sheet Copy"):
        read(workbook, tmp_path)
    copy.sheet_state = "hidden"
    assert len(read(workbook, tmp_path).cells) == 2


def test_a_formula_with_no_value_is_not_taken_for_unknown(workbook, tmp_path):
    workbook.active["B5"] = "=B4/2"
    with pytest.raises(InputError, match="cell B5 was never calculated"):
        read(workbook, tmp_path)


@pytest.mark.parametrize("name", ["labels.xlsx", "labels.xls"])
def test_what_is_no_workbook_is_refused(tmp_path, name):
    (tmp_path / name).write_text("patient\n7\n")
    with pytest.raises(InputError, match=r"as \.xlsx"):
        read_table(tmp_path / name, COLUMNS)
