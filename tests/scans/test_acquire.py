"""One scan under one protocol, and its picture."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import scantrial
from scantrial import InputError

PROTOCOLS = Path(__file__).parents[2] / "examples/protocols"


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """A virtual head without its tissue maps, as a real scan would be."""
    cohort = scantrial.virtual_cohort(tmp_path_factory.mktemp("head"), patients=1, slices=4)
    return replace(cohort.scan(0), tissues={})


def scalp_over_brain(image):
    middle = image[len(image) // 2, 0, 0]
    rows, columns = middle.shape
    brain = np.median(middle[3 * rows // 8 : 5 * rows // 8, columns // 3 : 2 * columns // 3])
    return middle[rows // 2].max() / brain


def test_an_accelerated_scan_unfolds_to_the_unaccelerated_one(head):
    short = scantrial.acquire(head, PROTOCOLS / "flair-grappa.toml")
    assert short.coils == 8 and len(short.lines) == (head.matrix[1] + 24) // 2
    full = scantrial.acquire(head, PROTOCOLS / "flair-tse.toml").image()
    assert np.corrcoef(scantrial.reconstruct(short).ravel(), full.ravel())[0, 1] > 0.97


def test_a_reference_that_saturates_fat_darkens_the_scalp(head):
    short = scantrial.acquire(head, PROTOCOLS / "flair-epi.toml")
    assert scalp_over_brain(short.image()) < 0.9 * scalp_over_brain(head.image())


def test_a_models_protocol_is_applied_as_in_its_trial(finished, cohort):
    scan, folder = cohort.scan(0), finished.folder / "models/searched-25"
    model, short = finished.model("searched-25"), scantrial.acquire(scan, folder)
    assert short.lines.tolist() == model.card.protocol.masks[0].tolist()
    np.testing.assert_allclose(short.image().squeeze(), model.image(scan).squeeze(), rtol=1e-3)
    with pytest.raises(InputError, match="undersampled already"):
        scantrial.acquire(short, folder)


def test_a_plot_shows_the_same_place_in_stacks_of_any_length(head):
    stack = np.arange(1.0, 9)[:, None, None] * np.ones((8, 6, 5))
    figure = scantrial.plot(head, stack, titles=["$x", "Eight"], position=0.75)
    scan_panel, array_panel = (axes.images[0].get_array() for axes in figure.axes)
    assert (scan_panel == head.image([3])[0, 0, 0]).all() and (array_panel == 7).all()
    assert Image.open(io.BytesIO(figure._repr_png_())).width == 640
    with pytest.raises(InputError, match="shape"):
        scantrial.plot("scan.nii")


def test_scans_cards_and_runs_describe_themselves(head, finished):
    assert repr(head).startswith("Scan(4 slices, 96 x 96 pixels") and len(repr(head)) < 100
    assert "TR  " in repr(scantrial.protocol_card(PROTOCOLS / "flair-grappa.toml"))
    assert "<td>searched-25</td>" in finished._repr_html_()
    assert set(finished.table()["arm"]) == set(finished.results.arms)
    with pytest.raises(InputError, match="Did you mean 'patients'"):
        finished.table("patient")
