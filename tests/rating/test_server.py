import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx2
import pytest
from fastapi.testclient import TestClient

from scantrial import InputError
from scantrial.rating.answers import AnswerStore, list_sheet_files
from scantrial.rating.questionnaire import Questionnaire
from scantrial.rating.reader_study.key import UnblindingKey
from scantrial.rating.server import create_rating_app, serve_rating

HERE = "http://127.0.0.1:8765"


@pytest.fixture
def folder(prepared):
    return prepared(patients=4, context=0)


@pytest.fixture
def client(folder):
    with TestClient(create_rating_app(AnswerStore(folder)), base_url=HERE) as client:
        yield client


@pytest.fixture
def stored_client(stored_study):
    with TestClient(create_rating_app(AnswerStore(stored_study)), base_url=HERE) as client:
        yield client


def items(client, rater="r1"):
    return client.post("/sitting", json={"rater": rater}).json()["items"]


def answer(client, item, rater="r1", question="quality", value=2, **options):
    reply = {"rater": rater, "item": item, "question": question, "value": value}
    return client.post("/answer", json=reply, **options)


def test_nothing_served_tells_the_arm(client):
    sitting = client.post("/sitting", json={"rater": "r1"})
    shown = [client.get(f"/pictures/{item['pictures'][0]}") for item in sitting.json()["items"]]
    assert len({(tuple(r.headers.items()), len(r.content), r.content[:41]) for r in shown}) == 1
    stacks = [client.get(f"/stacks/{item['stack']['token']}") for item in sitting.json()["items"]]
    for response in (client.get("/"), sitting, *shown, *stacks):
        assert response.status_code == 200
        for word in (b"high-field", b"low-field", b"case-", b"volume-", b'"group"'):
            assert word not in response.content
    for path in (
        "/key.json",
        "/pictures/key.json",
        "/pictures/..%2Fkey.json",
        "/stacks/key.json",
        "/docs",
    ):
        assert client.get(path).status_code == 404


def test_each_rater_has_a_lasting_order_that_keeps_a_patients_slices_apart(client, folder):
    first, again, other = (
        [i["id"] for i in items(client, name)] for name in ("R 1", " r  1", "r2")
    )
    origins = UnblindingKey.read(folder).origins
    assert first == again != other
    assert sorted(first) == sorted(other) == sorted(origins)
    assert all(origins[a].patient != origins[b].patient for a, b in pairwise(first))


def test_a_later_answer_replaces_only_that_raters_own(client):
    item = items(client)[0]["id"]
    for rater, value in [("r1", 2), ("r2", 3), ("r1", 5)]:
        assert answer(client, item, rater, value=value).status_code == 204
    for rater, value in [("r1", 5), ("r2", 3)]:
        answered = {i["id"]: i["answers"] for i in items(client, rater) if i["answers"]}
        assert answered == {item: {"quality": value}}


@pytest.mark.parametrize(
    ("typed", "alike"),
    [
        ("Dr. Chen", []),
        ("Dr Chen", [("Dr. Chen", 1, False)]),
        ("wei CHÉN", [("Dr. Chen", 1, False)]),
        ("js", [("JS", 0, True)]),
        ("J. S.", [("JS", 0, False)]),
        ("Jo Smith", [("JS", 0, False)]),
        ("Dr. Cheng", []),
        ("Dr. Li", []),
        ("...", []),
    ],
)
def test_a_name_like_an_earlier_one_is_queried(typed, alike, stored_client):
    items(stored_client, "JS")  # JS has started, and has yet to answer.
    found = stored_client.post("/namesakes", json={"rater": typed}).json()
    assert [(n["name"], min(n["answered"], 1), n["shares_sheet"]) for n in found] == alike


def test_another_spelling_never_writes_on_a_raters_sheet(client, folder):
    item = items(client, "JS")[0]["id"]
    answer(client, item, "JS", value=2)
    assert answer(client, item, "js", value=5).status_code == 409
    assert client.post("/marks", json={"rater": "js", "item": item, "marks": []}).status_code == 409
    assert client.post("/sitting", json={"rater": "js"}).status_code == 409
    assert AnswerStore(folder).read_sheet("JS").values_of(item) == {"quality": 2}


