"""Numbers, classes and outlines as outcomes."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from sklearn.metrics import confusion_matrix

from scantrial import InputError, compare
from scantrial.stats.measures import _tango_error
from scantrial.stats.volumetry import VolumetricModel, volume_features


def table(**arms):
    return pd.concat(
        pd.DataFrame(columns).assign(arm=arm, target="t") for arm, columns in arms.items()
    )


def test_errors_of_a_number_are_a_paired_t_test_on_patients(rng):
    truth, patient = rng.normal(55, 12, 60), np.repeat(range(30), 2)
    case = {"patient": patient, "slice": [0, 1] * 30, "truth": truth}
    errors = {"full": rng.normal(0, 3, 60), "short": rng.normal(1, 4, 60)}
    rows = table(**{arm: case | {"score": truth + error} for arm, error in errors.items()})
    outcome = compare(rows, reference="full", margins={"t": 2}).arms["short"]["t"]
    full, short = (np.abs(error).reshape(30, 2).mean(axis=1) for error in errors.values())
    test = stats.ttest_rel(short, full)
    assert (outcome.mae, outcome.p_value) == pytest.approx((short.mean(), test.pvalue))
    assert outcome.difference_ci == pytest.approx(tuple(test.confidence_interval()))
    at_margin = stats.ttest_1samp(short - full, 2, alternative="less")
    assert outcome.non_inferiority_p == pytest.approx(at_margin.pvalue)
    reach = np.array([-1.96, 1.96]) * errors["short"].std(ddof=1)
    assert outcome.limits_of_agreement == pytest.approx(errors["short"].mean() + reach, abs=1e-3)


@pytest.mark.parametrize(("loss", "verdict"), [(0, "non-inferior"), (0.05, "inferior")])
def test_dice_is_judged_against_its_margin(loss, verdict, rng):
    dice = rng.uniform(0.7, 0.9, 150)
    case = {"patient": range(150), "truth": np.nan, "score": np.nan}
    worse = dice - rng.normal(loss, 0.01, 150)
    rows = table(full=case | {"dice": dice}, short=case | {"dice": worse})
    outcome = compare(rows, reference="full").arms["short"]["t"]
    assert (outcome.dice, outcome.verdict) == (pytest.approx(worse.mean()), verdict)


def classes(true, called):
    names = np.tile(list("abc"), len(true))
    patient = np.repeat(range(len(true)), 3)
    flags = {"truth": np.repeat(true, 3) == names, "score": np.repeat(called, 3) == names}
    return {"patient": patient, "class": names} | {k: v.astype(float) for k, v in flags.items()}


def test_a_class_has_an_accuracy_and_a_confusion_matrix(rng):
    true, guess = rng.choice(list("abc"), (2, 50))
    called = np.where(rng.random(50) < 0.6, true, guess)
    rows = table(full=classes(true, true), short=classes(true, called))
    outcome = compare(rows, reference="full").arms["short"]["t"]
    assert outcome.accuracy == pytest.approx((true == called).mean())
    assert outcome.confusion == confusion_matrix(true, called).tolist()


@pytest.mark.parametrize(("patients", "verdict"), [(20, "inconclusive"), (120, "non-inferior")])
def test_agreement_on_every_class_proves_a_margin_only_with_enough_patients(patients, verdict):
    true = np.resize(list("abc"), patients)
    rows = table(full=classes(true, true), short=classes(true, true))
    assert compare(rows, reference="full").arms["short"]["t"].verdict == verdict


def test_tangos_error_is_that_of_the_likeliest_rates_at_the_margin():
    def misfit(gain):
        return -(3 * np.log(gain) + 7 * np.log(gain + 0.1) + 40 * np.log(1 - 2 * gain - 0.1))

    gain = optimize.minimize_scalar(misfit, bounds=(1e-6, 0.44), options={"xatol": 1e-9}).x
    expected = np.sqrt((2 * gain + 0.1 - 0.1**2) / 50)
    assert _tango_error(np.repeat([1.0, -1, 0], [3, 7, 40]), 0.1) == pytest.approx(expected)


def test_arms_with_other_patients_are_refused(rng):
    case = {"truth": rng.normal(size=12), "score": rng.normal(size=12)}
    rows = table(full=case | {"patient": range(12)}, short=case | {"patient": [*range(11), 12]})
    with pytest.raises(InputError, match="need the same cases"):
        compare(rows, reference="full", margins={"t": 1})


def test_ejection_fraction_is_found_among_the_volumes_and_holds_for_new_patients(rng):
    volumes = rng.uniform(40, 200, (60, 2, 3))
    sizes = np.array([volume_features(patient) for patient in volumes])
    ejection = 100 * (1 - volumes[:, :, 2].min(axis=1) / volumes[:, :, 2].max(axis=1))
    known = sizes[:40], ejection[:40] + rng.normal(0, 1, 40)
    number, low = (
        VolumetricModel.fit_number(*known),
        VolumetricModel.fit_cutoff(*known, 30, above=False),
    )
    np.testing.assert_allclose(
        [number(features)[0] for features in sizes[40:]], ejection[40:], atol=1.5
    )
    clear = np.abs(ejection - 30) > 2
    assert [low(features)[0] > 0 for features in sizes[clear]] == (ejection[clear] < 30).tolist()
