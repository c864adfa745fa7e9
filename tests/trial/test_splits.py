import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scantrial import InputError
from scantrial.trial.splits import check_classes, cross_validation


def counts_of(patients, affected):
    return {f"p{i}": np.array([[10, (i % 5 + 1) * (i < affected)]]) for i in range(patients)}


@given(st.integers(20, 90), st.integers(5, 15), st.integers(2, 5), st.integers(0, 99))
def test_every_patient_is_tested_once_in_stratified_folds(patients, affected, folds, seed):
    counts = counts_of(patients, affected)
    *tested, last = splits = cross_validation(counts, folds, 0.15, seed)
    assert sorted(patient for split in tested for patient in split.test) == sorted(counts)
    assert last.test == ()
    for split in splits:
        assert sorted(split.train + split.validation + split.test) == sorted(counts)
    sick = [sum(counts[patient][0, 1] > 0 for patient in split.test) for split in tested]
    assert max(sick) - min(sick) <= 1
    check_classes(splits, counts, ["lesion"])


def test_the_seed_decides_the_folds():
    first, same, other = (cross_validation(counts_of(30, 10), 5, 0.15, seed) for seed in (0, 0, 1))
    assert first == same != other


def test_too_few_affected_patients_are_refused():
    counts = counts_of(30, 2)
    with pytest.raises(InputError, match=r"positive 'lesion' \(2 in the whole cohort\)"):
        check_classes(cross_validation(counts, 5, 0.15, 0), counts, ["lesion"])
