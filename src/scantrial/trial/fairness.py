"""What makes a comparison fair: nothing is free, and the reference is trained at least as long."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from scantrial.base.errors import InputError
from scantrial.data.cohort import Cohort
from scantrial.models.readers.pretrainable import PretrainableSettings
from scantrial.protocol.scanner import Scanner, is_preset
from scantrial.protocol.sequence import PulseSequence
from scantrial.simulation.image_formation import NOMINAL_VOXEL_MM
from scantrial.training.pooling import EPOCH_FRACTION
from scantrial.trial.arm import Arm

_CONTRAST_KEYS = ("family", "tr_ms", "te_ms", "ti_ms", "flip")
_TIME_ONLY_KEYS = ("echo_train", "dummy_shots", "fov_mm", "slices", "slice_mm")
_STUDY_KEYS = {"family": "kind", "flip": "flip_deg"}
_SAME_SIZE = 1.05  # Voxels within this ratio of the source's are simulated as the source's.


@dataclass(frozen=True)
class Setup:
    """An arm's scanner and sequence as the study states them, before any time is filled in.

    Attributes:
        origin: the preset or file that the scanner builds on, without the study's changes.
        origin_name: what the study calls that preset or file.
    """

    scanner: Scanner
    sequence: PulseSequence
    origin: Scanner | None
    origin_name: str | None


@dataclass(frozen=True)
class SourceScans:
    """What the cohort's scans let a simulation do.

    Attributes:
        voxel_mm: the typical spacing of rows, columns and slices.
        tissues: the tissues of which there are maps. It is empty unless every scan has maps.
    """

    voxel_mm: Sequence[float]
    tissues: frozenset[str]

    @classmethod
    def of(cls, cohort: Cohort, members: Sequence[int]) -> Self:
        voxels_mm = [cohort.voxel_mm(index) or NOMINAL_VOXEL_MM for index in members]
        tissues = [cohort.members[index].scan.tissues for index in members]
        mapped = frozenset().union(*tissues) if all(tissues) else frozenset()
        return cls(np.median(voxels_mm, axis=0).tolist(), mapped)


def check_nothing_is_free(arm: Setup, reference: Setup, source: SourceScans) -> None:
    """Refuse an arm that differs from the reference in a setting that the simulation ignores."""
    problems = [
        *_ignored_timing(arm, reference, source),
        *_ignored_by_noise(arm, reference),
        *_ignored_resolution(arm, reference, source),
    ]
    if problems:
        raise InputError(problems[0])


def _ignored_timing(arm: Setup, reference: Setup, source: SourceScans) -> Iterator[str]:
    measured = _measured_protocol(arm, reference)
    follows_relaxation = _follows_relaxation(arm, source)
    for key in _TIME_ONLY_KEYS if follows_relaxation else _CONTRAST_KEYS + _TIME_ONLY_KEYS:
        value, reference_value = getattr(arm.sequence, key), getattr(reference.sequence, key)
        if value == reference_value or (measured and value == getattr(measured, key)):
            continue
        if key in ("fov_mm", "slices", "slice_mm") and _has_source_geometry(arm, reference, key):
            continue
        remedy = "Give every arm the same, in the study's [sequence]."
        if key in _CONTRAST_KEYS and source.tissues:
            remedy += (
                " To vary contrast on scans with tissue maps, use a preset scanner and give its "
                "`tissues` the times of every tissue, the lesion's included."
            )
        yield (
            f"{_differs('sequence.' + _STUDY_KEYS.get(key, key), value, reference_value)} The "
            "simulation would change the scan time but not the samples, so the difference would "
            f"cost nothing. {remedy}"
        )


def _has_source_geometry(arm: Setup, reference: Setup, key: str) -> bool:
    """Whether the arm leaves this key to the cohort, and only the reference's preset states it."""
    preset_sequence = reference.origin.sequence if reference.origin else None
    from_preset = getattr(preset_sequence, key, None) == getattr(reference.sequence, key)
    return getattr(arm.sequence, key) is None and from_preset


