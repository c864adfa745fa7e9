"""The protocol, the images that come back, and clients that go wrong."""

import gc
import logging
import sqlite3
import struct
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import h5py
import httpx2 as httpx
import numpy as np
import pytest

from benchmarks.fastmri_files import fft2
from scantrial import InputError, read_scan
from scantrial.serving.privacy import remove_identifiers
from scantrial.serving.sending import send


@pytest.mark.parametrize("options", ["-m 64", "-m 33 -c 3 -C -r 2"])
def test_the_images_are_those_of_ismrmrd_tools(tool, serving, wire, tmp_path, options):
    tool(f"ismrmrd_generate_cartesian_shepp_logan {options} -o scan.h5")
    tool("ismrmrd_recon_cartesian_2d scan.h5")
    with h5py.File(tmp_path / "scan.h5") as file:
        theirs, header = file["dataset/cpp/data"][()].squeeze(), file["dataset/xml"][0].decode()
        heads = file["dataset/data"]["head"]
        packed = heads.astype([(name, heads.dtype[name]) for name in heads.dtype.names])
        readouts = [
            struct.pack("<H", 1008) + head.tobytes() + data.tobytes()
            for head, data in zip(packed, file["dataset/data"]["data"], strict=True)
        ]
    with serving() as server:
        answer = wire.play(server.port, [wire.config(), wire.text(3, header), *readouts])
        sent = send(tmp_path / "scan.h5", port=server.port)
    ours = answer.series[1][-1].pixels
    assert np.abs(ours - theirs * (ours.max() / theirs.max())).max() <= 1  # grey level
    assert set(answer.series) == {1, 100} and answer.result.slices == 1
    assert np.array_equal(sent.images[-2].pixels[0, 0], ours)


def test_a_slice_comes_back_in_its_place_before_the_next_is_sent(serving, wire):
    image = np.zeros((1, 16, 10))
    image[0, 8 + 2, 5 - 3] = 1
    lines = [wire.readout(fft2(image)[..., n], n, 0, height=12) for n in range(10)]
    with serving() as server, wire.connected(server.port) as (link, stream):
        link.sendall(b"".join([wire.config(), wire.header((16, 10), (32, 30, 5), 2), *lines]))
        early = wire.next(stream)
        assert server.results()[0].status == "receiving"
    (y, x), (centre, along_x, along_y, _) = np.argwhere(early.pixels > 0.5)[0], early.place
    assert (early.uid, early.extent) == (77, (32, 30, 5))
    np.testing.assert_allclose(centre + (x - 8) * 2 * along_x + (y - 5) * 3 * along_y, [-9, 4, 12])


def test_an_average_that_was_not_announced_gives_a_corrected_series(serving, wire, patient):
    scan = patient(slices=1)
    more = [wire.readout(3 * scan.kspace[0, 0, 0, :, :, n], n, average=1) for n in range(48)]
    with serving() as server:
        answer = wire.play(server.port, wire.scan(scan) + more)
    wire.assert_shows(answer.series[1], scan.image())
    wire.assert_shows(answer.series[2], 2 * scan.image())


def test_a_series_has_one_scale_in_dicom_however_bright_its_later_slices(serving, wire, patient):
    scan = patient(slices=3)
    scan = replace(
        scan, kspace=scan.kspace * np.float32([1e-6, 3e-6, 1e-4]).reshape(3, 1, 1, 1, 1, 1)
    )
    with serving() as server:
        series = wire.play(server.port, wire.scan(scan)).series[1]
    wire.assert_shows(series, scan.image())
    slopes = [float(image.meta.get("RescaleSlope", [1])[0]) for image in series]
    peaks = np.multiply([image.pixels.max() for image in series], slopes)
    assert slopes[:2] == [1, 1] and max(image.pixels.max() for image in series) < 2**15
    true_peaks = scan.image().max(axis=(1, 2, 3, 4))
    np.testing.assert_allclose(peaks / peaks[0], true_peaks / true_peaks[0], rtol=1e-3)


def test_checks_adjustments_and_plain_reconstruction_leave_no_result(serving, wire, patient):
    scan = patient()
    start, *rest = wire.scan(scan)
    with serving() as server:
        for session in ([start], [start, rest[0], wire.readout(np.ones((2, 9)), flags=[19])]):
            assert wire.play(server.port, session).series == {}
        plain = wire.play(server.port, [wire.config("images"), *rest[:-1]])
        assert "does not define" in wire.play(server.port, [b"GET / HTTP/1.1\r\n\r\n"]).words
        assert server.results() == []
    assert set(plain.series) == {1} and len(plain.series[1]) == 6
    wire.assert_shows(plain.series[1][:5], scan.image()[:5])


