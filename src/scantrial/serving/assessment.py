"""Turns a received scan into its result: completeness, match to the model, quality, findings."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from safetensors.torch import save

from scantrial.base.errors import InputError
from scantrial.base.files import digest
from scantrial.data.formats.options import SequenceSource
from scantrial.data.formats.pictures import Pictures
from scantrial.data.formats.sequence_settings import with_played_settings
from scantrial.data.scan import Scan
from scantrial.data.targets import Segmentation
from scantrial.models.model import Model
from scantrial.models.sequences import sequence_for
from scantrial.quality.model import QualityModel
from scantrial.report.quality import Assessment
from scantrial.serving import completeness, gate
from scantrial.serving.assembly import ReceivedScan, ScanAssembler, SliceCallback
from scantrial.serving.findings import Finding, summarise_rows
from scantrial.serving.limits import ServerLimits
from scantrial.serving.privacy import log_unexpected_error, redact_parser_errors
from scantrial.serving.result import Remedy, Result
from scantrial.simulation.grids import to_protocol_pixels

_VERSION_LENGTH = 12  # hexadecimal digits of a digest


class ModelImages(NamedTuple):
    """The images that a model read, and its segmentation of them.

    Attributes:
        segmentation: (slices, frames, rows, columns) labels, if the model segments.
        legend: the labels of each segmented target, such as "left_ventricle: 3".
    """

    pictures: Pictures
    segmentation: Segmentation | None = None
    legend: Sequence[str] = ()


class Assessor:
    """Assesses every client's scans, with one quality model and at most one served model.

    Args:
        trajectory_units: those of a trajectory whose header names none.
        seq: the sequence that raw data were acquired with, if it is not the model's own.
    """

    def __init__(
        self,
        model: Model | None,
        quality_model: QualityModel,
        limits: ServerLimits,
        trajectory_units: str | None = None,
        seq: SequenceSource | None = None,
    ) -> None:
        self.seq = sequence_for(model.card.protocol if model else None, seq)
        self.limits = limits
        self.trajectory_units = trajectory_units
        self.model_name = model.card.arm if model else None
        self.model_version = _digest_model(model) if model else None
        self._model = model
        self._reach = _sampling_reach(model) if model else 1.0
        self._quality_model = quality_model
        ruler = quality_model.ruler
        quality_digest = digest(quality_model.edition, ruler.scores, ruler.pass_level)
        self._quality_version = quality_digest[:_VERSION_LENGTH]

    def start_assembly(self, on_slice: SliceCallback | None = None) -> ScanAssembler:
        return ScanAssembler(self.limits, self.trajectory_units, self._reach, self.seq, on_slice)

    def start_result(self, source: Literal["stream", "folder"]) -> Result:
        """Return the result of a scan that is still arriving."""
        target_names = self._model.card.target_names if self._model else []
        return Result(
            source=source,
            model=self.model_name,
            model_version=self.model_version,
            quality_version=self._quality_version,
            findings=[Finding(target=name) for name in target_names],
        )

    def assess(self, pending: Result, received: ReceivedScan) -> tuple[Result, ModelImages | None]:
        """Complete a result from `start_result`. Any error gives "cannot assess", and none escapes.

        Returns:
            The result, and the model's images if the scan got as far as being read.
        """
        result = pending.with_header(received.header)
        result.status, result.notes = "assessed", []
        result.slices = len(received.pictures.images) if received.pictures else None
        remedy: Remedy = "resend"  # until the data are known to be whole and readable
        try:
            if received.problem or received.pictures is None or received.load_scan is None:
                raise InputError(received.problem or "The scan is empty.")
            if self._model is None:
                completeness.check_lines(received.pictures.acquired, received.header)
                with redact_parser_errors("The scan's data"):
                    scan = received.load_scan()
                remedy = "rescan"
                quality = self._quality_model.assess_images(received.pictures.images, scan)
                _apply_quality(result, quality)
                return result, None
            with redact_parser_errors("The scan's data"):
                scan = received.load_scan()
            remedy = "rescan"
            return result, self._assess_with_model(result, self._model, scan, received)
        except InputError as error:
            return result.abstain(str(error), remedy), None
        except Exception as error:
            log_unexpected_error(error)
            reason = "The server failed on this scan. Its log says where."
            return result.abstain(reason, remedy="resend"), None

    def _assess_with_model(
        self, result: Result, model: Model, scan: Scan, received: ReceivedScan
    ) -> ModelImages:
        """Fill in the result's notes, quality and findings. Raise if the scan fails a check."""
        settings = with_played_settings(received.header.settings, scan)
        checked = model.check(scan, as_acquired=True, header=settings)
        if received.is_irregular_stack:
            raise InputError("The slices are not an even, parallel stack. Plan them as one.")
        if checked.mismatch:
            raise InputError(checked.mismatch)
        result.notes += checked.notes

        images = model.image(checked.scan, as_acquired=True)
        # The shape becomes (slices, one contrast, frames, rows, columns).
        images = images.reshape(len(images), 1, -1, *images.shape[-2:])
        pictures = Pictures.of(scan, checked.reorientation.restore_images(images))

        first_frame = torch.from_numpy(images[:, 0, 0])
        volume = to_protocol_pixels(first_frame, model.card.protocol, checked.scan).numpy()
        volume = checked.reorientation.restore_order(volume).copy()
        quality, quality_notes = gate.assess_for_model(
            self._quality_model, model.card, volume, scan, checked.scan
        )
        result.notes += quality_notes
        other_cause = None
        if quality.verdict == "fail" and quality.reason == "motion" and model.card.reader:
            # Motion is judged against the training scans, so a head that lies otherwise mimics it.
            other_cause = _read_rows(model, scan)[0][0].get("note")
        _apply_quality(result, quality, other_cause)

        if model.card.reader is None:
            return ModelImages(pictures)
        segmentation = _apply_reader(result, model, scan)
        regions = model.card.segmentation.regions if model.card.segmentation else []
        legend = [f"{region.name}: {', '.join(map(str, region.label))}" for region in regions]
        return ModelImages(pictures, segmentation, legend)


