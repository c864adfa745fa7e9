"""The steps of the readers that are not trained: the user's own, and the Hotelling observer."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import ndimage

from scantrial.base.errors import InputError
from scantrial.data.cohort import Cohort
from scantrial.data.targets import SHAM, Box
from scantrial.external.volume import Volume
from scantrial.models.card import ModelCard
from scantrial.models.imaging import reconstruct_volumes
from scantrial.models.model import Model
from scantrial.models.readers.hotelling import HotellingObserver, HotellingSettings, find_organ
from scantrial.models.targets.binary import BinaryTarget
from scantrial.physics.anatomy import Region
from scantrial.simulation.image_formation import NOMINAL_VOXEL_MM
from scantrial.simulation.lesion_sites import central_box
from scantrial.simulation.preparation import PreparedCohort
from scantrial.stats.observer import fit_template
from scantrial.trial.step import StepContext
from scantrial.trial.steps.cohort_reading import prefetching_members
from scantrial.trial.subset import Subset

_EXTERNAL_THRESHOLD = 0.5
_DRAWN_SITES = 8  # without a lesion, in each scan of a cohort that has no sham insertions
_CLEARANCE_MM = 10  # of such a site from any lesion in its slice


class Sites(NamedTuple):
    """The places in one scan where the observer decides whether there is a lesion."""

    lesions: list[Box]
    lesion_free: list[Box]


def adopt_external_reader(
    context: StepContext, card: ModelCard, imaging: Model | None, threshold: float | None
) -> Model:
    """Return a deployable model of the user's reader. Its probabilities are taken as they are.

    Args:
        imaging: a model whose protocol and reconstruction take the place of the card's.
        threshold: the study's, if it states one.
    """
    threshold = threshold or _EXTERNAL_THRESHOLD
    rules = {"threshold": threshold, "patient_threshold": threshold}
    targets = [
        target.model_copy(update=rules) if isinstance(target, BinaryTarget) else target
        for target in card.targets
    ]
    return _assemble(card.model_copy(update={"targets": targets}), imaging)


def fit_observer(
    context: StepContext, card: ModelCard, imaging: Model | None, train: Subset
) -> Model:
    """Estimate the Hotelling template from the training scans' sites, as this arm images them."""
    settings, cohort = card.reader, train.cohort
    assert isinstance(settings, HotellingSettings)
    sites = {member: find_sites(card, train, member) for member in train.members}
    diameters_mm = [
        math.sqrt(box.height * box.width * math.prod(_pixel_mm(cohort, member)))
        for member in sites
        for box in sites[member].lesions
    ]
    counts = len(diameters_mm), sum(len(scan.lesion_free) for scan in sites.values())
    if min(counts) < 2:
        raise InputError(
            f"the training scans have {counts[0]} lesions and {counts[1]} lesion-free sites, and "
            "a template needs two of each. Add patients or lesions."
        )
    diameter_mm = settings.diameter_mm or float(np.median(diameters_mm))
    settings = settings.model_copy(update={"diameter_mm": diameter_mm})
    model = _assemble(card.model_copy(update={"reader": settings}), imaging)
    observer = model.reader
    assert isinstance(observer, HotellingObserver)
    scans, present, absent = context.scans(train, model.card.protocol), [], []
    with prefetching_members(model, scans, train.members, ()):
        for number, (member, scan_sites) in enumerate(sites.items(), start=1):
            volume = _image(model, scans, member)
            present.append(observer.channel_outputs(volume, scan_sites.lesions))
            absent.append(observer.channel_outputs(volume, scan_sites.lesion_free))
            context.monitor.report(number / len(sites))
    observer.set_template(fit_template(np.concatenate(present), np.concatenate(absent)))
    return model


def score_sites(model: Model, scans: PreparedCohort, test: Subset, member: int) -> pd.DataFrame:
    """Return the `truth` and the observer's `score` at each of a test scan's sites."""
    assert isinstance(model.reader, HotellingObserver)
    lesions, lesion_free = find_sites(model.card, test, member)
    scores = model.reader.score_sites(_image(model, scans, member), lesions + lesion_free)
    return pd.DataFrame({"truth": [1] * len(lesions) + [0] * len(lesion_free), "score": scores})


def find_sites(card: ModelCard, subset: Subset, member: int) -> Sites:
    """Return a scan's lesions, and its sham insertions or else places drawn from its organ."""
    cohort, target = subset.cohort, card.mapped_targets[0]
    labels = subset.labels[member][:, target.column]
    masks = subset.outlines(member, target)
    components, _ = ndimage.label(masks, np.ones((3, 3, 3)))
    lesions = [
        central_box(components[box] == number, box)
        for number, box in enumerate(ndimage.find_objects(components), start=1)
    ]
    if SHAM in cohort.members[member].boxes:
        return Sites(lesions, cohort.members[member].boxes[SHAM])
    is_scored = masks.any(axis=(1, 2)) | (labels == 0)
    return Sites(lesions, list(_draw_lesion_free_sites(cohort, member, masks, is_scored)))


def _draw_lesion_free_sites(
    cohort: Cohort, member: int, masks: Region, is_scored: NDArray[np.bool_]
) -> Iterator[Box]:
    """They come from the full scan and its fingerprint, so that every arm has the same ones."""
    pixel_mm = _pixel_mm(cohort, member)
    widths = 1 + 2 * np.ceil(np.divide(_CLEARANCE_MM, pixel_mm)).astype(int)
    is_free = find_organ(cohort.scan(member).image()[:, 0, 0], pixel_mm) & is_scored[:, None, None]
    places = np.argwhere(is_free & ~ndimage.maximum_filter(masks, (3, *widths)))
    rng = np.random.default_rng(int(cohort.members[member].scan.fingerprint, 16))
    for index, row, column in rng.choice(places, min(_DRAWN_SITES, len(places)), False).tolist():
        yield Box(index, row, column, 1, 1)


def _pixel_mm(cohort: Cohort, member: int) -> tuple[float, ...]:
    return (cohort.voxel_mm(member) or NOMINAL_VOXEL_MM)[:2]


def _image(model: Model, scans: PreparedCohort, member: int) -> Volume:
    """The head is kept still, so that the sites stay where they are."""
    protocol, scan = model.card.protocol.without_motion(), scans.cohort.scan(member)
    return reconstruct_volumes(model.reconstruction, scans[member], protocol, scan)[0][0]


def _assemble(card: ModelCard, imaging: Model | None) -> Model:
    model = Model(card)
    return model.with_imaging(imaging) if imaging else model
