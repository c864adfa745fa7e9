"""Which slices of a scan a model may call, and whether it may clear the patient."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from scantrial.data.loader import PreparedScan
from scantrial.data.measurement import Measurement
from scantrial.data.scan import Scan
from scantrial.models.checks.appearance import describe_appearance, find_body
from scantrial.models.checks.coverage import Coverage, find_gaps, measure_extent
from scantrial.models.checks.training_scans import TrainingScans
from scantrial.physics.coils import root_sum_of_squares
from scantrial.physics.noise import Images
from scantrial.protocol.protocol import Protocol
from scantrial.simulation.forward import measure_slices

_SURVEY_PIXELS = 64  # the least along a side, unless the matrix is smaller
_BATCH = 8
_MIN_READABLE_FRACTION = 0.75  # of the slices with signal
# An older model records only its median stack. A scan needs the first fraction of that length, or
# the second if it has as many slices, or the third if a scanner's preset replaced the median.
_OF_MEDIAN_STACK, _OF_THINNER_STACK, _OF_PRESET_STACK = 0.8, 0.57, 0.4


class Survey(NamedTuple):
    """What a scan's zero-filled images show, from the model's samples alone.

    Attributes:
        areas: (slices,) each cross-section of the anatomy, as a fraction of the widest.
        appearance: (features,) from `describe_appearance`.
    """

    areas: NDArray[np.float64]
    appearance: NDArray[np.float64]


class Assessable(NamedTuple):
    """What a model may say of one scan.

    Attributes:
        slices: (slices,) which may be called. A positive one makes the patient positive.
        doubt: why the patient cannot be cleared or measured, if so.
    """

    slices: NDArray[np.bool_]
    doubt: str | None = None


@torch.no_grad()
def zero_filled_images(
    prepared: PreparedScan, protocol: Protocol, indices: list[int], block: int = 1
) -> Images:
    """Return (contrasts, slices, rows, columns) magnitudes of what a protocol measures.

    Of a cine, only the first frame is imaged. With `block`, pixels are that many times as wide.
    """
    first_frames = tuple(masks[:1] for masks in protocol.lines)
    protocol = protocol.model_copy(update={"lines": first_frames})
    noise = prepared.noise and prepared.noise.of_first_frame()
    prepared = replace(prepared, frames=prepared.frames[:1], noise=noise)
    batches = []
    for start in range(0, len(indices), _BATCH):
        measurement, _ = measure_slices(prepared.slices(indices[start : start + _BATCH]), protocol)
        batches.append(torch.stack([_magnitudes(image, block) for image in measurement.split()]))
    images = torch.cat(batches, dim=1).cpu().nan_to_num(0, 0, 0)
    return (images / images.max().clamp_min(1e-30)).numpy()


def _magnitudes(measurement: Measurement, block: int) -> torch.Tensor:
    coils = measurement.coil_images(block)
    peaks = coils.abs().amax(dim=(1, 2, 3), keepdim=True).clamp_min(1e-30)
    return peaks[:, 0] * root_sum_of_squares(coils / peaks)  # squares must fit in float32


def survey_scan(source: Scan, prepared: PreparedScan, protocol: Protocol) -> Survey:
    """Survey a scan, given also as `prepare` made it."""
    block = max(min(protocol.matrix) // _SURVEY_PIXELS, 1)
    images = zero_filled_images(prepared, protocol, list(range(source.slices)), block)
    # A blank slice stays blank, whatever noise or neighbours a simulated scanner mixes into it.
    images[:, [not planes.any() for planes in source.kspace]] = 0
    body = find_body(images[0])
    areas = body.sum(axis=(1, 2))
    return Survey(areas / max(areas.max(), 1), describe_appearance(images, body))


def find_assessable(
    survey: Survey,
    has_signal: NDArray[np.bool_],
    is_familiar: NDArray[np.bool_],
    *,
    spacing_mm: float | None,
    mismatch: str | None,
    protocol: Protocol,
    training: TrainingScans | None,
) -> Assessable:
    """Decide what a model may say of a scan. A trial, `predict` and `serve` all decide here.

    Args:
        survey: of the scan.
        has_signal: (slices,) whether anything was measured.
        is_familiar: (slices,) whether the out-of-distribution check accepts each.
        spacing_mm: between the scan's slices, if it is known.
        mismatch: what `check_input` found.
        protocol: the model's.
        training: the model's record of its training scans, if its format has one.
    """
    if not has_signal.any():
        return Assessable(has_signal, "The scan is empty.")
    if not mismatch and training and training.appearance:
        mismatch = training.appearance.mismatch(survey.appearance)
    if mismatch:
        return Assessable(np.zeros_like(has_signal), mismatch)
    readable = has_signal & is_familiar
    gaps = find_gaps(survey.areas, readable)
    doubt: str | None
    if readable.sum() < _MIN_READABLE_FRACTION * has_signal.sum():
        doubt = "The scan is unlike those that the model was trained on."
    elif gaps.any():
        doubt = "Some slices within the anatomy are blank or cannot be read. Scan them again."
    elif training:
        doubt = training.coverage.shortfall(measure_extent(survey.areas * readable, spacing_mm))
    elif readable.mean() < 0.5:
        doubt = "Most of the scan is empty."
    else:
        # The protocol counts every slice, with anatomy or without.
        extent = measure_extent(readable.astype(float), spacing_mm)
        doubt = _protocol_coverage(protocol, extent.slices).shortfall(extent)
    return Assessable(readable & ~gaps, doubt)


def _protocol_coverage(protocol: Protocol, scan_slices: int) -> Coverage:
    """Return the coverage that a model with no record of its training scans asks for."""
    sequence, preset = protocol.sequence, protocol.scanner.sequence
    if preset and preset.slices:
        fraction = _OF_PRESET_STACK
    else:
        fraction = _OF_THINNER_STACK if scan_slices >= (sequence.slices or 0) else _OF_MEDIAN_STACK
    slices = fraction * (sequence.slices or 0)
    return Coverage(min_mm=slices * (sequence.spacing_mm or 0), min_slices=slices)
