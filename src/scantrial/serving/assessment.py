"""From a scan that has arrived to its result: completeness, match, quality, then findings."""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save

from scantrial.base.errors import InputError
from scantrial.base.files import digest
from scantrial.data.formats.pictures import Pictures
from scantrial.data.scan import Scan
from scantrial.models.model import Model
from scantrial.quality.model import QualityModel
from scantrial.report.quality import Assessment
from scantrial.serving import completeness, gate
from scantrial.serving.findings import Finding, findings_of
from scantrial.serving.intake import Arrival, Intake, unquoted
from scantrial.serving.limits import Limits
from scantrial.serving.logs import log_fault
from scantrial.serving.result import Result
from scantrial.simulation.grids import to_protocol_pixels


class Read(NamedTuple):
    """The images that a model read, its outlines on them, and what each of their labels marks."""

    pictures: Pictures
    outlines: NDArray[Any] | None = None
    labels: Sequence[str] = ()


class Assessor:
    """One quality gate and one model, or none, for every client."""

    def __init__(
        self, model: Model | None, judge: QualityModel, limits: Limits, units: str | None = None
    ) -> None:
        self.model, self.limits, self.units = model, limits, units
        self.name = self.version = None
        self._gate, self._reach = judge, 1.0
        self._gate_version = digest(judge.edition, judge.ruler.scores, judge.ruler.pass_level)[:12]
        if model:
            card = model.card.model_dump_json(exclude={"weights_sha256"})
            content = card.encode() + save(model.weights)
            self.name, self.version = model.card.arm, hashlib.sha256(content).hexdigest()[:12]
            # How far the sampling goes, as a fraction of the way to k-space's edge.
            edge = np.divide(model.card.protocol.matrix, 2)
            self._reach = float((np.abs(model.card.protocol.coordinates()) / edge).max())

    def intake(self, made: Callable[[Pictures, int], object] = lambda *_: None) -> Intake:
        return Intake(self.limits, self.units, self._reach, made)

    def begun(self, **fields: object) -> Result:
        """The result of a scan that is still arriving."""
        findings = (
            [Finding(target=name) for name in self.model.card.target_names] if self.model else []
        )
        versions = {"model_version": self.version, "quality_version": self._gate_version}
        return Result.model_validate({"model": self.name, "findings": findings} | versions | fields)

    def assess(self, begun: Result, arrival: Arrival) -> tuple[Result, Read | None]:
        """The result, and what a model read, if it came to that. Never raises."""
        pictures = arrival.pictures
        facts = {"protocol": arrival.facts.protocol, "slices": pictures and len(pictures.images)}
        result = begun.model_copy(update=facts | {"status": "assessed", "notes": []})
        try:
            if arrival.problem or pictures is None or arrival.scan is None:
                raise InputError(arrival.problem or "it holds nothing.")
            if self.model is None:
                completeness.check_lines(pictures.acquired, arrival.facts)
                _record(result, gate.assess_without_model(self._gate, pictures.images))
                return result, None
            with unquoted("its data"):
                scan = arrival.scan()
            header, card = arrival.facts.settings, self.model.card
            checked = self.model.check(scan, as_acquired=True, header=header)
            if arrival.scattered:
                raise InputError("its slices are not an even, parallel stack. Plan them as one.")
            if checked.mismatch:
                raise InputError(checked.mismatch)
            result.notes += checked.notes
            images = self.model.image(checked.scan, as_acquired=True)
            images = images.reshape(len(images), 1, -1, *images.shape[-2:])
            pictures = Pictures.of(scan, checked.reorientation.restore_images(images))
            volume = to_protocol_pixels(
                torch.from_numpy(images[:, 0, 0]), card.protocol, checked.scan
            )
            volume_in_order = checked.reorientation.restore_order(volume.numpy()).copy()
            _record(result, *gate.assess_for_model(self._gate, card, volume_in_order))
            return result, _read(self.model, scan, pictures, result)
        except InputError as error:
            return result.declined(str(error)), None
        except Exception as error:
            log_fault(error)
            return result.declined("The server failed on this scan. Its log says where."), None


def _record(result: Result, quality: Assessment, notes: Sequence[str] = ()) -> None:
    """Give the result its quality, and raise if that fails."""
    result.quality = quality
    result.notes += notes
    if quality.verdict == "fail":
        raise InputError(gate.FAILURES[quality.reason or "noise"])


def _read(model: Model, scan: Scan, pictures: Pictures, result: Result) -> Read:
    """Give the result its findings, and raise if the model does not know such a scan."""
    if model.card.reader is None:
        return Read(pictures)
    table, outlines = model.answer(scan, as_acquired=True)
    rows = json.loads(table.to_json(orient="records", double_precision=15))
    if doubt := rows[0].get("note"):
        if not any("positive" in (row["call"], row.get("patient_call")) for row in rows):
            raise InputError(doubt)
        # As from `predict`, such a scan may still raise a finding.
        result.status, result.reason = "cannot assess", doubt
    result.rows, result.findings = rows, findings_of(rows)
    regions = model.card.segmentation.regions if model.card.segmentation else []
    labels = [f"{region.name}: {', '.join(map(str, region.label))}" for region in regions]
    return Read(pictures, outlines, labels)
