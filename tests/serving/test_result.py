"""A result's outcome and reason, and the thumbnail that is kept with it."""

import io
from contextlib import closing

import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset

from scantrial.data.formats.pictures import Pictures
from scantrial.serving.assembly import ReceivedScan
from scantrial.serving.findings import summarise_rows
from scantrial.serving.header import ScanHeader
from scantrial.serving.result import Result
from scantrial.serving.store import ResultStore
from scantrial.serving.thumbnail import draw_thumbnail

VOLUME = {"target": "heart", "volume_ml": 120.0}


def row(score, **more):
    call = "positive" if score >= 0.5 else "negative"
    return {"target": "lesion", "score": score, "threshold": 0.5, "call": call} | more


@pytest.mark.parametrize(
    ("rows", "outcome", "words"),
    [
        ([row(0.9)], "positive", "its score, 0.90, reaches the threshold of 0.50"),
        ([row(0.499), VOLUME], "negative", "its score, 0.499, is below the threshold of 0.500"),
        ([row(0.1), row(0.7, target="cyst")], "positive", "cyst: its score, 0.70"),
        (
            [row(0.2, slice=0), row(0.8, slice=1)],
            "positive",
            "slice 1 reaches the threshold of 0.50.",
        ),
        # With no threshold for a patient, clear slices clear nobody.
        ([row(0.2, slice=0), row(0.3, slice=1)], "assessed", "score is 0.30, in slice 1"),
        (
            [row(0.6, slice=0, patient_call="negative", patient_score=0.1)],
            "negative",
            "together score 0.10, which is negative",
        ),
        ([row(0.1), {"target": "cyst", "call": "cannot assess"}], "assessed", "is below"),
    ],
)
def test_the_outcome_follows_the_calls_and_gives_their_reason(rows, outcome, words):
    result = Result(status="assessed", rows=rows, findings=summarise_rows(rows))
    assert result.outcome == outcome and words in " ".join(result.explanation)


def test_a_scan_that_cannot_be_assessed_explains_only_its_positive_findings():
    rows = [row(0.9), row(0.1, target="cyst")]
    result = Result(status="cannot assess", rows=rows, findings=summarise_rows(rows))
    assert result.outcome == "rescan"
    assert [sentence.split(":")[0] for sentence in result.explanation] == ["lesion"]


def test_a_thumbnail_is_small_and_never_holds_burned_in_text(rng):
    pictures = Pictures(rng.random((3, 1, 1, 256, 128), np.float32), None, False)
    with Image.open(io.BytesIO(draw_thumbnail(ReceivedScan(pictures=pictures)))) as picture:
        assert (picture.size, picture.info) == ((48, 96), {})
    annotated = Dataset()
    annotated.BurnedInAnnotation = "YES"
    header = ScanHeader.from_dicom([Dataset(), annotated])
    assert draw_thumbnail(ReceivedScan(header, pictures)) is None


def test_a_site_can_keep_no_thumbnails(serving, wire, patient, tmp_path):
    for thumbnails in (True, False):
        with serving(thumbnails=thumbnails) as server:
            wire.play(server.port, wire.scan(patient(slices=1)))
    with closing(ResultStore(tmp_path / "out")) as store:
        assert [bool(store.get(scan_id).thumbnail) for scan_id in (1, 2)] == [True, False]
