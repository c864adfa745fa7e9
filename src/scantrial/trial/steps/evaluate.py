"""The step that tests a finished model. It is the only one that gets test patients."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import torch

from scantrial.data.loader import PreparedScan, evenly_spaced, load_source
from scantrial.device import mixed_precision
from scantrial.models.checks.input_check import geometry_mismatches
from scantrial.models.field_of_view import FieldOfView
from scantrial.models.model import Model
from scantrial.models.readers.hotelling import HotellingObserver
from scantrial.models.targets.base import LabelledReading
from scantrial.models.targets.binary import BinaryTarget
from scantrial.physics.similarity import similarity
from scantrial.protocol.imperfections import Imperfections
from scantrial.simulation import grids
from scantrial.simulation.preparation import PreparedCohort
from scantrial.simulation.tissue_signals import reference_images
from scantrial.stats.image_quality import IMAGE
from scantrial.stats.lesion_matching import match_lesions
from scantrial.stats.predictions import ABSTAINED
from scantrial.trial.step import StepContext, StepDocument
from scantrial.trial.steps.cohort_reading import orient_member, prefetching_members
from scantrial.trial.steps.volume_readers import score_sites
from scantrial.trial.subset import Subset

MULTIPLES = (0, 1, 3, 6)  # of each stated imperfection, at which robustness is tested
TableName = Literal["predictions", "patients", "slices", "lesions", "sites", "robustness"]


class Evaluation(StepDocument):
    """One fit's results on its test patients.

    Attributes:
        tables: by name and column. Each row has its `patient` and `scan`.
        declined: for each test scan, whether the model would have refused to clear its patient.
    """

    KIND: ClassVar[str] = "evaluation"
    FILE: ClassVar[str] = "evaluation.json"

    tables: dict[TableName, dict[str, list[Any]]]
    declined: list[bool]

    def table(self, name: TableName) -> pd.DataFrame:
        return pd.DataFrame(self.tables.get(name, {})).fillna(np.nan)


def evaluate(
    context: StepContext,
    model: Model,
    test: Subset,
    rates_images: bool,
    image_slices: int | None,
    robustness_slices: int,
) -> Evaluation:
    """Read every test scan.

    Args:
        image_slices: the most slices of a scan whose images are compared with the full scan's.
        robustness_slices: how many of a scan's slices are read again under worse imperfections.
    """
    scans, declined = context.scans(test, model.card.protocol), []
    tables: dict[TableName, list[pd.DataFrame]] = defaultdict(list)
    with prefetching_members(model, scans, test.members, _orientations(model)):
        for number, index in enumerate(test.members):
            member = test.cohort.members[index]
            rows: list[tuple[TableName, pd.DataFrame]] = []
            if model.reader is not None:
                case = read_test_scan(model, scans, index, test)
                declined.append(case.reading.doubt is not None)
                for target in model.card.targets:
                    rows.append(("predictions", target.test_rows(case)))
                    rows.append(("patients", target.patient_test_rows(case)))
                    rows.append(("slices", target.slice_scores(case.reading)))
                rows += [("lesions", table) for table in _lesion_rows(model, case, test, index)]
                if isinstance(model.reader, HotellingObserver):
                    rows.append(("sites", score_sites(model, scans, test, index)))
                if robustness_slices:
                    stressed = _robustness_rows(model, scans[index], case, robustness_slices)
                    rows += [("robustness", table) for table in stressed]
            if rates_images:
                rows.append(("predictions", _image_quality_row(model, scans[index], image_slices)))
            for name, table in rows:
                if len(table):
                    tables[name].append(table.assign(patient=member.patient, scan=member.visit))
            context.monitor.report((number + 1) / len(test.members))
    columns = {name: _as_columns(pd.concat(parts)) for name, parts in tables.items()}
    return Evaluation(tables=columns, declined=declined)


def read_test_scan(
    model: Model, scans: PreparedCohort, index: int, test: Subset
) -> LabelledReading:
    """Return the model's reading of one member, with that member's labels and true classes."""
    card, cohort = model.card, scans.cohort
    geometry = card.training_scans.geometry if card.training_scans else None
    checked, prepared = orient_member(scans, index, _orientations(model))
    mismatch = next(geometry_mismatches(checked.scan, card.protocol, geometry), None)
    reading = model.read(checked._replace(mismatch=mismatch), prepared, maps_lesions=True)
    case = LabelledReading(reading, cohort.members[index], test.labels[index])
    if not card.structures:
        return case
    segmentation, scan = cohort.segmentation(index), cohort.scan(index)
    true_classes = grids.class_map(segmentation, card.structures, card.protocol, scan)
    undrawn = grids.undrawn_structures(true_classes, len(card.structures), card.protocol)
    return case._replace(true_classes=true_classes, undrawn=undrawn)


def _orientations(model: Model) -> Sequence[str]:
    """Return the ways in which the model's training scans lay, if it had any."""
    training = model.card.training_scans
    return training.geometry.orientations if training and training.geometry else []


