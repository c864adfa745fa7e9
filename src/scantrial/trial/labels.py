"""A study's targets in one cohort, and each scan's labels for them."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.data.cohort import Cohort
from scantrial.data.scan import Scan
from scantrial.models.targets.base import LabelArray, Target, has_known_label
from scantrial.protocol.compatibility import locate_images
from scantrial.protocol.protocol import full_protocol
from scantrial.simulation.lesions import segmented_volume
from scantrial.trial.study import Study


def resolve_targets(study: Study, cohort: Cohort) -> Study:
    """Return the study with its targets' kinds filled in, and its reference spelt as the arm."""
    targets = tuple(resolved for target in study.targets for resolved in target.resolve(cohort))
    if len({target.name for target in targets}) < len(targets):
        raise InputError("a label's target has the name of another. Rename that one.")
    reference = next(name for name in study.arms if name.casefold() == study.reference.casefold())
    return study.model_copy(update={"targets": targets, "reference": reference})


def cohort_labels(study: Study, cohort: Cohort, targets: Sequence[Target]) -> list[LabelArray]:
    """Return each member's labels (slices, targets), with NaN for whatever takes no part."""
    is_slice_level = np.array([target.level == "slice" for target in targets], bool)
    by_member: list[LabelArray] = []
    for index, member in enumerate(cohort.members):
        columns = np.array([target.labels(member) for target in targets], np.float32)
        labels = columns.reshape(-1, member.scan.shape[0]).T.copy()
        # An empty slice would be an easy negative for every arm.
        labels[np.ix_(_empty_slices(cohort.scan(index)), is_slice_level)] = np.nan
        by_member.append(labels)
    if study.homogeneous_share < 1:
        for index in _members_with_uneven_lesions(study, cohort):
            by_member[index][:] = np.nan
    return by_member


def labelled_members(
    cohort: Cohort, labels: Sequence[LabelArray], patients: Collection[str]
) -> list[int]:
    """Return the scans of these patients that have any known label."""
    patients = set(patients)
    return [
        index
        for index, member in enumerate(cohort.members)
        if member.patient in patients and has_known_label(labels[index]).any()
    ]


def _empty_slices(scan: Scan) -> NDArray[np.bool_]:
    """Return (slices,) which hold no signal. The central line tells, so little else is read."""
    central_line = scan.kspace[..., scan.kspace.shape[-1] // 2]
    is_empty = np.count_nonzero(central_line.reshape(scan.slices, -1), axis=1) == 0
    is_empty[is_empty] = [not scan.kspace[index].any() for index in np.flatnonzero(is_empty)]
    return is_empty


def _members_with_uneven_lesions(study: Study, cohort: Cohort) -> list[int]:
    """Return those whose lesions are not among the study's fraction of the most homogeneous."""
    arm, homogeneity = next(iter(study.arms.values())), {}
    first_image = {"contrasts": arm.contrasts[:1], "frame": arm.frame}
    protocol = full_protocol(map(cohort.scan, range(len(cohort)))).model_copy(update=first_image)
    for index, member in enumerate(cohort.members):
        scan, segmentation = cohort.scan(index), cohort.segmentation(index)
        if segmentation is not None and any(member.scan.lesion or []):
            (contrast,), (frame,) = locate_images(protocol, scan)
            homogeneity[index] = segmented_volume(scan, segmentation, contrast, frame).homogeneity()
    if not homogeneity or not study.binary_targets:
        raise InputError(
            "homogeneous_share: it needs a finding, and a cohort with outlines. Leave it out."
        )
    ranked = sorted(homogeneity, key=homogeneity.__getitem__, reverse=True)
    return ranked[round(study.homogeneous_share * len(ranked)) :]
