"""How an arm's contrast and noise follow from those of the source scans and the reference."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scantrial.base.errors import InputError
from scantrial.physics.relaxation import Relaxation, steady_state_signal
from scantrial.protocol.gradients import Floats
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.scanner import Scanner
from scantrial.protocol.signal_model import DEFAULT_FIELD_T, SignalModel
from scantrial.protocol.tissues import CSF, FAT, GREY, LESION, TISSUES, WHITE, tissue_properties
from scantrial.simulation.tissue_maps import has_tissue_maps
from scantrial.trial.setup import Setup
from scantrial.trial.source_sequence import SourceSequence

# A tissue's brightness beside white matter may change by this factor, or by this amount.
_MAX_CONTRAST_FACTOR, _MAX_CONTRAST_CHANGE = 1.5, 0.45
_MIN_CLINICAL_FIELD_T = 1
_COIL_COUNT_POWER = 0.25  # The SNR over the brain is assumed to rise so with an array's size.


class Planned(NamedTuple):
    """An arm's setup, and its protocol before any learning. That must be feasible."""

    setup: Setup
    protocol: Protocol


@dataclass(frozen=True)
class Baselines:
    """What every arm of one split is measured against.

    Attributes:
        source: the sequence of the source scans, if the study or their headers state it.
        assumed_source: the arm that otherwise stands for it: the first to state a contrast.
        tissues: those of which every scan has a map.
        full_scan_on: gives the full Cartesian protocol of a scanner with its own sequence.
    """

    reference: Planned
    source: SourceSequence | None
    assumed_source: Planned | None
    tissues: frozenset[str]
    full_scan_on: Callable[[Scanner], Planned]

    @property
    def source_field_t(self) -> float:
        stated = self.source and self.source.field_t
        return stated or self.reference.setup.scanner.field_t or DEFAULT_FIELD_T


def simulates_contrast(protocol: Protocol) -> bool:
    """One sequence gives one contrast, so several contrasts or frames keep those of their scans."""
    return protocol.sequence.states_contrast and len(protocol.masks) == 1


def scanner_sets_contrast(scanner: Scanner) -> bool:
    """Whether a scanner's images were fitted to real ones, which its own sequence gave."""
    return bool(scanner.contrast or scanner.empirical)


def with_physics(
    protocol: Protocol, arm: Planned, baselines: Baselines, air_cavities: bool
) -> Protocol:
    """Return an arm's protocol with its signal model, and an SNR that pays for its settings."""
    scanner, owner = protocol.scanner, _owner_of_noise(arm, baselines)
    model = (
        _signal_model(arm, owner, baselines, air_cavities) if simulates_contrast(protocol) else None
    )
    ratio = _snr_factor(protocol, baselines) / _snr_factor(owner.protocol, baselines)
    coil_gain = _coil_gain(protocol, owner.protocol)
    relative_snr = None
    if scanner.snr:
        scanner = scanner.model_copy(update={"snr": scanner.snr * ratio * coil_gain})
    elif (sensitivity := scanner.effective_sensitivity) and coil_gain != 1:
        scanner = scanner.model_copy(update={"sensitivity": sensitivity * coil_gain})
    if not (scanner.snr or scanner.empirical) and _is_like_source(scanner, baselines):
        averaging = math.sqrt(protocol.sequence.averages / owner.protocol.sequence.averages)
        relative_snr = ratio * coil_gain * averaging
        relative_snr = relative_snr if model or relative_snr < 1 else None
    physics = {"scanner": scanner, "signal_model": model, "relative_snr": relative_snr}
    return protocol.model_copy(update=physics)


def _owner_of_noise(arm: Planned, baselines: Baselines) -> Planned:
    """Return the protocol that an arm's stated or estimated SNR belongs to."""
    scanner, origin, reference = arm.setup.scanner, arm.setup.origin, baselines.reference
    if (
        origin and origin.snr and origin.snr == scanner.snr
    ):  # It was fitted to that file's protocol.
        return baselines.full_scan_on(origin) if origin.sequence or origin.voxel_mm else reference
    if scanner.snr and scanner.snr != reference.setup.scanner.snr:
        return arm
    return reference


