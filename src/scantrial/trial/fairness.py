"""What makes a comparison fair: nothing is free, and the reference is trained at least as long."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from scantrial.base.errors import InputError
from scantrial.data.cohort import Cohort
from scantrial.models.readers.pretrainable import PretrainableSettings
from scantrial.physics.thick_slices import SAME_SIZE_RATIO
from scantrial.protocol.scanner import Scanner, is_preset
from scantrial.protocol.sequence import PulseSequence
from scantrial.simulation.image_formation import NOMINAL_VOXEL_MM
from scantrial.training.pooling import EPOCH_FRACTION
from scantrial.trial.arm import Arm
from scantrial.trial.setup import Setup
from scantrial.trial.source_sequence import SourceSequence

# Without a signal model, these change the scan time or the contrast, and no sample.
_CONTRAST_KEYS = ("family", "tr_ms", "te_ms", "ti_ms", "flip", "refocusing_deg", "fat_saturation")
_TIMING_KEYS = (*_CONTRAST_KEYS, "echo_train", "dummy_shots", "passes")
_STACK_KEYS = ("fov_mm", "slices", "slice_mm")
_STUDY_KEYS = {"family": "kind", "flip": "flip_deg"}


@dataclass(frozen=True)
class SourceScans:
    """What the cohort's scans let a simulation do.

    Attributes:
        voxel_mm: the typical spacing of rows, columns and slices.
        tissues: the tissues of which there are maps. It is empty unless every scan has maps.
        sequence: the median of their headers' timing, if most state one.
    """

    voxel_mm: Sequence[float]
    tissues: frozenset[str]
    sequence: SourceSequence | None = None

    @classmethod
    def of(cls, cohort: Cohort, members: Sequence[int]) -> Self:
        voxels_mm = [cohort.voxel_mm(index) or NOMINAL_VOXEL_MM for index in members]
        tissues = [cohort.members[index].scan.tissues for index in members]
        mapped = frozenset().union(*tissues) if all(tissues) else frozenset()
        headers = [cohort.members[index].scan.header_settings for index in members]
        return cls(np.median(voxels_mm, axis=0).tolist(), mapped, SourceSequence.usual(headers))


def check_nothing_is_free(
    arm: Setup, reference: Setup, source: SourceScans, simulates_contrast: bool
) -> None:
    """Refuse an arm that differs from the reference in a setting that the simulation ignores."""
    problems = [
        *_ignored_stack(arm, reference),
        *([] if simulates_contrast else _ignored_timing(arm, reference)),
        *(_ignored_by_fitted_noise(arm, reference) if arm.scanner.empirical else []),
        *_ignored_resolution(arm, reference, source),
    ]
    if problems:
        raise InputError(problems[0])


def _ignored_stack(arm: Setup, reference: Setup) -> Iterator[str]:
    for key in _STACK_KEYS:
        value, reference_value = getattr(arm.sequence, key), getattr(reference.sequence, key)
        if value != reference_value:
            yield (
                f"{_differs('sequence.' + key, value, reference_value)} That key describes the "
                "scans, so the difference would cost nothing. Give every arm the same, in the "
                "study's [sequence]. For thicker slices, give scanner.voxel_mm or a protocol file."
            )


def _ignored_timing(arm: Setup, reference: Setup) -> Iterator[str]:
    measured = _measured_protocol(arm, reference)
    for key in _TIMING_KEYS:
        value, reference_value = getattr(arm.sequence, key), getattr(reference.sequence, key)
        if value != reference_value and not (measured and value == getattr(measured, key)):
            yield (
                f"{_differs('sequence.' + _STUDY_KEYS.get(key, key), value, reference_value)} The "
                "simulation would change the scan time but not the samples, so the difference "
                "would cost nothing. Give every arm the same, in the study's [sequence]. An arm "
                "of one contrast and frame may differ if it states its kind, tr_ms and te_ms."
            )


def _measured_protocol(arm: Setup, reference: Setup) -> PulseSequence | None:
    """Return the protocol that another scanner's stated image quality belongs to, if it has one."""
    if arm.origin and arm.origin != reference.origin and is_preset(arm.origin_name or ""):
        return arm.origin.sequence
    states_noise = any(_stated_noise(arm.scanner))
    if states_noise and _stated_noise(arm.scanner) != _stated_noise(reference.scanner):
        is_inherited = arm.scanner.sequence == reference.scanner.sequence
        return None if is_inherited else arm.scanner.sequence
    return None


