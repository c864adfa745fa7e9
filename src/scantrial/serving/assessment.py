"""From a scan that has arrived to its result: completeness, match, quality, then findings."""

import copy
import hashlib
import json
import logging
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import save

from scantrial.base.errors import InputError
from scantrial.data.formats.pictures import Pictures
from scantrial.data.scan import Scan
from scantrial.data.targets import Segmentation
from scantrial.serving import completeness, suitability
from scantrial.serving.findings import Finding, findings_of
from scantrial.serving.intake import Arrival, Intake, unquoted
from scantrial.serving.limits import Limits
from scantrial.serving.result import Quality, Result
from scantrial.trial.model import CANNOT_ASSESS, Model

_log = logging.getLogger(__name__)


def log_fault(error: BaseException) -> None:
    """Log where an unexpected error arose, and not its text, which may quote a header or a path."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    places = ", ".join(f"{Path(own.filename).name}:{own.lineno}" for own in frames)
    _log.error("Unexpected %s at %s", type(error).__name__, places)


def log_result(result: Result) -> None:
    _log.info("Scan %s: %s. %s", result.id, result.headline, result.reason or "")


class Read(NamedTuple):
    """The images that a model read, its outlines on them, and what each of their labels marks."""

    pictures: Pictures
    outlines: Segmentation | None = None
    labels: Sequence[str] = ()


class Assessor:
    """One model, or none, for every client."""

    def __init__(self, model: Model | None, limits: Limits, units: str | None) -> None:
        self.model, self.limits, self.units = model, limits, units
        self.name = self.version = None
        self._reach = 1.0
        if model:
            content = model.card.model_dump_json().encode() + save(model.weights)
            self.name, self.version = model.card.arm, hashlib.sha256(content).hexdigest()[:12]
            self._reach = suitability.reach_of(model.card.acquisition)

    def intake(self, made: Callable[[Pictures, int], object] = lambda *_: None) -> Intake:
        return Intake(self.limits, self.units, self._reach, made)

    def begun(self, **fields: object) -> Result:
        """The result of a scan that is still arriving."""
        findings = [Finding(target=name) for name in self.model.card.targets] if self.model else []
        own = {"model": self.name, "model_version": self.version, "findings": findings}
        return Result.model_validate(own | fields)

    def assess(self, begun: Result, arrival: Arrival) -> tuple[Result, Read | None]:
        """The result, and the images that a model read, if it came to that. Never raises."""
        pictures = arrival.pictures
        facts = {"protocol": arrival.facts.protocol, "slices": pictures and len(pictures.images)}
        result = begun.model_copy(update=facts | {"status": "assessed"})
        try:
            if arrival.problem or pictures is None or arrival.scan is None:
                return result.declined(arrival.problem or "it holds nothing."), None
            if self.model:
                with unquoted("its data"):
                    scan = arrival.scan()
                return self._with_model(self.model, result, arrival, scan)
            completeness.check_lines(pictures.acquired, arrival.facts)
            result.quality = Quality(verdict="pass")
            return result, None
        except InputError as error:
            return result.declined(str(error)), None
        except Exception as error:
            log_fault(error)
            return result.declined("The server failed on this scan. Its log says where."), None

    def _with_model(
        self, model: Model, result: Result, arrival: Arrival, scan: Scan
    ) -> tuple[Result, Read | None]:
        if unchecked := suitability.check(model.card.acquisition, scan, arrival):
            names = ", ".join(unchecked)
            result.notes = [f"Not checked, as the scan or the model does not state it: {names}."]
        images = model.image(scan, as_acquired=True)
        pictures = Pictures.of(scan, images.reshape(len(images), 1, -1, *images.shape[-2:]))
        result.quality = Quality(verdict="pass")
        if model.card.reader is None:
            return result, Read(pictures)
        # A reader is hooked while it reads. With a copy each, no client waits for another's scan.
        own = copy.copy(model)
        own.reader = copy.deepcopy(model.reader)
        table, outlines = own.answer(scan, as_acquired=True)
        rows = json.loads(table.to_json(orient="records", double_precision=15))
        if doubt := rows[0].get("note"):
            if not any("positive" in (row["call"], row.get("patient_call")) for row in rows):
                return result.declined(doubt), None
            # As from `predict`, such a scan may still raise a finding. It clears no slice.
            rows = [
                row | {"call": CANNOT_ASSESS} if row["call"] == "negative" else row for row in rows
            ]
            result.status, result.reason = "cannot assess", doubt
        result.rows, result.findings = rows, findings_of(rows)
        labels = [f"{own.name}: {', '.join(map(str, own.label))}" for own in model.card.outlines]
        return result, Read(pictures, outlines, labels)
