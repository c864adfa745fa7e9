"""What the report's figures show: test slices as each arm saw them, and the trajectories."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from scantrial.data.loader import load_source, with_neighbours
from scantrial.models.model import Model
from scantrial.models.readers.activation import activation_maps
from scantrial.models.readers.classifier import Classifier
from scantrial.models.readers.kspace_resnet import KSpaceResNet
from scantrial.physics.constants import RASTER_S
from scantrial.physics.gridding import adjoint_nufft, sample_density
from scantrial.protocol.compatibility import locate_images, nearest_frames
from scantrial.protocol.gradients import gradient_and_slew
from scantrial.protocol.trains import ShotTrains
from scantrial.report.results import (
    ClassificationCase,
    Figures,
    ImageCase,
    SegmentationCase,
    SegmentationPanel,
    TrajectoryFigure,
)
from scantrial.simulation.grids import class_map, to_scan_grid
from scantrial.simulation.tissue_signals import reference_images
from scantrial.stats.predictions import AREA, DICE
from scantrial.trial.finished_fit import FinishedFit, deployed_fits
from scantrial.trial.plan import Plan

Images = NDArray[np.float32]
_SIZE_QUANTILES = (0.1, 0.4, 0.8)  # of the lesions whose slices are shown


def gather_figures(
    plan: Plan, fits: list[FinishedFit], predictions: pd.DataFrame, slices: pd.DataFrame | None
) -> Figures:
    """Return the figures' content, given the tables of `predictions.csv` and `slices.csv`."""
    rows = _first_repeat(predictions)
    gallery = _Gallery(plan, [fit for fit in fits if fit.split.test and fit.repeat == 0])
    segmentation = deployed_fits(fits)[plan.study.reference].card.segmentation
    return Figures(
        slice_scores=None if slices is None else _first_repeat(slices),
        cases=gallery.cases(rows) if plan.binary_targets else [],
        images=gallery.image_cases() if plan.study.rates_images else [],
        trajectories=_trajectories(list(deployed_fits(fits).values())),
        outlines=gallery.segmentation_cases(rows) if DICE in rows else [],
        structures=[
            " and ".join(
                region.name for region in segmentation.regions if values[0] in region.label
            )
            for values in segmentation.structures
        ]
        if segmentation
        else [],
    )


