"""The rules that call a pair, and a fit, good, doubtful or poor."""

import pytest

from scantrial import Scanner
from scantrial.scanner_fit.verdicts import check_fit, judge_pair, worst_verdict

MATCHES = {"good": 0.5, "doubtful": 0.3, "poor": 0.1}


@pytest.mark.parametrize(
    ("figures", "kind", "verdict"),
    [
        ((0.5, 0.2, 1), "empirical", "good"),
        ((0.3, 0.1, 1), "empirical", "doubtful"),
        ((-0.4, -0.5, 1), "empirical", "poor"),
        ((0.4, 0.6, 1), "empirical", "poor"),  # Left and right are swapped.
        ((0.9, 0.9, 1), "empirical", "good"),  # a symmetric phantom
        ((0.5, 0.2, 4), "physical", "doubtful"),
        ((0.5, 0.2, 7), "physical", "poor"),
        ((0.5, 0.2, 16), "paper", "doubtful"),
    ],
)
def test_a_pair_has_the_verdict_of_its_worst_check(figures, kind, verdict):
    assert judge_pair(2, *figures, kind).verdict == verdict


@pytest.mark.parametrize(
    ("counts", "lesion", "verdict"),
    [
        ({"good": 4, "doubtful": 1}, 1.3, "good"),
        ({"good": 3, "doubtful": 1}, 1.3, "doubtful"),
        ({"good": 9, "poor": 1}, 1.3, "doubtful"),
        ({"good": 3, "poor": 1}, 1.3, "poor"),
        ({"good": 4}, 1.1, "doubtful"),
        ({"good": 4}, 1.02, "poor"),
    ],
)
def test_a_fit_is_judged_by_its_pairs_and_by_what_is_left_of_a_lesion(counts, lesion, verdict):
    matches = [MATCHES[name] for name, count in counts.items() for _ in range(count)]
    pairs = [judge_pair(row, match, 0, 1, "empirical") for row, match in enumerate(matches)]
    scanner = Scanner(contrast=(0, 0.25, 0.5, 0.75, 1, 1, lesion, 2, 3))
    assert worst_verdict(check_fit(scanner, pairs, left_out=True)) == verdict
