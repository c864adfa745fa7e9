"""The stages that use a finished reader: what it finds familiar, and its scores."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import special

from scantrial.acquisition.measuring import with_neighbours
from scantrial.acquisition.remaking import NOMINAL_VOXEL_MM
from scantrial.data.targets import Segmentation
from scantrial.learning.device import best_device
from scantrial.learning.imaging import spread_over
from scantrial.learning.supervised import SliceReadings, for_inference, read_slices
from scantrial.learning.volumes import volume_truth
from scantrial.readers.activation import activation_maps
from scantrial.readers.base import Reader
from scantrial.readers.classifier import Classifier
from scantrial.readers.familiarity import Familiarity
from scantrial.stats.predictions import AREA, DICE
from scantrial.stats.volumetry import FromVolumes, sizes_of
from scantrial.trial.findings import Finding
from scantrial.trial.measures import Measure, dice, from_volumes, parts_of, volumes_ml
from scantrial.trial.outputs import Output, Volume
from scantrial.trial.reading import POOLING, Reading
from scantrial.trial.stage import Stage, Tensors

SCORE_COST = 0.6  # for one slice, relative to a training step's
_FAMILIAR_SCANS, _FAMILIAR_SLICES = 400, 8
_SIZES, _DICE = "sizes", "dice"  # the results that have a row for each scan, not each slice


class Scoring:
    """Adds its stages to a reading's chain. Only `score` sees test patients."""

    def __init__(self, reading: Reading) -> None:
        self.reading, self.chain = reading, reading.chain
        chain, seen = self.chain, self.chain.train + self.chain.validation
        self.slice_work = SCORE_COST * reading.pixels + reading.imaging_work
        self._described = {
            seen[place]: spread_over(chain.slices([seen[place]]), _FAMILIAR_SLICES).tolist()
            for place in spread_over(len(seen), _FAMILIAR_SCANS)
        }
        work = self.slice_work * sum(map(len, self._described.values()))
        key: object = [chain.start.signature(), chain.plan.fingerprint(chain.validation)]
        chain.add("familiar", key, work, self._familiarise)
        # Targets that come from volumes are fitted to the reader's own outlines of these scans.
        self._sized = [seen[place] for place in spread_over(len(seen), _FAMILIAR_SCANS)]
        self._sized *= chain.arm.pooling == "volumes"
        self._scored = list(dict.fromkeys(self._sized + chain.validation + chain.test))
        work = self.slice_work * chain.slices(self._scored)
        key = chain.plan.fingerprint(self._scored)
        if reading.structures:
            key = [key, [target.label for target in chain.plan.study.outlines]]
        chain.add("score", key, work, self._score)

    @cached_property
    def outputs(self) -> list[Output]:
        """Calibrated on the validation patients, and with thresholds from them."""
        study, outputs = self.chain.plan.study, []
        weights = self.reading.last.result().get(POOLING)
        for target, finding in enumerate(study.findings):
            output = Output(
                finding=finding,
                level=self.chain.plan.levels[target],
                threshold=0.5,
                pooling=None if self.chain.arm.pooling == "volumes" else self.chain.arm.pooling,
                from_volumes=self._from_volumes(finding),
                pooling_weights=None if weights is None else weights[:, target].tolist(),
                window_mm=study.patient_window_mm,
            )
            volumes = [self.volume(index, target) for index in self.chain.validation]
            if study.blend_slices and output.level == "slice":
                output = output.blended(volumes)
            outputs.append(output.fitted(volumes, study.sensitivity, study.threshold))
        return outputs

    @cached_property
    def measures(self) -> list[Measure]:
        plan = self.chain.plan
        return [
            Measure(
                finding=finding,
                level=finding.level_in(plan.cohort),
                head=head,
                from_volumes=self._from_volumes(finding),
            )
            for finding, head in zip(plan.study.measures, self.reading.task.heads, strict=True)
        ]

    def volume(self, member: int, logits: int | slice) -> Volume:
        """For a binary finding, or without its truth for a measure's span of the logits."""
        plan = self.chain.plan
        return Volume(
            logits=self._by_member["logits"][member][:, logits],
            has_signal=self._by_member["signal"][member],
            spacing_mm=(plan.cohort.voxel_mm(member) or NOMINAL_VOXEL_MM)[2],
            truth=plan.truth[member][:, logits if isinstance(logits, int) else slice(0)],
            patient=plan.cohort.members[member].patient,
            sizes=self._by_member.get(_SIZES, {}).get(member, np.zeros(0)).ravel(),
        )

    def _from_volumes(self, finding: Finding) -> FromVolumes | None:
        cohort = self.chain.plan.cohort
        if not self._sized or finding.level_in(cohort) == "slice":
            return None
        sizes = np.concatenate([self._by_member[_SIZES][index] for index in self._sized])
        return from_volumes(finding, [cohort.members[index] for index in self._sized], sizes)

    def declined(self) -> list[bool]:
        """For each test scan, whether the model would have said that it cannot assess it."""
        return [not self._by_member["assessed"][index].any() for index in self.chain.test]

    def rows(self) -> Iterator[pd.DataFrame]:
        """For each finding, the test patients' rows of `predictions.csv`."""
        for target, output in enumerate(self.outputs):
            rows = []
            for index in self.chain.test:
                member, own = self.chain.plan.cohort.members[index], self.volume(index, target)
                areas = member.largest_lesions_mm2(output.finding.source)
                for place, risk in enumerate(output.risks(own)):
                    number, area = place if output.level == "slice" else None, areas.get(place)
                    rows.append((own.patient, member.visit, number, own.truth[place], risk, area))
            table = _known(rows, ["slice", "truth", "score", AREA], output, output.threshold)
            yield table.astype({"slice": "Int64", AREA: float})

    def measure_rows(self) -> Iterator[pd.DataFrame]:
        """The same for the numbers, classes and outlines, scan by scan."""
        names = [target.name for target in self.chain.plan.study.outlines]
        for index in self.chain.test:
            member = self.chain.plan.cohort.members[index]
            tables = [
                own.rows(self.volume(index, span))
                .assign(truth=own.truths(member))
                .dropna(subset="truth")
                for own, span in zip(self.measures, self.reading.task.spans(), strict=True)
            ]
            if self.reading.structures:
                overlaps = {"target": names, DICE: self._by_member[_DICE][index][0]}
                tables.append(pd.DataFrame(overlaps).dropna())
            yield from (
                own.assign(patient=member.patient, scan=member.visit) for own in tables if len(own)
            )

    def patient_rows(self) -> Iterator[pd.DataFrame]:
        """For each finding in slices, the test scans' rows of `patients.csv`."""
        for target, output in enumerate(self.outputs):
            if output.patient_threshold is not None:
                rows = []
                for index in self.chain.test:
                    own, visit = (
                        self.volume(index, target),
                        self.chain.plan.cohort.members[index].visit,
                    )
                    score = output.patient_score(own)
                    rows.append((own.patient, visit, float(volume_truth(own.truth)), score))
                yield _known(rows, ["truth", "score"], output, output.patient_threshold)

    def slice_rows(self) -> Iterator[pd.DataFrame]:
        """For each finding in patients, the test scans' rows of `slices.csv`."""
        for target, output in enumerate(self.outputs):
            for index in self.chain.test if output.level == "patient" and not self._sized else []:
                own, visit = self.volume(index, target), self.chain.plan.cohort.members[index].visit
                scores = {"slice": range(len(own.logits)), "score": special.expit(own.logits)}
                yield pd.DataFrame(scores).assign(
                    patient=own.patient, scan=visit, target=output.finding.name
                )

    def read(self, reader: Reader, member: int, indices: list[int] | None = None) -> SliceReadings:
        onto = self.chain.grid, self.chain.plan.cohort.scan(member)
        return read_slices(reader, *self.reading.input(member, indices), indices, onto)

    def activations(self, member: int, index: int, target: int) -> torch.Tensor | None:
        """(early and late, rows, columns) for one slice, if the reader has a backbone on images."""
        if not self.reading.settings.varies_images:
            return None
        reader = for_inference(self.reading.trained())
        assert isinstance(reader, Classifier)
        scan, acquisition = self.reading.input(member, [index])
        slices = with_neighbours([(scan, index)], reader.context)
        measured = acquisition.measure(slices, device=best_device())
        return activation_maps(reader, measured, target)[0].cpu()

    def _familiarise(self, stage: Stage) -> Tensors:
        reader = for_inference(self.reading.trained())
        patients: dict[str, list[torch.Tensor]] = {}
        for member, indices in self._described.items():
            read = read_slices(reader, *self.reading.input(member, indices), indices)
            if read.has_signal.any():
                own = patients.setdefault(self.chain.plan.cohort.members[member].patient, [])
                own.append(read.descriptions[read.has_signal])
            stage.progress.advance(self.slice_work * len(indices))
        return asdict(Familiarity.of(list(patients.values())))

    def _score(self, stage: Stage) -> Tensors:
        reader = for_inference(self.reading.trained())
        familiarity = Familiarity(**self.chain.stages["familiar"].result())
        columns = []
        for member in self._scored:
            read = self.read(reader, member)
            assessed = familiarity.accepts(read.descriptions, read.has_signal)
            columns.append({"logits": read.logits, "signal": read.has_signal, "assessed": assessed})
            if read.classes is not None:
                columns[-1] |= self._of_outlines(member, read.classes)
            stage.progress.advance(self.slice_work * len(read.logits))
        return {name: torch.cat([own[name] for own in columns]) for name in columns[0]}

    def _of_outlines(self, member: int, found: Segmentation) -> Tensors:
        outlines, structures = self.reading.outlines, self.reading.structures
        true, omitted = outlines.of(member), outlines.omitted(member)
        targets = self.chain.plan.study.outlines
        overlaps = [dice(found, true, parts_of(own, structures), omitted) for own in targets]
        sizes = sizes_of(volumes_ml(found, outlines.cohort.scan(member), len(structures)))
        return {_SIZES: torch.from_numpy(sizes)[None], _DICE: torch.tensor([overlaps]).double()}

    @cached_property
    def _by_member(self) -> dict[str, dict[int, NDArray[Any]]]:
        """The scoring's results, each split into its scans' slices."""
        lengths = [self.chain.slices([index]) for index in self._scored]
        return {
            name: {
                i: own.numpy()
                for i, own in zip(
                    self._scored,
                    whole.split(1 if name in (_SIZES, _DICE) else lengths),
                    strict=True,
                )
            }
            for name, whole in self.chain.stages["score"].result().items()
        }


def _known(
    rows: Sequence[tuple[object, ...]], columns: list[str], output: Output, threshold: float
) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=["patient", "scan", *columns]).dropna(subset="truth")
    table = table.astype({"truth": "Int64", "score": float})
    return table.assign(target=output.finding.name, threshold=threshold)