def _first_repeat(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the first seed, with the columns that a file leaves out if all are 0."""
    defaults = {name: 0 for name in ("scan", "repeat", "fold", AREA) if name not in table}
    return table.assign(**defaults).query("repeat == 0")


class _Gallery:
    """Picks test slices, and has each arm's model of the right fold look at them."""

    def __init__(self, plan: Plan, fits: list[FinishedFit]) -> None:
        self.plan, self.cohort, self.fits = plan, plan.cohort, fits
        self.members = {(m.patient, m.visit): index for index, m in enumerate(plan.cohort.members)}
        self.model: Callable[[FinishedFit], Model] = lru_cache(1)(FinishedFit.load_model)

    def cases(self, predictions: pd.DataFrame) -> list[ClassificationCase]:
        """Return a few slices of the first binary target, picked by lesion size, not by score."""
        target = self.plan.binary_targets[0].settings
        table = predictions[predictions["target"] == target.name].fillna({"slice": -1})
        ranked = table[table["arm"] == self.plan.study.reference].sort_values(AREA, kind="stable")
        positives, negatives = ranked[ranked["truth"] == 1], ranked[ranked["truth"] == 0]
        places = sorted({int(q * len(positives)) for q in _SIZE_QUANTILES}, reverse=True)
        cases: list[ClassificationCase] = []
        for row in [*(positives.iloc[p] for p in places), negatives.iloc[len(negatives) // 2]]:
            member, key = self.members[row["patient"], row["scan"]], ["patient", "scan", "slice"]
            scan = self.cohort.scan(member)
            index = int(row["slice"]) if row["slice"] >= 0 else scan.slices // 2
            by_arm = table[(table[key] == row[key]).all(axis=1)].set_index("arm")
            images, activations = {}, {}
            for fit in (fit for fit in self.fits if fit.split.fold == row["fold"]):
                images[fit.name] = self._images(fit, member, index)[0]
                if not cases and (maps := self._activations(fit, member, index)) is not None:
                    activations[fit.name] = maps
            cases.append(
                ClassificationCase(
                    target=target.name,
                    truth=bool(row["truth"]),
                    area_mm2=float(row[AREA]) if row[AREA] > 0 else None,
                    outline=self.cohort.outline(member, target.source, index),
                    aspect=scan.pixel_aspect,
                    images=images,
                    scores=by_arm["score"].to_dict(),
                    calls=(by_arm["score"] >= by_arm["threshold"]).to_dict(),
                    activations=activations,
                )
            )
        return cases

    def segmentation_cases(self, predictions: pd.DataFrame) -> list[SegmentationCase]:
        """Return the test scans that the arms segmented with the median and the lowest Dice."""
        rows = predictions.dropna(subset=DICE)
        ranked = rows.groupby(["patient", "scan", "fold"])[DICE].mean().sort_values().index
        picks = {"median": ranked[len(ranked) // 2], "lowest": ranked[0]}
        return [self._segmentation_case(title, rows, *scan) for title, scan in picks.items()]

    def _segmentation_case(
        self, title: str, predictions: pd.DataFrame, patient: str, visit: int, fold: int
    ) -> SegmentationCase:
        member = self.members[patient, visit]
        scan = self.cohort.scan(member)
        rows = predictions[(predictions["patient"] == patient) & (predictions["scan"] == visit)]
        fits = {
            fit.name: fit for fit in self.fits if fit.split.fold == fold and fit.card.structures
        }
        card = fits[self.plan.study.reference].card
        true = class_map(self.cohort.segmentation(member), card.structures, card.protocol, scan)
        index = int((true > 0).sum(axis=(1, 2, 3)).argmax())
        panels = {}
        for name, fit in fits.items():
            cohort, model = fit.scans.cohort, self.model(fit)
            classes = model.read_slices(
                fit.scans[member], [index], onto=cohort.scan(member)
            ).classes
            assert classes is not None
            classes = cohort.transpose_images(member, classes)
            images = self._images(fit, member, index)
            images = images[nearest_frames(classes.shape[1], len(images))]
            dice = rows[rows["arm"] == name].set_index("target")[DICE].to_dict()
            panels[name] = SegmentationPanel(_window(images), classes[0], dice)
        contrasts, frames = locate_images(card.protocol, scan)
        full = scan.image([index])[0, contrasts[0], frames[0] : frames[0] + true.shape[1]]
        drawn_frame = int((true[index] > 0).sum(axis=(1, 2)).argmax())
        drawn = SegmentationPanel(_window(full), true[index], {})
        return SegmentationCase(title, drawn, panels, drawn_frame, scan.pixel_aspect)

    def image_cases(self) -> list[ImageCase]:
        """Return the middle slices of the first two test scans."""
        fits, cases = [fit for fit in self.fits if fit.split is self.fits[0].split], []
        for member in self.plan.members(fits[0].split.test)[:2]:
            index, images, references = self.cohort.scan(member).slices // 2, {}, {}
            for fit in fits:
                prepared, protocol = fit.scans[member], fit.card.protocol.without_motion()
                source = load_source(prepared.slices([index]), protocol.matrix)
                reference = reference_images(source, protocol)[0, 0, 0]
                white = reference.quantile(0.998).clamp_min(1e-30)
                image = self.model(fit).reconstruct(prepared, [index], protocol)[0, 0]
                images[fit.name], references[fit.name] = (
                    fit.scans.cohort.transpose_images(member, (one / white).numpy())
                    for one in (image, reference)
                )
            scan = self.cohort.scan(member)
            shape = scan.pixel_aspect * scan.matrix[0] / scan.matrix[1]
            errors = {arm: np.abs(images[arm] - references[arm]) for arm in images}
            full = references[self.plan.study.reference]
            cases.append(ImageCase(full, images, errors, shape))
        return cases

    def _images(self, fit: FinishedFit, member: int, index: int) -> Images:
        """Return an arm's images (frames, rows, columns) of one slice, on the scan's own grid."""
        protocol = fit.card.protocol.without_motion()
        images = self.model(fit).reconstruct(fit.scans[member], [index], protocol)
        return _to_stored_grid(images, fit, member)[0]

    def _activations(self, fit: FinishedFit, member: int, index: int) -> Images | None:
        """Return (early and late, rows, columns), if the reader has a backbone on images."""
        model, protocol = self.model(fit), fit.card.protocol
        reader = model.frozen_reader
        if not isinstance(reader, Classifier) or isinstance(reader, KSpaceResNet):
            return None
        slices = with_neighbours(fit.scans[member].slices([index]), reader.context)
        with torch.no_grad():
            measurement, _ = model.input_loader(fit.scans[member], protocol)([i for _, i in slices])
        maps = activation_maps(reader, measurement, 0)[0].cpu()
        on_scan_grid = _to_stored_grid(maps, fit, member)
        return on_scan_grid / np.maximum(on_scan_grid.max(axis=(1, 2), keepdims=True), 1e-20)


def _to_stored_grid(images: torch.Tensor, fit: FinishedFit, member: int) -> Images:
    cohort = fit.scans.cohort
    on_scan_grid = to_scan_grid(images, fit.card.protocol, cohort.scan(member))
    return cohort.transpose_images(member, on_scan_grid.numpy())


def _window(images: Images) -> Images:
    return images / (np.percentile(images, 99.5) or 1)


def _trajectories(deployed: list[FinishedFit]) -> list[TrajectoryFigure]:
    """Return each distinct trajectory once."""
    users: dict[object, list[FinishedFit]] = {}
    for fit in deployed:
        if trajectory := fit.card.protocol.trajectory:
            users.setdefault((trajectory, fit.card.protocol.readout), []).append(fit)
    figures = []
    for fits in users.values():
        protocol = fits[0].card.protocol
        trains, matrix, coordinates = (
            protocol.schedule().trains,
            protocol.matrix,
            protocol.coordinates(),
        )
        assert isinstance(trains, ShotTrains)
        points = torch.from_numpy(coordinates).flatten(0, 1)
        weights = (1 / sample_density(points, matrix)[1]).to(torch.complex64)
        point_spread = adjoint_nufft(weights[None], points, matrix)[0].abs()
        gradient_mt_m, slew_t_m_s = gradient_and_slew(trains.readout_gradients())
        raster_points = np.arange(len(gradient_mt_m)) - trains.shots.adc_start
        figures.append(
            TrajectoryFigure(
                arms=[fit.name for fit in fits],
                start=fits[0].fit.card.protocol.coordinates() if fits[0].arm.learn else None,
                coordinates=coordinates,
                matrix=matrix,
                time_ms=raster_points * RASTER_S * 1e3,
                gradient_mt_m=gradient_mt_m,
                slew_t_m_s=slew_t_m_s,
                limits=protocol.readout.limits,
                point_spread=(point_spread / point_spread.max()).numpy(),
            )
        )
    return figures
