import pytest

import scantrial
from scantrial import InputError, Study
from scantrial.models.targets import build_targets
from scantrial.trial.plan import make_plan


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("margin", "margn", "unknown key 'margn'. Did you mean 'margin'"),
        ("epochs", "epoch", "training: unknown key 'epoch'. Did you mean 'epochs'"),
        ("rate = 0.25", "rate = 25", r"arms.searched-25.sampling.rate: .* write 0.25"),
        ("rate = 0.25, ", "", r"arms.searched-25.sampling: give either a rate"),
        ("rate = 0.25", "readouts = 41", "only 40 lines"),
        ('"kspace-net"', '"kspace-net"\ntrain_rates = [0.05, 0.1]', "2 to 4 lines, and it has 10"),
        ('"kspace-net"', '"kspace-net"\nstart_from = "full"', "another kind of reader"),
        ('sampling = "full"', 'sampling = "full"\nstart_from = "searched-25"', "stands above"),
        ('sampling = "full"', 'sampling = "full"\ncontrast = [0, 0]', "each of the contrasts"),
        ('"kspace-net"', '{kind = "kspace-net-paper", context = 1}', "need magnitude = true"),
        ("rate = 0.25", f"rate = {[0.5] * 201}", "over 200 arms"),
        ("[reader]", '[frontier]\nreadouts = 4\nsampling = "full"\n[reader]', "readouts can vary"),
        (
            "[reader]",
            "[frontier]\nreadouts = 4\nscanners = [{snr = 5}, {snr = 9}]\n[reader]",
            "`name`",
        ),
        (
            "[reader]",
            '[frontier]\nreadouts = 25\nname = "searched"\n[reader]',
            "named 'searched-25'",
        ),
        ('"searched"', '"serched"', "sampling: unknown kind 'serched'. Did you mean 'searched'"),
        ('"kspace-net"', '"kspacenet"', "reader: unknown kind.*'kspace-net'"),
        ('"resnet-small"', '"resnet19"', "reader.backbone: .*Did you mean"),
        ('reference = "full"', 'reference = "ful"', "no arm 'ful'. Did you mean 'full'"),
        ('["lesion"]', '["lesions"]', "targets: .*Did you mean 'lesion'"),
        ('["lesion"]', '[{name = "lesion", any_of = [3]}]', "is never '3'"),
        ("margin = 0.05", "margin = 5", "margin: give the loss of AUROC"),
        ("margin = 0.05", "margin = 0,05", "not valid TOML.*line 5"),
        ("folds = 2", "folds = 1", "folds: should be greater than or equal to 2"),
        ("folds = 2", "folds = 50", "too few for 50 folds"),
        ("folds = 2", 'split = "disease"', "Write train, validation or test"),
        ('sampling = "full"', 'sampling = "centre"\nrate = 0.1', "put the rate inside"),
        ("[arms.full]", "[arms.full-2.5]", "needs quotes"),
        ("[reader]", "[reader]\ndownsample = 8", "Downsample less"),
        ('sampling = "full"', 'sampling = "full"\ncontrast = "t2"', "no contrast named 't2'"),
        ("[arms.full]", '[arms."../full"]', "rename '../full'"),
        ("[reader]", '[reader]\nweights = "nowhere"', "reader.weights: .*does not exist"),
        ("[reader]", '[reader]\nweights = "imagenet"', "has no ImageNet weights"),
        ('sampling = "full"', 'sampling = {kind = "lines", lines = [99]}', "from -20 to 19"),
        ('sampling = "full"', 'sampling = "full"\nframe = 1', "virtual-0000.*1 frames"),
    ],
)
def test_a_mistake_is_caught_before_training(edited_study, cohort, tmp_path, old, new, message):
    with pytest.raises(InputError, match=rf"study.toml.*{message}"):
        scantrial.run(edited_study((old, new)), cohort, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_letter_case_and_percent_signs_change_nothing(study, edited_study, cohort):
    typed = edited_study(
        ("margin", "Margin"),
        ("batch_size", "batch-size"),
        ('"searched", rate = 0.25', '"Searched", Rate = "25%"'),
        ('reference = "full"', 'reference = "FULL"'),
    )
    assert make_plan(typed, cohort).study == make_plan(study, cohort).study


def test_an_arm_inherits_from_the_study_and_can_differ(edited_study, cohort):
    arms = make_plan(edited_study(extra="training = { epochs = 3 }"), cohort).study.arms
    assert [arm.training.epochs for arm in arms.values()] == [10, 3]
    assert [arm.training.batch_size for arm in arms.values()] == [16, 16]
    assert [arm.reader.backbone for arm in arms.values()] == ["resnet-small"] * 2


def test_only_short_scans_are_read_below_the_native_matrix(edited_study, cohort):
    study = Study.read(edited_study(("folds = 2", "matrix = [256, 256]")))
    assert [a.reader.downsample for a in make_plan(study, cohort).study.arms.values()] == [1, 2]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"column": "Age", "at_least": 50}, [1, None, 0]),
        ({"column": "age", "below": 50}, [0, None, 1]),
        ({"column": "site", "any_of": ["b"]}, [0, 1, 0]),
        ({"column": "site", "none_of": ["B"]}, [1, 0, 1]),
    ],
)
def test_a_rule_makes_a_binary_target_and_keeps_the_unknown(manifest, tmp_path, rule, expected):
    cohort = scantrial.import_cohort(manifest, tmp_path / "cohort")
    arms = {"full": {"sampling": "full"}}
    study = Study(targets=[{"name": "x"} | rule], reference="full", arms=arms)
    (target,) = build_targets(study.targets[0].resolve(cohort), cohort)
    truth = [target.labels(member)[0] for member in cohort.members]
    assert [None if value != value else value for value in truth] == expected


def test_lists_multiply_into_arms_and_an_arm_can_undo_the_studys_context(edited_study, cohort):
    extra = """
[arms.a]
sampling = { kind = ["centre", "learned"], rate = ["10%", 0.125] }
reader = { context = [0, 2] }
"""
    arms = make_plan(
        edited_study(("[reader]", "[reader]\ncontext = 1"), extra=extra), cohort
    ).study.arms
    assert len(arms) == 2 + 8 and arms["full"].reader.context == 1
    own = arms["a+learned+12.5+0"]
    assert (own.sampling.kind, own.sampling.rate, own.reader.context) == ("learned", 0.125, 0)
    assert arms["a+centre+10+2"].reader.context == 2
