import pandas as pd
import pytest

from scantrial import InputError
from scantrial.base.tables import PATIENT, read_table, write_table


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, {"patient": PATIENT, "score": ["score"]})

    return read


@pytest.mark.parametrize(
    "text",
    [
        "patient,score\n007,0.5\nb,2\n",
        "\ufeffpatient;score\r\n007;0,5\r\nb;2\r\n",
        "Participant ID\tSCORE\n007\t0.5\nb\t2",
        "Scores, 2026\n\npatient,score\n\n007,0.5\n,\nb,2\n\n",
        'sep=;\n"patient";"score";;\n" 007 "; 5e-1;;\nb;2;;\n',
        ",patient,score\n0,007,50%\n# checked\n,patient,score\n1,b,2\n",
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