def _stated_noise(scanner: Scanner) -> tuple[object, ...]:
    return scanner.snr, scanner.sensitivity, scanner.empirical


def _ignored_by_fitted_noise(arm: Setup, reference: Setup) -> Iterator[str]:
    """An empirical scanner's noise is part of its images, and follows no setting."""
    fitted_at = reference
    if arm.scanner.empirical != reference.scanner.empirical:
        is_from_file = arm.origin and arm.origin.empirical == arm.scanner.empirical
        fitted_at = Setup.of_scanner(arm.origin) if arm.origin and is_from_file else arm
    values, fitted_values, reference_values = map(_noise_settings, (arm, fitted_at, reference))
    values["sequence.averages"] = arm.sequence.averages
    reference_values["sequence.averages"] = reference.sequence.averages
    for key, value in values.items():
        if value not in (reference_values[key], fitted_values.get(key, math.nan)):
            yield (
                f"{_differs(key, value, reference_values[key])} Its noise was fitted to images, "
                "and does not follow this setting, so the difference would cost nothing. Give both "
                "the same, or give the scanner an snr or a field_t in place of `empirical`."
            )


def _noise_settings(setup: Setup) -> dict[str, object]:
    return {
        "scanner.voxel_mm": setup.scanner.voxel_mm,
        "sequence.readout_ms": setup.sequence.readout_ms,
        "sequence.slab": setup.sequence.slab,
    }


def _ignored_resolution(arm: Setup, reference: Setup, source: SourceScans) -> Iterator[str]:
    """A preset or protocol is compared as a whole, so only the study's own sizes are checked."""
    setups = arm, reference
    if all(
        setup.has_protocol_file or setup.scanner.voxel_mm == getattr(setup.origin, "voxel_mm", None)
        for setup in setups
    ):
        return
    sizes = np.array([setup.scanner.voxel_mm or source.voxel_mm for setup in setups])
    is_finer = sizes * SAME_SIZE_RATIO < source.voxel_mm
    is_coarser = sizes > np.multiply(source.voxel_mm, SAME_SIZE_RATIO)
    # Finer voxels are simulated and timed as the source's, which misleads if neither's are coarser.
    is_ignored = is_finer.any(axis=0) & ~is_coarser.any(axis=0)
    if (is_ignored & (sizes[0] != sizes[1])).any():
        source_size = " x ".join(f"{length:.3g}" for length in source.voxel_mm)
        yield (
            f"{_differs('scanner.voxel_mm', arm.scanner.voxel_mm, reference.scanner.voxel_mm)} The "
            f"scans' voxels are {source_size} mm, and finer ones would show nothing more. Give "
            "both arms sizes that are at least the scans'."
        )


def _differs(key: str, value: object, reference_value: object) -> str:
    def spell(setting: object) -> str:
        if isinstance(setting, tuple):
            return " x ".join(map(spell, setting))
        if isinstance(setting, float):
            return f"{setting:g}"
        return "left out" if setting is None else str(setting).lower()

    return f"{key} is {spell(value)}, and the reference's is {spell(reference_value)}."


def total_epochs(name: str, arms: Mapping[str, Arm], training_slices: int) -> float:
    """Return how often an arm's deployed reader has met each training slice.

    That counts self-supervised pre-training, the arm that it starts from, and learned pooling.
    """
    arm = arms[name]
    epochs = float(arm.training.epochs)
    if arm.pooling == "learned":
        epochs *= 1 + EPOCH_FRACTION
    if arm.start_from:
        return epochs + total_epochs(arm.start_from, arms, training_slices)
    if isinstance(arm.reader, PretrainableSettings):
        pretraining = arm.reader.pretraining
        epochs += pretraining.steps * pretraining.batch_size / training_slices
    return epochs


def with_equal_training(reference: str, arms: Mapping[str, Arm], training_slices: int) -> Arm:
    """Return the reference arm with enough epochs to match the most trained of the others."""
    arm = arms[reference]
    if arm.reader is None:
        return arm
    totals = {name: total_epochs(name, arms, training_slices) for name in arms}
    shortfall = max(totals.values()) - totals[reference]
    per_epoch = 1 + EPOCH_FRACTION if arm.pooling == "learned" else 1
    epochs = arm.training.epochs + math.ceil(round(shortfall / per_epoch, 6))
    return arm.model_copy(update={"training": arm.training.model_copy(update={"epochs": epochs})})
