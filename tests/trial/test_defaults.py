import pytest

from scantrial import Study
from scantrial.trial.defaults import spell_out
from scantrial.trial.plan import make_plan


@pytest.mark.parametrize(
    ("reader", "training", "slices", "epochs"),
    [
        ("image", {}, 1500, 6),
        ("image", {}, 500, 12),
        ("image", {}, 50, 20),
        ("kspace-net-paper", {}, 1500, 20),
        ("kspace-net-paper", {"epochs": 3}, 50, 3),
    ],
)
def test_a_classifier_trains_longer_from_scratch_or_on_few_slices(
    reader, training, slices, epochs, cohort
):
    tables = {"targets": ["lesion"], "reference": "full", "training": training}
    plan = make_plan(Study(**tables, arms={"full": {"reader": "unet", "sampling": "full"}}), cohort)
    study = Study(**tables, arms={"full": {"reader": reader, "sampling": "full"}})
    protocols = [plan.arms["full"].cards[0].protocol]
    arm = spell_out(study.arms["full"], study, plan.targets, protocols, slices)
    assert arm.training.epochs == epochs
