"""The trial's simulation, against a Bloch simulation of the file that is exported."""

from dataclasses import replace

import numpy as np
import pytest

import scantrial
from scantrial.data.formats.pulseq import read_played_readouts
from scantrial.data.virtual import virtual_patient
from scantrial.models.checks.input_check import check_input
from scantrial.protocol.file import ProtocolFile
from scantrial.protocol.played import played_readouts
from scantrial.protocol.pulseq import write_pulseq
from tests.protocol.agreement import EXAMPLES, compare, played, tissue_maps
from tests.protocol.bloch import receive, write_mrd

SMALL = {"base_resolution": 48, "slices": 5, "slice_mm": 14}


def small(name, geometry=SMALL, **tables):
    stated = ProtocolFile.read(EXAMPLES / f"{name}.toml").model_dump(exclude_unset=True)
    changed = {key: stated.get(key, {}) | table for key, table in tables.items()}
    return ProtocolFile(**stated | {"geometry": geometry} | changed).build()


@pytest.mark.parametrize("name", ["flair-tse", "flair-single-shot", "flair-epi", "flair-spiral"])
def test_an_examples_images_are_those_of_its_exported_file(name, tmp_path):
    signal_error, nrmse, signals, _ = compare(small(name), tmp_path)
    assert signal_error < 0.05 and nrmse < 0.05
    assert signals["csf"] < 0.1 * signals["white"]
    assert (signals["fat"] < 0.5 * signals["white"]) == (name in ("flair-epi", "flair-spiral"))


def test_raw_grappa_data_give_a_model_their_integrated_reference_lines(tmp_path, rng):
    protocol = small("flair-grappa", sampling={"reference_lines": 12})
    _, playback = played(protocol, tmp_path)
    maps = tissue_maps(virtual_patient(rng, matrix=48, slices=5)[0], protocol.matrix)
    raw_file = tmp_path / "scan.mrd"
    write_mrd(raw_file, playback, receive(playback, maps), protocol.matrix)
    scan = scantrial.read_scan(raw_file, seq=tmp_path / "scan.seq")
    protocol = protocol.model_copy(update={"coils": None})
    read = check_input(scan, protocol, None).scan
    assert len(scan.lines) < len(read.lines) and read.lines.tolist() == protocol.masks[0].tolist()
    np.testing.assert_array_equal(read.kspace[:, 0, 0, ..., 18:30], scan.calibration[..., 18:30])
    with_separate_reference = replace(scan, calibration=0.5 * scan.calibration)
    with pytest.raises(scantrial.InputError, match="lacks 6 of the"):
        check_input(with_separate_reference, protocol, None)


def test_unsaturated_fat_and_arms_in_one_train_are_simulated_too(tmp_path):
    stack = SMALL | {"slices": 16, "slice_mm": 5}  # Fat's slice is displaced, so this one matters.
    changes = {"fat_saturation": False, "echo_train": 4}
    protocols = small("flair-spiral", stack, sequence=changes), small("flair-spiral", stack)
    agreement, clean = (compare(protocol, tmp_path) for protocol in protocols)
    change = np.linalg.norm(agreement.images[1] - clean.images[1]) / np.linalg.norm(clean.images[1])
    assert agreement.nrmse < 0.05 and change > 0.3


@pytest.mark.parametrize(
    ("scanner", "sequence"),
    [
        ("3T", {"kind": "gre", "tr_ms": 300, "te_ms": 5, "flip_deg": 60, "dummy_shots": 8}),
        (
            "1.5T",
            {"kind": "tse", "tr_ms": 3000, "te_ms": 90, "echo_train": 12, "refocusing_deg": 110},
        ),
        ("3T", {"passes": 1}),
        ("3T", {"dummy_shots": 0, "echo_train": 48}),
    ],
)
def test_other_contrasts_have_the_signals_of_their_exported_files(scanner, sequence, tmp_path):
    geometry = SMALL | {"gap_mm": 2}
    protocol = ProtocolFile(scanner=scanner, sequence=sequence, geometry=geometry).build()
    card, playback = played(protocol, tmp_path)
    signals = playback.centre_signals()
    for name, tissue in card.tissues.items():
        # The trial drops what one TR passes on to the next in dephased states. That shows in fluid
        # that is not nulled, where a real scanner's diffusion would remove much of it too.
        tolerance = 0.2 * signals[name] if name == "csf" else 0
        assert abs(tissue.signal - signals[name]) < max(0.1 * signals["white"], tolerance)


@pytest.mark.parametrize("name", ["flair-grappa", "flair-epi", "flair-spiral"])
def test_a_model_knows_its_readouts_without_writing_its_file(name, tmp_path):
    protocol = small(name)
    write_pulseq(tmp_path / "scan.seq", protocol)
    known, written = played_readouts(protocol), read_played_readouts(tmp_path / "scan.seq")
    assert known.labels.keys() == written.labels.keys()
    for label, values in known.labels.items():
        np.testing.assert_array_equal(values[1:], written.labels[label][1:])
    for adc in range(1, len(written.path_index)):
        np.testing.assert_allclose(known.kspace(adc), written.kspace(adc), atol=0.02)
    np.testing.assert_allclose(known.slice_position_mm, written.slice_position_mm, atol=1e-3)
