"""Listing the protocols that a scanner can play within a budget, without the dominated ones."""

import math
from collections.abc import Callable
from itertools import product
from typing import ClassVar

import numpy as np
import scipy  # which loads each of its parts on first use

from scantrial.base.errors import InputError
from scantrial.protocol.gradients import Floats
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.sampling import Console, Spiral
from scantrial.protocol.sequence import PulseSequence
from scantrial.protocol.signal_model import centre_signals
from scantrial.protocol.tissues import WHITE
from scantrial.trial.arm_physics import check_contrast_is_near
from scantrial.trial.search.candidate import Candidate
from scantrial.trial.search.drafts import list_drafts, list_voxels
from scantrial.trial.search.settings import SearchSpace
from scantrial.trial.step import StepDocument

_TR_STEP_MS, _TI_STEP_MS, _MIN_TR_FRACTION, _MAX_TRIES = 50, 10, 0.4, 3
_REFOCUSING_MS = 4.5  # About so much of an echo spacing is not its readout.
_T1_RANGE_MS = (10, 6000)
# A tissue that the baseline keeps under the first fraction of white matter stays under the second.
_SUPPRESSED, _STILL_SUPPRESSED = 0.15, 0.3
_MIN_SPIRAL_REACH = 0.7  # of k-space's radius. A smaller matrix would hold a shorter spiral.


class CandidateList(StepDocument):
    """The candidates of one search.

    Attributes:
        dominated: how many were dropped because another is at least as good in every setting.
        illegal: how many the scanner cannot play in time, or would give another contrast.
    """

    KIND: ClassVar[str] = "list of candidates"
    FILE: ClassVar[str] = "candidates.json"

    baseline: Protocol
    candidates: list[Candidate]
    dominated: int
    illegal: int


def list_candidates(
    baseline: Protocol, space: SearchSpace, report: Callable[[float], None]
) -> CandidateList:
    """Go through the drafts of each family and voxel size, the most promising first."""
    listed = CandidateList(baseline=baseline, candidates=[], dominated=0, illegal=0)
    voxels = list_voxels(baseline, space)
    groups = list(product(voxels, space.families))
    for number, (voxel_mm, family) in enumerate(groups, start=1):
        drafts = list_drafts(baseline, family, voxel_mm, space.seconds)
        legal_merits: list[Floats] = []
        for draft in sorted(drafts, key=lambda draft: _merits(draft, baseline), reverse=True):
            merits = np.array(_merits(draft, baseline))
            if any((other >= merits).all() for other in legal_merits):
                listed.dominated += 1
                continue
            try:
                if voxel_mm[0] < voxels[0][0] and _stops_short(draft.protocol(baseline)):
                    listed.dominated += 1
                    continue
                candidate = _fit_to_budget(draft, baseline, space.seconds)
                _check_contrast(candidate.protocol(baseline), baseline)
            except InputError:
                listed.illegal += 1
                continue
            legal_merits.append(np.array(_merits(candidate, baseline)))
            listed.candidates.append(candidate)
        report(number / len(groups))
    return listed


def _merits(candidate: Candidate, baseline: Protocol) -> tuple[float, ...]:
    """Return settings of which more can only help, among candidates of one family and voxel."""
    sequence, sampling = candidate.sequence, candidate.sampling
    # With no dummy shot the tissue is fully relaxed, which is a regime of its own.
    timing = (sequence.tr_ms or 0, sequence.dummy_shots, -sequence.dummy_shots, sequence.averages)
    if isinstance(sampling, Spiral):  # A longer readout reaches further, but blurs more.
        readout_ms = sequence.readout_ms
        return (*timing, sampling.shots, -sequence.echo_train, readout_ms, -readout_ms)
    assert isinstance(sampling, Console)
    # A train that is shorter than the baseline's gains next to nothing.
    echoes = max(sequence.echo_train, baseline.sequence.echo_train)
    coverage = (sampling.phase_resolution, sampling.partial_fourier, -sampling.acceleration)
    return (*timing, *coverage, -echoes)


