import numpy as np
import pandas as pd
import pytest

import scantrial
from scantrial import Scan
from scantrial.data.cohort_builder import build_cohort
from scantrial.data.entries import Entry, Listing, SliceLabels
from scantrial.stats.observer import d_prime
from scantrial.trial.fit import plan_fit
from scantrial.trial.plan import make_plan
from scantrial.trial.step import StepContext
from scantrial.trial.steps.volume_readers import score_sites

LEVEL, NOISE_SD, SLICES = 100, 4, 24
RADIUS = np.hypot(*(np.indices((48, 48)) - 24))


def test_d_prime_is_the_closed_form_for_the_lines_that_each_arm_keeps(tmp_path, compute):
    """Flat tissue in white noise, with a Gaussian spot in the middle of every other slice."""
    spot = 5 * np.exp(-(RADIUS**2) / 4)
    has_spot = (np.arange(SLICES) % 2 == 0)[:, None, None]
    mask = (has_spot & (RADIUS < 2.1)).astype(np.int16)[:, None]
    shams = [(index, 24, 24, 1, 1) for index in range(1, SLICES, 2)]

    noise = np.random.default_rng(0).normal(0, NOISE_SD, (24, SLICES, 48, 48))
    images = LEVEL + noise + has_spot * spot

    def entry(number):
        scan = Scan.from_image(images[number] + 0j, np.diag([2, 2, 5, 1.0]))
        keys = {"slice_labels": {"lesion": SliceLabels()}, "boxes": lambda _: {"sham": shams}}
        return Entry(f"p{number}", f"p{number}", number, lambda: (scan, mask), **keys)

    cohort = build_cohort(Listing([entry(number) for number in range(24)]), tmp_path / "cohort")
    arms = {"full": {"sampling": "full"}, "few": {"sampling": {"kind": "centre", "readouts": 9}}}
    study = scantrial.Study(
        targets=["lesion"], reference="full", reader="hotelling", test_share=0.6, arms=arms
    )
    plan, spectrum = make_plan(study, cohort), np.fft.fft2(spot, norm="ortho")
    test = plan.subset(plan.splits[0].test)
    for arm, lines in {"full": range(48), "few": range(-4, 5)}.items():
        model = compute(plan_fit(plan, arm).model.arguments["model"])
        scans = StepContext(tmp_path).scans(test, model.card.protocol)
        sites = pd.concat([score_sites(model, scans, test, member) for member in test.members])
        measured = d_prime(sites["truth"].to_numpy() == 1, sites["score"].to_numpy())
        standard_error = np.sqrt((4 + measured**2 / 2) / len(sites))
        kept = spectrum * np.isin(np.arange(48), np.mod(lines, 48))
        assert abs(measured - np.linalg.norm(kept) / NOISE_SD) < 2 * standard_error
        # The matched filter, which is the ideal observer, shares the luck of this very noise.
        tested = images[[int(cohort.members[member].patient[1:]) for member in test.members]]
        scores = (tested * np.fft.ifft2(kept).real).sum(axis=(2, 3)).ravel()
        ideal = d_prime(np.tile(has_spot.ravel(), len(tested)), scores)
        assert measured == pytest.approx(ideal, rel=0.06)


def test_a_study_inserts_its_own_lesions_into_scans_without_labels(tmp_path):
    healthy = scantrial.virtual_cohort(
        tmp_path / "healthy", patients=10, healthy_share=1, matrix=64, slices=6
    )
    study = scantrial.Study(
        targets=["lesion"],
        reference="full",
        test_share=0.4,
        reader={"kind": "hotelling", "channels": 3},
        insertion={"diameter_mm": 12, "contrast": 1.5, "copies": 2},
        arms={
            "full": {"sampling": "full"},
            "short": {"sampling": {"kind": "centre", "readouts": 3}},
        },
    )
    run = scantrial.run(study, healthy, tmp_path / "run", jobs=1)
    full, short = (run.results.detectability[arm] for arm in ("full", "short"))
    assert 0 < short.d_prime_ci[0] < short.d_prime_ci[1] < full.d_prime_ci[0]
    assert f"{full.d_prime:.2f}" in run.report.read_text()
    assert (run.results.cohort.patients, run.results.cohort.scans) == (10, 20)
    tested = pd.read_csv(run.predictions)["patient"].unique()
    inserted = pd.read_csv(tmp_path / "run/inserted/insertions.csv").query("sham == 0")
    assert (
        run.results.arms["full"]["lesion"].lesions.count == inserted["patient"].isin(tested).sum()
    )
    assert any("inserted" in limit for limit in run.results.limits)

    before = (tmp_path / "run/inserted/cohort.json").read_bytes()
    fainter = study.model_copy(
        update={"insertion": study.insertion.model_copy(update={"contrast": (1, 1)})}
    )
    with pytest.raises(scantrial.InputError, match="--force"):
        scantrial.run(fainter, healthy, tmp_path / "run")
    assert (tmp_path / "run/inserted/cohort.json").read_bytes() == before
