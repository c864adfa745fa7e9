import pandas as pd
import pytest

from scantrial import InputError
from scantrial.base.tables import PATIENT_COLUMNS, read_table, write_table


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, {"patient": PATIENT_COLUMNS, "score": ["score"]})

    return read


@pytest.mark.parametrize(
    "text",
    [
        "patient,score\n007,0.5\nb,2\n",
        "\ufeffpatient;score\r\n007;0,5\r\nb;2\r\n",
        "Participant ID\tSCORE\n007\t0.5\nb\t2",
        "Scores, 2026\n\npatient,score\n\n007,0.5\n,\nb,2\n\n",
        'sep=;\n"patient";"score";;\n" 007 "; 5e-1;;\nb;2;;\n',
        ",patient,score\n0,007,.5\n# checked\n,patient,score\n1,b,2\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, text):
    table = read(text)
    assert table.cells["patient"].tolist() == ["007", "b"]
    assert table.numbers("score").tolist() == [0.5, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("patient,points\na,1\n", "no column 'score'.*patient, points"),
        ("patient,score\n", "no rows"),
        ("", "no column"),
        ("patient,score\na,0,5\n", "row 2 has more cells"),
        ("patient,score,Score\na,1,2\n", "two columns are named 'score'"),
        ("patient;score\na;1,234\n", "row 2.*thousands or decimals"),
        ("title\npatient,score\na,1\nb,high\n", "row 4: 'score' is 'high'"),
        ("patient,score\né,1\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_table_is_refused_with_its_row_and_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content).numbers("score")


def test_text_is_never_written_as_a_formula_and_reads_back_whole(tmp_path, read):
    names = ["=1+1", "@x", "-a", "plain"]
    write_table(tmp_path / "out.csv", pd.DataFrame({"patient": names, "score": [-1, 2, 3, 4]}))
    text = (tmp_path / "out.csv").read_text()
    assert text.splitlines()[1:4] == ["'=1+1,-1", "'@x,2", "'-a,3"]
    assert read(text).cells["patient"].tolist() == names


@pytest.mark.parametrize("cell", ["1,250.5", "1.250,5", "1\u00a0250,5", "\uff11250.5", "1'250.5"])
def test_thousands_marks_and_a_total_row(read, cell):
    table = read(f"patient;score;site\na;{cell};x\nb;#DIV/0!;y\nTotal;;\n")
    assert table.values("score") == [1250.5, None]


def test_a_point_among_decimal_commas_is_not_guessed(read):
    assert read("patient;score\na;1,250\nb;0,125\n").numbers("score").tolist() == [1.25, 0.125]
    with pytest.raises(InputError, match="thousands or decimals"):
        read("patient;score\na;1.250\nb;3,5\n").numbers("score")


@pytest.mark.parametrize(
    "rows",
    [
        'a,1,"big\nb,2,ok\nc,3,ok\n',
        'a,1,"big\nb,2,ok\nc,3,5 cm"\nd,4,ok\n',
        'a,1,"big\nb,2,"small" one\nc,3,ok\n',
        'a,"1,big\nb",2,ok\n',
        'a,1,"big\nb,2\nc,3,ok"\n',
        'a,"1,big',
    ],
)
def test_a_stray_quote_never_swallows_rows(read, rows):
    with pytest.raises(InputError, match="row 2: a quote opens"):
        read(f"patient,score,remark\n{rows}")


def test_a_remark_may_have_several_lines(read):
    table = read('patient,score,remark\na,1,"big, round\nand left"\nb,2,"5"" wide"\n')
    assert table.cells["remark"].tolist() == ["big, round\nand left", '5" wide']


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("+ - \N{MINUS SIGN} NA", [1, 0, 0, None]),
        ("++ + -", ["++", "+", "-"]),
        ("3 - -2", [3, None, -2]),
        ("55% 0 12.5%", [0.55, 0, 0.125]),
    ],
)
def test_signs_and_percentages_are_read_by_their_column(read, cells, values):
    rows = "".join(f"p{index},{cell}\n" for index, cell in enumerate(cells.split()))
    assert read(f"patient,score\n{rows}").values("score") == values


def test_a_bare_number_among_percentages_needs_a_heading_that_says_so(read):
    table = read("patient,score,EF (%)\na,55%,55%\nb,61,61\n")
    assert table.values("ef_(%)") == [55, 61]
    with pytest.raises(InputError, match=r"row 3.*% sign"):
        table.numbers("score")


def test_ids_that_say_where_their_numbers_end_are_different_patients(read):
    ids = ["1-12", "11-2", "1.1", "1.10", "10", "100", "a1b", "ab1"]
    table = read("patient,score\n" + "".join(f"{patient},1\n" for patient in ids))
    assert table.names("patient").tolist() == ids
