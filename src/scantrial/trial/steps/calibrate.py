"""The step that makes a trained model deployable, from its training and validation patients."""

from collections.abc import Sequence

import torch

from scantrial.base.errors import InputError
from scantrial.data.identity import identities
from scantrial.data.loader import evenly_spaced
from scantrial.data.orientation import common_orientations
from scantrial.models.checks.training_scans import Geometry
from scantrial.models.checks.training_scans_survey import TrainingScansSurvey
from scantrial.models.model import Model
from scantrial.models.out_of_distribution import OutOfDistributionDetector
from scantrial.models.quality_baseline import QualityBaseline
from scantrial.models.targets.base import CalibrationData, DecisionRules, LabelledReading
from scantrial.simulation.grids import to_protocol_pixels, to_scan_grid
from scantrial.simulation.preparation import PreparedCohort
from scantrial.trial.step import StepContext
from scantrial.trial.steps.cohort_reading import orient_member
from scantrial.trial.steps.train import quality_model
from scantrial.trial.subset import Subset

MAX_SURVEYED_SCANS, MAX_EMBEDDED_SLICES, _MAX_QUALITY_SCANS = 400, 8, 12


def calibrate(
    context: StepContext,
    model: Model,
    train: Subset,
    validation: Subset,
    rules: DecisionRules,
    from_volumes: bool,
    rates_quality: bool,
) -> Model:
    """Fit the checks of new scans, the calibration and the thresholds.

    Args:
        from_volumes: whether patient-level targets come from the reader's segmented volumes.
        rates_quality: whether to record what the model's images score, for the server's gate.
    """
    scans, labels = context.scans(train, model.card.protocol), {**train.labels, **validation.labels}
    members = [train.cohort.members[index] for index in labels]
    seen = {*model.card.seen, *(name for member in members for name in identities(member))}
    update: dict[str, object] = {"seen": sorted(seen)}
    if model.reader is not None:
        surveyed = [list(labels)[place] for place in evenly_spaced(len(labels), MAX_SURVEYED_SCANS)]
        segmented = surveyed if from_volumes else []
        to_read = list(dict.fromkeys(segmented + validation.members))
        total = len(surveyed) + len(to_read)
        orientations = common_orientations(map(train.cohort.scan, surveyed))
        geometry = Geometry.of(map(train.cohort.scan, surveyed), orientations)
        survey, readings = TrainingScansSurvey(model.card.protocol, geometry), {}
        embeddings: dict[str, list[torch.Tensor]] = {}
        for number, index in enumerate(surveyed):
            checked, prepared = orient_member(scans, index, orientations)
            patient = train.cohort.members[index].patient
            survey.add(checked.scan, prepared, patient)
            outputs = model.read_slices(
                prepared, evenly_spaced(prepared.scan.slices, MAX_EMBEDDED_SLICES)
            )
            if outputs.has_signal.any():
                embeddings.setdefault(patient, []).append(outputs.embeddings[outputs.has_signal])
            context.monitor.report((number + 1) / total)
        for number, index in enumerate(to_read, start=len(surveyed)):
            reading = model.read(*orient_member(scans, index, orientations))._replace(classes=None)
            readings[index] = LabelledReading(reading, train.cohort.members[index], labels[index])
            context.monitor.report((number + 1) / total)
        data = CalibrationData(
            validation=[readings[index] for index in validation.members],
            members=members,
            segmented=[readings[index] for index in segmented],
            rules=rules,
        )
        model.detector = OutOfDistributionDetector.fit(list(embeddings.values()))
        update["training_scans"] = survey.result()
        update["targets"] = [target.calibrated(data) for target in model.card.targets]
    if rates_quality:
        rated = (validation.members + train.members)[:_MAX_QUALITY_SCANS]
        update["quality"] = _quality_baseline(model, scans, rated)
        update["quality_edition"] = quality_model().edition
    model.card = model.card.model_copy(update=update)
    return model


def _quality_baseline(
    model: Model, scans: PreparedCohort, members: Sequence[int]
) -> QualityBaseline | None:
    """Return what the model's images ordinarily score, or None if they show no anatomy."""
    protocol, volumes = model.card.protocol.without_motion(), []
    for index in members:
        images = model.reconstruct(scans[index], protocol=protocol)[:, 0]
        if not protocol.scanner.simulates_low_field:  # Then the images may still be oversampled.
            scan = scans.cohort.scan(index)
            images = to_protocol_pixels(to_scan_grid(images, protocol, scan), protocol, scan)
        volumes.append(images)
    try:
        return quality_model().expect(volumes)
    except InputError:
        return None
