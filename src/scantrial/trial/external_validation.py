"""Testing a finished run's saved models on another cohort, with no training."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from scantrial.base.errors import InputError, prefix_errors
from scantrial.base.files import PathLike, digest, lock_output_folder
from scantrial.base.settings import validate_settings
from scantrial.data.cohort import Cohort
from scantrial.data.identity import was_seen
from scantrial.data.phase_direction import with_phase_direction
from scantrial.models.card import ModelCard
from scantrial.models.model import Model
from scantrial.models.targets import AnyTarget
from scantrial.models.targets.segmentation import SegmentationTarget
from scantrial.report.results import Results
from scantrial.trial import arm_checks
from scantrial.trial.arm_summary import fit_fingerprint
from scantrial.trial.executor import Executor
from scantrial.trial.external_programs import enable_external
from scantrial.trial.fit import Fit, plan_test
from scantrial.trial.inserted_lesions import cohort_to_read
from scantrial.trial.labels import cohort_labels, labelled_members
from scantrial.trial.outputs import write_outputs
from scantrial.trial.plan import ArmPlan, Plan, refuse_conflicts
from scantrial.trial.provenance import trace_evaluation
from scantrial.trial.resources import Resources
from scantrial.trial.run import ArmsFailed, Run
from scantrial.trial.run_folder import check_free
from scantrial.trial.splits import split_patients
from scantrial.trial.step import Step, StepContext
from scantrial.trial.study import Study

# These say how the patients were divided and the arms were made, which is all done.
_FOR_TRAINING = ("split", "test_share", "folds_by", "repeats", "frontier", "search", "sweep")


class SavedModel(NamedTuple):
    """A model's folder as a step's argument. The fingerprint covers its card and its weights."""

    folder: Path
    content_fingerprint: str


def load_saved_model(context: StepContext, saved: SavedModel) -> Model:
    return Model.load(saved.folder)


def evaluate(
    run: PathLike,
    cohort: Cohort | PathLike,
    out: PathLike,
    *,
    subgroups: Sequence[str] = (),
    study: PathLike | None = None,
    force: bool = False,
    progress: bool = False,
    jobs: int | None = None,
) -> Run:
    """Test a run's saved models on every labelled patient of another cohort, and write a full run.

    Nothing is trained, searched or calibrated. The margin and the order of testing are the run's.

    Args:
        subgroups: the cohort's columns by which to give results, such as "site".
        study: the run's study file, if that names external programs or the shapes to insert.
        force: replace other results in `out`.
        jobs: how many arms are tested at once.

    Raises:
        ArmsFailed: once the results of the arms that did not fail are written.

    Example:
        >>> scantrial.evaluate("runs/mine", "cohorts/other", "runs/other")  # doctest: +SKIP
    """
    source, folder, resources = Path(run), Path(out), Resources.of(jobs, 1, 1, False)
    trained = Results.read(source)
    if folder.exists() and folder.samefile(source):
        raise InputError(f"{folder} is the run to evaluate. Choose another folder to write to.")
    if study:
        enable_external(study)
    tables = {key: value for key, value in trained.study.items() if key not in _FOR_TRAINING}
    settings = validate_settings(Study, tables | {"subgroups": subgroups}, source / Results.FILE)
    cards = _read_cards(source, settings)
    cohort = cohort if isinstance(cohort, Cohort) else Cohort(cohort)
    _refuse_seen_patients(cards, cohort)
    provenance = trace_evaluation(source / Results.FILE, cohort)
    to_read = cohort_to_read(study or settings, cohort, folder, force, progress)
    assert isinstance(to_read, Cohort)
    with prefix_errors(cohort.folder):
        plan = _plan_evaluation(settings, trained, cards, to_read)
    fits = [_plan_fit(plan, source / "models" / name, name) for name in cards]
    with lock_output_folder(folder, "run", force):
        check_free(folder, cards)
        if not force:
            _refuse_other_results(fits, folder)
        executor = Executor(plan, fits, folder, resources)
        failed = executor.run(progress)
        write_outputs(plan, fits, failed, folder, provenance, trained)
        executor.clean_up()
    if failed:
        raise ArmsFailed(Run(folder))
    return Run(folder)


def _read_cards(run: Path, study: Study) -> dict[str, ModelCard]:
    cards = {}
    for name in study.arms:
        if not (run / "models" / name / ModelCard.FILE).is_file():
            raise InputError(
                f"{run} has no saved model of the arm {name}. Copy the whole folder, or run its "
                "study again."
            )
        model = Model.load(run / "models" / name)
        if model.reader is not None:
            model.require_reader()  # An external program must have been enabled.
        cards[name] = model.card
    return cards


def _refuse_seen_patients(cards: dict[str, ModelCard], cohort: Cohort) -> None:
    seen = {name for card in cards.values() for name in (*card.seen, *card.protocol.scanner.seen)}
    names = tuple(sorted(seen))
    if known := {member.patient for member in cohort.members if was_seen(member, names)}:
        raise InputError(
            f"{cohort.folder}: the models were trained or calibrated on scans of {len(known)} of "
            f"its {len(cohort.patients)} patients, which would flatter them. Import the cohort "
            "without those patients."
        )


def _plan_evaluation(
    study: Study, trained: Results, cards: dict[str, ModelCard], cohort: Cohort
) -> Plan:
    refuse_conflicts(cohort)
    targets = cards[study.reference].targets
    for target in targets:
        _check_target(target, cohort, needs_outlines=study.endpoint is not None)
    labels = cohort_labels(study, cohort, targets)
    splits = split_patients(study, cohort, targets, labels, only_tests=True)
    members, arms = labelled_members(cohort, labels, splits[0].test), {}
    for name, card in cards.items():
        with prefix_errors(name):
            turned = with_phase_direction(cohort, card.protocol.sequence.phase_direction)
            coils = arm_checks.check_scans(study.arms[name], [card.protocol], turned, members)
        arms[name] = ArmPlan([card], turned, coils, None, None)
    return Plan(
        study=study,
        cohort=cohort,
        targets=targets,
        labels=labels,
        splits=splits,
        matrix=trained.cohort.matrix,
        arms=arms,
        orders={label: frontier.order for label, frontier in trained.frontiers.items()},
        finalists={},
        stated_reference=study.arms[study.reference],
    )


def _check_target(target: AnyTarget, cohort: Cohort, needs_outlines: bool) -> None:
    """The cohort must answer the model's question in the same terms as the training cohort did."""
    settings = target.settings
    if isinstance(target, SegmentationTarget):
        for region in target.regions:
            region.resolve(cohort)
        return
    (resolved,) = settings.resolve(cohort)
    if (resolved.kind, cohort.targets[settings.source].level) != (settings.kind, target.level):
        raise InputError(
            f"the models take '{settings.source}' for a {settings.kind or 'finding'} of each "
            f"{target.level}, and this cohort does not. Label it as the training cohort was."
        )
    if needs_outlines and target.has_lesion_map and not settings.is_outlined_in(cohort):
        raise InputError(
            "the run's endpoint counts lesions, which needs outlines. Import the cohort with a "
            "'mask' column."
        )


def _plan_fit(plan: Plan, folder: Path, name: str) -> Fit:
    saved = SavedModel(folder.absolute(), digest(plan.arms[name].cards[0].model_dump(mode="json")))
    return plan_test(plan, name, Step(load_saved_model, {"saved": saved}, "loading", 0))


def _refuse_other_results(fits: list[Fit], folder: Path) -> None:
    if not (folder / Results.FILE).exists():
        return
    planned = {fit.name: fit_fingerprint(fit) for fit in fits}
    old = Results.read(folder)
    stored = {name: protocol.fingerprint for name, protocol in old.protocols.items()}
    if not (stored and stored.items() <= planned.items()):
        raise InputError(
            f"{folder} holds the results of other models, of another cohort or of another version "
            "of scantrial. Choose another folder, or pass --force to replace them."
        )