def test_each_bad_stream_ends_cleanly_and_loses_no_result(serving, wire, patient, caplog):
    scan = patient()
    good, huge = wire.scan(scan), bytearray(wire.readout(np.ones((1, 1))))
    huge[36:42] = b"\xff" * 6
    image = bytearray(wire.image(np.ones((1, 1)), (1, 1, 1)))
    wide, wordy = image[:18] + b"\xff" * 6 + image[24:], image[:200] + b"\xff" * 8
    entities = wire.text(3, '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>')
    bad = [
        ([*good[:60], good[60][:400]], "ended before"),
        ([*good[:60], struct.pack("<H", 999), *good[60:]], "the ID 999"),
        ([*good[:60], struct.pack("<HI", 5, 2**32 - 1)], "over the limit of 2,000,000"),
        ([*good[:60], huge], "over the limit of 64,000,000"),
        ([*good[:60], wide], "over the limit of 64,000,000"),
        ([*good[:60], wordy], "over the limit of 2,000,000"),
        (good + good[2:] * 8, "over the limit of 1,000,000 bytes"),
        ([*good[:2], good[1]], "two XML headers"),
        ([good[0], *good[2:], wire.close], "before any XML header"),
        ([good[0], entities, *good[2:], wire.close], "DOCTYPE"),
        ([good[0], wire.header((48, 30000), (1, 1, 1), 6), *good[2:], wire.close], "room for"),
        ([*good[:2], wire.close], "no image readouts"),
        ([*wire.scan(scan, range(0, 48, 2)), wire.close], "gaps between its lines"),
        ([*wire.scan(scan, range(40)), wire.close], "40 of its 48 lines"),
        ([*wire.scan(replace(scan, kspace=scan.kspace * np.nan)), wire.close], "NaN"),
    ]
    with serving(scan_mb=1) as server:
        first = wire.play(server.port, good).result
        for messages, cause in bad:
            result = wire.play(server.port, messages, close=False).result
            assert result.status == "cannot assess" and cause in result.reason
            assert result.outcome == "resend"
        last = wire.play(server.port, good).result
        stored = server.results()
    assert (stored[0], len(stored), stored[-1]) == (last, len(bad) + 2, first)
    assert last.quality and last.quality == first.quality
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_a_few_lines_cannot_claim_a_vast_image(serving, wire):
    lines = [wire.readout(np.ones((1, 4000)), n, flags=[8] * n) for n in range(2)]
    with serving() as server:
        answer = wire.play(server.port, [wire.header((4000, 4000), (1, 1, 1), 1), *lines])
    assert "would fill 16,000,000 samples" in answer.result.reason and set(answer.series) == {100}


def test_a_stalled_client_disturbs_nobody_and_is_dropped(serving, wire, patient):
    good = wire.scan(patient())
    with serving() as server, wire.connected(server.port) as (link, stream):
        link.sendall(b"".join(good[:60]) + good[60][:100])
        wire.next(stream)
        assert wire.play(server.port, good).result.quality
    for limit, cause in [("idle_s", "nothing came for 0.3 s"), ("session_s", "limit of 0.3 s")]:
        with serving(**{limit: 0.3}) as server, wire.connected(server.port) as (link, stream):
            link.sendall(b"".join(good[:60]))
            assert cause in wire.answer(stream).words


def test_one_address_cannot_take_every_connection(serving, wire, patient):
    good = wire.scan(patient())
    with serving(connections=1) as server, wire.connected(server.port) as (link, stream):
        link.sendall(b"".join(good[:60]))
        wire.next(stream)
        with wire.connected(server.port) as (_, refused):
            assert "limit of connections" in wire.answer(refused).words
        assert wire.play(server.port, good, source="127.0.0.2").result.quality


def test_only_listed_clients_get_in_and_the_page_then_needs_its_token(serving, wire, patient):
    with serving(allow=["127.0.0.2"]) as server, httpx.Client(trust_env=False) as web:
        with wire.connected(server.port) as (_, stream):
            assert stream.read() == b""
        assert wire.play(server.port, wire.scan(patient()), source="127.0.0.2").result.id == 1
        page, token = server.page.split("?")
        for path in ("", "scans", "scans/1", "scans/1/slices.svg", "scans/1/thumbnail.png"):
            codes = [
                web.get(f"{page}{path}?{query}").status_code for query in ("", "token=é", token)
            ]
            assert codes == [401, 401, 200]
        assert web.put(f"{page}scans/1/dismissal").status_code == 401
        assert web.get(f"{page}health").json()["status"] == "ok"
        assert web.get(server.page, headers={"Host": "other.example"}).status_code == 400
    with serving(allow=["127.0.0.2"]) as server:
        assert server.page.endswith(token)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "192.0.2.1"}, "needs --allow"),
        ({"host": "0.0.0.0", "allow": ["10.0.0.1"]}, "every network"),
        ({"allow": ["0.0.0.0/0"]}, "List the scanners"),
        ({"allow": ["scanner"]}, "IPv4 addresses"),
        ({"idle_s": 0}, "idle_s"),
        ({"watch": "absent"}, "not a folder"),
    ],
)
def test_unsafe_settings_are_refused_before_anything_listens(serving, options, message):
    with pytest.raises(InputError, match=message):
        serving(**options)


