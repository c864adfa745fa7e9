"""Protocol files: on a card, in a study, from DICOM, and round the loop through a scanner."""

import json

import numpy as np
import pydicom
import pytest
from sklearn.metrics import roc_auc_score

import scantrial
from scantrial import InputError, Study
from scantrial.trial.plan import make_plan
from tests.protocol.agreement import EXAMPLES
from tests.protocol.closed_loop import close_the_loop


def test_the_card_of_a_clinics_flair(cli):
    card = json.loads(cli("protocol", EXAMPLES / "flair-grappa.toml", "--json").stdout)
    expected = {"scan_time_s": 180, "field_t": 3, "tr_ms": 9000, "te_ms": 100, "ti_ms": 2460}
    expected |= {"echo_train": 16, "acceleration": 2, "reference_lines": 24, "readouts": 140}
    assert card.items() >= expected.items()
    assert 50 < card["pns_percent"] <= 80
    assert (
        card["tissues"]["fat"].items() >= {"t1_ms": pytest.approx(382), "shift_ppm": -3.45}.items()
    )


@pytest.mark.parametrize(
    "sampling",
    [
        {"acceleration": 3, "reference_lines": 30},
        {"phase_resolution": 0.75, "partial_fourier": 0.75},
        {"acceleration": 2, "phase_resolution": 0.5, "partial_fourier": 0.875},
    ],
)
def test_a_card_gives_back_the_settings_of_its_file(sampling, tmp_path):
    lines = [f"{key} = {value}" for key, value in sampling.items()]
    (tmp_path / "p.toml").write_text("\n".join(['scanner = "1.5T"', "[sampling]", *lines]))
    card = scantrial.protocol_card(tmp_path / "p.toml").model_dump()
    assert card["sampling"] == "regular"
    assert {key: card[key] for key in sampling} == pytest.approx(sampling, abs=0.01)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[sequence]\ntr_ms = 9000", "scanner: this key is required"),
        ("[scanner]\nsnr = 10", "give its field_t"),
        ('scanner = "3T"\n[sequence]\nslices = 3', r"move slices to the table \[geometry\]"),
        ('scanner = "3T"\n[sampling]\nacceleration = 2.5', "compressed_sensing"),
        ('scanner = "3T"\n[sequence]\nbandwidth_hz = 200\nreadout_ms = 4', "either bandwidth_hz"),
        ('scanner = "64mT"\n[sequence]\nfat_saturation = true', "fat saturation needs"),
        ('scanner = "3T"\n[sequence]\nkind = "epi"\nte_ms = 100', "needs at least"),
        ('scanner = "3T"\nsampling = "radial"\n[sequence]\nkind = "epi"', "reads lines"),
    ],
)
def test_a_protocol_that_cannot_be_played_is_refused_with_its_file(text, message, tmp_path):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=rf"mine\.toml.*{message}"):
        scantrial.protocol_card(tmp_path / "mine.toml")


@pytest.fixture
def flair_series(tmp_path):
    """The headers of a 1.5 T FLAIR with GRAPPA 2 and a rectangular field of view."""
    folder, series = tmp_path / "dicom", pydicom.uid.generate_uid()
    folder.mkdir()
    for index in range(20):
        image = pydicom.Dataset()
        image.SOPClassUID, image.SOPInstanceUID = (
            pydicom.uid.MRImageStorage,
            f"{series}.{index}"[-60:].strip(".0"),
        )
        image.SeriesInstanceUID, image.SeriesNumber, image.Modality = series, 4, "MR"
        image.Manufacturer, image.MagneticFieldStrength = "SIEMENS", 1.5
        image.ScanningSequence, image.MRAcquisitionType = ["SE", "IR"], "2D"
        image.RepetitionTime, image.EchoTime, image.InversionTime = 8000, 90, 2280
        image.FlipAngle, image.EchoTrainLength, image.PixelBandwidth = 150, 15, 190
        image.AcquisitionMatrix, image.InPlanePhaseEncodingDirection = [0, 256, 168, 0], "ROW"
        image.PixelSpacing, image.SliceThickness = [3.6, 3.6], 5
        image.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        image.ImagePositionPatient, image.InstanceNumber = [0, 0, 6.5 * index], index + 1
        image.private_block(0x0051, "SIEMENS MR HEADER", create=True).add_new(0x11, "LO", "p2")
        image.set_pixel_data(np.full((64, 56), 100 + index, np.uint16), "MONOCHROME2", 16)
        image.save_as(folder / f"{index}.dcm", enforce_file_format=True)
    return folder


def test_a_dicom_series_gives_its_protocol_which_a_study_can_name(flair_series, cohort, tmp_path):
    card = scantrial.protocol_card(flair_series, out=tmp_path / "ours.toml")
    expected = {"field_t": 1.5, "tr_ms": 8000, "ti_ms": 2280, "refocusing_deg": 150, "slices": 20}
    expected |= {"acceleration": 2, "base_resolution": 256, "gap_mm": 1.5, "slice_mm": 5}
    assert card.model_dump().items() >= expected.items()
    assert (card.te_ms, card.phase_resolution) == pytest.approx((90, 0.75), rel=0.01)
    # 168 lines at GRAPPA 2 are 96, in 7 trains. With a dummy shot, each of 2 passes is 8 TRs.
    assert card.scan_time_s == 2 * 8 * 8
    assert scantrial.protocol_card(tmp_path / "ours.toml") == card

    arms = {"ours": {"protocol": str(flair_series)}}
    plan = make_plan(Study(targets=["lesion"], reference="ours", arms=arms), cohort)
    planned = plan.arms["ours"].cards[0]
    assert (planned.reconstruction.kind, planned.protocol.coils.count) == ("grappa", 8)
    assert (planned.protocol.sequence.slices, planned.protocol.sequence.spacing_mm) == (8, 10.5)


def test_a_model_reads_the_raw_data_of_its_exported_sequence(cohort, tmp_path):
    names = ["flair-epi", "flair-spiral"]
    study = Study(
        targets=["lesion"],
        reference=names[0],
        test_share=0.3,
        scanner={"snr": 30},
        reader={"backbone": "resnet-small"},
        training={"epochs": 8, "batch_size": 16, "learning_rate": 0.005},
        arms={name: {"protocol": str(EXAMPLES / f"{name}.toml")} for name in names},
    )
    run = scantrial.run(study, cohort, tmp_path / "run")
    for name in names:
        rows = close_the_loop(run, cohort, name, tmp_path).dropna(subset="bloch")
        assert len(rows) > 60
        # This head has no air cavities, where the trial's had generic ones.
        assert (rows["bloch_call"] == "cannot assess").mean() < 0.25
        # The Bloch simulation's lesions are fainter than this cohort's.
        assert roc_auc_score(rows["truth"], rows["bloch"]) > 0.8
        assert np.corrcoef(rows["score"], rows["bloch"])[0, 1] > 0.7
    assert scantrial.protocol_card(run.folder / "models" / names[0]).simulates_contrast