def _lesion_rows(
    model: Model, case: LabelledReading, test: Subset, index: int
) -> Iterator[pd.DataFrame]:
    """Yield the lesions and false positives of each target that the reading has a map of."""
    card, scan = model.card, test.cohort.scan(index)
    pixel_mm = np.divide(FieldOfView.of(scan, card.protocol).image_mm, scan.image_shape).tolist()
    for target in card.mapped_targets:
        probabilities = case.reading.lesion_maps.get(target.settings.name)
        if probabilities is None:
            continue
        labels, outlines = case.labels[:, target.column], test.outlines(index, target)
        # A slice can be positive with no outline to say where, and then no mark in it is false.
        is_labelled = (labels == 0) | outlines.any(axis=(1, 2))
        if is_labelled.any():
            rows = match_lesions(probabilities, outlines, pixel_mm, is_labelled)
            if test.cohort.is_transposed(index):
                rows = rows.rename(columns={"row": "column", "column": "row"})
            is_abstained = int(not case.reading.is_assessable.any())
            yield rows.assign(target=target.settings.name, **{ABSTAINED: is_abstained})


def _image_quality_row(
    model: Model, prepared: PreparedScan, max_slices: int | None
) -> pd.DataFrame:
    """The head is kept still, so that each image lines up with its reference."""
    protocol = model.card.protocol.without_motion()
    indices = evenly_spaced(prepared.scan.slices, max_slices)
    images = model.reconstruct(prepared, indices, protocol)
    sources = (load_source([one], protocol.matrix) for one in prepared.slices(indices))
    reference = torch.cat([reference_images(source, protocol)[:, 0] for source in sources])
    scores = similarity(images.flatten(0, 1), reference.flatten(0, 1))._asdict()
    return pd.DataFrame([{"target": IMAGE, **scores, ABSTAINED: 0}])


def robustness_conditions(stated: Imperfections) -> dict[tuple[str, int], Imperfections]:
    """Return the imperfections with one at a time at each multiple of its size."""
    return {
        (factor, multiple): stated.scaled(factor, multiple)
        for factor in stated.factors
        for multiple in MULTIPLES
    }


def _robustness_rows(
    model: Model, prepared: PreparedScan, case: LabelledReading, max_slices: int
) -> Iterator[pd.DataFrame]:
    """Yield the binary targets' `truth` and `score` under each condition, with no retraining."""
    protocol, targets = model.card.protocol, model.card.targets
    assert protocol.imperfections is not None
    needs_every_slice = any(target.level == "patient" for target in targets)
    indices = evenly_spaced(prepared.scan.slices, None if needs_every_slice else max_slices)
    conditions, readings = robustness_conditions(protocol.imperfections), {}
    for condition in dict.fromkeys(conditions.values()):
        worse = protocol.model_copy(update={"imperfections": condition})
        with mixed_precision():
            outputs = model.read_slices(prepared, indices, worse)
        logits, has_signal = outputs.logits.numpy(), outputs.has_signal.numpy()
        readings[condition] = case.reading._replace(logits=logits, has_signal=has_signal)
    for target in (target for target in targets if isinstance(target, BinaryTarget)):
        unblended = target.model_copy(update={"blend": 0})  # These slices are not neighbours.
        for (factor, multiple), condition in conditions.items():
            risks = unblended.risks(readings[condition])
            truth = case.labels[indices, target.column][: len(risks)]
            names = {"target": target.settings.name, "factor": factor, "times": multiple}
            yield pd.DataFrame({**names, "truth": truth, "score": risks}).dropna()


def _as_columns(table: pd.DataFrame) -> dict[str, list[Any]]:
    return table.astype(object).where(table.notna(), None).to_dict("list")