def _stops_short(protocol: Protocol) -> bool:
    reach = np.abs(protocol.coordinates()).max() / protocol.readout.edge.max()
    return bool(protocol.trajectory and reach < _MIN_SPIRAL_REACH)


def _fit_to_budget(draft: Candidate, baseline: Protocol, seconds: float) -> Candidate:
    """Shorten a draft's TR until its real schedule fits the budget, or raise if none does."""
    tr_ms, usual_tr_ms = draft.sequence.tr_ms, baseline.timing().tr_ms
    assert tr_ms and usual_tr_ms
    for _ in range(_MAX_TRIES):
        if tr_ms < usual_tr_ms:
            tr_ms = _TR_STEP_MS * math.floor(tr_ms / _TR_STEP_MS + 1e-9)
            if tr_ms < _MIN_TR_FRACTION * usual_tr_ms or draft.sequence.family == "gradient-echo":
                break
        sequence = draft.sequence.model_copy(update={"tr_ms": tr_ms})
        if baseline.sequence.ti_ms:
            ti_ms = null_time_ms(_nulled_t1_ms(baseline.sequence), sequence)
            sequence = sequence.model_copy(
                update={"ti_ms": round(ti_ms / _TI_STEP_MS) * _TI_STEP_MS}
            )
        candidate = draft.model_copy(update={"sequence": sequence})
        scan_time_s = candidate.protocol(baseline).schedule().duration_s
        if scan_time_s <= seconds:
            return candidate.model_copy(update={"scan_time_s": scan_time_s})
        tr_ms *= seconds / scan_time_s
    raise InputError("it does not fit the budget.")


def null_time_ms(t1_ms: float, sequence: PulseSequence) -> float:
    """Return TI = T1 ln(2 / (1 + exp(-(TR - train) / T1))), which nulls a tissue.

    In a single shot with no dummy, the tissue starts fully relaxed, and that is T1 ln 2.
    """
    assert sequence.tr_ms is not None
    spacing_ms = sequence.readout_ms + (0 if sequence.family == "echo-planar" else _REFOCUSING_MS)
    train_ms = max(sequence.echo_train * spacing_ms, (sequence.te_ms or 0) / 2)
    unrecovered = math.exp(-max(sequence.tr_ms - train_ms, 0) / t1_ms)
    return t1_ms * math.log(2 / (1 + (unrecovered if sequence.dummy_shots else 0)))


def _nulled_t1_ms(baseline: PulseSequence) -> float:
    """Return the T1 that a sequence nulls in its steady state, or the nearest in range."""
    steady = baseline.model_copy(update={"dummy_shots": 1})

    def error_ms(t1_ms: float) -> float:
        return null_time_ms(t1_ms, steady) - (baseline.ti_ms or 0)

    if error_ms(_T1_RANGE_MS[0]) * error_ms(_T1_RANGE_MS[1]) > 0:
        return min(_T1_RANGE_MS, key=lambda t1_ms: abs(error_ms(t1_ms)))
    return float(scipy.optimize.brentq(error_ms, *_T1_RANGE_MS))


def _check_contrast(protocol: Protocol, baseline: Protocol) -> None:
    """Raise unless every pass keeps near the scans' contrast, and a FLAIR stays a FLAIR."""
    assert baseline.signal_model is not None
    usual = baseline.centre_signals()
    is_suppressed = np.abs(usual / usual[WHITE]) < _SUPPRESSED
    schedule, by_shot = protocol.schedule(), protocol.shot_signals()
    for pass_index in range(schedule.passes):
        signals = centre_signals(schedule, by_shot, pass_index)
        check_contrast_is_near(signals, np.array(baseline.signal_model.source_signals))
        if (np.abs(signals / signals[WHITE])[is_suppressed] > _STILL_SUPPRESSED).any():
            raise InputError("it does not suppress what the baseline does.")
