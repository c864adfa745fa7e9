"""The step that makes a trained model deployable, from its training and validation patients."""

import torch

from scantrial.data.identity import identities
from scantrial.data.loader import PreparedScan, evenly_spaced
from scantrial.data.orientation import common_orientations
from scantrial.models.checks.training_scans import Geometry
from scantrial.models.checks.training_scans_survey import TrainingScansSurvey
from scantrial.models.imaging import prefetching_images
from scantrial.models.model import Model
from scantrial.models.out_of_distribution import OutOfDistributionDetector
from scantrial.models.readers.external import ExternalReader
from scantrial.models.readers.whole_volume import VolumeReader
from scantrial.models.targets.base import CalibrationData, DecisionRules, LabelledReading
from scantrial.quality.protocol_baseline import fit_protocol_baseline
from scantrial.simulation.forward import with_measurement
from scantrial.trial.step import StepContext
from scantrial.trial.steps.cohort_reading import orient_member, prefetching_members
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

    An external reader gets none of those, and is taken as it is.

    Args:
        from_volumes: whether patient-level targets come from the reader's segmented volumes.
        rates_quality: whether to record what the model's images score, for the server's gate.
    """
    scans, labels = context.scans(train, model.card.protocol), {**train.labels, **validation.labels}
    members = [train.cohort.members[index] for index in labels]
    seen = {*model.card.seen, *(name for member in members for name in identities(member))}
    update: dict[str, object] = {"seen": sorted(seen)}
    if model.reader is not None and not isinstance(model.reader, ExternalReader):
        update |= _fit_checks_and_targets(context, model, train, validation, rules, from_volumes)
    if rates_quality:
        rated = (validation.members + train.members)[:_MAX_QUALITY_SCANS]
        still = [model.card.protocol.without_motion()]
        with prefetching_images(model.reconstruction, (scans[index] for index in rated), still):
            pairs = ((scans.cohort.scan(index), scans[index]) for index in rated)
            update["quality"] = fit_protocol_baseline(quality_model(), model, pairs)
        update["quality_edition"] = quality_model().edition
    model.card = model.card.model_copy(update=update)
    return model


def _fit_checks_and_targets(
    context: StepContext,
    model: Model,
    train: Subset,
    validation: Subset,
    rules: DecisionRules,
    from_volumes: bool,
) -> dict[str, object]:
    """Fit the model's detector in place, and return its card's new keys."""
    scans, labels = context.scans(train, model.card.protocol), {**train.labels, **validation.labels}
    members = [train.cohort.members[index] for index in labels]
    surveyed = [list(labels)[place] for place in evenly_spaced(len(labels), MAX_SURVEYED_SCANS)]
    segmented = surveyed if from_volumes else []
    to_read = list(dict.fromkeys(segmented + validation.members))
    total = len(surveyed) + len(to_read)
    orientations = common_orientations(map(train.cohort.scan, surveyed))
    geometry = Geometry.of(map(train.cohort.scan, surveyed), orientations)
    survey, readings = TrainingScansSurvey(model.card.protocol, geometry), {}
    embeddings: dict[str, list[torch.Tensor]] = {}
    with prefetching_members(model, scans, list(dict.fromkeys(surveyed + to_read)), orientations):
        for number, index in enumerate(surveyed):
            checked, prepared = orient_member(scans, index, orientations)
            prepared = with_measurement(prepared, model.card.protocol)
            patient = train.cohort.members[index].patient
            survey.add(checked.scan, prepared, patient)
            if len(embedded := _embed(model, prepared)):
                embeddings.setdefault(patient, []).append(embedded)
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
    if embeddings:
        model.detector = OutOfDistributionDetector.fit(list(embeddings.values()))
    targets = [target.calibrated(data) for target in model.card.targets]
    return {"training_scans": survey.result(), "targets": targets}


def _embed(model: Model, prepared: PreparedScan) -> torch.Tensor:
    """Return (slices, channels) for a few slices with signal, or none without a network."""
    if isinstance(model.reader, VolumeReader):
        return torch.empty(0)
    outputs = model.read_slices(prepared, evenly_spaced(prepared.scan.slices, MAX_EMBEDDED_SLICES))
    return outputs.embeddings[outputs.has_signal]
