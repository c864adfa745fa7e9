"""Raw data that say nothing of their k-space are read by the model's own sequence."""

import numpy as np
import pytest

import scantrial
from benchmarks.fastmri_files import header_xml
from benchmarks.raw_files import make_readout, write_hdf5
from scantrial.data.formats.pulseq import read_played_readouts
from scantrial.simulation.short_scan import simulate_short_scan


@pytest.mark.parametrize(("arm", "is_labelled"), [("lines", False), ("spokes", True)])
def test_raw_data_from_the_exported_file_score_as_the_short_scan(
    models, patient, serving, tmp_path, arm, is_labelled
):
    model = scantrial.Model.load(models / arm)
    short = simulate_short_scan(patient(), model.card.protocol)
    scantrial.export(model, tmp_path / "scan.seq")
    played = read_played_readouts(tmp_path / "scan.seq")
    readouts = []
    for index, line, length, is_noise in zip(
        *(played.label("SLC"), played.label("LIN"), played.lengths, played.label("NOISE")),
        strict=True,
    ):
        samples = np.ones((1, length)) if is_noise else short.kspace[index, 0, 0, :, :, line]
        readouts.append(
            make_readout(samples, **{"line": line, "slice": index} if is_labelled else {})
        )
    timing = "<sequenceParameters><TR>10</TR><TE>5</TE></sequenceParameters>"
    xml = header_xml((128, 128, 2), (64, 128, 1), extra=timing)  # another protocol's
    raw = write_hdf5(tmp_path / "raw.h5", xml, readouts)

    expected = model.predict(short)["score"]
    for options in ({}, {"seq": tmp_path / "scan.seq"}):
        np.testing.assert_allclose(
            scantrial.predict(model, raw, **options)["score"], expected, atol=1e-3
        )
        with serving(model, **options) as server:
            result = scantrial.send(raw, port=server.port).result
        np.testing.assert_allclose([row["score"] for row in result.rows], expected, atol=1e-3)


def test_unlabelled_data_of_another_sequence_are_refused(models, serving, tmp_path):
    xml = header_xml((48, 48, 1), (48, 48, 1))
    raw = write_hdf5(tmp_path / "raw.h5", xml, [make_readout(np.ones(48))] * 10)
    with pytest.raises(scantrial.InputError, match=r"10 readouts of 48 samples.*--seq"):
        scantrial.predict(models / "lines", raw)
    with serving(models / "lines") as server:
        assert "model's own does not fit" in scantrial.send(raw, port=server.port).result.reason
