"""The stages that use a finished reader: what it finds familiar, and its scores."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from scipy import special

from scantrial.acquisition.measuring import with_neighbours
from scantrial.acquisition.remaking import NOMINAL_VOXEL_MM
from scantrial.data.cohort import Member
from scantrial.data.orientation import Reorientation
from scantrial.data.targets import Segmentation
from scantrial.learning.device import best_device
from scantrial.learning.imaging import for_reader, spread_over
from scantrial.learning.supervised import SliceReadings, for_inference, read_slices
from scantrial.learning.volumes import volume_truth
from scantrial.readers.activation import activation_maps
from scantrial.readers.base import Reader
from scantrial.readers.classifier import Classifier
from scantrial.readers.familiarity import Familiarity
from scantrial.stats.predictions import ABSTAINED, AREA, DICE
from scantrial.stats.volumetry import FromVolumes, sizes_of
from scantrial.trial.abstention import (
    Assessable,
    Survey,
    find_assessable,
    survey_scan,
)
from scantrial.trial.findings import Finding
from scantrial.trial.input_check import geometry_mismatches
from scantrial.trial.measures import Measure, dice, from_volumes, parts_of, volumes_ml
from scantrial.trial.outputs import CANNOT_ASSESS, Calls, Output, Volume
from scantrial.trial.reading import POOLING, Reading
from scantrial.trial.stage import Stage, Tensors
from scantrial.trial.surveying import Surveyor
from scantrial.trial.training_scans import TrainingScans

SCORE_COST = 0.6  # for one slice, relative to a training step's
_FAMILIAR_SCANS, _FAMILIAR_SLICES = 400, 8
_SIZES, _DICE, _APPEARANCE = "sizes", "dice", "appearance"
_BY_SCAN = (_SIZES, _DICE, _APPEARANCE)  # the results with a row for each scan, not each slice
_SURVEYS = "surveys"  # in the stages' keys, so that results stored without them are not reused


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
        self._surveyor = Surveyor(chain, list(self._described))
        work = self.slice_work * sum(map(len, self._described.values()))
        key: object = [chain.start.signature(), chain.plan.fingerprint(chain.validation), _SURVEYS]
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
        members = self.chain.plan.cohort.members
        seen = [members[index] for index in self.chain.train + self.chain.validation]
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
            saw_healthy = any(volume_truth(finding.truth(member)) == 0 for member in seen)
            outputs.append(
                output.fitted(volumes, study.sensitivity, study.threshold, saw_healthy=saw_healthy)
            )
        return outputs

    @cached_property
    def familiarity(self) -> Tensors:
        """The tensors of the fitted `Familiarity`."""
        stored = self.chain.stages["familiar"].result()
        return {field.name: stored[field.name] for field in fields(Familiarity)}

    @cached_property
    def training_scans(self) -> TrainingScans:
        """The record that the deployed model checks new scans against."""
        return self._surveyor.record(self.chain.stages["familiar"].result())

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
        """For each test scan, whether the model would have refused to clear its patient."""
        return [self._assessable[index].doubt is not None for index in self.chain.test]

    def rows(self) -> Iterator[pd.DataFrame]:
        """For each finding, the test patients' rows of `predictions.csv`."""
        for target, output in enumerate(self.outputs):
            tables = []
            for index in self.chain.test:
                member, volume = self.chain.plan.cohort.members[index], self.volume(index, target)
                calls, _ = output.decide(volume, self._assessable[index])
                numbers = range(len(calls.risks))
                areas = member.largest_lesions_mm2(output.finding.source)
                table = _called_rows(member, output, calls, volume.truth[: len(numbers)])
                table["slice"] = numbers if output.level == "slice" else None
                table[AREA] = [areas.get(number, np.nan) for number in numbers]
                tables.append(table.astype({"slice": "Int64"}))
            yield _with_known_truth(tables)

    def measure_rows(self) -> Iterator[pd.DataFrame]:
        """The same for the numbers, classes and outlines, scan by scan."""
        names = [target.name for target in self.chain.plan.study.outlines]
        for index in self.chain.test:
            member, assessable = self.chain.plan.cohort.members[index], self._assessable[index]
            tables = []
            for measure, span in zip(self.measures, self.reading.task.spans(), strict=True):
                table = measure.rows(self.volume(index, span)).assign(truth=measure.truths(member))
                table[ABSTAINED] = measure.abstains(assessable).astype(int)
                tables.append(table.dropna(subset="truth"))
            if self.reading.structures:
                overlaps = {"target": names, DICE: self._by_member[_DICE][index][0]}
                abstained = {ABSTAINED: int(assessable.doubt is not None)}
                tables.append(pd.DataFrame(overlaps | abstained).dropna())
            for table in tables:
                if len(table):
                    yield table.assign(patient=member.patient, scan=member.visit)

    def patient_rows(self) -> Iterator[pd.DataFrame]:
        """For each finding in slices with a patient's call, the rows of `patients.csv`."""
        for target, output in enumerate(self.outputs):
            tables = []
            for index in self.chain.test:
                member, volume = self.chain.plan.cohort.members[index], self.volume(index, target)
                if call := output.decide(volume, self._assessable[index])[1]:
                    tables.append(_called_rows(member, output, call, volume.patient_truth))
            if tables:
                yield _with_known_truth(tables)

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

    @cached_property
    def _assessable(self) -> dict[int, Assessable]:
        """For each test scan, what the deployed model may say of it."""
        acquisition, training, results = (
            self.chain.acquisition,
            self.training_scans,
            self._by_member,
        )
        assessable = {}
        for member in self.chain.test:
            scan = self.chain.plan.cohort.scan(member)
            scan = Reorientation.to_match(scan, self._surveyor.orientations).apply(scan)
            assessable[member] = find_assessable(
                Survey(results["areas"][member], results[_APPEARANCE][member][0]),
                results["signal"][member],
                results["familiar"][member],
                spacing_mm=scan.voxel_mm[2] if scan.voxel_mm else None,
                mismatch=next(geometry_mismatches(scan, acquisition, training.geometry), None),
                acquisition=acquisition,
                training=training,
            )
        return assessable

    def _familiarise(self, stage: Stage) -> Tensors:
        reader, chain = for_inference(self.reading.trained()), self.chain
        descriptions: dict[str, list[torch.Tensor]] = {}
        measures = []
        for member, indices in self._described.items():
            readings = read_slices(reader, *self.reading.input(member, indices), indices)
            if readings.has_signal.any():
                scans = descriptions.setdefault(chain.plan.cohort.members[member].patient, [])
                scans.append(readings.descriptions[readings.has_signal])
            measures.append(self._surveyor.measure(member))
            stage.progress.advance(self.slice_work * len(indices))
        stacked = {name: torch.stack([scan[name] for scan in measures]) for name in measures[0]}
        return asdict(Familiarity.of(list(descriptions.values()))) | stacked

    def _score(self, stage: Stage) -> Tensors:
        reader, acquisition = for_inference(self.reading.trained()), self.chain.acquisition
        familiarity = Familiarity(**self.familiarity)
        columns = []
        for member in self._scored:
            source, prepared, turn = self._surveyor.orient(member)
            reader_input = for_reader(prepared, acquisition, self.reading.imaging.reconstruction)
            readings = read_slices(reader, *reader_input, onto=(self.chain.grid, source))
            finite = readings.has_signal & readings.logits.isfinite().all(dim=1)
            survey = survey_scan(source, prepared, acquisition)
            by_slice = {
                "logits": readings.logits,
                "signal": readings.has_signal,
                "familiar": familiarity.accepts(readings.descriptions, finite),
                "areas": torch.from_numpy(survey.areas),
            }
            results = {
                name: torch.from_numpy(turn.restore_order(values.numpy()).copy())
                for name, values in by_slice.items()
            }
            results[_APPEARANCE] = torch.from_numpy(survey.appearance)[None]
            if readings.classes is not None:
                results |= self._of_outlines(member, turn.restore_images(readings.classes))
            columns.append(results)
            stage.progress.advance(self.slice_work * len(readings.logits))
        return {name: torch.cat([results[name] for results in columns]) for name in columns[0]}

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
                    whole.split(1 if name in _BY_SCAN else lengths),
                    strict=True,
                )
            }
            for name, whole in self.chain.stages["score"].result().items()
        }


def _called_rows(member: Member, output: Output, calls: Calls, truth: ArrayLike) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "patient": member.patient,
            "scan": member.visit,
            "target": output.finding.name,
            "truth": np.ravel(truth),
            "score": calls.risks,
            "threshold": calls.threshold,
            ABSTAINED: (calls.calls == CANNOT_ASSESS).astype(int),
        }
    )


def _with_known_truth(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    table = pd.concat(tables, ignore_index=True).dropna(subset="truth")
    return table.astype({"truth": "Int64", "score": float})