def _is_like_source(scanner: Scanner, baselines: Baselines) -> bool:
    """Whether the scans' own noise is a guide to a scanner's, as that of the reference's clinic."""
    reference = baselines.reference.setup.scanner
    is_same = (scanner.field_t, reference.snr) == (reference.field_t, None)
    return (
        is_same
        and not reference.sensitivity
        and (scanner.field_t or math.inf) >= _MIN_CLINICAL_FIELD_T
    )


def _snr_factor(protocol: Protocol, baselines: Baselines) -> float:
    """Return sensitivity x voxel volume x sqrt(sampling time), which sets a full scan's SNR."""
    scanner = protocol.scanner
    if not scanner.effective_sensitivity:
        scanner = Scanner(field_t=baselines.source_field_t)
    return (scanner.effective_sensitivity or 1) * protocol.snr_factor


def _coil_gain(protocol: Protocol, owner: Protocol) -> float:
    arrays = protocol.coils, owner.coils
    counts = [coils.count for coils in arrays if coils and coils.kind == "simulated"]
    return (counts[0] / counts[1]) ** _COIL_COUNT_POWER if len(counts) == 2 else 1


def _signal_model(
    arm: Planned, noise_owner: Planned, baselines: Baselines, air_cavities: bool
) -> SignalModel:
    scanner, origin = arm.setup.scanner, arm.setup.origin
    # The noise that a field implies is that of the FLAIR which its preset plays.
    native = baselines.full_scan_on(origin) if origin and origin.sequence else arm
    native = native if native.setup.sequence.states_contrast else arm
    if scanner_sets_contrast(scanner):
        source_signals = _signals(native)
    elif baselines.source:
        source_signals = _ideal_signals(baselines.source, baselines.source_field_t)
    else:
        source_signals = _signals_with_fat(baselines.assumed_source or arm)
    if not has_tissue_maps([*baselines.tissues], arm.protocol):
        check_contrast_is_near(_signals(arm), source_signals)
    has_other_field = scanner.field_t != noise_owner.setup.scanner.field_t
    if not noise_owner.setup.sequence.states_contrast or (has_other_field and not scanner.snr):
        noise_owner = native if origin and origin.sequence else baselines.assumed_source or arm
    return SignalModel(
        field_t=arm.protocol.field_t or DEFAULT_FIELD_T,
        source_signals=tuple(np.round(source_signals / source_signals[WHITE], 4).tolist()),
        white_signal=_signals(noise_owner)[WHITE],
        air_cavities=air_cavities and bool(scanner.field_t),
    )


def _signals(planned: Planned) -> Floats:
    """Return (tissues,) a protocol's signals at the centre of k-space."""
    signals = planned.protocol.centre_signals()
    if signals[WHITE] < 1e-4:
        raise InputError("its sequence leaves white matter no signal. Check its te_ms and ti_ms.")
    return signals


def _signals_with_fat(planned: Planned) -> Floats:
    """Return `_signals`, with fat's as if unsaturated. Fat that is bright in a scan was not."""
    signals, protocol = _signals(planned).copy(), planned.protocol
    if protocol.sequence.fat_saturation:
        sequence = protocol.sequence.model_copy(update={"fat_saturation": False})
        signals[FAT] = protocol.model_copy(update={"sequence": sequence}).centre_signals()[FAT]
    return signals


def _ideal_signals(source: SourceSequence, field_t: float) -> Floats:
    times = source.tr_ms, source.te_ms, source.ti_ms, min(source.flip_deg, 90)
    tissues = tissue_properties(Scanner(), field_t)
    return np.array([steady_state_signal(Relaxation(*tissue[:3]), *times) for tissue in tissues])


def check_contrast_is_near(signals: Floats, source_signals: Floats) -> None:
    """One image does not tell a voxel's T1 and T2, so it can stand only for a similar contrast."""
    new, old = (np.abs(values / values[WHITE]) for values in (signals, source_signals))
    for tissue in (CSF, LESION, GREY):
        low, high = sorted((new[tissue], old[tissue]))
        if high > _MAX_CONTRAST_FACTOR * low and high - low > _MAX_CONTRAST_CHANGE:
            raise InputError(
                f"its sequence makes {TISSUES[tissue]} {new[tissue]:.2g} times as bright as white "
                f"matter, and in the scans it is {old[tissue]:.2g} times. Scans of one contrast "
                "cannot show another. Keep near their TR, TE and TI, and add a dummy shot if "
                "fluid is not nulled. If the reference is unlike the scans, state their [source]."
            )