def test_a_kill_mid_scan_loses_no_result_and_no_identifier_is_kept(
    served, serving, wire, patient, tmp_path
):
    series = (
        "<seriesDescription>Quillfeather</seriesDescription><seriesTime>1961-07-23</seriesTime>"
        "<initialSeriesNumber>19610723</initialSeriesNumber>"
    )
    name = "FLAIR for QUILLFEATHER, zed xk4471 19610723"
    good = wire.scan(patient(), protocol=name, series=series)
    named = wire.text(3, "<a><sequenceParameters><TR>Quillfeather</TR></sequenceParameters></a>")
    with served("--out", "out") as (process, port, page), httpx.Client(trust_env=False) as web:
        finished = wire.play(port, good).result
        assert "header cannot be read" in wire.play(port, [good[0], named, *good[2:]]).words
        with wire.connected(port) as (link, stream):
            link.sendall(b"".join(good[:60]))
            wire.next(stream)
            shown = web.get(f"{page}scans").content
            process.kill()
            log = process.stdout.read()
    stored = b"".join(path.read_bytes() for path in (tmp_path / "out").glob("*.sqlite*"))
    assert b"FLAIR for" in shown and b"FLAIR for" in stored and "Scan 1: " in log
    for private in ("quillfeather", "zed ", "xk4471", "19610723", "1961-07", "826.99173"):
        assert private.encode() not in (stored + shown + log.encode()).lower()
    with serving() as server:
        interrupted, _, first = server.results()
        with pytest.raises(InputError, match="Another scantrial process"), serving():
            pass
    assert first == finished and interrupted.rescan and "server stopped" in interrupted.reason
    assert interrupted.outcome == "resend" and interrupted.label == "Measurement 77 · … · Scan 3"


def test_a_name_keeps_all_but_the_patients_details():
    name = remove_identifiers("t2_flair_Li tse 23.07.61 3mm\x1b", ["LI^Ann"])
    assert name == "t2_flair_… tse … 3mm"


def test_a_newer_or_damaged_database_is_refused(serving, tmp_path):
    (tmp_path / "out").mkdir()
    with closing(sqlite3.connect(path := tmp_path / "out" / "results.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match="newer scantrial"), serving():
        pass
    path.write_text("not a database, and long enough to tell")
    with pytest.raises(InputError, match="damaged"), serving():
        pass


def test_four_clients_each_get_their_own_answer_and_leave_nothing_behind(serving, wire, patient):
    sessions = [wire.scan(patient(slices=count)) for count in (1, 2, 3, 4)]
    threads = threading.active_count()

    def rounds(count):
        with ThreadPoolExecutor(4) as pool:
            answers = pool.map(
                lambda messages: wire.play(server.port, messages).result, sessions * count
            )
            assert [result.slices for result in answers] == [1, 2, 3, 4] * count

    with serving() as server:
        rounds(1)
    tracemalloc.start()
    with serving() as server:
        rounds(5)
    gc.collect()
    arrays = [
        trace
        for trace in tracemalloc.take_snapshot().traces
        if trace.domain == np.lib.tracemalloc_domain
    ]
    tracemalloc.stop()
    assert sum(trace.size for trace in arrays) < 100_000 and threading.active_count() <= threads


def test_send_plays_any_scan_and_says_what_came_of_it(serving, cli, patient, tmp_path):
    scan = patient()
    np.save(path := tmp_path / "scan.npy", scan.kspace[:, 0, 0])
    options = {"axes": "slice,coil,readout,phase"}
    with serving() as server:
        for images in (False, True):
            *slices, _ = send(path, port=server.port, images=images, **options).images
            levels = np.array([image.pixels[0, 0].T for image in slices])
            scale = float(slices[0].attributes["ScantrialScale"][0])
            assert np.abs(levels - read_scan(path, **options).image()[:, 0, 0] / scale).max() < 0.51
        arguments = ["--port", server.port, "--axes", options["axes"], "--out", tmp_path / "s.png"]
        assert "pass mark" in cli("send", path, *arguments).stdout
        with pytest.raises(InputError, match="--force"):
            send(path, port=server.port, out=tmp_path / "s.png")
