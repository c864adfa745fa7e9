"""The table of methods describes any network, whatever keys its settings have."""

from pathlib import Path

import pytest

from scantrial.report.methods import describe_methods
from scantrial.report.results import Results

RESULTS = Path(__file__).parents[1] / "stored" / "run-4" / "results.json"


def describe_with(**tables):
    """Return the phrases of a stored run's reference, with these tables in place of its own."""
    results = Results.model_validate_json(RESULTS.read_text())
    name = results.study["reference"]
    results.study["arms"][name] |= tables
    return describe_methods(results)[name]


@pytest.mark.parametrize(
    ("keys", "size"),
    [
        ({}, ""),
        ({"width": 4}, ""),
        ({"backbone": "other"}, ""),
        ({"channels": 8}, "8 channels, "),
        ({"network": "mine"}, "mine, "),
        (
            {"layers": 2, "decoder_layers": 1, "width": 8, "cascades": 3, "channels": 4},
            "2 + 1 layers of width 8, 3 cascades, ",
        ),
    ],
)
def test_a_reader_is_described_by_the_sizes_that_it_has(keys, size):
    phrase = describe_with(reader={"kind": "new", "weights": "none"} | keys)[2]
    assert phrase.startswith(f"new, {size}from scratch;")


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({}, "new"),
        ({"regularisation": 0.1}, "new"),
        ({"width": 4, "steps": 5}, "new, trained for 5 steps"),
        (
            {"cascades": 2, "channels": 4, "steps": 5},
            "new, 2 cascades of 4 channels, trained for 5 steps",
        ),
    ],
)
def test_a_reconstruction_is_described_by_the_sizes_that_it_has(keys, phrase):
    assert describe_with(reconstruction={"kind": "new"} | keys)[1] == phrase
