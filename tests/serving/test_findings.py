"""What a model finds through the server, and when it must not say."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import scantrial
from scantrial.cli import app
from scantrial.data.formats.writers import write_nifti
from scantrial.serving.findings import summarise_rows
from scantrial.serving.sending import send
from scantrial.serving.server import Server
from scantrial.simulation.forward import measure_slices
from scantrial.simulation.preparation import prepare

LINES = range(12, 36)


@pytest.fixture(scope="module")
def port(models, tmp_path_factory):
    with Server(models / "lines", out=tmp_path_factory.mktemp("out"), port=0) as server:
        yield server.port


def assert_same(result, expected):
    rows = pd.DataFrame(result.rows)
    assert result.status == "assessed", result.reason
    np.testing.assert_allclose(rows["score"], expected["score"], atol=1e-5)
    for column in ("slice", "target", "call", "patient_call"):
        assert rows[column].tolist() == expected[column].tolist()


def assert_abstains(answer, cause):
    result = answer.result
    assert result.status == "cannot assess" and result.rescan and cause in result.reason
    assert [(finding.call, finding.score) for finding in result.findings] == [
        ("cannot assess", None)
    ]
    attributes = [image.meta for series in answer.series.values() for image in series]
    assert "negative" not in json.dumps(attributes) + answer.words


@pytest.mark.parametrize("arm", ["lines", "spokes", "3T"])
def test_findings_equal_those_of_predict(models, serving, patient, tmp_path, arm):
    calls = set()
    with serving(models / arm) as server:
        for seed, lesions in [(100, 2), (101, 0)]:
            scan, path = patient(seed, lesions), tmp_path / f"{seed}.nii"
            write_nifti(path, scan.image(), scan)
            # The 3 T scanner's contrast comes from the tissue maps, which a file would lose.
            source = scan if arm == "3T" else path
            result = send(source, port=server.port, model=models / arm).result
            read = scan if arm == "3T" else scantrial.read_scan(path)
            assert_same(result, scantrial.Model.load(models / arm).predict(read))
            calls |= {row["call"] for row in result.rows}
    assert calls == {"positive", "negative"}


def test_an_empty_slice_is_not_filled_with_a_simulated_scanners_noise(models, serving, patient):
    model, scan = scantrial.Model.load(models / "lines"), patient()
    noisy = model.card.protocol.model_copy(update={"scanner": scantrial.Scanner(snr=20)})
    model.card.protocol = noisy
    scan.kspace[0] = 0
    with serving(model) as server:
        calls = [row["call"] for row in send(scan, port=server.port, model=model).result.rows]
    assert calls == model.predict(scan)["call"].tolist() and calls[0] == "cannot assess"


def test_interleaved_lines_with_a_noise_scan_equal_the_file(models, port, wire, patient):
    scan, model = patient(), scantrial.Model.load(models / "lines")
    messages = wire.scan(scan, LINES)
    by_line = np.reshape(np.array(messages[2:], object), (6, -1))[[0, 2, 4, 1, 3, 5]].T.ravel()
    noise = wire.readout(np.ones((1, 48)), flags=[19])
    answer = wire.play(port, [*messages[:2], wire.text(5, "{}"), noise, *by_line])
    expected = model.predict(scan, as_acquired=True)
    assert_same(answer.result, expected)
    attributes = [image.meta["ScantrialFindings"] for image in answer.series[3]]
    assert attributes == [[f"lesion: {call}"] for call in expected["call"]]
    wire.assert_shows(answer.series[3], model.image(scan))
    assert answer.summary.meta["ScantrialFindings"] == ["lesion: positive"]
    assert answer.result.notes == [] and len(answer.result.model_version) == 12


def test_images_are_turned_and_read_as_a_file_of_them_is(models, port, wire, patient):
    scan = patient()
    images, (pixel, _, thick) = scan.image()[:, 0, 0], scan.voxel_mm
    extent = (48 * pixel, 48 * pixel, thick)
    messages = [wire.image(images[n], extent, 5 - n, n * thick) for n in range(6)]
    phase = wire.image(-images[0], extent, kind=2, series=1)
    answer = wire.play(port, [wire.config(), wire.text(3, "no XML"), *messages, phase])
    read = scantrial.Scan.from_image(images[::-1], scan.affine)
    assert_same(
        answer.result, scantrial.Model.load(models / "lines").predict(read, as_acquired=True)
    )
    assert "TR, TE, TI" in answer.result.notes[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"lines": range(13, 37)}, "lacks 1 of the 24 lines"),
        ({"extent": (160, 160, 14)}, "field of view is 160 x 160 mm"),
        ({"spacing": 30}, "slice spacing is 30 mm"),
        ({"timing": (500, 100, 2500)}, "TR is 500 ms, and the model was trained for 9000 ms"),
        ({"timing": (9000, 12, 2500)}, "TE is 12 ms"),
        ({"timing": (9000, 100)}, "no inversion recovery"),
        ({"slices": 7}, "6 of its 7 slices"),
        ({"limits": "<average><maximum>1</maximum></average>"}, "1 of its 2 averages"),
    ],
)
def test_a_healthy_scan_of_another_protocol_is_never_negative(port, wire, patient, change, cause):
    messages = wire.scan(patient(101, 0), **{"lines": LINES} | change)
    assert_abstains(wire.play(port, messages), cause)


def test_a_geometry_that_is_a_little_off_is_read_and_noted(port, wire, patient):
    scan = patient()
    result = wire.play(port, wire.scan(scan, LINES, spacing=1.5 * scan.voxel_mm[2])).result
    (note,) = result.notes
    assert result.status == "assessed" and note.startswith("Its slice spacing is")


def test_a_scan_with_parts_missing_or_spoilt_is_never_negative(port, wire, patient):
    scan = patient(101, 0)
    messages, nan = wire.scan(scan, LINES), scan.kspace.copy()
    nan[3, ..., 5, 20] = np.nan
    coarse = replace(scan, kspace=scan.kspace[..., 8:40, :], affine=scan.affine * [1.5, 1, 1, 1])
    apart = [wire.readout(scan.kspace[5, 0, 0, :, :, n], n, 5, 300) for n in LINES]
    assert wire.play(port, messages).result.findings[0].call == "negative"
    assert_abstains(wire.play(port, messages, close=False), "ended before the scan did")
    for spoilt, cause in [
        (messages[:-1], "lack readouts"),
        (messages[:-24] + apart, "even, parallel stack"),
        (wire.scan(replace(scan, kspace=scan.kspace[2:4]), LINES), "its coverage is"),
        (wire.scan(replace(scan, kspace=scan.kspace[:5]), LINES), "its coverage is"),
        (wire.scan(replace(scan, kspace=scan.kspace.mT), LINES), "rows and columns are swapped"),
        (wire.scan(replace(scan, kspace=nan), LINES), "NaN"),
        (wire.scan(coarse, LINES), "32 along the readout"),
        (wire.scan(replace(scan, kspace=0 * scan.kspace), LINES), ""),
    ]:
        assert_abstains(wire.play(port, spoilt), cause)


def test_a_trajectory_must_be_the_models_in_whatever_units(models, serving, wire, patient):
    model, scan = scantrial.Model.load(models / "spokes"), patient(101, 0)
    protocol, thick = model.card.protocol, scan.voxel_mm[2]
    measurement, _ = measure_slices(prepare(scan, protocol).slices(), protocol)
    samples = measurement.samples[:, 0, 0].numpy()  # (slices, coils, readout, shots)

    def along(path):
        return wire.scan(scan, []) + [
            wire.readout(samples[n, :, :, shot], shot, n, n * thick, path=path[:, shot])
            for n, shot in np.ndindex(6, 24)
        ]

    with serving(model) as server:
        per_metre = protocol.coordinates() / (protocol.sequence.fov_mm[0] / 1000)
        assert_same(wire.play(server.port, along(per_metre)).result, model.predict(scan))
        for other in (along(np.roll(protocol.coordinates(), 5, axis=1)), wire.scan(scan)):
            assert_abstains(wire.play(server.port, other), "not acquired along the 24 shots")


def test_a_cines_phases_give_its_numbers_classes_and_segmentation(serving, wire, tmp_path):
    size = {"matrix": 32, "slices": 2, "frames": 4}
    cohort = scantrial.virtual_hearts(tmp_path / "hearts", patients=20, **size)
    study = scantrial.Study(
        targets=["lv_ef_percent", "group", {"name": "left_ventricle", "label": 3}],
        reference="short",
        test_share=0.25,
        training={"epochs": 2},
        arms={"short": {"sampling": {"kind": "gaussian", "acceleration": 2}}},
    )
    run = scantrial.run(study, cohort, tmp_path / "run")
    model = scantrial.Model.load(run.folder / "models" / "short")
    scan = cohort.scan(0)
    rows, segmentation = model.answer(scan)
    with serving(model) as server:
        sent = send(scan, port=server.port, model=model).result
        answer = wire.play(server.port, wire.scan(scan))
        short = wire.play(server.port, wire.scan(replace(scan, kspace=scan.kspace[:, :, :3])))
    for result in (sent, answer.result):
        numbers = pd.DataFrame(result.rows)[["score", "volume_ml"]].astype(float)
        np.testing.assert_allclose(numbers, rows[["score", "volume_ml"]], rtol=1e-4, atol=1e-5)
    assert answer.summary.meta["ScantrialFindings"] == [
        f"lv_ef_percent: {rows['score'][0]:.4g}",
        f"group: {rows['call'][1]}",
        f"left_ventricle: {rows['volume_ml'].max():.1f} ml",
    ]
    returned = np.reshape([image.pixels.T for image in answer.series[4]], segmentation.shape)
    assert (
        segmentation.any() and np.array_equal(returned, segmentation) and len(answer.series[3]) == 8
    )
    assert answer.series[4][0].meta["ScantrialLabels"] == ["left_ventricle: 3"]
    assert "it has 3 frames" in short.result.reason and 4 not in short.series
    assert {finding.answer for finding in short.result.findings} == {"cannot assess"}


def test_slices_are_summed_up_and_clear_no_patient_without_a_threshold_for_one():
    calls = ["cannot assess", "positive", "positive", "negative", "positive"]
    rows = [
        {"slice": n, "target": "lesion", "score": 0.25, "threshold": 0.5, "call": call}
        for n, call in enumerate(calls)
    ] + [{"slice": None, "target": "age", "score": 41.237, "call": None}]
    assert [(finding.answer, finding.detail) for finding in summarise_rows(rows)] == [
        ("positive in 3 of 5 slices", "positive in slices 1-2, 4; cannot assess in slice 0"),
        ("41.24", ""),
    ]
    assert list(map(str, summarise_rows(rows, 3))) == ["lesion: negative", "age: 41.24"]


def test_the_predict_command_gives_each_cause_of_an_abstention(models, patient, tmp_path):
    scan = patient(101, 0)
    short = replace(scan, kspace=scan.kspace[2:4])
    scans = {"whole": scan, "short": short, "also-short": short}
    scans["empty"] = replace(scan, kspace=0 * scan.kspace)
    for name, content in scans.items():
        write_nifti(tmp_path / f"{name}.nii", content.image(), content)
    arguments = ["predict", models / "lines", *tmp_path.glob("*.nii"), "--out", tmp_path / "a.csv"]
    printed = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stderr

    notes = pd.read_csv(tmp_path / "a.csv").groupby("patient")["note"].first()
    assert "too short" in notes["short"] and "empty" in notes["empty"] and pd.isna(notes["whole"])
    assert [line for line in printed.splitlines() if line.startswith("Not fully")] == [
        f"Not fully assessed (2 scans): {notes['short']}",
        f"Not fully assessed (1 scan): {notes['empty']}",
    ]
