"""Scan times, against a console's arithmetic."""

from itertools import pairwise

import numpy as np
import pytest

from scantrial import InputError
from scantrial.protocol.blocks import length_of
from scantrial.protocol.file import ProtocolFile


def flair(slices=36, sampling=None, scanner="3T", **sequence):
    return ProtocolFile(
        scanner=scanner,
        sequence=sequence,
        geometry={"slices": slices, "slice_mm": 4},
        sampling=sampling or {},
    ).build()


@pytest.mark.parametrize(
    ("sampling", "sequence", "trains"),
    [
        ({}, {}, 16),
        ({"acceleration": 2}, {}, 9),
        ({"acceleration": 4, "compressed_sensing": True}, {}, 4),
        ({"kind": "centre", "readouts": 48}, {}, 3),
        ({"kind": "dense-spiral", "shots": 5}, {"echo_train": 1}, 5),
        ({"kind": "dense-spiral", "shots": 5}, {}, 1),
    ],
)
def test_36_flair_slices_take_two_passes_of_a_dummy_and_their_trains(sampling, sequence, trains):
    timing = flair(sampling=sampling, **sequence).timing()
    assert timing.passes == 2
    # The last slice may be read up to one inversion time after the last TR has ended.
    assert 0 <= timing.scan_time_s - 2 * (1 + trains) * 9 < 2.7


@pytest.mark.parametrize("slices", [20, 36, 60])
def test_a_longer_echo_train_is_never_slower(slices):
    times = [flair(slices, echo_train=length).timing().scan_time_s for length in range(8, 100, 7)]
    assert times == sorted(times, reverse=True)
    assert times[-1] < times[0] / 2


def test_inversions_and_trains_never_overlap(rng):
    for _ in range(40):
        stated = {
            "tr_ms": int(rng.integers(4000, 10_000)),
            "ti_ms": int(rng.integers(150, 2800)),
            "echo_train": int(rng.integers(1, 64)),
        }
        schedule = flair(int(rng.integers(1, 60)), {"phase_resolution": 0.25}, **stated).schedule()
        slots, inversion = schedule.slots(), length_of(schedule.inversion)
        ends = [s.start + (inversion if s.train is None else schedule.trains.length) for s in slots]
        assert all(end <= slot.start for end, slot in zip(ends, slots[1:], strict=False))
        assert ends[-1] <= schedule.length
        starts = [slot.start for slot in slots if slot.slice == 0 and slot.train is not None]
        assert {later - earlier for earlier, later in pairwise(starts)} <= {100 * stated["tr_ms"]}


def test_echo_spacing_follows_the_bandwidth_and_the_gradients():
    def spacing_ms(bandwidth_hz, scanner="3T"):
        protocol = flair(
            scanner=scanner, kind="tse", tr_ms=5000, echo_train=8, bandwidth_hz=bandwidth_hz
        )
        return protocol.schedule().trains.spacing / 100

    assert spacing_ms(125) - spacing_ms(250) == pytest.approx(8 - 4, abs=0.5)
    assert spacing_ms(250, "0.55T") > spacing_ms(250) + 0.5


def test_too_much_rf_power_takes_more_passes_or_is_refused():
    def limited(max_sar_w_kg):
        return flair(scanner={"preset": "3T", "safety": {"max_sar_w_kg": max_sar_w_kg}})

    free, cooled = limited(10).schedule(), limited(0.6).schedule()
    assert 0.25 * cooled.b1_rms_ut**2 <= 0.6 < 0.25 * free.b1_rms_ut**2
    assert cooled.passes > free.passes
    with pytest.raises(InputError, match=r"Lower sequence\.refocusing_deg"):
        limited(0.001)


@pytest.mark.parametrize(
    "sampling", [{"elliptical": True}, {"compressed_sensing": True, "acceleration": 4}]
)
def test_a_slab_is_timed_by_its_mask(sampling):
    masked, full = (flair(16, table, slab=True, dummy_shots=0) for table in (sampling, {}))
    fraction = 1 / sampling["acceleration"] if "acceleration" in sampling else np.pi / 4
    assert masked.timing().scan_time_s / full.timing().scan_time_s == pytest.approx(fraction, 0.03)


def test_a_square_field_of_view_may_be_typed_as_text():
    assert ProtocolFile(scanner="3T", sequence={}, geometry={"fov_mm": "200"}).geometry.fov_mm == (
        200,
        200,
    )