def _apply_quality(result: Result, quality: Assessment, other_cause: str | None = None) -> None:
    """Record the quality verdict in the result, and raise if it is "fail"."""
    result.quality = quality
    if quality.verdict == "fail":
        advice = gate.RESCAN_ADVICE[quality.reason or "noise"]
        raise InputError(f"{advice} {other_cause}" if other_cause else advice)


def _read_rows(model: Model, scan: Scan) -> tuple[list[dict[str, Any]], Segmentation | None]:
    """Return the rows that `predict` gives for the scan, and its segmentation."""
    table, segmentation = model.answer(scan, as_acquired=True)
    return json.loads(table.to_json(orient="records", double_precision=15)), segmentation


def _apply_reader(result: Result, model: Model, scan: Scan) -> Segmentation | None:
    """Record the findings in the result and return the segmentation, or raise to abstain."""
    rows, segmentation = _read_rows(model, scan)
    if abstention_note := rows[0].get("note"):
        # As in `predict`, a scan that cannot clear the patient may still show a positive finding.
        if not any("positive" in (row["call"], row.get("patient_call")) for row in rows):
            raise InputError(abstention_note)
        result.status = "cannot assess"
        result.reason, result.remedy = abstention_note, "rescan"
    result.rows = rows
    result.findings = summarise_rows(rows)
    return segmentation


def _digest_model(model: Model) -> str:
    card_json = model.card.model_dump_json(exclude={"weights_sha256"})
    return hashlib.sha256(card_json.encode() + save(model.weights)).hexdigest()[:_VERSION_LENGTH]


def _sampling_reach(model: Model) -> float:
    """Return how far the model's sampling goes, as a fraction of the way to k-space's edge."""
    protocol = model.card.protocol
    edge = np.divide(protocol.matrix, 2)
    return float((np.abs(protocol.coordinates()) / edge).max())