def _measured_protocol(arm: Setup, reference: Setup) -> PulseSequence | None:
    """Return the protocol that another scanner's stated image quality belongs to, if it has one."""
    if arm.origin and arm.origin != reference.origin and is_preset(arm.origin_name or ""):
        return arm.origin.sequence
    states_noise = any(_stated_noise(arm.scanner))
    if states_noise and _stated_noise(arm.scanner) != _stated_noise(reference.scanner):
        is_inherited = arm.scanner.sequence == reference.scanner.sequence
        return None if is_inherited else arm.scanner.sequence
    return None


def _follows_relaxation(arm: Setup, source: SourceScans) -> bool:
    """Whether every tissue's signal, and with it the SNR, follows the sequence's timing."""
    anchor = arm.scanner.sequence
    has_anchor = anchor is not None and bool(anchor.tr_ms and anchor.te_ms)
    return has_anchor and bool(source.tissues) and source.tissues <= arm.scanner.relaxation.keys()


def _stated_noise(scanner: Scanner) -> tuple[object, ...]:
    return scanner.snr, scanner.sensitivity, scanner.empirical


def _ignored_by_noise(arm: Setup, reference: Setup) -> Iterator[str]:
    scanner = arm.scanner
    is_stated = bool(scanner.snr or scanner.empirical)
    if not is_stated and (scanner.field_t or scanner.sensitivity):
        return  # Its noise is computed from the field, the voxel and the sampling time.
    if arm.sequence.averages != reference.sequence.averages and not scanner.snr:
        yield (
            f"{_differs('sequence.averages', arm.sequence.averages, reference.sequence.averages)} "
            "Its scanner adds no noise for averaging to lower. Give it an snr or a field_t."
        )
    values, reference_values = _noise_settings(arm), _noise_settings(reference)
    if not is_stated:  # Larger voxels average the source's own noise, as they would in a scanner.
        del values["scanner.voxel_mm"]
    measured_at = _settings_of_stated_noise(arm, reference) if is_stated else {}
    for key, value in values.items():
        if value == reference_values[key] or (key in measured_at and value == measured_at[key]):
            continue
        cause = (
            "Its noise is stated or fitted, and" if is_stated else "Its noise is the source's, and"
        )
        yield (
            f"{_differs(key, value, reference_values[key])} {cause} does not follow this setting, "
            "so the difference would cost nothing. Give both the same, or give this arm the snr "
            "that it would really have, or give the scanner a field_t in place of an snr."
        )


def _settings_of_stated_noise(arm: Setup, reference: Setup) -> dict[str, object]:
    """Return the settings at which an arm's snr was stated or fitted, if not the reference's."""
    origin, noise = arm.origin, (arm.scanner.snr, arm.scanner.empirical)
    if origin and noise == (origin.snr, origin.empirical):
        if origin == reference.origin:
            return {}
        return _noise_settings(Setup(origin, origin.sequence or reference.sequence, None, None))
    is_inherited = noise == (reference.scanner.snr, reference.scanner.empirical)
    return {} if is_inherited else _noise_settings(arm)


def _noise_settings(setup: Setup) -> dict[str, object]:
    return {
        "scanner.field_t": setup.scanner.field_t,
        "scanner.sensitivity": setup.scanner.sensitivity,
        "scanner.voxel_mm": setup.scanner.voxel_mm,
        "sequence.readout_ms": setup.sequence.readout_ms,
        "sequence.slab": setup.sequence.slab,
    }


def _ignored_resolution(arm: Setup, reference: Setup, source: SourceScans) -> Iterator[str]:
    """A preset is compared as a whole, so only sizes that the study chose itself are checked."""
    setups = arm, reference
    if all(setup.scanner.voxel_mm == getattr(setup.origin, "voxel_mm", None) for setup in setups):
        return
    sizes = np.array([setup.scanner.voxel_mm or source.voxel_mm for setup in setups])
    is_finer = sizes * _SAME_SIZE < source.voxel_mm
    is_coarser = sizes > np.multiply(source.voxel_mm, _SAME_SIZE)
    # Finer pixels are simulated and timed as the source's, so they mislead only if neither arm's
    # are coarser. Thinner slices are timed as stated, so they always do.
    is_ignored = is_finer.any(axis=0) & ~is_coarser.any(axis=0)
    is_ignored[2] = is_finer[:, 2].any()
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