def test_marks_outside_the_stack_are_refused(client, folder):
    item, mark = items(client)[0]["id"], {"slice": 0, "row": 3.5, "column": 7}
    wrong = [[mark | change] for change in ({"slice": 9}, {"row": -1}, {"column": 513})]
    for marks in [*wrong, [mark] * 101]:
        reply = client.post("/marks", json={"rater": "r1", "item": item, "marks": marks})
        assert reply.is_client_error
    assert not list_sheet_files(folder)


def test_answers_given_at_once_are_all_kept(client):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda item: answer(client, item["id"]), items(client)))
    assert all(item["answers"] for item in items(client))


def test_a_name_never_becomes_a_path(client, folder):
    answer(client, items(client)[0]["id"], "../../x")
    assert [sheet.rater for sheet in AnswerStore(folder).read_sheets()] == ["../../x"]
    assert not (folder.parent / "x").exists()


def test_impossible_answers_and_other_sites_are_refused(client, folder):
    item = items(client)[0]["id"]
    wrong = [{"value": 6}, {"value": True}, {"question": "age"}, {"rater": " "}, {"rater": "a\nb"}]
    foreign = [{"Host": "other.example"}, {"Origin": "http://other.example"}, {"Origin": "null"}]
    foreign.append({"Origin": "http://127.0.0.1:1"})
    for changes in [*wrong, *({"headers": headers} for headers in foreign)]:
        assert answer(client, item, **changes).is_client_error, changes
    assert answer(client, "0" * 24).is_client_error
    assert all(client.get("/", headers=headers).is_client_error for headers in foreign)
    assert not list_sheet_files(folder)
    assert answer(client, item, headers={"Origin": HERE}).is_success


def test_a_damaged_sheet_is_reported_and_left_alone(client, folder, caplog):
    item = items(client)[0]["id"]
    answer(client, item)
    (file,) = list_sheet_files(folder)
    file.write_text("{")
    refused = answer(client, item)
    assert (refused.status_code, file.read_text()) == (500, "{")
    assert "answers.json" in caplog.text and "answers.json" not in refused.text
    with pytest.raises(InputError, match=r"answers\.json is damaged"):
        create_rating_app(AnswerStore(folder))


def test_a_copied_sheet_is_not_a_second_rater(folder, rate):
    rate(folder, "r1", lambda _: [1])
    shutil.copytree(list_sheet_files(folder)[0].parent, folder / "answers" / "backup")
    with pytest.raises(InputError, match="is a copy"):
        AnswerStore(folder).read_sheets()


def test_serving_stops_at_once_where_it_cannot_work(folder, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="--port"):
        serve_rating(folder, port=taken.getsockname()[1])
    monkeypatch.delattr(socket, "create_server")
    with pytest.raises(InputError, match="raters will type"):
        serve_rating(folder, host="0.0.0.0")
    with pytest.raises(InputError, match=r"has no rating\.json"):
        serve_rating(tmp_path)
    stack = next(folder.glob("pictures/*.npy"))
    stack.write_bytes(stack.read_bytes()[:-2])
    with pytest.raises(InputError, match="npy is missing or damaged"):
        serve_rating(folder)
    next(folder.glob("pictures/*.png")).unlink()
    with pytest.raises(InputError, match="png is missing"):
        serve_rating(folder)


def test_an_answer_outlives_a_kill_and_nothing_is_logged(folder, served):
    item = Questionnaire.read(folder).items[0].id
    with served(folder) as (process, url), httpx2.Client(base_url=url, trust_env=False) as client:
        with pytest.raises(InputError, match="Another scantrial process"):
            serve_rating(folder, port=0)
        assert answer(client, item).is_success
        process.kill()
    with served(folder) as (process, url), httpx2.Client(base_url=url, trust_env=False) as client:
        assert [i["id"] for i in items(client) if i["answers"] == {"quality": 2}] == [item]
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == "Stopped. The same command carries on.\n"
