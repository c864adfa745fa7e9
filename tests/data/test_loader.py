import numpy as np
import pytest
import torch

from scantrial import Scan
from scantrial.data.loader import PreparedScan, load_measurement, load_source, with_neighbours
from scantrial.data.store import open_scan, store_scan


def random_scan(rng, coils, readout, width):
    return Scan.from_kspace(rng.standard_normal((3, 2, 3, coils, readout, width, 2)) @ [1, 1j])


def prepared(scan):
    return PreparedScan(scan, [1, 0], [2, 0], np.arange(3), np.zeros(3))


class RecordedArray(np.ndarray):
    """It notes the values of every copy that indexing makes of it."""

    copied: list

    def __getitem__(self, index):
        values = super().__getitem__(index)
        if not np.shares_memory(values, self):
            RecordedArray.copied.extend(np.asarray(values).ravel().tolist())
        return values


def test_only_the_lines_that_are_asked_for_are_read():
    RecordedArray.copied = []
    offsets = np.tile(np.arange(-8, 8, dtype=np.complex64), (3, 2, 3, 2, 6, 1))
    scan, lines = Scan(offsets.view(RecordedArray), np.ones(16, bool)), np.array([-7, 0, 2])
    source = load_source(prepared(scan).slices([1]), (6, 16), lines)
    assert (source.kspace.numpy() == lines).all()
    assert set(RecordedArray.copied) == {-7, 0, 2}
    assert len(RecordedArray.copied) == source.kspace.numel() == 2 * 2 * 2 * 6 * 3


@pytest.mark.parametrize("matrix", [(10, 12), (9, 11)])
@pytest.mark.parametrize("lines", [None, np.array([-5, -1, 0, 3, 5])])
def test_stored_scans_of_mixed_coils_and_matrices_are_padded_about_dc(matrix, lines, rng, tmp_path):
    scans = [random_scan(rng, 3, 13, 15), random_scan(rng, 1, 7, 8), random_scan(rng, 2, 8, 7)]
    folders = [tmp_path / name for name in "abc"]
    stored = [
        open_scan(at, store_scan(at, scan, None)) for at, scan in zip(folders, scans, strict=True)
    ]
    source = load_source([(prepared(scan), 2) for scan in stored], matrix, lines)
    assert [info.coils for info in source.slices] == [3, 1, 2]
    for actual, scan in zip(source.kspace.numpy(), scans, strict=True):
        large = np.zeros((2, 2, 3, 40, 40), np.complex64)  # DC is at (20, 20).
        rows, columns = (20 + np.arange(length) - length // 2 for length in scan.matrix)
        large[:, :, : scan.coils, rows[:, None], columns] = scan.kspace[2][[1, 0]][:, [2, 0]]
        readout = 20 + np.arange(matrix[0]) - matrix[0] // 2
        np.testing.assert_array_equal(actual, large[..., readout[:, None], 20 + source.lines])


def test_a_short_scan_gives_each_image_its_own_lines(rng):
    scan, masks = random_scan(rng, 2, 6, 9), [[[0], [-4, 1]], [[-1, 0, 4], [2]]]
    measurement = load_measurement(
        prepared(scan).slices(), (6, 9), masks, None, torch.device("cpu")
    )
    np.testing.assert_array_equal(
        measurement.select(0, 1).samples, scan.kspace[:, 1, 0][..., [0, 5]]
    )
    np.testing.assert_array_equal(measurement.select(1, 1).samples, scan.kspace[:, 0, 0][..., [6]])


def test_the_end_slices_of_a_stack_stand_in_for_missing_neighbours(rng):
    slices = with_neighbours(prepared(random_scan(rng, 1, 4, 4)).slices([0, 2]), context=1)
    assert [index for _, index in slices] == [0, 0, 1, 1, 2, 2]
