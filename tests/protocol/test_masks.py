import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scantrial.protocol import masks
from scantrial.protocol.sampling import Centre, Equispaced, Random

KINDS = {"centre": Centre, "equispaced": Equispaced, "random": Random}


@pytest.mark.parametrize("kind", KINDS)
@given(st.integers(-200, -2), st.integers(2, 200), st.floats(0.001, 1))
def test_the_budget_is_exact_and_stays_off_the_padding(kind, first, last, rate):
    available = np.arange(first, last + 1)
    lines = KINDS[kind](kind=kind, rate=rate).draw(available, np.random.default_rng(0))
    assert abs(len(lines) - max(rate * len(available), 1)) <= 0.5 + 1e-9
    assert (np.diff(lines) > 0).all() and first <= lines[0] and lines[-1] <= last and 0 in lines
    if kind == "equispaced":
        assert len(set(np.diff(lines))) <= 1


@pytest.mark.parametrize("kind", KINDS)
def test_rate_one_is_the_full_scan(kind, rng):
    available = np.arange(-5, 7)
    np.testing.assert_array_equal(KINDS[kind](kind=kind, rate=1).draw(available, rng), available)


def test_random_masks_keep_the_centre_and_thin_out_linearly(rng):
    drawn = np.concatenate([masks.random(np.arange(-128, 128), 20, 0.5, rng) for _ in range(1000)])
    assert all((drawn == line).sum() == 1000 for line in range(-5, 5))
    near, far = (((abs(drawn) >= k) & (abs(drawn) < k + 20)).sum() for k in (20, 80))
    assert near / far == pytest.approx((129 - 29.5) / (129 - 89.5), rel=0.1)
